"""The model's answer: the schema that we ask for, and the checks on what comes back."""

from dataclasses import dataclass, field
from typing import Any, get_args

from pydantic import BaseModel

from extractor.errors import InputError
from extractor.extraction.schema import Schema
from extractor.llm.answers import list_answer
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


@dataclass
class Draft:
    """An episode before code has attached its facts."""

    first: int
    last: int
    content: dict[str, Any]
    outcome: Outcome | None = None
    avoid: str | None = None
    evidence: list[int] = field(default_factory=list)
    flaw: str | None = None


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


def read_draft(item: object, schema: Schema, first: int, last: int) -> Draft:
    """Message numbers are pulled into the window; anything else that is wrong raises InputError."""
    if not isinstance(item, dict):
        raise InputError("an episode was not an object")
    required = schema.definition.get("required", ())
    given = {
        name: item[name]
        for name in schema.fields
        if item.get(name) is not None or (name in item and name in required)
    }
    content = schema.validate(given)
    empty = [name for name, value in content.items() if isinstance(value, str) and not value.strip()]
    if blank := [name for name in empty if name in required and name != "avoid"]:
        raise InputError(f"{', '.join(blank)} was empty")
    if not any(content.values()):
        raise InputError("every field was empty")
    if item.get("outcome") not in get_args(Outcome):
        raise InputError(f"outcome was not one of {', '.join(get_args(Outcome))}")
    start = min(max(_number(item.get("first_message"), first), first), last)
    end = min(max(_number(item.get("last_message"), last), start), last)
    cited = item.get("evidence")
    avoid = item.get("avoid")
    return Draft(
        start,
        end,
        content,
        item["outcome"],
        avoid.strip() or None if isinstance(avoid, str) else None,
        [number for number in cited if isinstance(number, int)] if isinstance(cited, list) else [],
    )


def without_repeats(drafts: list[Draft]) -> list[Draft]:
    """Two requests may share their messages, but then they are not described alike."""
    kept: list[Draft] = []
    for draft in sorted(drafts, key=lambda d: d.first):
        twin = next((k for k in kept if draft.first <= k.last and _alike(k, draft)), None)
        if twin:
            twin.last = max(twin.last, draft.last)
        else:
            kept.append(draft)
    return kept


def _alike(one: Draft, other: Draft) -> bool:
    a, b = (set(str(list(draft.content.values())).lower().split()) for draft in (one, other))
    return len(a & b) >= 0.8 * len(a | b)


def _number(value: object, default: int) -> int:
    return int(value) if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()) else default


def _without_titles(definition: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in definition.items() if key != "title"}
