"""An agent's moves, read from a log, a model's answer or a block, and how alike two of them are."""

import html
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Annotated

from pydantic import AfterValidator, Field
from pydantic_core import from_json

from extractor.recall.render import CONTINUATION
from extractor.recall.steps import SLOT
from extractor.records import Message, Record
from extractor.records.base import JsonObject, Text
from extractor.text.shell import command_of, program_of
from extractor.text.strings import shorten, unquoted

SAME_REPLY = 0.7
"""The cosine from which two replies count as one step. On STAR dialogues it accepts 36% of the pairs that
word one action differently, and 1.2% of the pairs of different actions."""
# A block shows only the beginning of a long reply, so only beginnings are compared.
_REPLY_LENGTH = 240
_REPLIES_EMBEDDED = 3

_FIELD = re.compile(r"- (\w+)(?: \([^)]*\))?: (.+)|<(\w+)>(.+)</\w+>")
# A block writes a call as `refund(order=7, amount=30)`, which a model may copy, and a command as `bash: ls`.
_CALL_IN_A_BLOCK = re.compile(r"([^\s(]+?)(?:\(|: (.*))")
_COPIED_CALL = re.compile(r"\W*(?:call: )?([\w-]+)\((.*?)\)?[\s`]*", re.DOTALL)
_ARGUMENT_NAME = re.compile(r"(?:^|,\s*)(\w+)=")

Cosine = Callable[[str, str], float]
"""Of the embeddings of two texts."""


def portable_name(name: str) -> str:
    """A tool's name as providers accept it: `github.search` becomes `github_search`."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "tool"


ToolName = Annotated[str, AfterValidator(portable_name)]


class Move(Record):
    """A reply or a tool call."""

    reply: Text = ""
    tool: ToolName | None = None
    arguments: JsonObject = Field(default_factory=dict)

    @property
    def text(self) -> str:
        if not self.tool:
            return self.reply
        return json.dumps({"tool": self.tool, "arguments": self.arguments}, ensure_ascii=False)

    @property
    def action(self) -> str | None:
        """The tool. A shell is one tool for everything, so there it is the program that is run."""
        command = command_of(self.tool, self.arguments)
        return f"$ {program_of(command).removeprefix('python -m ')}" if command else self.tool


def moves_in(message: Message) -> list[Move]:
    """The message's calls, which could have come in any order, or else its reply."""
    calls = [Move(tool=call.name, arguments=call.arguments) for call in message.tool_calls]
    return calls or [Move(reply=message.content)]


def moves_shown(block: str) -> list[Move]:
    """The steps that a block shows as done. They are read from its text, so only those that fitted count."""
    moves = []
    for line in block.replace(CONTINUATION, "; ").split("\n"):
        if not (field := _FIELD.fullmatch(line)) or " FAILED" in line:
            continue
        name, text = field[1] or field[3], field[2] or html.unescape(field[4])
        if name in ("reply", "step"):
            moves.append(Move(reply=text))
        elif name in ("call", "got_past_it_with") and (call := _CALL_IN_A_BLOCK.match(text)):
            moves.append(Move(tool=call[1], arguments={"command": call[2]}))
    return moves


def read_move(answer: str, tools: Collection[str]) -> Move:
    """Read a model's answer. A call that was cut off keeps the arguments that were complete."""
    try:
        data = from_json(answer[answer.index("{") :], allow_partial=True)
    except ValueError:
        data = {}
    if isinstance(tool := data.get("tool", data.get("name") if "arguments" in data else None), str):
        return Move(tool=tool, arguments=data["arguments"] if isinstance(data.get("arguments"), dict) else {})
    if (call := _COPIED_CALL.fullmatch(answer)) and call[1] in tools:
        _, *parts = _ARGUMENT_NAME.split(call[2])
        values = (value.strip("\"' ") for value in parts[1::2])
        return Move(tool=call[1], arguments=dict(zip(parts[::2], values, strict=True)))
    return Move(reply=answer.strip())


def score(predicted: Move, actual: Move, cosine: Cosine) -> float:
    """From 0 to 1. A call earns half for its tool and half for its arguments; a reply, its similarity."""
    if predicted.tool != actual.tool:
        return 0.0
    if not actual.tool:
        return min(max(cosine(predicted.reply, actual.reply), 0.0), 1.0)
    names = actual.arguments.keys() | predicted.arguments.keys()
    same = sum(unquoted(predicted.arguments.get(n)) == unquoted(actual.arguments.get(n)) for n in names)
    return 0.5 + 0.5 * (same / len(names) if names else 1.0)


def holds(offered: Sequence[Move], actual: Sequence[Move], cosine: Cosine) -> bool:
    """Whether one of the offered moves calls the same tool, runs the same program, or means the same."""
    if actual[0].tool:
        return not {move.action for move in offered}.isdisjoint(move.action for move in actual)
    reply = shorten(actual[0].reply, _REPLY_LENGTH)
    texts = [shorten(move.reply, _REPLY_LENGTH) for move in offered if not move.tool]
    closest = sorted(dict.fromkeys(texts), key=lambda text: -_overlap(text, reply))[:_REPLIES_EMBEDDED]
    is_filled_in = any(_fills_in(reply, text) for text in texts)
    return is_filled_in or any(cosine(reply, text) >= SAME_REPLY for text in closest)


def _fills_in(reply: str, template: str) -> bool:
    """Whether a reply is another user's with its slots filled, which moves an embedding a long way."""
    wanted, said = (set(re.findall(r"[^\W\d_]+", text.lower())) for text in (SLOT.sub(" ", template), reply))
    # It has nearly all of the template's words, and they are at least half of its own.
    return bool(SLOT.search(template)) and len(wanted & said) >= max(4, 0.85 * len(wanted), len(said) / 2)


def _overlap(one: str, other: str) -> float:
    """The share of three-letter runs that two texts have in common. It needs no spaces between words."""
    first, second = ({text[at : at + 3].lower() for at in range(len(text))} for text in (one, other))
    return len(first & second) / len(first | second)
