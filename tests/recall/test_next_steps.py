"""Next steps and cautions: what is offered, and that the counts are exact."""

from dataclasses import replace
from datetime import timedelta

import pytest

from extractor import ConversationTracker, EpisodeManager, Message
from extractor.records import utc_now
from extractor.testing import ScriptedModel
from extractor.text.injected import without_injected
from tests.samples import chat, tool_use, written

ASK_ORDER = "Which order number is on the receipt?"
ASK_PHOTO = "Could you send a photo of the damage?"
THINGS = "lamp kettle vase clock desk bowl radio chair plate rug fan stool".split()


@pytest.fixture
def memory(make):
    return make("verbatim")


def ago(days):
    return utc_now() - timedelta(days=days)


def broken(thing, second_question=ASK_PHOTO):
    """A conversation of eight messages, in which a broken thing is refunded after two questions."""
    turns = [
        f"The {thing} I ordered arrived broken.",
        ASK_ORDER,
        "It is 48213.",
        second_question,
        "Here it is.",
    ]
    return [*chat(*turns), *tool_use("refund", "ok", order="48213"), *chat("", "I have refunded it.")[1:]]


def one_call(thing, tool, result="ok"):
    return [*chat(f"Please refund my {thing}."), *tool_use(tool, result, order="1")]


def remember_refunds(memory, **about):
    for thing in THINGS[:3]:
        memory.extract(broken(thing), conversation_id=thing, outcome="success", **about)


def deeds(found):
    return [step.tool or step.text for step in found.next_steps]


def dialogue(script):
    """The user's turns begin with >, and calls with !."""
    messages = []
    for number, turn in enumerate(script.split(" / ")):
        if turn.startswith("!"):
            messages += tool_use(turn[1:], "ok", f"c{number}")
        else:
            messages.append({"role": "user" if turn[0] == ">" else "assistant", "content": turn.lstrip(">")})
    return messages


# A bicycle shop. Each procedure has a common way, taken four times, and a rarer one, taken twice. At each of
# the moments below, only one kind of evidence tells that the rarer way is the right one.
HIRE = ">I want to hire a {} for the weekend. / Are you a club member? / "
FITTING = (
    ">Is my {} ready to collect? / Have you got your ticket? / >Yes, but no, not on me. / Is it paid for? / "
)
BRAKES = ">The brakes on my {} squeal. / "
LOCK = ">The lock on the hired {} is stuck. / Press the button. / >Nothing. / Pull the cable. / "
STILL_LOCKED = (
    LOCK + ">Nothing. / Oil it. / >Nothing. / Shake it. / >Nothing. / Press the button. / >Nothing."
)
EXTEND = ">A question on my rental of the {}. / What would you like? / >A change of plan. / "
PROCEDURES = [
    (
        HIRE + ">No, not me. / Which day? / >Saturday. / !take_deposit",
        HIRE + ">Yes, we all are. / Which day? / >Saturday. / !reserve_free",
    ),
    (FITTING + ">No. / !send_invoice", FITTING + ">Yes. / !release_bicycle"),
    (
        BRAKES + "Did they before? / >Yes. / !replace_pads",
        BRAKES + "Is it all the time? / >Yes. / !tighten_cable",
    ),
    (LOCK + ">It opened. / !log_fault", STILL_LOCKED + " / !send_mechanic"),
    (
        EXTEND + "Shall I go ahead? / >Yes. / !extend_rental",
        EXTEND + "Shall I go ahead? / >Yes. / !cancel_booking",
    ),
    (">Do you sell pumps for a {}? / !check_parts", ">Do you sell headlamps for a {}? / !check_lighting"),
]
MOMENTS = {
    "an earlier answer": (HIRE + ">Yes, we all are. / Which day? / >Saturday.", "reserve_free"),
    "the last answer": (FITTING + ">Yes.", "release_bicycle"),
    "the last question": (BRAKES + "Is it all the time? / >Yes.", "tighten_cable"),
    "how far it has come": (STILL_LOCKED, "send_mechanic"),
    "what the agent announced": (EXTEND + "Shall I cancel booking? / >Yes.", "cancel_booking"),
    "the meaning of the request": (">Do you sell lamps for a {}?", "check_lighting"),
}
BICYCLES = "tandem tricycle racer tourer cruiser roadster".split()


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with EpisodeManager("verbatim", db=tmp_path_factory.mktemp("shop")) as memory:
        scripts = [ways[at >= 4].format(name) for ways in PROCEDURES for at, name in enumerate(BICYCLES)]
        memory.extract_many({"messages": dialogue(script), "outcome": "success"} for script in scripts)
        yield memory


@pytest.mark.parametrize("evidence", MOMENTS)
def test_the_rarer_step_leads_when_the_moment_calls_for_it(shop, evidence):
    script, expected = MOMENTS[evidence]

    assert deeds(shop.recall(dialogue(script.format("bicycle"))))[0] == expected


def test_the_real_next_step_is_offered_all_through_the_common_ways(shop):
    places = []
    for common, _ in PROCEDURES:
        messages = dialogue(common.format("bicycle"))
        for at, message in enumerate(messages):
            if message["role"] == "assistant":
                real = message.get("content") or message["tool_calls"][0]["function"]["name"]
                found = shop.recall(messages[:at])
                places.append([*deeds(found), real].index(real) if real in deeds(found) else None)
                assert sum(step.support for step in found.next_steps) <= found.next_steps[0].out_of

    assert None not in places
    assert places.count(0) >= 0.9 * len(places)


def test_the_next_step_follows_the_conversation(db, make):
    memory = make("verbatim", db=db)
    remember_refunds(memory)
    live = broken("mirror")

    offered = [memory.recall(live[:length]).next_steps[0] for length in (1, 3, 5, 7)]

    assert [step.text or step.tool for step in offered] == [
        ASK_ORDER,
        ASK_PHOTO,
        "refund",
        "I have refunded it.",
    ]
    assert [step.message for step in offered] == [2, 4, 6, 8]
    assert (offered[1].support, offered[1].out_of) == (3, 3)


def test_steps_that_say_the_same_are_counted_together_and_failures_do_not_vote(memory):
    remember_refunds(memory)
    memory.extract(broken("clock", "Please could you send a photo of the damage?"), outcome="success")
    for thing in THINGS[4:9]:
        memory.extract(broken(thing, "Did you drop it yourself?"), outcome="failure")

    found = memory.recall(broken("mirror")[:3])

    assert found.next_steps[0].support == 4
    assert "drop it" not in found.as_note()


def test_thin_evidence_gives_no_next_step(memory):
    memory.extract(broken("lamp"), outcome="success")
    assert memory.recall(broken("mirror")[:3]).next_steps == []

    for thing in ("pen", "cup"):
        memory.extract(chat(f"My {thing} is late.", "I have sent a replacement."), outcome="success")
    beyond_their_end = chat("My pen is late.", "I have sent a replacement.", "Splendid, goodbye.")
    assert memory.recall(beyond_their_end[:1]).next_steps
    assert memory.recall(beyond_their_end).next_steps == []


def test_one_person_counts_once_and_right_refusals_vote(make):
    refusal = "A refund is possible for thirty days only."
    granted = written(observation="The customer wanted a late refund.")
    memory = make(
        ScriptedModel(*[granted] * 3, granted | {"outcome": "failure", "conduct": "sound", "avoid": ""})
    )
    for thing in THINGS[:3]:
        memory.extract(one_call(thing, "issue_refund"), user="persuasive")
    assert memory.recall(chat("Please refund my rug."), user="new").next_steps == []

    for thing in THINGS[3:6]:
        memory.extract(chat(f"Please refund my {thing}.", refusal), user=f"buyer of a {thing}")

    (step,) = memory.recall(chat("Please refund my rug."), user="new").next_steps
    assert (step.text, step.support, step.out_of) == (refusal, 3, 4)


def test_the_recent_way_leads_and_each_step_says_when_it_was_taken(memory):
    for days, thing in enumerate(THINGS[:6], 100):
        memory.extract(one_call(thing, "issue_refund"), outcome="success", ended_at=ago(days))
    assert deeds(memory.recall(chat("Please refund my sofa."))) == ["issue_refund"]

    for days, thing in enumerate(THINGS[6:8], 60):
        memory.extract(one_call(thing, "create_return"), outcome="success", ended_at=ago(days))

    assert memory.recall(chat("Please refund my sofa.")).as_note().splitlines()[3:-1] == [
        f"What came next at this point, in well-handled cases up to {ago(60):%Y-%m-%d}",
        "- call (2 of 8): create_return(order)",
        f"- call (6 of 8, last on {ago(100):%Y-%m-%d}): issue_refund(order)",
    ]


def test_a_tool_that_the_agent_lacks_is_neither_suggested_nor_shown(memory):
    for at, thing in enumerate(THINGS[:6]):
        memory.extract(one_call(thing, "issue_refund" if at < 4 else "create_return"), outcome="success")

    found = memory.recall(chat("Please refund my lamp."), tools=["create_return"], k=6)

    assert deeds(found) == ["create_return"]
    assert "issue_refund" not in found.as_prompt()
    assert memory.recall(chat("Please refund my lamp."), tools=[]).next_steps == []


@pytest.mark.parametrize("writer", ["verbatim", "a model"])
@pytest.mark.parametrize("max_steps", [0, 12])
def test_an_example_says_that_it_needed_a_missing_tool_and_does_not_name_it(make, writer, max_steps):
    prose = written(action="Called issue_refund.", takeaway="Use issue_refund within a month.")
    memory = make("verbatim" if writer == "verbatim" else ScriptedModel(prose))
    memory.extract([*one_call("lamp", "issue_refund"), ("assistant", "It is refunded.")], outcome="success")

    block = memory.recall("Please refund my lamp.", tools=["create_return"]).as_prompt(max_steps=max_steps)

    assert "a tool that you do not have" in block
    assert "issue_refund" not in block
    assert writer == "verbatim" or "within a month" in block


def test_another_request_in_similar_words_lends_no_step(memory):
    for thing in THINGS:
        memory.extract(
            [*chat(f"Please refund the {thing} on my order."), *tool_use("refund", "ok")], outcome="success"
        )
    memory.extract(
        [*chat("Please send the invoice for my order."), *tool_use("invoice", "ok")], outcome="success"
    )

    assert memory.recall(chat("Please send the invoice for my order again.")).next_steps == []


def test_cases_that_only_began_with_the_same_call_lend_no_step(memory):
    requests = [(f"Please refund the {thing} on my order.", "refund") for thing in THINGS]
    requests += [(f"Please send the {month} invoice again.", "invoice") for month in ("May", "June", "July")]
    for request, tool in requests:
        memory.extract(dialogue(f">{request} / !get_order / !{tool}"), outcome="success")

    found = memory.recall(dialogue(">Please send the invoice for my order again. / !get_order"))

    assert [(step.tool, step.support, step.out_of) for step in found.next_steps] == [("invoice", 3, 3)]


def test_a_call_that_the_takeaway_warns_against_is_no_next_step(make):
    memory = make(
        ScriptedModel(written(takeaway="Use refund at once. The search_stock call is unnecessary."))
    )
    for thing in THINGS[:3]:
        memory.extract([*one_call(thing, "search_stock"), *tool_use("refund", "ok", "second")])

    assert "search_stock" not in deeds(memory.recall(chat("Please refund my rug.")))


def test_the_note_is_apart_from_the_lasting_block_and_is_not_learnt_again(memory):
    remember_refunds(memory)
    found = memory.recall(broken("mirror")[:5])

    assert "- call (3 of 3): refund(order)" in found.as_note()
    assert "Example" not in found.as_note()
    assert "Example" in found.as_prompt(with_note=False)
    assert "3 of 3" not in found.as_prompt(with_note=False)
    assert without_injected(Message(role="user", content=found.as_note())) is None


def test_an_example_begins_where_the_conversation_is(memory):
    memory.extract(broken("lamp"), outcome="success")
    block = memory.recall(broken("mirror")[:5]).as_prompt()

    assert "refund(order=48213)" in block
    assert ASK_PHOTO in block
    assert ASK_ORDER not in block


def test_a_call_that_has_lately_often_failed_brings_a_caution_and_is_no_next_step(memory):
    for thing in THINGS[:4]:
        messages = [*one_call(thing, "refund", "Error: the order is locked"), *tool_use("unlock", "ok")]
        memory.extract(messages, outcome="success", ended_at=ago(90))

    found = memory.recall("Please refund my sofa.")

    assert "- call (4 of 4): refund(order) FAILED: Error: the order is locked" in found.as_note()
    assert f"last on {ago(90):%Y-%m-%d}" in found.as_note()
    assert "refund" not in deeds(found)

    memory.extract_many(
        {"messages": one_call(thing, "refund"), "outcome": "success"} for thing in THINGS[:10]
    )
    assert memory.recall("Please refund my sofa.").cautions == []


def test_one_persons_failures_bring_no_caution(memory):
    for thing in THINGS[:4]:
        memory.extract(one_call(thing, "refund", "Error: the order is locked"), user="ann")

    assert memory.recall("Please refund my sofa.", user="ann").cautions == []


def test_steps_obey_filters_approval_sharing_retirement_and_forgetting(db, make):
    memory = make("verbatim", db=db)
    for user, thing in zip(("ann", "cy"), THINGS, strict=False):
        memory.extract(broken(thing), outcome="success", user=user, metadata={"shop": "north"})

    def is_told(**options):
        return bool(memory.recall(broken("mirror")[:3], **options).next_steps)

    assert is_told(user="bo", metadata={"shop": "north"})
    assert not is_told(metadata={"shop": "south"})
    assert not is_told(from_user="bo")
    assert not is_told(scope="other")

    memory.approved_only = True
    assert not is_told()
    memory.approved_only = False

    for sharing, expected in (("none", False), ("strict", False), ("whole", True)):
        memory.sharing = sharing
        assert is_told(user="bo") == expected

    for state, expected in (("retired", False), ("active", True)):
        memory.update(memory.list()[0].id, state=state)
        assert is_told(user="bo") == expected

    memory.forget(user="ann")
    assert not is_told(user="bo")


@pytest.mark.parametrize("how", ["rewritten", "deleted from the store"])
def test_steps_that_no_longer_stand_are_told_no_more(memory, how):
    remember_refunds(memory)
    assert memory.recall(broken("mirror")[:3]).next_steps

    for episode in memory.list():
        if how == "rewritten":
            memory.update(episode.id, {"action": "Hand it to a person."})
        else:
            memory.store.delete(("episodes", "default"), episode.id)

    assert memory.recall(broken("mirror")[:3]).next_steps == []


def test_a_stranger_is_told_the_step_without_its_owners_details(memory):
    for name in ("Okonkwo", "Lindqvist"):
        turns = chat(f"I am Mr {name} and my lamp is broken.", f"Sorry, Mr {name}. Which order number is it?")
        memory.extract(turns, user=name, outcome="success")

    found = memory.recall("My lamp is broken.", user="bo")
    assert "Which order number" in found.next_steps[0].text
    assert "Okonkwo" not in str(found.as_dict())
    assert "Lindqvist" not in str(found.as_dict())

    own = memory.recall("I am Mr Okonkwo and my lamp is broken.", user="Okonkwo")
    assert "Okonkwo" in own.as_prompt()
    assert "Okonkwo" not in replace(own, user="bo").as_prompt()


def test_a_call_that_every_user_had_asked_for_is_not_offered_to_one_who_has_not(memory):
    def asking(request):
        return [*chat(request), *tool_use("get_order", "found")]

    for thing in THINGS[:4]:
        cancelled = [*asking(f"Please cancel my {thing} order."), *tool_use("cancel_order", "ok", "second")]
        memory.extract(cancelled, outcome="success")

    assert deeds(memory.recall(asking("Please cancel my sofa order."))) == ["cancel_order"]
    tracking = memory.recall(asking("Please track my sofa order."))
    assert (bool(tracking.episodes), deeds(tracking)) == (True, [])


def test_a_call_that_has_long_worked_again_gets_no_caution(memory):
    for at, thing in enumerate(THINGS[:10]):
        result, days = ("Error: the bank is unreachable", 300 - at) if at < 5 else ("ok", 7 * at)
        memory.extract(one_call(thing, "refund", result), outcome="success", ended_at=ago(days))

    asked = chat("Please refund my sofa.")
    assert memory.recall(asked).cautions == []
    assert memory.recall(asked, until=ago(100)).cautions


def test_a_running_agent_is_told_the_new_step_though_few_have_taken_it(memory):
    for at, thing in enumerate(THINGS[:10]):
        tool, days = ("pay_back", 55 - at) if at < 8 else ("give_credit", 10 - at)
        memory.extract(one_call(thing, tool), outcome="success", ended_at=ago(days))

    with ConversationTracker(memory, worker=False, timeout=60) as tracker:
        note = tracker.before_model(chat("Please refund my sofa."), conversation_id="now").notes[0]
    assert "- call (2 of 10): give_credit" in note
