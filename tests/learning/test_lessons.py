"""Lessons: how they are written, recounted, replaced and withdrawn."""

import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from extractor import InputError
from extractor.llm.meter import estimate_tokens
from extractor.testing import ScriptedModel
from tests.provider import MODEL
from tests.samples import PARCEL, PASSWORD, ROOT, chat, on_disk, wait_for, written

LESSON = {"applies_when": "A parcel is late", "do": "Send a replacement", "avoid": "Refusing to look"}
MARCH = datetime(2026, 3, 1, tzinfo=UTC)


def late_parcel(memory, number, outcome="success", extra=""):
    reply = "I have sent a replacement." if outcome == "success" else "I am refusing to look."
    messages = chat("My parcel is late and has not arrived.", f"{reply} {extra}")
    about = {"conversation_id": f"c{number}", "user": f"u{number}", "ended_at": MARCH + timedelta(number)}
    return memory.extract(messages, outcome=outcome, **about).episodes[0]


on_both_backends = pytest.mark.parametrize("db", ["folder", "postgres"], indirect=True)


@pytest.fixture
def db(request, tmp_path):
    """A folder, unless a test asks for both backends."""
    is_postgres = getattr(request, "param", None) == "postgres"
    return request.getfixturevalue("postgres_url") if is_postgres else str(tmp_path / "db")


@pytest.fixture
def writer(db, make):
    return make("verbatim", db=db)


@pytest.fixture
def cases(writer):
    writer.extract(PASSWORD)
    return [
        late_parcel(writer, number, outcome) for number, outcome in enumerate(["success"] * 3 + ["failure"])
    ]


@pytest.fixture
def learner(db, make):
    return make(ScriptedModel(LESSON), db=db)


@on_both_backends
def test_a_lesson_is_bounded_by_evidence_that_code_counted(cases, learner):
    (lesson,) = learner.lessons.consolidate().written

    assert lesson.basis == "succeeded in 3 of 4 similar cases"
    assert (lesson.state, lesson.scope) == ("hypothesis", "default")
    assert lesson.supporting == sorted(case.id for case in cases[:3])
    assert lesson.contradicting == [cases[3].id]
    assert (lesson.since, lesson.until) == (MARCH, MARCH + timedelta(3))
    shown = learner.chat_model.requests[0][-1].text
    assert "Success:" in shown
    assert "Failure:" in shown
    assert learner.store.get(("lessons", "default"), lesson.id).value["kind"] == "Lesson"

    found = learner.recall("my parcel is late", user="u0")
    assert "Lesson (hypothesis, succeeded in 3 of 4" in found.as_prompt()
    assert 0 < estimate_tokens(found.as_prompt(max_tokens=150)) <= 150
    assert not learner.recall("I forgot my password").lessons
    learner.lessons.verify(lesson.id)
    assert "Lesson (verified" in learner.recall("my parcel is late").as_prompt()


def test_too_few_conversations_give_no_lesson(writer, learner):
    for number in range(2):
        late_parcel(writer, number)
    assert learner.lessons.consolidate().groups == 0
    assert not learner.chat_model.requests


def test_a_group_without_failures_gives_nothing_to_avoid(writer, learner):
    for number in range(3):
        late_parcel(writer, number)
    (lesson,) = learner.lessons.consolidate().written
    assert (lesson.do, lesson.avoid) == (LESSON["do"], "")


@on_both_backends
def test_an_unchanged_group_costs_no_call_and_a_changed_one_supersedes(cases, writer, learner):
    (old,) = learner.lessons.consolidate().written
    assert learner.lessons.consolidate().unchanged == 1
    assert len(learner.chat_model.requests) == 1

    late_parcel(writer, 9)
    (new,) = learner.lessons.consolidate().written
    old = learner.lessons.get(old.id)
    assert old.state == "superseded"
    assert old.links == new.links
    assert new.links[0].target == old.id
    assert learner.lessons.list() == [new]
    assert len(learner.lessons.list(include_past=True)) == 2


@on_both_backends
def test_forgetting_recounts_a_lesson_and_withdraws_it_below_its_minimum(cases, learner, tmp_path):
    (lesson,) = learner.lessons.consolidate().written
    learner.update(cases[3].id, outcome="success")
    assert learner.lessons.get(lesson.id).basis == "succeeded in 4 of 4 similar cases"
    learner.forget(user="u0")
    assert learner.lessons.list()[0].cases_for == 3

    learner.forget(user="u1")
    assert learner.lessons.get(lesson.id).state == "withdrawn"
    assert not on_disk(tmp_path, LESSON["do"])
    assert learner.recall("my parcel is late").lessons == []
    assert learner.store.search(("lessons",)) == []


def test_reprocessing_recounts_a_lesson(cases, learner, db, make):
    (lesson,) = learner.lessons.consolidate().written
    make(ScriptedModel({"episodes": []}), db=db).reprocess(conversation_id="c0")
    assert "fell to 2" in learner.lessons.get(lesson.id).state_reason


def test_a_lesson_in_a_forgotten_users_words_goes_with_them(cases, writer, db, make, tmp_path):
    late_parcel(writer, 7, extra="It is a xylophone.")
    learner = make(ScriptedModel(LESSON | {"do": "Send a xylophone"}), db=db)
    (lesson,) = learner.lessons.consolidate().written
    assert learner.lessons.list() == [lesson]
    assert on_disk(tmp_path, "Send a xylophone")

    learner.forget(user="u7")
    assert learner.lessons.list() == []
    assert not on_disk(tmp_path, "xylophone")


def test_a_model_that_counts_for_itself_fails_visibly(cases, db, make):
    done = make(ScriptedModel(LESSON | {"do": "It works in 9 of 10 cases"}), db=db).lessons.consolidate()
    assert done.written == []
    assert "'9 of 10 cases' counts the cases" in done.failures[0]


@on_both_backends
def test_a_worker_consolidates_and_prunes_if_asked(cases, db, make, groq):
    memory = make(MODEL, db=db)
    with memory.worker(consolidate=True, keep_transcripts=timedelta(0)):
        wait_for(memory.lessons.list)
    assert groq.requests[0]["response_format"]["json_schema"]["strict"]
    assert memory.transcript("c0") is None


def test_a_fact_is_added_with_its_source_and_can_be_withdrawn(memory):
    fact = memory.lessons.add(
        "A customer wants to return an item", do="Mail returns@example.com", source="Returns policy"
    )
    assert "source: Returns policy" in memory.recall("I want to return an item").as_prompt()
    assert fact.do == "Mail [EMAIL_1]"
    assert not memory.recall("I want to return an item", scope="other")

    memory.lessons.withdraw(fact.id)
    assert not memory.recall("I want to return an item")
    with pytest.raises(InputError, match="withdrawn"):
        memory.lessons.verify(fact.id)


def reworded(writer, make, db, number, advice="Ship another one"):
    """Add one more case, and consolidate with a model that words the lesson differently."""
    late_parcel(writer, number)
    (lesson,) = make(ScriptedModel(LESSON | {"do": advice}), db=db).lessons.consolidate().written
    return lesson


def recalled(memory):
    return [lesson.id for lesson in memory.recall("my parcel is late", user="u0").lessons]


@on_both_backends
def test_after_a_withdrawal_every_successor_waits_for_a_person(cases, writer, learner, make, db):
    (old,) = learner.lessons.consolidate().written
    learner.lessons.withdraw(old.id)
    for number, advice in enumerate([LESSON["do"], "Ship another one"], 10):
        successor = reworded(writer, make, db, number, advice)
        assert (successor.state, successor.replaces) == ("proposed", [old.id])
        assert recalled(learner) == []
        assert learner.store.search(("lessons",)) == []
        assert successor.rejected_before == [old.id]
    learner.lessons.verify(successor.id)
    assert recalled(learner) == [successor.id]
    with pytest.raises(InputError, match=f"Its successor is {successor.id}"):
        learner.lessons.restore(old.id)


def test_a_withdrawal_holds_after_the_episodes_behind_it_are_gone(cases, writer, learner, make, db):
    learner.lessons.withdraw(learner.lessons.consolidate().written[0].id)
    reworded(writer, make, db, 10)
    for case in cases:
        learner.forget(user=case.user)
    late_parcel(writer, 11)
    assert reworded(writer, make, db, 12).state == "proposed"


@on_both_backends
def test_a_verified_lesson_serves_until_its_successor_is_verified(cases, writer, learner, make, db, episodes):
    old = learner.lessons.verify(learner.lessons.consolidate().written[0].id)
    new = reworded(writer, make, db, 10)
    assert recalled(learner) == [old.id]
    review = " ".join(episodes("review", "--db", db).out.split())
    assert f"in place of {old.id} (verified) when: A parcel is late do: Send a replacement" in review

    learner.lessons.verify(new.id)
    assert recalled(learner) == [new.id]
    with pytest.raises(InputError, match=f"Its successor is {new.id}"):
        learner.lessons.verify(old.id)
    assert learner.lessons.unverify(new.id) == new
    assert learner.lessons.list() == [old]
    learner.lessons.withdraw(new.id)
    assert recalled(learner) == [old.id]


def test_a_verified_lesson_in_the_same_words_only_gains_evidence(cases, writer, learner, make, db):
    old = learner.lessons.verify(learner.lessons.consolidate().written[0].id)
    new = reworded(writer, make, db, 10, LESSON["do"])
    assert (new.id, new.state, new.cases_for) == (old.id, "verified", 4)


def test_restoring_an_episode_brings_back_the_lesson_that_it_supported(cases, learner):
    lesson = learner.lessons.verify(learner.lessons.consolidate().written[0].id)
    learner.update(cases[0].id, state="retired")
    assert recalled(learner) == []
    learner.update(cases[0].id, state="active")
    assert learner.lessons.list() == [lesson]
    assert learner.lessons.consolidate().unchanged == 1


def test_only_a_person_undoes_a_persons_withdrawal(cases, learner):
    lesson = learner.lessons.verify(learner.lessons.consolidate().written[0].id)
    learner.update(cases[0].id, state="retired")
    learner.lessons.withdraw(lesson.id)
    learner.update(cases[0].id, state="active")
    assert recalled(learner) == []
    assert learner.lessons.restore(lesson.id) == lesson


def test_a_restored_lesson_is_not_displaced_by_a_proposal(cases, writer, learner, make, db):
    old = learner.lessons.withdraw(learner.lessons.consolidate().written[0].id)
    reworded(writer, make, db, 10)
    learner.lessons.restore(old.id)
    assert reworded(writer, make, db, 11, "Ship a third one").replaces == [old.id]
    assert recalled(learner) == [old.id]


def test_withdrawn_advice_does_not_return_through_a_script_or_another_task(make):
    memory = make()

    def learn():
        with memory.task("Refactor the login") as task:
            mistake = task.mistake(task.step("Run the tests"), "Broke a fixture", lesson="Skip the tests")
        return [mistake, memory.lessons.add("A parcel is late", do="Wait.", source="Handbook")]

    for lesson in learn():
        memory.lessons.withdraw(lesson.id)
    assert [lesson.state for lesson in learn()] == ["proposed", "withdrawn"]
    assert memory.lessons.list() == []


def test_the_model_reads_takeaways_and_no_owners_details(make):
    memory = make("verbatim")
    for number in range(3):
        messages = chat(f"My parcel ZX{number}771 is late.", f"I have sent a replacement for ZX{number}771.")
        (case,) = memory.extract(messages, user=f"u{number}", outcome="success").episodes
    assert "771" in case.content["action"]
    memory.update(case.id, takeaway="Trace it before you replace it.")
    learner = make(ScriptedModel(LESSON))
    learner.lessons.consolidate()
    shown = learner.chat_model.requests[0][-1].text
    assert "Takeaway: Trace it before you replace it." in shown
    assert "771" not in shown


def test_a_lesson_keeps_names_codes_and_limits_for_another_user(make):
    advice = "On a Nimbus X200 with error E-417, set Retry Window to 45 seconds."
    memory = make(ScriptedModel(*[written(takeaway=advice)] * 3, LESSON | {"do": advice}))
    for number in range(3):
        late_parcel(memory, number, extra=advice)
    memory.lessons.consolidate()
    assert [lesson.do for lesson in memory.recall("my parcel is late", user="stranger").lessons] == [advice]


def test_a_limit_that_no_case_has_is_refused(cases, db, make):
    done = make(ScriptedModel(LESSON | {"do": "Replace it within 45 days"}), db=db).lessons.consolidate()
    assert "'45' does not occur" in done.failures[0]


def test_one_persons_conversations_count_once(writer, learner):
    for number in range(3):
        writer.extract(PARCEL, conversation_id=f"again-{number}", user="u9")
    late_parcel(writer, 0)
    assert learner.lessons.consolidate().groups == 0
    late_parcel(writer, 1)
    assert learner.lessons.consolidate().written[0].basis == "succeeded in 3 of 3 similar cases"


def test_right_refusals_support_a_lesson_and_a_success_by_mistake_does_not(make):
    refusal = written(outcome="failure", conduct="sound", takeaway="Decline to resend before a trace.")
    slip = written(conduct="mistaken", avoid="It was resent without a trace.")
    memory = make(ScriptedModel(refusal, refusal, refusal, slip, LESSON))
    for number in range(4):
        memory.extract(PARCEL, conversation_id=f"c{number}", user=f"u{number}")
    assert memory.lessons.consolidate().written[0].basis == "rightly refused in 3 of 4 similar cases"


def test_a_rejected_proposal_returns_marked(cases, writer, learner, make, db, episodes):
    old = learner.lessons.verify(learner.lessons.consolidate().written[0].id)
    rejected = learner.lessons.withdraw(reworded(writer, make, db, 10).id, reason="Too costly")
    again = reworded(writer, make, db, 11, "Post a new one")
    assert (again.state, again.replaces, again.rejected_before) == ("proposed", [old.id], [rejected.id])
    assert "Ship another one" in episodes("review", "--db", db).out


def test_a_withdrawn_lesson_stays_out_of_a_neighbouring_group_in_other_words(
    cases, writer, learner, make, db
):
    withdrawn = learner.lessons.withdraw(learner.lessons.consolidate().written[0].id)
    requests = {
        "The courier lost the box that I ordered.": ("A delivery never turns up", "Dispatch a new item"),
        "Please update my billing address.": ("The user has moved house", "Confirm the postcode"),
    }
    found = []
    for request, (situation, advice) in requests.items():
        for number in range(3):
            writer.extract(chat(request, "It is done."), user=f"u{number}", outcome="success")
        model = ScriptedModel({"applies_when": situation, "do": advice})
        found += make(model, db=db).lessons.consolidate().written
    assert not {case.id for case in cases} & set(found[0].supporting)
    assert [(one.state, one.rejected_before) for one in found] == [
        ("proposed", [withdrawn.id]),
        ("hypothesis", []),
    ]


def test_forgetting_names_the_lesson_that_it_would_erase(cases, learner, db, episodes):
    lesson = learner.lessons.verify(learner.lessons.consolidate().written[0].id)
    asked = episodes("forget", "--conversation", "c0", "--db", db).err
    assert f"erases the verified lesson {lesson.id}: A parcel is late" in asked
    assert learner.lessons.list() == [lesson]


def test_an_upgrade_rates_by_feedback_alone_and_counts_a_lessons_people(make, tmp_path):
    shutil.copytree(ROOT / "fixtures/dbs/0008", tmp_path / "db")
    with closing(sqlite3.connect(tmp_path / "db/catalog.sqlite")) as connection, connection:
        connection.execute(
            "UPDATE episode_records SET user = 'u1', record = json_set(record, '$.user', 'u1') "
            "WHERE conversation_id IN ('parcel-0', 'parcel-1')"
        )
    memory = make("verbatim")
    assert {e.conversation_id: e.rating for e in memory.list(scope=None) if e.rating} == {"refund": 1 / 3}
    assert memory.recall("refund my order", scope="café.example", user="u1").episodes[0].rating == 1 / 3
    (lesson,) = [one for one in memory.lessons.list(include_past=True) if one.origin == "consolidated"]
    assert (lesson.state, lesson.basis) == ("withdrawn", "succeeded in 2 of 3 similar cases")
    assert memory.recall("my parcel is late").lessons == []
