"""When a rule changes: retiring by phrase, pinned and replacing facts, and contradictions."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from extractor import InputError, NotFoundError
from extractor.learning import consolidate
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, PASSWORD, REFUSED, chat, on_disk, tool_use, written

MARCH = datetime(2026, 3, 1, tzinfo=UTC)
ASKED = "Please refund the lamp that I bought."
OLD = "When a refund is asked for, pay it at once with issue_refund."
NEW = "When a refund is asked for, book a collection with create_return."


def judge(messages):
    """Writes a case's takeaway from its reply; or for a group, a lesson from its last case."""
    request = messages[-1].text
    cases = re.findall(r"^\[(\d+)\] \d{4}-.* Takeaway: (.*)", request, re.M)
    if not cases:
        takeaway = re.search("When a refund.*", request)
        return written(observation="A refund was wanted.", takeaway=takeaway[0]) if takeaway else written()
    sides = {"older": "issue_refund", "newer": "create_return"}
    sides = {side: [int(n) for n, text in cases if tool in text] for side, tool in sides.items()}
    lesson = {"applies_when": "The user asks for a refund", "do": cases[-1][1]}
    return lesson | {"contradictions": [sides] if all(sides.values()) else []}


@pytest.fixture
def shop(db, make):
    return make(ScriptedModel(judge), db=db)


@pytest.fixture
def folder(make):
    return make(ScriptedModel(judge))


def refunds(memory, days, rule=OLD, **about):
    tool = re.search(r"\w+_\w+", rule)[0]
    messages = [*chat(ASKED), *tool_use(tool, "ok"), *chat("", rule, "Thank you.")[1:]]
    found = []
    for day in days:
        named = {"conversation_id": f"c{day}", "user": f"u{day}", "ended_at": MARCH + timedelta(day)}
        found += memory.extract(messages, **named | about).episodes
    return found


def block(memory, asked=ASKED):
    return memory.recall(asked, user="stranger").as_prompt()


def test_a_rule_is_previewed_retired_and_restored_in_one_step_each(shop):
    old = refunds(shop, range(4))
    shop.update(old[0].id, state="retired")
    (lesson,) = shop.lessons.consolidate().written
    fact = shop.lessons.add("A refund is due", do="Call ISSUE_REFUND", source="Handbook", pinned=True)
    shop.lessons.add("A refund is large", do="Call issue_refund_v2", source="Handbook")
    refunds(shop, [9], NEW)
    before = (shop.list(), shop.lessons.list())

    preview = shop.retire(matching="issue_refund", dry_run=True)
    assert (preview, preview.id) == (old[:0:-1], None)
    assert (shop.list(), shop.lessons.list()) == before

    retired = shop.retire(matching="issue_refund", reason="Ask kim@example.com")
    assert {one.id for one in retired.lessons} == {lesson.id, fact.id}
    assert [(one.id, one.state_reason) for one in retired] == [(e.id, "Ask [EMAIL_1]") for e in preview]
    assert not re.search(r"(?i)issue_refund\b", block(shop))
    assert shop.retire(matching="issue_refund").id is None

    shop.reprocess(force=True, conversation_id="c1")
    assert len(shop.restore(retired.id)) == 3
    assert shop.restore(retired) == []
    assert [one.state for one in shop.list()] == [one.state for one in before[0]]
    assert shop.lessons.list() == before[1]


def test_filters_narrow_episodes_and_lessons_alike(folder):
    refunds(folder, range(3), metadata={"policy": 1})
    (lesson,) = folder.lessons.consolidate().written
    refunds(folder, [50], scope="other")
    fact = folder.lessons.add("A refund is due", avoid="Calling issue_refund", source="The new policy")

    def found(**where):
        preview = folder.retire("issue_refund", dry_run=True, **where)
        return len(preview), {one.id for one in preview.lessons}

    assert found(scope=None) == (4, {lesson.id, fact.id})
    assert found(until=MARCH + timedelta(2)) == (2, {lesson.id})
    assert found(metadata={"policy": 1}) == (3, {lesson.id})
    assert found(metadata={"policy": 2}) == (0, set())
    assert found(since=MARCH + timedelta(20)) == (0, {fact.id})
    assert folder.retire("the lamp", dry_run=True).unsupported == [lesson]


@pytest.mark.parametrize("wrong", [{"matching": " "}, {"matching": None}, {"matching": "x", "reason": 5}])
def test_a_wrong_argument_retires_nothing(folder, wrong):
    refunds(folder, [0], OLD + " x")
    with pytest.raises(InputError):
        folder.retire(**wrong)
    assert folder.count(state="active") == 1


def test_the_command_line_retires_and_says_how_to_undo_it(shop, db, episodes):
    refunds(shop, range(2))
    command = ("retire", "--matching", "pay it  at once", "--db", db)
    assert "Would retire 2 episodes and 0 lessons." in episodes(*command, "--dry-run").out
    undo = episodes(*command, "--until", "2026-03-01T18:00Z", "--reason", "New rule").out.split()[-2:]
    assert [one.state_reason for one in shop.list()] == [None, "New rule"]
    assert "Restored 1 episode" in episodes(*undo, "--db", db).out
    assert shop.count(state="active") == 2
    assert "either ids, or --matching" in episodes("retire", "--db", db).err


def test_a_pinned_fact_is_in_every_block_and_its_replacement_takes_the_pin(shop, db, episodes):
    def add(advice, *flags):
        flags = ("--do", advice, "--source", "Policy", *flags, "--db", db, "--json")
        return episodes("add-lesson", "A customer wants a refund", *flags).json["id"]

    old = add("Allow 30 days", "--pin")
    assert "Allow 30 days" in block(shop, "I forgot my password")
    new = add("Allow 14 days", "--replaces", old)
    assert add("Allow 14 days", "--replaces", old) == new
    assert [one.id for one in shop.recall("I forgot my password").lessons] == [new]
    with pytest.raises(InputError, match=f"Its successor is {new}"):
        shop.lessons.restore(old)

    again = add("Allow 30 days", "--replaces", new)
    episodes("pin", again, "--undo", "--db", db)
    assert [(one.do, one.state, one.pinned) for one in shop.lessons.list()] == [
        ("Allow 30 days", "verified", False)
    ]
    assert not block(shop, "I forgot my password")


def test_undoing_a_replacement_never_leaves_both_facts(folder):
    lessons = folder.lessons
    old = lessons.add("A refund is due", do="Allow 30 days", source="Policy")
    new = lessons.add("A refund is due", do="Allow 14 days", source="Policy", replaces=old)
    lessons.withdraw(new.id)
    lessons.restore(old.id)
    assert [one.id for one in lessons.list()] == [old.id]
    lessons.restore(new.id)
    assert [one.id for one in lessons.list()] == [new.id]
    with pytest.raises(NotFoundError, match="in scope other"):
        lessons.add("A refund is due", do="Allow 7 days", source="Policy", scope="other", replaces=new)


def test_a_lesson_that_a_fact_replaced_is_not_written_back_beside_it(folder):
    refunds(folder, range(3))
    (lesson,) = folder.lessons.consolidate().written
    fact = folder.lessons.add("A refund is due", do="Use create_return", source="Policy", replaces=lesson)
    assert folder.lessons.consolidate().unchanged == 1
    refunds(folder, [5])
    assert folder.lessons.consolidate().written[0].state == "proposed"
    assert folder.lessons.list() == [fact]


def test_review_shows_both_sides_of_a_contradiction_and_one_action_retires_the_older(shop, db, episodes):
    old = refunds(shop, range(4))
    earlier = shop.lessons.verify(shop.lessons.consolidate().written[0].id)
    new = refunds(shop, range(40, 43), NEW)
    done = shop.lessons.consolidate()
    assert (
        f"2026-03-04 Success: A refund was wanted. Takeaway: {OLD}" in shop.chat_model.requests[-2][-1].text
    )
    (lesson,) = done.written
    assert (done.contradictions, lesson.do, lesson.basis) == (1, NEW, "succeeded in 3 of 3 similar cases")
    (found,) = shop.lessons.contradictions()
    assert (found.older, found.newer) == (old[::-1], new[::-1])
    review = " ".join(episodes("review", "--db", db).out.split())
    assert all(text in review for text in (found.id, OLD, NEW))

    retired = episodes("retire", found.id, "--db", db, "--json").json
    assert (len(retired["episodes"]), retired["lessons"]) == (4, [earlier.id])
    assert "issue_refund" not in block(shop)
    assert shop.lessons.contradictions() == []
    shop.restore(retired["id"])
    assert shop.lessons.contradictions() == [found]


def test_one_exception_is_reported_but_makes_no_lesson_and_can_be_dismissed(folder):
    refunds(folder, range(3))
    (lesson,) = folder.lessons.consolidate().written
    refunds(folder, [40], NEW)
    assert (folder.lessons.consolidate().written, folder.lessons.list()) == ([], [lesson])
    assert folder.lessons.consolidate().calls == 0
    (found,) = folder.lessons.contradictions()

    folder.lessons.dismiss(found)
    refunds(folder, [41], NEW)
    assert (folder.lessons.consolidate().contradictions, folder.lessons.contradictions()) == (0, [])
    folder.lessons.dismiss(found.id, undo=True)
    assert len(folder.retire(folder.lessons.contradictions()[0])) == 3


def test_cases_that_did_not_fit_the_request_are_checked_too(folder, monkeypatch):
    monkeypatch.setattr(consolidate, "LATEST_CASES", 3)
    monkeypatch.setattr(consolidate, "EARLIER_CASES", 2)
    for day, word in enumerate(["", "", " Be kind.", " Be quick.", " Be brief."]):
        refunds(folder, [day], OLD + word)
    refunds(folder, range(40, 43), NEW)
    folder.lessons.consolidate()
    assert len(folder.lessons.contradictions()[0].older) == 5


def test_sides_that_the_dates_do_not_bear_out_are_no_contradiction(folder):
    refunds(folder, [0], NEW)
    refunds(folder, range(1, 4))
    assert folder.lessons.consolidate().contradictions == 0


def test_a_contradiction_is_exported_and_forgotten_with_its_episodes(folder, make, tmp_path):
    refunds(folder, range(3))
    refunds(folder, [40], NEW)
    folder.extract(PASSWORD, scope="other")
    folder.lessons.consolidate()
    (found,) = folder.lessons.contradictions()
    folder.export_to(tmp_path / "all.jsonl")
    copy = make(db=tmp_path / "copy")
    copy.import_from(tmp_path / "all.jsonl")
    assert copy.lessons.contradictions() == [found]

    folder.forget(user="u40")
    assert folder.lessons.contradictions() == []
    folder.forget(scope="default")
    assert not on_disk(tmp_path / "db", found.id)


def test_undoing_a_bulk_retirement_leaves_what_was_decided_since(folder):
    first, second, third = refunds(folder, range(3))
    fact = folder.lessons.add("A refund is due", do="Call issue_refund", source="Handbook")
    retired = folder.retire(matching="issue_refund")
    folder.lessons.withdraw(fact.id, reason="It is wrong for good.")
    folder.update(first.id, state="retired")
    folder.components.corrections.retire_episode(second.id, "It is wrong too.")

    back = folder.restore(retired)
    assert ([episode.id for episode in back], back.lessons) == ([third.id], [])


def test_a_pinned_lesson_stays_when_its_support_falls(folder):
    refunds(folder, range(3))
    (lesson,) = folder.lessons.consolidate().written
    folder.lessons.pin(lesson.id)

    folder.set_outcome("c0", "failure")
    assert [one.id for one in folder.recall("Hello").lessons] == [lesson.id]


def test_a_policy_version_gets_no_lesson_of_another_and_keeps_the_facts(folder):
    refunds(folder, range(3), metadata={"policy": 1})
    (lesson,) = folder.lessons.consolidate().written
    fact = folder.lessons.add("The user asks for a refund", do="Be brief", source="Handbook")

    first, second = (folder.recall(ASKED, metadata={"policy": number}).lessons for number in (1, 2))
    assert ({one.id for one in first}, [one.id for one in second]) == ({lesson.id, fact.id}, [fact.id])


def test_a_case_keeps_its_date_and_version_when_its_thread_goes_on_with_another(make):
    late = written(first_message=1, last_message=3)
    locked = written(observation="A password was forgotten.", first_message=4, last_message=6)
    counting = {"read": lambda episode, transcript: len(transcript.messages)}
    memory = make(ScriptedModel(late, [late, locked]), metadata_fns=counting)
    memory.extract(PARCEL, conversation_id="t", ended_at=MARCH, metadata={"policy": 1})
    memory.extract([*PARCEL, *PASSWORD], conversation_id="t", metadata={"policy": 2})

    for _ in range(2):
        new, old = memory.list()
        assert (old.occurred_at, old.metadata) == (MARCH, {"policy": 1, "read": 6})
        assert (new.occurred_at > MARCH, new.metadata["policy"]) == (True, 2)
        memory.reprocess(force=True)


def test_a_refusal_that_is_newer_than_every_example_leads_the_block(make):
    refused = written(outcome="failure", conduct="sound", takeaway="Decline to look a parcel up.")
    for days, order in ((40, ["Limit", "Example"]), (-40, ["Example", "Limit"])):
        memory = make(ScriptedModel(written(), refused))
        memory.extract(PARCEL, scope=f"s{days}", ended_at=MARCH)
        memory.extract(REFUSED, scope=f"s{days}", ended_at=MARCH + timedelta(days))
        shown = memory.recall("My parcel is late.", scope=f"s{days}").as_prompt()
        assert re.findall(r"^(Limit|Example) \(", shown, re.M) == order


def test_a_warning_names_no_tool_that_has_gone_though_it_never_called_it(folder, make):
    refunds(folder, [0])
    mistaken = written(
        outcome="failure", conduct="mistaken", takeaway=OLD, observation="A refund was wanted."
    )
    make(ScriptedModel(mistaken)).extract(chat(f"{ASKED} Use issue_refund.", "Write to us.", "Useless."))

    found = folder.recall(ASKED, tools=["create_return"])
    assert found.warnings
    assert "issue_refund" not in found.as_prompt()


def test_a_fact_is_found_by_a_request_that_has_none_of_its_words(make):
    memory = make()
    fact = memory.lessons.add("A customer wants a refund", do="Allow 14 days", source="Policy 2")
    assert memory.recall("I want to return these shoes").lessons == [fact]
    assert memory.recall("I want to buy these shoes").lessons == []
