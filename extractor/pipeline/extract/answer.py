"""The shape of the answer that the model is asked for."""

from typing import Any, get_args

from pydantic import BaseModel

from extractor.llm.answers import list_answer
from extractor.pipeline.extract.schema import Schema
from extractor.records import Outcome

_CITATIONS = ("first_message", "last_message", "evidence")
# Made to begin so, a small model keeps the two speakers apart.
_OPENINGS = {
    "observation": "The user ",
    "thoughts": "I needed ",
    "action": "The agent ",
    "result": "In the end, the agent ",
}
_REST = r'[^"\\\x00-\x1f]+'


def answer_model(schema: Schema, is_small: bool) -> type[BaseModel]:
    fields = {name: _without_titles(definition) for name, definition in schema.fields.items()}
    avoid = fields.pop("avoid", {"type": "string"})
    properties = {
        "first_message": {"type": "integer"},
        "last_message": {"type": "integer"},
        **fields,
        "outcome": {"type": "string", "enum": list(get_args(Outcome))},
        "avoid": avoid,
        "evidence": {"type": "array", "items": {"type": "integer"}},
    }
    if is_small:
        # A small model miscounts messages and invents second episodes, so code finds the cases for it.
        properties = {name: field for name, field in properties.items() if name not in _CITATIONS}
        if schema.fields.keys() == _OPENINGS.keys():
            for name, opening in _OPENINGS.items():
                properties[name] = {"type": "string", "pattern": f"^{opening}{_REST}$"}
            properties["avoid"] = {"type": "string", "pattern": f"^(Next time, the agent should {_REST})?$"}
    optional = fields.keys() - set(schema.definition.get("required", ()))
    required = [name for name in properties if name not in optional]
    episodes = {
        "type": "array",
        "items": {"type": "object", "properties": properties, "required": required},
        **({"minItems": 1, "maxItems": 1} if is_small else {}),
    }
    return list_answer("episodes", episodes, schema.definition.get("$defs"))


def _without_titles(definition: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in definition.items() if key != "title"}
