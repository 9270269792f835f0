"""An agent's step, read from a log or from a model's answer, and how alike two of them are."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field
from pydantic_core import from_json

from extractor.evaluation.tools import portable_name
from extractor.records import Message, Record
from extractor.records.base import JsonObject, Text
from extractor.text.strings import unquoted

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage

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
