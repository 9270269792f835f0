"""The shape of the answer that the model is asked for."""

from typing import Any, get_args

from pydantic import BaseModel

from extractor.llm.answers import list_answer
from extractor.pipeline.extract.schema import Schema
from extractor.records import Outcome
from extractor.records.episode import Conduct

_TEXT = {"type": "string"}
_LONGEST_TEXT = 300
_NUMBER = {"type": "integer"}
# A small model keeps the two speakers apart when each sentence is made to begin like this.
_OPENINGS = {
    "observation": "The user ",
    "thoughts": "I needed ",
    "action": "The agent ",
    "result": "In the end, the agent ",
}
# The rest of one sentence: a full stop may stand inside a word or number, or after a title such as "Dr".
_REST = r'([^".\\\x00-\x1f]|\.[A-Za-z0-9]| [A-Z][a-z]{0,2}\. )+\.'


def full_answer(schema: Schema) -> type[BaseModel]:
    """The answer of a capable model. It writes the account first, then its judgements, then the advice."""
    fields = _own_fields(schema)
    advice = {name: fields.pop(name, _TEXT) for name in ("avoid", "takeaway")}
    properties = {
        "first_message": _NUMBER,
        "last_message": _NUMBER,
        **fields,
        "outcome": {"type": "string", "enum": list(get_args(Outcome))},
        schema.conduct_field: {"type": "string", "enum": list(get_args(Conduct))},
        **advice,
        "evidence": {"type": "array", "items": _NUMBER},
    }
    return _answer(schema, properties)


def brief_answer(schema: Schema) -> type[BaseModel]:
    """The answer of a small model: one episode, in prose only.

    A small model miscounts messages, invents second episodes, and judges badly while it writes.
    """
    properties = {name: _bounded(field) for name, field in _own_fields(schema).items()}
    if schema.is_default:
        properties = {name: _sentence(opening) for name, opening in _OPENINGS.items()}
    properties.setdefault("takeaway", _sentence("Next time, "))
    return _answer(schema, properties, minItems=1, maxItems=1)


def _sentence(opening: str) -> dict[str, Any]:
    return _TEXT | {"pattern": f"^{opening}{_REST}$"}


def _bounded(field: dict[str, Any]) -> dict[str, Any]:
    """Without a limit, a small model may repeat itself until its output runs out."""
    return {"maxLength": _LONGEST_TEXT} | field if field.get("type") == "string" else field


def _answer(schema: Schema, properties: dict[str, Any], **limits: int) -> type[BaseModel]:
    optional = schema.fields.keys() - set(schema.definition.get("required", ()))
    required = [name for name in properties if name not in optional]
    episode = {"type": "object", "properties": properties, "required": required}
    return list_answer("episodes", {"type": "array", "items": episode, **limits}, source=schema.definition)


def _own_fields(schema: Schema) -> dict[str, Any]:
    return {
        name: {key: value for key, value in definition.items() if key != "title"}
        for name, definition in schema.fields.items()
    }
