"""An outcome that is supplied, or that a person gives, against the account that was written."""

import pytest

from extractor import NotFoundError
from extractor.pipeline.judge import needs_rewriting, with_outcome
from extractor.records import StoredEpisode
from extractor.storage.migrations.versions.v0009_release_three import upgraded_episode
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, REFUSED, written


def test_a_supplied_outcome_wins_and_the_model_is_told(make):
    model = ScriptedModel(written())
    memory = make(model)
    (episode,) = memory.extract(REFUSED, outcome="success").episodes
    assert (episode.outcome, episode.outcome_source) == ("success", "supplied")
    assert "known to be success" in model.requests[0][-1].text


def test_an_outcome_set_later_turns_an_example_into_a_warning_and_back(memory):
    (first,) = memory.extract(PARCEL, conversation_id="c1").episodes

    memory.set_outcome("c1", "failure", reason="The ticket was reopened by kim@example.com")
    found = memory.recall("my parcel is late")
    assert not found.episodes
    assert "reopened by [EMAIL_1]" in found.warnings[0].avoid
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


def test_a_contradicted_account_is_written_again_once(make):
    truth = written(outcome="failure", result="It went to the old address.", avoid="Check the address first.")
    model = ScriptedModel(written(takeaway="Resend at once."), truth)
    memory = make(model)
    memory.extract(PARCEL, conversation_id="c1")

    (meanwhile,) = memory.set_outcome("c1", "failure", reason="It never came")
    assert meanwhile.is_contradicted
    assert meanwhile.takeaway is None
    assert needs_rewriting(meanwhile)

    memory.drain()
    (episode,) = memory.list()
    assert "known to be failure: It never came" in model.requests[1][-1].text
    assert episode.avoid == truth["avoid"]
    assert episode.content["result"] == truth["result"]
    assert episode.unaided_outcome == "success"
    assert not episode.is_contradicted


def test_a_model_that_still_disagrees_is_not_asked_again(make):
    (episode,) = make(ScriptedModel(written())).extract(PARCEL, outcome="failure").episodes
    assert episode.is_contradicted
    assert episode.unaided_outcome is None
    assert not needs_rewriting(episode)


def test_a_sound_refusal_reported_as_a_success_keeps_its_account(make):
    answer = written(outcome="failure", conduct="sound", result="I refused, as sale items are final.")
    memory = make(ScriptedModel(answer))
    memory.extract(REFUSED, conversation_id="c1")

    (episode,) = memory.set_outcome("c1", "success")
    assert episode.content["result"] == answer["result"]
    assert not needs_rewriting(episode)


@pytest.mark.parametrize("model", ["verbatim", ScriptedModel(written(takeaway="Resend at once."))])
def test_toggling_an_outcome_nests_nothing_and_loses_nothing(make, model):
    (first,) = make(model).extract(PARCEL).episodes
    once = with_outcome(first, "failure", "person", None)
    episode = first
    for outcome in ("failure", "partial", "unknown", "success", "partial", "failure"):
        episode = with_outcome(episode, outcome, "person", None)
    assert episode == once

    restored = with_outcome(episode, "success", "person", None)
    assert restored.content == first.content
    assert restored.takeaway == first.takeaway
    assert restored.avoid is None


@pytest.mark.parametrize("edited_fields", [["result", "avoid"], []], ids=["now", "from 0.1"])
def test_no_outcome_changes_what_a_person_wrote(memory, edited_fields):
    (episode,) = memory.extract(PARCEL).episodes
    edits = {"content": written(result="It came back."), "avoid": "Check the address."}
    edited = episode.model_dump() | edits | {"edited": True, "edited_fields": edited_fields}
    episode = StoredEpisode.model_validate(upgraded_episode(edited))
    for outcome in ("failure", "success", "partial"):
        episode = with_outcome(episode, outcome, "supplied", None)
        assert episode.content == edits["content"]
        assert episode.avoid == edits["avoid"]
        assert not needs_rewriting(episode)
