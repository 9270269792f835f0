"""What the block says of each kind of episode, and how it keeps to its markers and its budget."""

import re
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extractor import InputError, Recall
from extractor.llm.meter import estimate_tokens
from extractor.recall.blocks import lesson_block, takeaway_block
from extractor.recall.render import as_markdown, example_texts
from extractor.records.episode import Hit
from extractor.records.knowledge import Lesson
from extractor.records.moments import Takeaway
from tests.samples import chat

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


def reply(message, text):
    return {"message": message, "kind": "reply", "text": text}


def takeaway(text, **fields):
    return Takeaway.of(hit(takeaway=text, **fields))


def lesson(do, **fields):
    about = {"id": do[:9], "scope": "s", "origin": "added", "source": "the manual", "recorded_at": MARCH}
    return Lesson(applies_when="A fare is basic", do=do, **about | fields)


def steps_shown(episode):
    return [line[2:] for line in lines(episode) if line.startswith(("- call", "- reply", "- wait"))]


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
        "Limit (2026-03-02, handled rightly)",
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


def test_a_recall_that_a_program_built_from_whole_records_shows_copies():
    owned = hit(user="ann", steps=[call(2, "refund", error="Okafor is barred", name="Okafor")])

    assert "Okafor" in Recall([owned], user="ann").as_prompt()
    assert lines(owned)[-1].startswith("- call: refund(name) FAILED")
    assert "Okafor" not in Recall([owned]).as_prompt()
    assert "Okafor" not in str(Recall([owned], user="bo").as_dict())


def test_the_takeaways_of_further_cases_are_in_every_rendering():
    further = [takeaway(RULE), takeaway("Ask first.", conduct="mistaken", occurred_at=MARCH.replace(day=9))]
    found = Recall(takeaways=further)

    assert found.as_prompt().splitlines()[3:-1] == [
        "Takeaways of similar cases",
        f"- 2026-03-02: {RULE}",
        "- 2026-03-09, warning: Ask first.",
    ]
    assert "the newer holds" in found.as_prompt()
    assert [child.text for child in ElementTree.fromstring(found.as_prompt(format="xml"))] == [
        RULE,
        "Ask first.",
    ]
    assert RULE in found.as_messages()[0].text
    assert found.as_dict()["takeaways"][1]["purpose"] == "warning"


def test_the_budget_goes_to_more_cases_before_it_goes_to_more_steps():
    steps = [call(number, f"change_{number}", note="long " * 20) for number in range(12)]
    further = [takeaway(f"{RULE} Rule {number}.", id=f"t{number}") for number in range(12)]
    found = Recall([hit(takeaway=RULE, steps=steps)], takeaways=further)

    block = found.as_prompt(max_tokens=450)

    assert block.count("- call") == 3
    assert all(text in block for text in PROSE.values())
    assert 5 < len(shown := found.shown(max_tokens=450).takeaways) < 12
    assert [*shown, *found.left_out(max_tokens=450)] == further


def test_a_pinned_fact_is_in_the_block_whatever_the_budget():
    fact = "Offer an upgrade. " * 50 + "Never waive the fee."
    found = Recall([hit(takeaway=RULE)], lessons=[lesson("Ask first."), lesson(fact, pinned=True)])

    for budget in (0, 320):
        assert fact in found.as_prompt(max_tokens=budget)
        assert fact in found.as_messages(max_tokens=budget)[0].text
    assert "Ask first." not in found.as_prompt(max_tokens=0)


PREVIEW = "call: refund(amount=0, confirm=false)"
CONFIRM = "call: refund(amount=40, confirm=true)"


@pytest.mark.parametrize(
    ("advice", "expected"),
    [
        ("When a fare is not flexible, use refund.", ["call: get_fare()", PREVIEW, CONFIRM]),
        ("Use refund. The get_fare lookup is unnecessary.", [PREVIEW, CONFIRM]),
        ("Use refund, and skip previews with amount 0.", ["call: get_fare()", CONFIRM]),
        ("Offer a voucher rather than refund.", ["call: get_fare()"]),
        ("State the fee before confirming.", ["call: get_fare()", PREVIEW]),
        ("Call get_fare before refund.", ["call: get_fare()", PREVIEW, CONFIRM]),
    ],
)
def test_an_example_leaves_out_the_calls_that_its_takeaway_warns_against(advice, expected):
    steps = [
        call(2, "get_fare"),
        call(4, "refund", amount=0, confirm=False),
        call(6, "refund", amount=40, confirm=True),
    ]

    assert steps_shown(hit(takeaway=advice, steps=steps)) == expected


def test_a_call_that_waited_for_the_user_stays_and_says_so():
    steps = [
        call(2, "refund", amount=0, confirm=False),
        reply(4, "Shall I?"),
        call(6, "refund", amount=40, confirm=True),
    ]

    assert steps_shown(hit(takeaway="State the fee before confirming.", steps=steps)) == [
        PREVIEW,
        "wait: asked the user, and waited for the answer",
        CONFIRM,
    ]


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [({"confirm": False}, {"confirm": True}, False), ({"fare": "A"}, {"fare": "B"}, True)],
)
def test_a_change_is_shown_to_wait_for_the_user_and_a_preview_is_not(first, second, waits):
    steps = [
        call(2, "get_fare"),
        reply(4, "Shall I?"),
        call(6, "refund", **first),
        call(8, "refund", **second),
    ]

    assert (
        "wait: asked the user, and waited for the answer" in steps_shown(hit(takeaway=RULE, steps=steps))
    ) == waits


def test_the_lookup_that_the_takeaway_names_is_the_one_that_is_kept():
    steps = [call(2, "get_order"), call(4, "get_customer"), call(6, "search_sizes"), call(8, "exchange")]

    assert lines(hit(takeaway="Find the size with search_sizes.", steps=steps), max_steps=2)[-3:-1] == [
        "- call: search_sizes()",
        "- call: exchange()",
    ]


def test_the_list_in_a_long_reply_is_kept():
    said = f"Do this: 1. Hold Spin for 9 seconds. 2. {'Wait a little. ' * 20}Is it open now?"

    assert steps_shown(hit(model="verbatim", steps=[reply(2, said)])) == [f"reply: {said}"]


def test_a_command_that_did_not_help_or_that_the_model_marked_is_left_out():
    steps = [call(2, command="forge clean"), call(4, command="forge build --cold")]
    marked = [steps[0] | {"detour": True}, steps[1]]

    for episode in (
        hit(takeaway="forge clean does not help.", steps=steps),
        hit(takeaway="Kalt bauen.", steps=marked),
    ):
        assert steps_shown(episode) == ["call: bash: forge build --cold"]


def test_an_example_shows_each_call_once_and_none_of_another_request():
    steps = [call(2 * number, "get_order", order=f"A-{number}") for number in range(1, 6)]
    steps += [call(12, "get_policy", topic="fares"), call(14, "get_policy", topic="bags")]
    steps += [call(16, "cancel_order", order="A-2"), call(18, "upgrade_fare", order="A-1")]

    assert steps_shown(hit(takeaway="Use upgrade_fare.", steps=steps)) == [
        "call: get_order(order=A-1)",
        "call: get_policy(topic=fares)",
        "call: get_policy(topic=bags)",
        "call: upgrade_fare(order=A-1)",
    ]


def test_a_figure_is_also_shown_in_the_language_of_the_conversation():
    said = "Un cambio de tarifa cuesta 35 euros por persona, con una semana de aviso."

    assert steps_shown(hit(takeaway="An upgrade costs 35 euros.", steps=[reply(2, said)])) == [
        f"reply: {said}"
    ]


def test_a_limit_quotes_the_refusal_that_has_the_rule():
    said = ["Sorry, I cannot change it within 24 hours of the flight.", "I'm afraid it is still a no."]
    refusal = hit(outcome="failure", conduct="sound", steps=[reply(2, said[0]), reply(4, said[1])])

    assert steps_shown(refusal) == [f"reply: {said[0]}"]


def test_a_limit_does_not_quote_a_refusal_that_only_repeats_its_takeaway():
    steps = [reply(2, "I'm sorry, I couldn't change it.")]

    assert steps_shown(hit(outcome="failure", conduct="sound", takeaway=RULE, steps=steps)) == []


def test_a_limits_reply_gives_way_before_its_takeaway():
    steps = [reply(2, f"I cannot change it within 24 hours. {'That is the rule. ' * 30}")]
    refusal = hit(outcome="failure", conduct="sound", takeaway=RULE, steps=steps)

    assert [line[2:].partition(":")[0] for line in lines(refusal, max_tokens=150)[1:]] == [
        "takeaway",
        "situation",
    ]


def test_a_figure_that_is_only_part_of_one_in_the_prose_is_new():
    said = "It takes 5 days."

    assert steps_shown(hit(takeaway="It costs 35 euros.", steps=[reply(2, said)])) == [f"reply: {said}"]


def test_a_reply_is_shown_only_for_what_the_prose_lacks():
    said = [
        "Hello, how can I help?",
        "Your fare is basic, so it is fixed.",
        "An upgrade costs 35 euros.",
        "Goodbye!",
    ]
    steps = [reply(2 * number, text) for number, text in enumerate(said, 1)]

    assert steps_shown(hit(takeaway=RULE, steps=steps)) == [f"reply: {said[2]}"]
    assert steps_shown(hit(model="verbatim", steps=steps)) == [f"reply: {text}" for text in said[1:3]]


def test_a_warning_names_the_reply_that_mattered(make):
    memory = make("verbatim")
    refusal = "Sorry, there are no tables left on Friday."
    memory.extract(
        chat("Book a table for Friday.", refusal, "Oh well.", "Thank you and goodbye."), outcome="failure"
    )

    block = memory.recall("Book a table for Friday.").as_prompt()

    assert f"- what_was_done: {refusal}" in block
    assert "goodbye" not in block


@pytest.mark.parametrize("outcome", ["success", "failure"])
def test_a_reply_that_a_person_replaced_never_returns(outcome):
    content = {
        "observation": "A fare was basic.",
        "action": "Ask a friend.",
        "result": "assistant: Lie about it.",
    }
    edits = {"edited": True, "edited_fields": ["steps"], "steps": [reply(2, "Ask a friend.")]}
    block = Recall([hit(model="verbatim", content=content, outcome=outcome, **edits)]).as_prompt()

    assert ("Ask a friend." in block, "Lie" in block) == (True, False)


def test_what_a_person_wrote_is_neither_cut_nor_folded_away():
    advice = "Look at the fare first. " * 40 + "Never waive the fee."
    steps = [call(2 * number, "get_fare", fare=number) for number in range(1, 20)]
    steps[15] |= {"edited": True}
    episode = hit(takeaway=advice, steps=steps, edited=True, edited_fields=["takeaway", "steps"])

    assert {f"- takeaway: {advice}", "- call: get_fare(fare=16)"} <= set(lines(episode, max_steps=2))


@pytest.mark.parametrize("ending", [{}, {"outcome": "failure", "overruled": {"outcome": "success"}}])
def test_a_corrected_step_is_whole_also_once_the_case_is_called_a_failure(ending):
    long = "and so on " * 80 + "to the end"
    script = "\n".join(f"echo {number}" for number in range(12))
    corrected = [reply(2, f"Say {long}"), call(4, "note", text=f"Note {long}"), call(6, command=script)]
    steps = [*(step | {"edited": True} for step in corrected), reply(8, "I cannot do more.")]

    block = Recall([hit(steps=steps, edited=True, edited_fields=["steps"], **ending)]).as_prompt()

    assert all(text in block for text in (f"Say {long}", f"Note {long}", "echo 6"))


def test_an_example_for_a_template_has_every_field():
    texts = example_texts(hit(content=PROSE | {"result": ""}, takeaway=RULE, steps=[call(2, "get_fare")]))

    assert (texts["input"], texts["output"]) == (PROSE["observation"], "I said so.\nget_fare()")
    assert (texts["result"], texts["takeaway"], texts["date"]) == ("", RULE, "2026-03-02")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Run `make all` in my_folder.", "Run `make all` in my_folder."),
        ("Read @docs/keys.md first.", "Read `@docs/keys.md` first."),
        ("Run !`make all`.", "Run ! `make all`."),
        ("See ![a](b.png) <!-- end -->\n# Now.", "See ![a\\](b.png) ‹!-- end --> # Now."),
    ],
)
def test_markdown_holds_nothing_to_import_run_or_follow(text, expected):
    assert as_markdown(takeaway_block(takeaway(text))) == f"- {expected} (2026-03-02)"


def test_a_lesson_in_markdown_is_a_sentence():
    block = lesson_block(lesson("Offer an upgrade", avoid="Promising a change", state="verified"))

    assert as_markdown(block).startswith(
        "- When a fare is basic: Offer an upgrade. Avoid: Promising a change. ("
    )


@pytest.mark.parametrize("options", [{"format": "html"}, {"max_tokens": "3"}, {"max_steps": -1}])
def test_a_wrong_argument_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Recall().as_prompt(**options)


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
