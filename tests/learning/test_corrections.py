"""A person's edits, approvals and retirements, and how each is undone."""

import pytest
from pydantic import BaseModel

from extractor import ConflictError, InputError
from extractor.learning.edits import corrected_steps, keyed_steps
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, PASSWORD, chat, on_disk, tool_use, written

QUERY = "my parcel is late"
REFUND = [
    *chat("My parcel is late and has not arrived."),
    *tool_use("refund", "done", amount=500),
    *chat("", "I have refunded it.", "Great, thank you.")[1:],
]


def remember(memory, messages=PARCEL, **about):
    (episode,) = memory.extract(messages, **about).episodes
    return episode


@pytest.fixture
def inventive(make):
    return make(ScriptedModel(written(result="I refunded 999 dollars to card 4321.")))


@pytest.mark.parametrize("model", ["verbatim", None])
def test_a_result_that_a_person_wrote_outlives_every_change_of_outcome(make, model):
    memory = make(model)
    episode = remember(memory)
    memory.update(episode.id, {"result": "It went to the wrong address."})
    for outcome in ("failure", "success", "partial", "unknown", "failure"):
        memory.update(episode.id, outcome=outcome)
        corrected = memory.update(episode.id, avoid=f"Check the address ({outcome}).")
        assert corrected.content["result"] == "It went to the wrong address."
    assert "It went to the wrong address." in memory.recall(QUERY).as_prompt()


@pytest.mark.parametrize("model", ["verbatim", None])
def test_toggling_the_outcome_nests_nothing_and_brings_the_first_account_back(make, model):
    memory = make(model)
    episode = remember(memory)
    first_failure = memory.update(episode.id, outcome="failure")
    memory.update(episode.id, avoid="Ask first.")
    assert memory.update(episode.id, outcome="success").content == episode.content
    assert memory.update(episode.id, outcome="failure").content == first_failure.content


def test_confirming_the_outcome_makes_it_a_persons(make):
    memory = make()
    episode = remember(memory, conversation_id="c")
    memory.update(episode.id, outcome="success")
    (kept,) = memory.set_outcome("c", "failure")
    assert (kept.outcome, kept.outcome_source) == ("success", "person")


def test_an_edit_notes_its_fields_and_the_words_that_were_added(make):
    memory = make(ScriptedModel(written()))
    episode = remember(memory)
    memory.update(episode.id, episode.content | {"action": "I sent a replacement by courier."})
    edited = memory.update(episode.id, takeaway="Trace it first.", tags=["vip"])
    assert edited.edited_fields == ["action", "takeaway", "tags"]
    assert edited.written_in_review == ["by courier", "Trace it first"]
    assert memory.update(episode.id, takeaway="").written_in_review == ["by courier"]


def test_no_copy_stays_of_a_text_that_a_person_replaced(make):
    memory = make(ScriptedModel(written(result="The xylophone was accepted.")))
    episode = remember(memory)
    memory.update(episode.id, outcome="failure")
    assert "xylophone" not in memory.update(episode.id, {"result": "It broke."}).model_dump_json()


def test_a_schemas_own_takeaway_is_the_same_text(make):
    class Case(BaseModel):
        problem: str
        takeaway: str

    memory = make(ScriptedModel({"problem": "A parcel was late.", "takeaway": "Reship."}), schema=Case)
    episode = remember(memory)
    assert memory.update(episode.id, {"takeaway": "Trace it."}).takeaway == "Trace it."
    assert memory.update(episode.id, takeaway="Wait.").content["takeaway"] == "Wait."


@pytest.mark.parametrize("user", ["ann", "bob"])
def test_an_edited_action_or_result_of_a_verbatim_example_is_what_the_prompt_says(make, user):
    memory = make("verbatim")
    episode = remember(memory, REFUND, user="ann")
    memory.update(episode.id, {"action": "Trace the parcel before any refund."})
    block = memory.recall(QUERY, user=user).as_prompt()
    assert "Trace the parcel before any refund." in block
    assert "I have refunded it." not in block
    memory.update(episode.id, {"result": "It turned up next door."})
    assert "It turned up next door." in memory.recall(QUERY, user=user).as_prompt()


def test_steps_can_be_corrected_and_dropped(make, tmp_path):
    memory = make("verbatim")
    episode = remember(memory, REFUND)
    assert "I have refunded it." in memory.recall(QUERY).as_prompt()

    call = episode.steps[0].model_copy(update={"arguments": {"amount": 50, "to": "ann@example.com"}})
    edited = memory.update(episode.id, steps=[call])
    assert edited.content["action"] == "Called refund."
    assert not on_disk(tmp_path, "ann@example.com")
    block = memory.recall(QUERY).as_prompt()
    assert "amount=50," in block
    assert "I have refunded it." not in block


@pytest.mark.parametrize("step", ["text", {"message": 2}, {"message": 2, "kind": "reply", "text": " "}])
def test_a_malformed_step_is_refused_by_its_number(make, step):
    memory = make("verbatim")
    episode = remember(memory)
    with pytest.raises(InputError, match=r"Step 2|steps\.1"):
        memory.update(episode.id, steps=[*episode.steps, step])


def test_restoring_gives_back_the_flag_and_the_ratings(inventive):
    episode = inventive.feedback(remember(inventive).id, True)
    inventive.update(episode.id, state="retired")
    assert inventive.update(episode.id, state="active") == episode
    assert episode.rating > 0
    assert not inventive.recall(QUERY)


def test_text_that_is_invented_while_an_episode_is_retired_comes_back_flagged(make, inventive):
    episode = make().update(remember(make()).id, state="retired")
    inventive.reprocess(force=True)
    assert "999" in inventive.update(episode.id, state="active").state_reason


def test_taking_back_an_approval_gives_back_the_flag(inventive):
    episode = remember(inventive)
    approved = inventive.update(episode.id, approved=True)
    inventive.update(episode.id, state="retired")
    assert inventive.update(episode.id, state="active") == approved
    assert inventive.update(episode.id, approved=False) == episode


def test_ratings_that_a_person_overruled_stay_and_do_not_retire_it_again(memory):
    episode = remember(memory)
    for _ in range(5):
        retired = memory.feedback(episode.id, False)
    assert memory.update(episode.id, state="active").rating == retired.rating
    states = [memory.feedback(episode.id, False).state for _ in range(5)]
    assert states == ["active"] * 4 + ["retired"]


def test_a_flags_reason_follows_the_edits(inventive):
    episode = remember(inventive)
    assert "999" in inventive.update(episode.id, {"action": "I reshipped it."}).state_reason
    assert "4321" in inventive.update(episode.id, {"result": "I refunded 20 to card 4321."}).state_reason
    assert "waits for approval" in inventive.update(episode.id, {"result": "I refunded 20."}).state_reason


@pytest.mark.parametrize("sharing", ["depersonalised", "strict"])
def test_a_persons_verdict_of_failure_warns_other_users(make, sharing):
    memory = make("verbatim")
    memory.sharing = sharing
    episode = memory.update(remember(memory, user="ann").id, outcome="failure")
    assert sharing == "strict" or episode.avoid in memory.recall(QUERY, user="bob").as_prompt()
    memory.update(episode.id, avoid="Ask Zanzibar Freight first.")
    assert "Ask Zanzibar Freight first." in memory.recall(QUERY, user="bob").as_prompt()


def test_the_command_line_edits_takeaway_and_steps_and_says_what_it_masked(make, episodes, tmp_path):
    episode = remember(make("verbatim"), REFUND)

    def run(*arguments):
        return episodes(*arguments, "--db", tmp_path / "db")

    changes = ("--step", '1=refund({"amount": 50})', "--drop-step", 2, "--takeaway", "Mail a@example.com.")
    assert "masked, as [EMAIL_1]" in run("edit", episode.id, *changes).err
    shown = " ".join(run("show", episode.id).out.split())
    assert "recalled as an example takeaway Mail [EMAIL_1]." in shown
    assert 'steps 1. [2] refund({"amount": 50}) evidence' in shown
    assert "has 1 step" in run("edit", episode.id, "--drop-step", 2).err
    assert "Step 1 is a call" in run("edit", episode.id, "--step", "1=refund it").err
    run("retire", episode.id)
    assert "it is retired and stays out of recall" in run("approve", episode.id).out


BAD_ADVICE = chat("My parcel is late.", "Just order it a second time.", "Great, thank you.")
CAME_BACK = chat("", "You are welcome.", "That did not work, it is still missing.")[1:]


def reworded(episode, text):
    return [episode.steps[0].model_copy(update={"text": text})] if text else []


@pytest.mark.parametrize("correction", ["Let me trace it first.", None])
@pytest.mark.parametrize("failure_first", [False, True])
@pytest.mark.parametrize("model", ["verbatim", None])
def test_a_step_that_a_person_removed_is_never_quoted_again(make, model, failure_first, correction):
    memory = make(model)
    episode = remember(memory, BAD_ADVICE, user="ann")
    changes = [{"steps": reworded(episode, correction)}, {"outcome": "failure"}]
    for change in changes[::-1] if failure_first else changes:
        memory.update(episode.id, **change)
    for outcome in ("failure", "success"):
        assert "a second time" not in memory.update(episode.id, outcome=outcome).model_dump_json()
        block = memory.recall(QUERY, user="bob").as_prompt()
        assert "a second time" not in block
        assert not correction or correction in block


def test_a_removed_step_stays_out_however_far_the_conversation_goes_on(make):
    memory = make("verbatim")
    episode = remember(memory, BAD_ADVICE, conversation_id="c")
    memory.update(episode.id, steps=reworded(episode, "Let me trace it first."))
    more = chat("", "Anything else?", "Change my address.", "It is changed.", "Great, thank you.")[1:]
    episodes = memory.extract(BAD_ADVICE + more, conversation_id="c").episodes
    assert any("It is changed." in one.content["action"] for one in episodes)
    assert not any("a second time" in one.model_dump_json() for one in episodes)


@pytest.mark.parametrize(
    "decision",
    [{"tags": ["parcel"]}, {"metadata": {"tier": 2}}, {"takeaway": "Trace it."}, {"approved": True}],
)
def test_a_decision_does_not_keep_a_success_once_the_customer_says_that_it_failed(make, decision):
    memory = make("verbatim")
    episode = memory.update(remember(memory, conversation_id="c").id, **decision)
    assert episode.outcome == "success"
    after = remember(memory, PARCEL + CAME_BACK, conversation_id="c")
    assert (after.id, after.outcome) == (episode.id, "failure")
    assert after.model_dump(include=set(decision)) == decision
    assert memory.recall(QUERY).episodes == []


def test_a_verdict_holds_when_the_conversation_goes_on(make):
    memory = make("verbatim")
    memory.update(remember(memory, conversation_id="c").id, outcome="success")
    assert remember(memory, PARCEL + CAME_BACK, conversation_id="c").outcome == "success"


def test_an_edited_warning_does_not_become_an_example_when_the_case_is_put_right(make):
    memory = make("verbatim")
    failed = PARCEL + CAME_BACK
    warning = memory.update(remember(memory, failed, conversation_id="c").id, avoid="Trace it first.")
    mended = chat("", "I have found it next door.", "Great, thank you.")[1:]
    episodes = memory.extract(failed + mended, conversation_id="c").episodes
    assert warning in episodes
    assert sorted(one.purpose for one in episodes) == ["example", "warning"]


def test_a_tag_does_not_keep_a_better_model_from_writing_the_episode(make):
    memory = make("verbatim")
    episode = memory.update(remember(memory).id, tags=["late", " late", "vip", ""])
    make(ScriptedModel(written())).reprocess()
    assert (memory.get(episode.id).content, memory.get(episode.id).tags) == (written(), ["late", "vip"])


def test_a_deleted_episode_stays_out_and_a_later_case_is_still_learnt(make):
    later = written(observation="An address had changed.", first_message=4, last_message=6)
    first = written(first_message=1, last_message=3)
    memory = make(ScriptedModel(first, [first, later]))
    memory.delete(remember(memory, conversation_id="c").id)
    more = chat("Please change my address.", "It is changed.", "Thanks.")
    memory.submit(more, conversation_id="c", append=True)
    memory.drain()
    memory.reprocess(force=True)
    assert [episode.situation for episode in memory.list()] == ["An address had changed."]


def test_two_editors_of_steps_never_overwrite_each_other(make):
    memory = make("verbatim")
    seen = remember(memory, REFUND)
    call, reply = keyed_steps(seen.steps)
    now = memory.update(seen.id, steps=corrected_steps(seen.steps, {call: ""}), based_on=seen)

    with pytest.raises(ConflictError, match="steps"):
        memory.update(seen.id, steps=corrected_steps(seen.steps, {reply: "Traced."}), based_on=seen)
    with pytest.raises(ConflictError):
        corrected_steps(now.steps, {call: 'refund({"amount": 5})'})
    merged = memory.update(seen.id, steps=corrected_steps(now.steps, {reply: "Traced."}), based_on=now)
    assert [(step.text, step.edited) for step in merged.steps] == [("Traced.", True)]


@pytest.mark.parametrize("change", [{"approved": True}, {"outcome": "failure"}, {"takeaway": "Wait."}])
def test_nobody_decides_about_text_that_they_have_not_seen(make, change):
    memory = make()
    seen = remember(memory)
    memory.feedback(seen.id, True)
    traced = memory.update(seen.id, {"action": "I traced it."}, based_on=seen)
    assert memory.update(seen.id, {"action": "I traced it."}, based_on=seen) == traced
    with pytest.raises(ConflictError, match="action"):
        memory.update(seen.id, **change, based_on=seen)
    assert memory.get(seen.id) == traced


def test_a_wrong_argument_is_named_and_changes_nothing(make):
    memory = make()
    episode = remember(memory)
    wrong = {"content": "text", "outcome": "", "state": "gone", "tags": "vip", "metadata": [1], "avoid": 5}
    for name, value in wrong.items():
        with pytest.raises(InputError, match=name):
            memory.update(episode.id, **{name: value})
    assert memory.get(episode.id) == episode


def test_a_long_edited_takeaway_and_a_corrected_call_reach_others_whole(make):
    memory = make("verbatim")
    lookups = [message for n in range(20) for message in tool_use("look_up", "ok", str(n), page=n)]
    episode = remember(memory, [REFUND[0], *lookups, *REFUND[1:]], user="ann")
    takeaway = f"When a parcel is late, {'trace it with the carrier and ' * 30}only then refund it."
    steps = list(episode.steps)
    steps[len(steps) // 2] = steps[0].model_copy(update={"arguments": {"depot": "north"}})
    memory.update(episode.id, takeaway=takeaway, steps=steps)
    block = memory.recall(QUERY, user="bob").as_prompt()
    assert takeaway in block
    assert "north" in block


def test_a_second_undo_does_not_clear_a_flag(inventive, episodes, tmp_path):
    flagged = remember(inventive)
    episodes("retire", flagged.id, "--reason", "A slip", "--db", tmp_path / "db")
    assert inventive.get(flagged.id).state_reason == "A slip"
    for _ in range(2):
        episodes("restore", flagged.id, "--db", tmp_path / "db")
        assert inventive.get(flagged.id) == flagged


def test_outcomes_are_observed_and_only_feedback_rates_or_retires(make):
    memory = make("verbatim")
    episode = remember(memory)
    for number in range(6):
        assert memory.recall(QUERY, conversation_id=f"c{number}").episodes
        memory.extract(PASSWORD, conversation_id=f"c{number}", outcome="failure")
    shown = memory.get(episode.id)
    assert (shown.state, shown.rating, shown.usefulness) == ("active", 0, -0.75)
    rated = memory.feedback(episode.id, False)
    assert (rated.state, rated.rating) == ("active", pytest.approx(-1 / 3))


def test_a_case_after_a_deleted_one_is_learnt_though_code_cannot_tell_them_apart(make):
    memory = make("verbatim")
    memory.delete(remember(memory, chat("When do you open?", "At nine."), conversation_id="c").id)
    memory.submit(
        chat("My router drops the wifi.", "Turn band steering off."), conversation_id="c", append=True
    )
    memory.drain()
    assert [episode.user_turns for episode in memory.list()] == [["My router drops the wifi."]]
