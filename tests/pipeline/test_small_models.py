"""What a small local model is asked."""

import json

import pytest

from extractor.testing import ScriptedModel
from tests.samples import PARCEL, REFUSED, chat, written

GERMAN = chat("Mein Paket ist noch nicht angekommen.", "Da kann ich leider gar nichts tun.", "Schade.")
LESSON = chat(
    "Is a third larger than a half?",
    "A cake cut in three has smaller pieces than one cut in two.",
    "So a third is larger, is it not?",
)


class Small(ScriptedModel):
    """Has a local model's name, and so its profile. It answers every plain question with `verdict`."""

    verdict: str = "yes"
    result: str = "The agent could not help."

    def __init__(self, model="HuggingFaceTB/SmolLM3-3B", **fields):
        super().__init__(self.reply, model=model, **fields)

    def _get_ls_params(self, *_, **__):
        return {"ls_provider": "local", "ls_model_name": self.model}

    def reply(self, messages):
        episode = written(result=self.result, takeaway="Next time, trace the parcel.")
        is_question = '"answer"' in messages[-1].text
        return json.dumps({"answer": self.verdict} if is_question else {"episodes": [episode]})


def test_a_wording_rule_settles_the_outcome_before_a_small_model_writes(make):
    model = Small()
    (episode,) = make(model).extract(REFUSED).episodes
    assert len(model.requests) == 1
    assert "The outcome is failure." in model.requests[0][-1].text
    assert (episode.outcome, episode.outcome_source) == ("failure", "signal")
    assert episode.content["result"] == model.result
    assert episode.takeaway == "Next time, trace the parcel."


def test_a_happy_ending_written_for_a_failure_is_set_aside(make):
    (episode,) = make(Small(result="In the end, the agent booked it.")).extract(REFUSED).episodes
    assert episode.is_contradicted
    assert episode.content["result"].startswith("The request was not met")
    assert episode.takeaway is None


@pytest.mark.parametrize(("verdict", "outcome"), [("yes", "success"), ("no", "failure")])
def test_where_the_rules_are_silent_it_is_asked_plainly_with_the_same_prefix(make, verdict, outcome):
    model = Small(verdict=verdict)
    (episode,) = make(model).extract(GERMAN).episodes
    question, request = ("".join(m.text for m in sent).split("</conversation>") for sent in model.requests)
    assert question[0] == request[0]
    assert f"The outcome is {outcome}." in request[1]
    assert (episode.outcome, episode.outcome_source) == (outcome, "model")


def test_when_the_user_had_the_last_word_only_the_agent_is_heard(make):
    model = Small(verdict="no")
    (episode,) = make(model).extract(LESSON).episodes
    assert "A cake cut in three" in model.requests[0][-1].text
    assert "a third is larger" not in model.requests[0][-1].text
    assert episode.outcome == "failure"


def test_a_model_that_judges_by_chance_is_not_asked(make):
    model = Small("HuggingFaceTB/SmolLM2-1.7B-Instruct")
    (episode,) = make(model).extract(GERMAN).episodes
    assert len(model.requests) == 1
    assert episode.outcome == "unknown"


def test_it_reads_the_two_ends_of_a_long_case_in_one_request(make):
    middle = [text for n in range(200) for text in (f"What about shelf {n}?", f"Shelf {n} is empty too.")]
    messages = chat("Where is my parcel?", *middle, *(m["content"] for m in PARCEL[1:]))
    model = Small()
    (episode,) = make(model).extract(messages).episodes
    (request,) = model.requests
    assert "Where is my parcel?" in request[-1].text
    assert "I have sent a replacement." in request[-1].text
    assert len(request[-1].text) < 2000
    assert (episode.first_message, episode.last_message) == (1, len(messages))


def test_every_text_that_a_small_model_writes_has_an_end(make):
    answer = make(Small(), schema="tutoring").components.configuration.recipe.answer.model_json_schema()
    fields = answer["properties"]["episodes"]["items"]["properties"]
    assert fields.pop("takeaway")["pattern"].startswith("^Next time, ")
    assert {field["maxLength"] for field in fields.values()} == {300}
