"""JSON Schemas of answers: the type that LangMem is given, and the subset that providers decode strictly."""

import json
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, create_model

from extractor.errors import SetupError

Node = dict[str, Any]

_KEPT = frozenset(
    "type enum description properties required items anyOf pattern minLength maxLength "
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minItems maxItems".split()
)
_KEPT_FORMATS = frozenset("date-time date time duration email hostname ipv4 ipv6 uuid".split())
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_NULL = {"type": "null"}


class _NotStrictError(Exception):
    """Strict decoding cannot express it: free keys, a tuple, recursion, or a choice of objects."""


def list_answer(name: str, array: Node, *, source: Node | None = None) -> type[BaseModel]:
    """The model is shown `array`, but LangMem accepts anything: one bad item must not lose the others.

    `source` is the schema that the references in `array` point into.
    """
    schema = {"type": "object", "properties": {name: inlined(array, source)}, "required": [name]}

    class Answer(BaseModel):
        @classmethod
        def model_json_schema(cls, *args: Any, **kwargs: Any) -> Node:
            return schema

    fields: dict[str, Any] = {name: (Any, None)}
    return create_model(name.capitalize(), __base__=Answer, __doc__=f"Record the {name}.", **fields)


def inlined(schema: Node, source: Node | None = None) -> Node:
    """The schema with its references written out, as several providers need. Recursion is cut off."""
    from langchain_core.utils.json_schema import dereference_refs

    try:
        return dereference_refs(_without(schema, "$defs"), full_schema=source or schema)
    except (KeyError, ValueError, TypeError) as error:
        raise SetupError(f"A $ref of the schema points outside it ({error}). Copy that part in.") from None


def strict_schema(schema: Node) -> Node | None:
    """An inlined schema with every property required and no others allowed, or None if it cannot be so."""
    try:
        return _strict(schema)
    except _NotStrictError:
        return None


def as_declared(value: Any, node: Any) -> Any:
    """The answer as the original schema describes it. An optional field that is null is left out."""
    node = _branch_for(value, node)
    if isinstance(value, str) and node.get("type") in ("array", "object"):
        # Some models write a tool's nested argument as JSON text.
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, list):
        return [as_declared(item, node.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    fields = node.get("properties", {})
    optional = fields.keys() - set(node.get("required", ()))
    return {
        name: as_declared(item, fields.get(name))
        for name, item in value.items()
        if item is not None or name not in optional
    }


def _branch_for(value: Any, node: Any) -> Node:
    """The part of `node` that describes `value`, past any choice."""
    if not isinstance(node, dict):
        return {}
    wanted = "object" if isinstance(value, dict) else "array" if isinstance(value, list) else None
    for choice in node.get("anyOf") or node.get("oneOf") or node.get("allOf") or ():
        if wanted and (branch := _branch_for(value, choice)).get("type") == wanted:
            return branch
    return node


def _strict(node: Any) -> Node:
    if not isinstance(node, dict) or "allOf" in node or "prefixItems" in node:
        raise _NotStrictError
    result = _supported(_with_one_type(node))
    if "anyOf" in result:
        return _choice([_strict(branch) for branch in result["anyOf"]], result)
    if "type" not in result:
        raise _NotStrictError
    if result["type"] == "array":
        result["items"] = _strict(result.get("items"))
    if result["type"] == "object":
        if not result.get("properties"):
            raise _NotStrictError
        required = result.get("required", ())
        fields = {name: _strict(field) for name, field in result["properties"].items()}
        result["properties"] = {
            name: field if name in required else _or_null(field) for name, field in fields.items()
        }
        result |= {"required": list(fields), "additionalProperties": False}
    return result


def _with_one_type(node: Node) -> Node:
    """Spell every kind of choice as `anyOf`, and give a list of values its type."""
    if "oneOf" in node:
        node = _without(node, "oneOf") | {"anyOf": node["oneOf"]}
    if "const" in node:
        node = _without(node, "const") | {"enum": [node["const"]]}
    if "anyOf" in node:
        if "properties" in node:
            raise _NotStrictError
        return node
    by_type: dict[str, Node] = {}
    if "enum" in node and not isinstance(node.get("type"), str):
        for value in node["enum"]:
            if type(value) not in _TYPES:
                raise _NotStrictError
            by_type.setdefault(_TYPES[type(value)], {"enum": []})["enum"].append(value)
    elif isinstance(node.get("type"), list):
        by_type = {kind: _without(node, "description") for kind in node["type"]}
    if not by_type:
        return node
    branches = [_NULL if kind == "null" else rest | {"type": kind} for kind, rest in by_type.items()]
    return {"anyOf": branches} | _description_of(node)


def _supported(node: Node) -> Node:
    """A rule that strict decoding refuses is put in words. The answer is still validated against it."""
    result = {key: value for key, value in node.items() if key in _KEPT}
    words = ["No repeats."] if node.get("uniqueItems") else []
    if node.get("format") in _KEPT_FORMATS:
        result["format"] = node["format"]
    elif "format" in node:
        words.append(f"Format: {node['format']}.")
    if words:
        result["description"] = " ".join(filter(None, [node.get("description"), *words]))
    return result


def _choice(branches: list[Node], node: Node) -> Node:
    flat = [inner for branch in branches for inner in branch.get("anyOf", [branch])]
    types = [branch["type"] for branch in flat]
    if types.count("object") > 1:
        raise _NotStrictError
    if "number" in types:
        # Every integer is a number too, and Groq refuses a choice that overlaps.
        flat = [branch for branch in flat if branch["type"] != "integer"]
    return (flat[0] if len(flat) == 1 else {"anyOf": flat}) | _description_of(node)


def _or_null(field: Node) -> Node:
    is_nullable = _NULL in field.get("anyOf", [field])
    return field if is_nullable else _choice([_without(field, "description"), _NULL], field)


def _description_of(node: Node) -> Node:
    return {"description": node["description"]} if "description" in node else {}


def _without(node: Node, key: str) -> Node:
    return {name: value for name, value in node.items() if name != key}
