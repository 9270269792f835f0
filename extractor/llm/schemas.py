"""JSON Schemas of answers: the type that LangMem is given, and the subset that providers decode strictly."""

import json
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, create_model

from extractor.errors import SetupError

Node = dict[str, Any]

_KEPT = frozenset(
    "type enum description properties required items prefixItems anyOf pattern minLength maxLength "
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minItems maxItems".split()
)
_KEPT_FORMATS = frozenset("date-time date time duration email hostname ipv4 ipv6 uuid".split())
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_NULL = {"type": "null"}


class _NotStrictError(Exception):
    """The schema has what strict decoding cannot express: free keys, recursion, or a choice of objects."""


def list_answer(name: str, array: dict[str, Any], *, source: dict[str, Any] | None = None) -> type[BaseModel]:
    """The model is shown `array`, but LangMem accepts anything: one bad item must not lose the others.

    `source` is the schema that the references in `array` point into.
    """
    definitions: dict[str, Any] = {}
    array = _gather_references(array, source or {}, definitions)
    schema = {"type": "object", "properties": {name: array}, "required": [name]}

    class Answer(BaseModel):
        @classmethod
        def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
            # Not WithJsonSchema: Pydantic refuses references inside it, and nested models need them.
            return schema | ({"$defs": definitions} if definitions else {})

    fields: dict[str, Any] = {name: (Any, None)}
    return create_model(name.capitalize(), __base__=Answer, __doc__=f"Record the {name}.", **fields)


def _gather_references(node: Any, source: dict[str, Any], definitions: dict[str, Any]) -> Any:
    """Copy `node` with every reference pointing into `$defs`, the one place where providers look."""
    if isinstance(node, list):
        return [_gather_references(item, source, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _gather_references(value, source, definitions) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str):
        name = reference.removeprefix("#/$defs/").removeprefix("#").replace("/", "_") or "_root"
        if name not in definitions:
            definitions[name] = {}  # The name is claimed first, since a definition may refer to itself.
            definitions[name] = _gather_references(_target(reference, source), source, definitions)
        copy["$ref"] = f"#/$defs/{name}"
    return copy


def _target(reference: str, source: dict[str, Any]) -> Any:
    missing = SetupError(f"The schema refers to {reference}, which is not part of it. Copy that part in.")
    start, *steps = unquote(reference).split("/")
    if start != "#":
        raise missing
    node: Any = source
    try:
        for step in steps:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise missing from None
    if node is source:
        return {key: value for key, value in source.items() if key not in ("$defs", "definitions", "$id")}
    return node


def strict_schema(schema: Node) -> Node | None:
    """The schema with every property required and no others allowed, or None if it cannot be put so."""
    try:
        return _strict(schema, schema.get("$defs", {}), ())
    except _NotStrictError:
        return None


def as_declared(value: Any, node: Any, definitions: Node) -> Any:
    """The answer as the original schema describes it. An optional field that is null is left out."""
    node = _branch_for(value, node, definitions)
    if isinstance(value, str) and node.get("type") in ("array", "object"):
        # Some models write a tool's nested argument as JSON text.
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, list):
        return [as_declared(item, node.get("items"), definitions) for item in value]
    if not isinstance(value, dict):
        return value
    fields = node.get("properties", {})
    optional = fields.keys() - set(node.get("required", ()))
    return {
        name: as_declared(item, fields.get(name), definitions)
        for name, item in value.items()
        if item is not None or name not in optional
    }


def _branch_for(value: Any, node: Any, definitions: Node) -> Node:
    """The part of `node` that describes `value`, past references and choices."""
    if not isinstance(node, dict):
        return {}
    node = _referred(node, definitions) if "$ref" in node else node
    wanted = "object" if isinstance(value, dict) else "array" if isinstance(value, list) else None
    for choice in node.get("anyOf") or node.get("oneOf") or node.get("allOf") or ():
        if wanted and (branch := _branch_for(value, choice, definitions)).get("type") == wanted:
            return branch
    return dict(node)


def _referred(node: Node, definitions: Node) -> Node:
    target = definitions.get(node["$ref"].rpartition("/")[2])
    beside = {key: value for key, value in node.items() if key != "$ref"}
    return (target if isinstance(target, dict) else {}) | beside


def _strict(node: Any, definitions: Node, inside: tuple[str, ...]) -> Node:
    """References are written out, as Groq refuses one in a choice. `inside` holds those that led here."""
    if not isinstance(node, dict) or node.get("$ref") in inside:
        raise _NotStrictError
    if "$ref" in node:
        return _strict(_referred(node, definitions), definitions, (*inside, node["$ref"]))
    if "allOf" in node:
        only, *others = node["allOf"]
        if others or not isinstance(only, dict):
            raise _NotStrictError
        return _strict(only | _without(node, "allOf"), definitions, inside)
    result = _supported(_with_one_type(node))
    if "anyOf" in result:
        return _choice([_strict(branch, definitions, inside) for branch in result["anyOf"]], result)
    if "type" not in result:
        raise _NotStrictError
    if "prefixItems" in result:
        result["prefixItems"] = [_strict(item, definitions, inside) for item in result["prefixItems"]]
    elif result["type"] == "array":
        result["items"] = _strict(result.get("items"), definitions, inside)
    if result["type"] == "object":
        if not result.get("properties"):
            raise _NotStrictError
        required = result.get("required", ())
        fields = {name: _strict(field, definitions, inside) for name, field in result["properties"].items()}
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
    if _NULL in field.get("anyOf", [field]):
        return field
    return {"anyOf": [*field.get("anyOf", [_without(field, "description")]), _NULL]} | _description_of(field)


def _description_of(node: Node) -> Node:
    return {"description": node["description"]} if "description" in node else {}


def _without(node: Node, key: str) -> Node:
    return {name: value for name, value in node.items() if name != key}
