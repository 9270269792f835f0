"""An episode's schema: presets, classes and files."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from extractor import SetupError
from extractor.pipeline.judge import with_outcome
from extractor.testing import ScriptedModel
from tests.provider import MODEL
from tests.samples import PARCEL, PASSWORD


class Item(BaseModel):
    name: str
    count: int = 1


class Order(BaseModel):
    problem: str
    urgency: Literal["low", "high"]
    items: list[Item]
    avoid: str | None = None


@pytest.mark.parametrize(
    ("schema", "field"),
    [("support", "category"), ("tutoring", "misconception"), ("coding", "files"), (Order, "items")],
)
def test_presets_and_nested_models_are_sent_as_strict_schemas(make, groq, schema, field):
    (episode,) = make(MODEL, schema=schema).extract(PARCEL).episodes
    form = groq.requests[0]["response_format"]["json_schema"]
    item = form["schema"]["properties"]["episodes"]["items"]

    assert episode.content[field]
    assert episode.state == "active"
    assert form["strict"]
    assert item["required"] == list(item["properties"])
    assert item["additionalProperties"] is False


def test_a_schema_with_free_keys_uses_tool_calling(make, groq):
    class Notes(BaseModel):
        summary: str
        extras: dict[str, str]

    assert make(MODEL, schema=Notes).extract(PARCEL).status == "stored"
    assert "response_format" not in groq.requests[0]
    assert groq.requests[0]["tool_choice"] == "required"


def test_a_schema_file_is_used_and_remembered(make, tmp_path):
    definition = {"type": "object", "properties": {"gist": {"type": "string"}}, "required": ["gist"]}
    (tmp_path / "gist.json").write_text(json.dumps(definition))
    make(ScriptedModel({"gist": "A late parcel."}), schema=tmp_path / "gist.json").extract(PARCEL)

    later = make(ScriptedModel({"gist": 7}), schema=None)
    assert "gist" in later.extract(PASSWORD).reason
    assert later.recall("my parcel is late").episodes[0].content == {"gist": "A late parcel."}


def test_a_reserved_field_and_an_unknown_preset_are_refused(make):
    class Clash(BaseModel):
        outcome: str

    for schema, cause in ((Clash, "uses outcome"), ("suport", "not a preset")):
        with pytest.raises(SetupError, match=cause):
            make(schema=schema)


def test_a_schemas_own_takeaway_merges_with_ours_and_its_conduct_stays_its_own(make):
    class Review(BaseModel):
        observation: str
        takeaway: str
        conduct: int

    answer = {"observation": "A parcel was late.", "takeaway": "Resend at once.", "conduct": 5}
    memory = make(ScriptedModel(answer | {"agent_conduct": "mistaken"}), schema=Review)
    (episode,) = memory.extract(PARCEL).episodes
    assert episode.content == answer
    assert episode.takeaway == "Resend at once."
    assert episode.conduct == "mistaken"

    # As the first release stored it, with the takeaway only among the schema's fields.
    released = episode.model_copy(update={"takeaway": None})
    assert with_outcome(released, "success", "supplied", None).content == answer


def test_a_schemas_own_personal_field_is_not_taken_for_the_list_of_phrases(make):
    class Expense(BaseModel):
        observation: str
        personal: bool

    answer = {
        "observation": "A parcel for Tamsin was late.",
        "personal": True,
        "personal_phrases": ["Tamsin"],
    }
    memory = make(ScriptedModel(answer), schema=Expense)
    memory.extract(PARCEL, user="u1")
    (copy,) = memory.components.sharer.show("u2", memory.list()).episodes
    assert copy.content == {"observation": "A parcel for [name] was late.", "personal": True}
