"""What is written again, and what is left alone, when a conversation comes back."""

import re

import pytest

from extractor.pipeline.extract import recipe
from extractor.testing import ScriptedModel
from tests.samples import PARCEL, chat, written


def one_for_each_request(request):
    if "preferences" in request[0].text:
        said = re.findall(r"^\[(\d+)\] user: Rename (\w+)", request[-1].text, re.M)
        fields = {"context": "renaming", "value": "short names", "stated": True}
        return {"preferences": [fields | {"subject": name, "message": int(n)} for n, name in said]}
    asked = re.findall(r"^\[(\d+)\] user: (.*)", request[-1].text, re.M)
    return [written(observation=text, first_message=int(n), last_message=int(n) + 1) for n, text in asked]


def thread(*names):
    return chat(*(text for name in names for text in (f"Rename {name}.", "I have renamed it.")))


def last_sent(model):
    return re.findall(r"user: Rename (\w+)", model.requests[-1][-1].text)


def test_one_more_turn_sends_only_the_last_case_and_the_new_one(make):
    model = ScriptedModel(one_for_each_request)
    memory = make(model)
    before = memory.extract(thread("ash", "birch", "cedar"), conversation_id="c").episodes
    after = memory.extract(thread("ash", "birch", "cedar", "date"), conversation_id="c").episodes

    assert last_sent(model) == ["cedar", "date"]
    assert after[:2] == before[:2]
    assert after[2].id == before[2].id
    assert [episode.first_message for episode in after] == [1, 3, 5, 7]


def test_a_finished_case_is_sent_again_once_its_messages_change(make):
    model = ScriptedModel(one_for_each_request)
    memory = make(model)
    memory.extract(thread("ash", "birch", "cedar"), conversation_id="c")
    memory.submit(thread("ash", "beech", "cedar", "date"), conversation_id="c")
    memory.drain()
    assert last_sent(model) == ["beech", "cedar", "date"]
    assert "Rename birch." not in [episode.situation for episode in memory.list()]


def test_an_outcome_that_comes_with_a_new_turn_reaches_the_finished_cases(make):
    memory = make(ScriptedModel(one_for_each_request))
    memory.extract(thread("ash", "birch"), conversation_id="c")
    report = memory.extract(thread("ash", "birch", "cedar"), conversation_id="c", outcome="success")
    assert [episode.outcome_source for episode in report.episodes] == ["supplied"] * 3


def test_the_preferences_of_finished_cases_stay_without_being_read_again(make):
    model = ScriptedModel(one_for_each_request)
    memory = make(model, preferences=True)
    memory.extract(thread("ash", "birch"), conversation_id="c", user="u1")
    memory.extract(thread("ash", "birch", "cedar"), conversation_id="c", user="u1")
    assert last_sent(model) == ["birch", "cedar"]
    assert {preference.subject for preference in memory.preferences.list("u1")} == {"ash", "birch", "cedar"}


def test_a_reworded_prompt_alone_extracts_nothing_again(make, monkeypatch):
    make().extract(PARCEL)
    monkeypatch.setattr(recipe, "prompt", lambda name, **_: "Write an episode.")
    assert make().extract(PARCEL).status == "unchanged"
    assert make(instructions="Name the carrier.").extract(PARCEL).status == "stored"


@pytest.fixture
def by_a_model(make):
    """The episode that a capable model wrote for the conversation c."""
    return make(ScriptedModel(written())).extract(PARCEL, conversation_id="c").episodes[0]


def test_verbatim_leaves_a_models_episode_alone_until_it_is_asked(make, by_a_model):
    memory = make("verbatim")
    assert memory.extract(PARCEL, conversation_id="c").status == "unchanged"
    assert memory.list() == [by_a_model]

    memory.reprocess()
    assert [episode.model for episode in memory.list()] == ["verbatim"]


def test_a_verbatim_worker_does_not_rewrite_a_models_episode_after_an_outcome(make, by_a_model):
    memory = make("verbatim")
    memory.set_outcome("c", "failure")
    memory.drain()
    (episode,) = memory.list()
    assert (episode.model, episode.outcome) == (by_a_model.model, "failure")
    assert memory.status().pending == 0


def test_a_weaker_writer_adds_the_new_turns_and_a_stronger_one_replaces_those(make, by_a_model):
    longer = [*PARCEL, *chat("Please cancel my newsletter too.", "I have cancelled it.")]
    kept, added = make("verbatim").extract(longer, conversation_id="c").episodes
    assert kept == by_a_model
    assert (added.model, added.first_message, added.last_message) == ("verbatim", 4, 5)

    episodes = make(ScriptedModel(written())).extract(longer, conversation_id="c").episodes
    assert [episode.model for episode in episodes] == [by_a_model.model]
