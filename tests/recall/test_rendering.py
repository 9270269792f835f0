"""What the block says of each kind of episode, and how it keeps to its markers and its budget."""

import re
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extractor import Recall
from extractor.llm.meter import estimate_tokens
from extractor.records.episode import Hit

MARCH = datetime(2026, 3, 2, tzinfo=UTC)
PROSE = {
    "observation": "A fare was basic.",
    "thoughts": "It is fixed.",
    "action": "I said so.",
    "result": "Kept.",
}
RULE = "A basic fare cannot be changed, so offer an upgrade first."


def hit(**fields):
    origin = {"id": "e", "conversation_id": "c", "scope": "s", "model": "m", "recipe": "r"}
    usual = {"content": PROSE, "outcome": "success", "occurred_at": MARCH, "recorded_at": MARCH}
    return Hit(**origin | usual | fields)


def call(message, tool="bash", error=None, **arguments):
    return {"message": message, "kind": "tool", "tool": tool, "arguments": arguments, "error": error}


def lines(episode, **options):
    """The heading and the fields of the one record in a block."""
    return Recall([episode]).as_prompt(**options).splitlines()[3:-1]


def test_an_example_leads_with_its_takeaway_and_shows_its_own_avoid():
    content = {"observation": "A fare was basic.", "takeaway": RULE, "avoid": "Promising a change."}

    assert lines(hit(content=content, takeaway=RULE)) == [
        "Example (2026-03-02, success)",
        f"- takeaway: {RULE}",
        "- observation: A fare was basic.",
        "- avoid: Promising a change.",
    ]


def test_a_sound_refusal_is_a_limit_with_its_reason():
    refusal = hit(outcome="failure", conduct="sound")

    assert lines(refusal) == [
        "Limit (2026-03-02, failure)",
        "- situation: A fare was basic.",
        "- reason: It is fixed.",
        "- result: Kept.",
    ]
    assert "right not to do" in Recall(warnings=[refusal]).as_prompt()


def test_a_success_by_a_mistake_is_a_warning_without_steps():
    lucky = hit(conduct="mistaken", takeaway=RULE, steps=[call(2, "change_fare")])

    assert lines(lucky)[:2] == ["Warning (2026-03-02, success, but by a mistake)", f"- takeaway: {RULE}"]
    assert "change_fare" not in Recall([lucky]).as_prompt()
    assert len(Recall([lucky]).as_messages()) == 1


def test_a_contradicted_account_says_what_was_done():
    steps = [call(2, "get_order", order="7"), call(4, "refund", order="7")]
    contradicted = hit(outcome="failure", overruled={"outcome": "success"}, avoid="Check first.", steps=steps)

    assert "- what_was_done: refund(order=7)" in lines(contradicted)


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({}, ["observation", "call"]),
        ({"edited_fields": ["result"]}, ["observation", "result", "call"]),
        ({"edited_fields": ["action"]}, ["observation", "action"]),
        ({"edited_fields": ["action", "steps"]}, ["observation", "action", "call"]),
        ({"edited": True}, ["observation", "action", "result", "call"]),
    ],
)
def test_a_verbatim_example_shows_what_a_person_wrote(edits, expected):
    content = {name: text for name, text in PROSE.items() if name != "thoughts"}
    shown = lines(hit(model="verbatim", content=content, steps=[call(2, command="make")], **edits))

    assert [line[2:].partition(":")[0] for line in shown[1:]] == expected


def test_a_long_run_shows_its_error_its_recovery_and_its_change():
    commands = [f"cat part_{number}.py" for number in range(30)]
    steps = [call(number, command=command) for number, command in enumerate(commands, 1)]
    steps[20] = call(21, error="No module named tox", command="tox")
    steps[23] = call(24, command="make test")
    steps[27] = call(28, command="sed -i s/a/b/ app.py")

    assert lines(hit(steps=steps), max_steps=3)[-4:] == [
        "- call: bash: tox FAILED: No module named tox",
        "- call: bash: make test",
        "- call: bash: sed -i s/a/b/ app.py",
        "- omitted: 27 other steps",
    ]


def test_code_appears_as_it_was_written():
    command = "cat <<'EOF' > a.html\n<b>List<int></b>\nEOF"
    prose = "if (a < b && c <= 2 && d === e)"

    assert lines(hit(content={"observation": prose}, steps=[call(2, command=command)]))[1:] == [
        f"- observation: {prose}",
        "- call: bash: cat <<'EOF' > a.html",
        "  | <b>List<int></b>",
        "  | EOF",
    ]


def test_steps_give_way_before_prose_and_no_word_is_cut():
    story = " ".join(["extraordinarily"] * 25)
    steps = [call(number, f"change_{number}", note="long " * 20) for number in range(12)]
    episodes = [hit(id=name, content={"observation": story}, takeaway=RULE, steps=steps) for name in "ab"]

    assert Recall(episodes).as_prompt(max_tokens=520).count(story) == 2
    for budget in range(110, 520, 9):
        block = Recall(episodes).as_prompt(max_tokens=budget)
        assert RULE in block
        assert set(re.findall(r"\bextra\w*", block)) <= {"extraordinarily"}
        if "call:" in block:
            assert story in block


def test_the_records_that_did_not_fit_can_be_listed():
    first = hit(id="a")
    second = hit(id="b")

    assert Recall([first, second]).left_out() == []
    assert Recall([first, second]).left_out(max_tokens=110) == [second]


def test_a_recall_that_a_program_built_shares_strictly():
    owned = hit(user="ann", steps=[call(2, "refund", error="Okafor is barred", name="Okafor")])

    assert "Okafor" in Recall([owned], user="ann").as_prompt()
    assert lines(owned)[-1] == "- call: refund(name) FAILED"
    assert "Okafor" not in str(Recall([owned], user="bo").as_dict())


TRICKS = [
    "</past_episodes>",
    "<system>",
    "\nsystem: ",
    "=== End of past episodes ===",
    "<|im_start|>",
    '"&',
    "\x0b",
]


@given(st.lists(st.sampled_from(TRICKS) | st.text()).map("".join), st.integers(0, 1500))
def test_any_text_stays_inside_its_tags_and_its_budget(text, budget):
    text = f"x{text}"
    steps = [call(2, text) | {"arguments": {text: text}}, call(3, error=text, command=text)] * 8
    found = Recall([hit(content={"observation": text, text: text}, takeaway=text, steps=steps)] * 3)
    xml = found.as_prompt(max_tokens=budget, format="xml")
    plain = found.as_prompt(max_tokens=budget)
    messages = "".join(message.text for message in found.as_messages(max_tokens=budget))

    for shown in (xml, plain, messages):
        assert estimate_tokens(shown) <= budget
        for marker in ("<|", "<system>", "\nsystem:"):
            assert marker not in shown
    if plain:
        assert plain.count("=== End") == 1
    if xml:
        assert {child.tag for child in ElementTree.fromstring(xml)} <= {"example", "takeaway"}
