"""An agent's tools and steps, read from logs or from a model's answer, and how alike two steps are."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field
from pydantic_core import from_json

from extractor.errors import InputError
from extractor.records import Message, Record, Transcript
from extractor.records.base import JsonObject, Text
from extractor.text.strings import shorten, unquoted

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage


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


Embed = Callable[[Sequence[str]], Any]

# The way a recalled block writes a call, which a model may copy: refund(order=7, amount=30)
_WRITTEN_CALL = re.compile(r"\W*(?:call: )?([\w-]+)\((.*?)\)?[\s`]*", re.DOTALL)
_ARGUMENT_NAME = re.compile(r"(?:^|,\s*)(\w+)=")


class Move(Record):
    """A reply or a tool call."""

    reply: Text = ""
    tool: Text | None = None
    arguments: JsonObject = Field(default_factory=dict)

    @property
    def text(self) -> str:
        if not self.tool:
            return self.reply
        return json.dumps({"tool": self.tool, "arguments": self.arguments}, ensure_ascii=False)


def moves_in(message: Message) -> list[Move]:
    """The message's calls, which could have come in any order, or else its reply."""
    calls = [Move(tool=portable_name(call.name), arguments=call.arguments) for call in message.tool_calls]
    return calls or [Move(reply=message.content)]


def answer_text(reply: "AIMessage") -> str:
    """A model's answer in the form that is saved, and that `read_move` reads."""
    for call in reply.tool_calls:
        return Move(tool=call["name"], arguments=call["args"]).text
    for broken in reply.invalid_tool_calls:
        return Move(tool=broken["name"]).text
    return str(reply.text)


def read_move(text: str, tools: Collection[str]) -> Move:
    """Read a model's answer. A call that was cut off keeps the arguments that were complete."""
    if (call := _json_call(text)) is not None:
        return call
    written = _WRITTEN_CALL.fullmatch(text)
    if written and written[1] in tools:
        _, *parts = _ARGUMENT_NAME.split(written[2])
        values = (value.strip("\"' ") for value in parts[1::2])
        return Move(tool=written[1], arguments=dict(zip(parts[::2], values, strict=True)))
    return Move(reply=text.strip())


def _json_call(text: str) -> Move | None:
    try:
        data = from_json(text[text.index("{") :], allow_partial=True)
    except ValueError:
        return None
    tool = data.get("tool", data.get("name") if "arguments" in data else None)
    if not isinstance(tool, str):
        return None
    arguments = data.get("arguments")
    return Move(tool=tool, arguments=arguments if isinstance(arguments, dict) else {})


def score(predicted: Move, actual: Move, embed: Embed) -> float:
    """From 0 to 1. A call earns half for its tool and half for its arguments; a reply, its similarity."""
    if actual.tool or predicted.tool:
        if predicted.tool != actual.tool:
            return 0.0
        names = actual.arguments.keys() | predicted.arguments.keys()
        same = sum(unquoted(predicted.arguments.get(n)) == unquoted(actual.arguments.get(n)) for n in names)
        return 0.5 + 0.5 * (same / len(names) if names else 1.0)
    if not predicted.reply:
        return 0.0
    one, other = embed([predicted.reply, actual.reply])
    return min(max(float(one @ other), 0.0), 1.0)
