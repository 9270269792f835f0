from datetime import UTC, datetime, timedelta

import pytest

from extractor import InputError
from extractor.llm.prices import estimate_tokens
from extractor.testing import ScriptedModel
from tests.provider import MODEL
from tests.samples import PASSWORD, chat, on_disk, wait_for

LESSON = {"applies_when": "A parcel is late", "do": "Send a replacement", "avoid": "Refusing to look"}
MARCH = datetime(2026, 3, 1, tzinfo=UTC)


def late_parcel(memory, number, outcome="success", extra=""):
    reply = "I have sent a replacement." if outcome == "success" else "I am refusing to look."
    messages = chat("My parcel is late and has not arrived.", f"{reply} {extra}")
    about = {"conversation_id": f"c{number}", "user": f"u{number}", "ended_at": MARCH + timedelta(number)}
    return memory.extract(messages, outcome=outcome, **about).episodes[0]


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


def test_a_lesson_is_bounded_by_evidence_that_code_counted(cases, learner):
    (lesson,) = learner.lessons.consolidate().written

    assert (lesson.basis, lesson.state, lesson.scope) == (
        "succeeded in 3 of 4 similar cases",
        "hypothesis",
        "default",
    )
    assert (lesson.supporting, lesson.contradicting) == (sorted(case.id for case in cases[:3]), [cases[3].id])
    assert (lesson.since, lesson.until) == (MARCH, MARCH + timedelta(3))
    assert all(side in learner.chat_model.requests[0][-1].text for side in ("Success:", "Failure:"))
    assert learner.store.get(("lessons", "default"), lesson.id).value["kind"] == "Lesson"

    found = learner.recall("my parcel is late", user="u0")
    assert "Lesson (hypothesis, succeeded in 3 of 4" in found.as_prompt()
    assert estimate_tokens(found.as_prompt(max_tokens=150)) <= 150
    assert not learner.recall("I forgot my password").lessons
    learner.lessons.verify(lesson.id)
    assert "Lesson (verified" in learner.recall("my parcel is late").as_prompt()


def test_too_few_conversations_give_no_lesson(writer, learner):
    for number in range(2):
        late_parcel(writer, number)
    assert learner.lessons.consolidate().groups == 0 and not learner.chat_model.requests


def test_a_group_without_failures_gives_nothing_to_avoid(writer, learner):
    for number in range(3):
        late_parcel(writer, number)
    (lesson,) = learner.lessons.consolidate().written
    assert (lesson.do, lesson.avoid) == (LESSON["do"], "")


def test_an_unchanged_group_costs_no_call_and_a_changed_one_supersedes(cases, writer, learner):
    (old,) = learner.lessons.consolidate().written
    assert (learner.lessons.consolidate().unchanged, len(learner.chat_model.requests)) == (1, 1)

    late_parcel(writer, 9)
    (new,) = learner.lessons.consolidate().written
    old = learner.lessons.get(old.id)
    assert (old.state, old.links, new.links[0].target) == ("superseded", new.links, old.id)
    assert learner.lessons.list() == [new] and len(learner.lessons.list(include_past=True)) == 2


def test_forgetting_recounts_a_lesson_and_withdraws_it_below_its_minimum(cases, learner, tmp_path):
    (lesson,) = learner.lessons.consolidate().written
    learner.update(cases[3].id, outcome="success")
    assert learner.lessons.get(lesson.id).basis == "succeeded in 4 of 4 similar cases"
    learner.forget(user="u0")
    assert learner.lessons.list()[0].cases_for == 3

    learner.forget(user="u1")
    assert learner.lessons.get(lesson.id).state == "withdrawn" and not on_disk(tmp_path, LESSON["do"])
    assert learner.recall("my parcel is late").lessons == [] == learner.store.search(("lessons",))


def test_reprocessing_recounts_a_lesson(cases, learner, db, make):
    (lesson,) = learner.lessons.consolidate().written
    make(ScriptedModel({"episodes": []}), db=db).reprocess(conversation_id="c0")
    assert "fell to 2" in learner.lessons.get(lesson.id).state_reason


def test_a_lesson_in_a_forgotten_users_words_goes_with_them(cases, writer, db, make, tmp_path):
    late_parcel(writer, 7, extra="It is a xylophone.")
    learner = make(ScriptedModel(LESSON | {"do": "Send a xylophone"}), db=db)
    learner.lessons.consolidate()
    learner.forget(user="u7")
    assert learner.lessons.list() == [] and not on_disk(tmp_path, "xylophone")


def test_a_model_that_counts_for_itself_fails_visibly(cases, db, make):
    done = make(ScriptedModel(LESSON | {"do": "It works in 9 of 10 cases"}), db=db).lessons.consolidate()
    assert done.written == [] and "'9' does not occur" in done.failures[0]


def test_a_worker_consolidates_and_prunes_if_asked(cases, db, make, groq):
    memory = make(MODEL, db=db)
    with memory.worker(consolidate=True, keep_transcripts=timedelta(0)):
        wait_for(memory.lessons.list)
    assert groq.requests[0]["response_format"]["json_schema"]["strict"] and memory.transcript("c0") is None


def test_a_fact_is_added_with_its_source_and_can_be_withdrawn(memory):
    fact = memory.lessons.add(
        "A customer wants to return an item", do="Mail returns@example.com", source="Returns policy"
    )
    assert "source: Returns policy" in memory.recall("I want to return an item").as_prompt()
    assert fact.do == "Mail [EMAIL_1]" and not memory.recall("I want to return an item", scope="other")

    memory.lessons.withdraw(fact.id)
    assert not memory.recall("I want to return an item")
    with pytest.raises(InputError, match="withdrawn"):
        memory.lessons.verify(fact.id)
