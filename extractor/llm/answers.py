"""The answer type that LangMem is given when we want a list back."""

from typing import Any
from urllib.parse import unquote

from pydantic import BaseModel, create_model

from extractor.errors import SetupError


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
