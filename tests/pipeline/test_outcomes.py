"""Who decides an outcome: a capable model, or where there is none, the wording."""

import pytest

from extractor.testing import ScriptedModel
from tests.samples import PARCEL, chat, tool_use, written

ASK = chat("Please refund my order.")
DONE = [{"role": "assistant", "content": "I have refunded it."}, {"role": "user", "content": "Thanks!"}]
THANKS = "Thank you so much for all of your help today."

CASES = {
    "thanks after a refusal": (
        "failure",
        chat("Refund it.", "I'm afraid I can't refund sale items.", "Okay, thanks.", "You're welcome!"),
    ),
    "advice after a refusal": (
        "failure",
        chat(
            "Move my flight.",
            "We are unable to do that.",
            "Hm, why?",
            "Please contact the airline.",
            "Thanks.",
        ),
    ),
    "a reason after a refusal": (
        "failure",
        chat(
            "Close my account.",
            "I cannot do that.",
            "Why not?",
            "The account has an open balance.",
            "Thanks.",
        ),
    ),
    "an objection": (
        "failure",
        chat(
            "It won't start.",
            "Hold the power button for a while.",
            "That didn't work.",
            "Sorry to hear that.",
        ),
    ),
    "giving up": (
        "failure",
        chat("Book a cab.", "What is your full name?", "Never mind, I'll walk.", "Goodbye!"),
    ),
    "an error reported as done": ("failure", [*ASK, *tool_use("refund", {"error": "card expired"}), *DONE]),
    "an error and a hand-over": (
        "failure",
        [*ASK, *tool_use("refund", "Error: locked"), *tool_use("transfer_to_human", "ok")],
    ),
    "a recovered error": (
        "success",
        [*ASK, *tool_use("refund", "Error: busy"), *tool_use("refund", "ok"), *DONE],
    ),
    "a result that mentions errors": (
        "success",
        [*ASK, *tool_use("check", {"errors": [], "ok": True}), *DONE],
    ),
    "an apology and a fix": (
        "success",
        chat("You sent the wrong lamp.", "I'm so sorry about that. I have sent the right one.", "Thanks."),
    ),
    "a refusal and another way": (
        "success",
        chat(
            "A table at six?", "Sorry, six is not available.", "Seven?", "Seven is booked for you.", "Great."
        ),
    ),
    "an objection and a fix": (
        "success",
        chat(
            "Fix the test.",
            "I changed the import path.",
            "Still failing.",
            "I have pinned the version.",
            "That works.",
        ),
    ),
    "a complaint that opens the chat": (
        "success",
        chat("Hi", "Hello!", "My login does not work.", "I have reset it.", "Thanks."),
    ),
    "the same thanks twice": (
        "success",
        chat("Book a cab.", "When?", "Six.", "It is booked.", THANKS, "You are welcome.", THANKS),
    ),
    "an unanswered question": ("unknown", chat("My parcel is late.", "What is the order number?")),
    "an unanswered user": ("unknown", chat("My parcel is late.", "What is the order number?", "It is 5512")),
    "a call without a result": ("unknown", [*ASK, tool_use("refund", "")[0]]),
}


ENDS_IN_AN_ERROR = ["an error reported as done", "an error and a hand-over"]
FAILING = "FAILED test_dates.py::test_leap_year\n1 failed, 7 passed in 0.3s"
PASSING = "8 passed in 0.3s"
EDIT = tool_use("bash", "", command="sed -i 's/365/366/' dates.py")
FIX = chat("The leap year is wrong. Please fix it.")
CLAIM = [{"role": "assistant", "content": "I have fixed the bug."}]


def pytest_run(output):
    return tool_use("bash", output, command="pytest test_dates.py")


@pytest.mark.parametrize("name", CASES)
def test_verbatim_goes_by_the_wording(make, name):
    expected, messages = CASES[name]
    (episode,) = make("verbatim").extract(messages).episodes

    assert episode.outcome == expected
    assert episode.outcome_source == "signal"
    assert bool(episode.avoid) == (expected == "failure")


@pytest.mark.parametrize("name", CASES)
def test_a_scripted_model_without_replies_goes_by_the_wording_too(make, name):
    expected, messages = CASES[name]
    (episode,) = make(ScriptedModel()).extract(messages).episodes
    assert episode.outcome == expected
    assert episode.state == "active"
    assert bool(episode.avoid) == (expected == "failure")


@pytest.mark.parametrize("name", CASES)
def test_no_signal_overrules_a_capable_model_or_enters_its_prompt(make, name):
    model = ScriptedModel(written(takeaway="Resend a lost parcel at once."))
    (episode,) = make(model).extract(CASES[name][1]).episodes

    assert episode.outcome == "success"
    assert episode.outcome_source == "model"
    assert episode.content == written()
    assert episode.avoid is None
    assert episode.takeaway == "Resend a lost parcel at once."
    assert episode.state == ("flagged" if name in ENDS_IN_AN_ERROR else "active")
    assert "known to be" not in model.requests[0][-1].text


def test_a_success_after_a_failed_last_call_waits_until_an_outcome_settles_it(make):
    memory = make(ScriptedModel(written(last_message=2)))
    (episode,) = memory.extract(CASES["an error reported as done"][1], conversation_id="c1").episodes
    assert "the last call, of refund, failed in message 3" in episode.state_reason
    assert not memory.recall("A parcel was late.")

    memory.set_outcome("c1", "success")
    assert memory.recall("A parcel was late.").episodes


def test_an_error_in_the_next_case_casts_no_doubt_on_this_one(make):
    messages = [*PARCEL, *ASK, *tool_use("refund", "Error: locked")]
    cases = [written(last_message=3), written(observation="A refund.", first_message=4, outcome="failure")]
    episodes = make(ScriptedModel(cases)).extract(messages).episodes
    assert [episode.state for episode in episodes] == ["active", "active"]


def test_a_success_after_failing_tests_waits_for_review(make):
    messages = [*FIX, *EDIT, *pytest_run(FAILING), *tool_use("bash", "dates.py", command="ls"), *CLAIM]
    (episode,) = make(ScriptedModel(written())).extract(messages).episodes
    assert episode.state == "flagged"
    assert "the last test run, in message 5, had failures" in episode.state_reason


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        ([*EDIT, *CLAIM], "unknown"),
        ([*EDIT, *pytest_run(PASSING), *CLAIM], "unknown"),
        ([*pytest_run(FAILING), *EDIT, *pytest_run(PASSING), *CLAIM], "success"),
        ([*pytest_run(FAILING), *EDIT, *pytest_run(PASSING), *EDIT, *CLAIM], "unknown"),
        ([*EDIT, *CLAIM, {"role": "user", "content": "That works."}], "success"),
        ([*EDIT, *CLAIM, {"role": "user", "content": "It is still failing."}], "failure"),
    ],
)
def test_verbatim_does_not_take_a_coding_agents_word(make, work, expected):
    (episode,) = make("verbatim").extract([*FIX, *work]).episodes
    assert episode.outcome == expected


@pytest.mark.parametrize(
    "messages",
    [
        chat("我的包裹还没有到。", "请问您的订单号是多少？", "五五一二"),
        chat("Mein Paket ist noch nicht angekommen.", "Wie lautet Ihre Bestellnummer?", "Danke, perfect."),
    ],
)
def test_english_wording_rules_are_silent_in_another_language(make, messages):
    (episode,) = make("verbatim").extract(messages).episodes
    assert episode.outcome == "unknown"
    assert episode.outcome_source == "none"


def test_a_user_who_ends_by_repeating_themselves_was_not_helped(make):
    same = "Half of the class is twelve pupils, so the whole class has six pupils."
    messages = chat(
        same, "Is a half larger than the whole?", "No.", "So?", "It is smaller.", "Try again.", same
    )
    (episode,) = make("verbatim").extract(messages).episodes
    assert episode.outcome == "failure"
    assert "repeating" in episode.outcome_reason


@pytest.mark.parametrize(
    ("answer", "purpose"),
    [
        ({"outcome": "success", "conduct": "sound"}, "example"),
        ({"outcome": "success"}, "example"),
        ({"outcome": "success", "conduct": "superb"}, "example"),
        ({"outcome": "success", "conduct": "mistaken", "avoid": "Ask before charging."}, "warning"),
        ({"outcome": "failure", "conduct": "sound", "avoid": ""}, "limit"),
        ({"outcome": "failure", "conduct": "sound", "avoid": "Say so sooner."}, "warning"),
        ({"outcome": "failure", "conduct": "mistaken"}, "warning"),
        ({"outcome": "failure"}, "warning"),
    ],
)
def test_conduct_is_judged_apart_from_the_outcome(make, answer, purpose):
    (episode,) = make(ScriptedModel(written(**answer))).extract(PARCEL).episodes
    assert episode.purpose == purpose
    assert bool(episode.avoid) == (purpose == "warning")


def test_a_happy_ending_does_not_overrule_the_model(make):
    answer = written(
        outcome="failure", result="It went to the old address.", avoid="Check the address first."
    )
    (episode,) = make(ScriptedModel(answer)).extract(PARCEL).episodes
    assert episode.outcome == "failure"
    assert episode.outcome_source == "model"
    assert episode.avoid == answer["avoid"]
    assert episode.content["result"] == answer["result"]
