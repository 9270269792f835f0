"""Rewrite a JSON Schema for strict decoding: every property required, no others allowed."""

from typing import Any

_CHOICES = ("anyOf", "oneOf", "allOf", "prefixItems")


class _OpenObjectError(Exception):
    """An object with free keys, which strict mode cannot express."""


def strict_schema(schema: dict[str, Any]) -> dict[str, Any] | None:
    try:
        return _strict(schema)
    except _OpenObjectError:
        return None


def _strict(node: dict[str, Any]) -> dict[str, Any]:
    if not node.keys() & {"type", "$ref", "enum", "const", *_CHOICES}:
        raise _OpenObjectError
    result = {key: value for key, value in node.items() if key not in ("title", "default")}
    for key in ("properties", "$defs"):
        if key in node:
            result[key] = {name: _strict(child) for name, child in node[key].items()}
    for key in _CHOICES:
        if key in node:
            result[key] = [_strict(child) for child in node[key]]
    if "items" in node:
        result["items"] = _strict(node["items"])
    if node.get("type") == "object":
        if not node.get("properties"):
            raise _OpenObjectError
        result |= {"required": list(node["properties"]), "additionalProperties": False}
    return result
