"""The agent's tools: read from a file of definitions, or worked out from the calls in the logs."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from extractor.errors import InputError
from extractor.records import Record, Transcript
from extractor.records.base import JsonObject, Text
from extractor.text.strings import shorten

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_DEEPEST_SCHEMA = 4


class Tool(Record):
    """A tool's definition. `parameters` is a JSON Schema."""

    name: Text
    description: Text = ""
    parameters: JsonObject

    @property
    def definition(self) -> dict[str, Any]:
        """OpenAI's form, which LangChain translates for every provider."""
        function = self.model_dump() | {"description": self.description or self.name.replace("_", " ")}
        return {"type": "function", "function": function}

    @property
    def signature(self) -> str:
        """One line, for a model that cannot be sent definitions: `refund(order, amount?: number)`."""
        schema: dict[str, Any] = self.parameters
        arguments = []
        for name, value in schema.get("properties", {}).items():
            mark = "" if name in schema.get("required", ()) else "?"
            kind = value.get("type") if isinstance(value, dict) else None
            is_plain = kind == "string" or not isinstance(kind, str)
            arguments.append(f"{name}{mark}" if is_plain else f"{name}{mark}: {kind}")
        return f"{self.name}({', '.join(arguments)}) {shorten(self.description, 120)}".strip()


def portable_name(name: str) -> str:
    """A name that providers accept: `github.search` becomes `github_search`."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "tool"


def read_tools(path: Path) -> list[Tool]:
    """A JSON list of definitions in OpenAI's, Anthropic's or MCP's form, alone or under `tools`."""
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the tools in {path}: {error}.") from error
    entries = data.get("tools") if isinstance(data, dict) else data
    if not isinstance(entries, list):
        raise InputError(f"{path} must hold a JSON list of tool definitions.")
    return [_defined(entry, f"{path}, tool {number}") for number, entry in enumerate(entries, 1)]


def _defined(entry: object, place: str) -> Tool:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{place}: a definition needs a name.")
    schema: object = next((function[key] for key in _SCHEMA_KEYS if function.get(key)), {})
    if not isinstance(schema, dict) or not isinstance(schema.get("properties", {}), dict):
        raise InputError(f"{place}: the parameters must be the JSON Schema of an object.")
    return Tool(
        name=portable_name(function["name"]),
        description=str(function.get("description") or ""),
        parameters={"type": "object", "properties": {}} | schema,
    )


def tools_of(logs: Iterable[Transcript], defined: Sequence[Tool] = ()) -> list[Tool]:
    """The defined tools and every other that the logs call. No argument's value enters a definition."""
    calls: dict[str, list[JsonObject]] = {}
    for message in (message for transcript in logs for message in transcript.messages):
        for call in message.tool_calls:
            calls.setdefault(portable_name(call.name), []).append(call.arguments)
    tools = {name: Tool(name=name, parameters=_object_schema(seen, 1)) for name, seen in calls.items()}
    tools |= {tool.name: tool for tool in defined}
    return [tools[name] for name in sorted(tools)]


def _object_schema(objects: Sequence[dict[str, Any]], depth: int) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    for one in objects:
        for name, value in one.items():
            values.setdefault(name, []).append(value)
    required = [name for name, seen in values.items() if len(seen) == len(objects) and None not in seen]
    if depth > 1 and not required:
        # With no key in common it is a mapping, and its keys are data, such as ids or file names.
        return {"type": "object"}
    properties = {name: _schema(seen, depth + 1) for name, seen in values.items()}
    return {"type": "object", "properties": properties, "required": required}


def _schema(values: Sequence[Any], depth: int) -> dict[str, Any]:
    kinds = {_JSON_TYPES[type(value)] for value in values if value is not None}
    if "number" in kinds:
        kinds.discard("integer")
    if len(kinds) != 1 or depth > _DEEPEST_SCHEMA:
        return {}
    present = [value for value in values if value is not None]
    if kinds == {"object"}:
        return _object_schema(present, depth)
    if kinds == {"array"}:
        return {"type": "array", "items": _schema([item for value in present for item in value], depth + 1)}
    return {"type": kinds.pop()}
