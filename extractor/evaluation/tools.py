"""The tools that a replayed agent is offered: those of a file, and any other that the logs call."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from extractor.errors import InputError, describe_invalid
from extractor.evaluation.moves import ToolName, portable_name
from extractor.records import Transcript
from extractor.text.strings import shorten

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_DEEPEST_SCHEMA = 4


class Tool(BaseModel):
    """A definition in OpenAI's, Anthropic's or MCP's form. `parameters` is a JSON Schema."""

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = Field(
        default=None, validation_alias=AliasChoices("parameters", "input_schema", "inputSchema")
    )

    @property
    def definition(self) -> dict[str, Any]:
        """OpenAI's form, which LangChain translates for every provider."""
        function = {
            "name": self.name,
            "description": self.description or self.name.replace("_", " "),
            "parameters": {"type": "object", "properties": {}} | (self.parameters or {}),
        }
        return {"type": "function", "function": function}

    @property
    def signature(self) -> str:
        """One line, for a model that cannot be sent definitions: `refund(order, amount?: number)`."""
        schema = self.parameters or {}
        arguments = []
        for name, value in schema.get("properties", {}).items():
            mark = "" if name in schema.get("required", ()) else "?"
            kind = value.get("type", "string") if isinstance(value, dict) else "string"
            arguments.append(f"{name}{mark}" if kind == "string" else f"{name}{mark}: {kind}")
        return f"{self.name}({', '.join(arguments)}) {shorten(self.description or '', 120)}".strip()


def read_tools(path: Path) -> list[Tool]:
    """A JSON list of definitions, alone or under `tools`."""
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the tools in {path}: {error}.") from error
    entries = data.get("tools") if isinstance(data, dict) else data
    if not isinstance(entries, list):
        raise InputError(f"{path} must hold a JSON list of tool definitions.")
    tools = []
    for number, entry in enumerate(entries, 1):
        try:
            tool = Tool.model_validate(entry.get("function", entry) if isinstance(entry, dict) else entry)
        except ValidationError as error:
            raise InputError(f"{path}, tool {number}: {describe_invalid(error)}") from None
        if not isinstance((tool.parameters or {}).get("properties", {}), dict):
            raise InputError(f"{path}, tool {number}: the parameters must be the JSON Schema of an object.")
        tools.append(tool)
    return tools


def tools_of(logs: Iterable[Transcript], defined: Sequence[Tool] = ()) -> list[Tool]:
    """The defined tools and every other that the logs call. No argument's value enters a definition."""
    calls = defaultdict(list)
    for call in (call for log in logs for message in log.messages for call in message.tool_calls):
        calls[portable_name(call.name)].append(call.arguments)
    tools = {name: Tool(name=name, parameters=_schema(seen)) for name, seen in calls.items()}
    tools |= {tool.name: tool for tool in defined}
    return [tools[name] for name in sorted(tools)]


def _schema(values: Sequence[Any], depth: int = 1) -> dict[str, Any]:
    """A JSON Schema that all these values fit."""
    values = [value for value in values if value is not None]
    kinds = {_JSON_TYPES[type(value)] for value in values}
    if "number" in kinds:
        kinds.discard("integer")
    if len(kinds) != 1 or depth > _DEEPEST_SCHEMA:
        return {}
    schema: dict[str, Any] = {"type": kinds.pop()}
    if schema["type"] == "array":
        schema["items"] = _schema([item for value in values for item in value], depth + 1)
    elif schema["type"] == "object":
        seen = {name: [value.get(name) for value in values] for name in dict.fromkeys(chain(*values))}
        required = [name for name in seen if None not in seen[name]]
        # An argument with no key in common is a mapping, and its keys are data, such as ids or file names.
        if required or depth == 1:
            schema["properties"] = {name: _schema(seen[name], depth + 1) for name in seen}
            schema["required"] = required
    return schema
