"""The scripted model calls everything a success, as a weak model does."""

import pytest

from extractor import NotFoundError
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, REFUSED, chat, tool_use, written

ASK = chat("Please refund my order.")
DONE = [{"role": "assistant", "content": "I have refunded it."}, {"role": "user", "content": "Thanks!"}]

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
    "an unanswered question": ("unknown", chat("My parcel is late.", "What is the order number?")),
    "an unanswered user": ("unknown", chat("My parcel is late.", "What is the order number?", "It is 5512")),
    "a call without a result": ("unknown", [*ASK, tool_use("refund", "")[0]]),
}


@pytest.mark.parametrize("name", CASES)
def test_hard_signals_overrule_the_model(make, name):
    expected, messages = CASES[name]
    (episode,) = make(ScriptedModel(written())).extract(messages).episodes

    assert (episode.outcome, episode.outcome_source) == (
        expected,
        "model" if expected == "success" else "signal",
    )
    assert (episode.content["result"] == written()["result"]) == (expected != "failure")
    assert bool(episode.avoid) == (expected == "failure")


def test_a_happy_ending_does_not_overrule_the_model(make):
    answer = written(
        outcome="failure", result="It went to the old address.", avoid="Check the address first."
    )
    (episode,) = make(ScriptedModel(answer)).extract(PARCEL).episodes
    assert (episode.outcome, episode.outcome_source, episode.avoid) == ("failure", "model", answer["avoid"])
    assert episode.content["result"] == answer["result"]


def test_a_supplied_outcome_wins_and_the_model_is_told(make):
    memory = make(model := ScriptedModel(written()))
    (episode,) = memory.extract(REFUSED, outcome="success").episodes
    assert (episode.outcome, episode.outcome_source) == ("success", "supplied")
    assert "known to be success" in model.requests[0][-1].text


def test_an_outcome_set_later_turns_an_example_into_a_warning_and_back(memory):
    (first,) = memory.extract(PARCEL, conversation_id="c1").episodes

    memory.set_outcome("c1", "failure", reason="The ticket was reopened by kim@example.com")
    found = memory.recall("my parcel is late")
    assert not found.episodes and "reopened by [EMAIL_1]" in found.warnings[0].avoid
    assert found.warnings[0].content["result"].startswith("The request was not met")

    (restored,) = memory.set_outcome("c1", "success")
    assert (restored.content, restored.avoid) == (first.content, None)
    with pytest.raises(NotFoundError, match="c2"):
        memory.set_outcome("c2", "success")


def test_an_outcome_set_during_the_call_is_not_lost(db, make):
    def rate_meanwhile(_):
        memory.set_outcome("c1", "failure")
        return written()

    memory = make(ScriptedModel(rate_meanwhile), db=db)
    assert memory.extract(PARCEL, conversation_id="c1").episodes[0].outcome == "failure"
