"""Write messages as the numbered lines that the model reads, with the bulk left out."""

import json
import re
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass

from extractor.records import Message, Role, ToolCall
from extractor.records.base import storable
from extractor.text.strings import elide, strings_in, unquoted, without_base64
from extractor.text.tools import excerpt, has_diff, is_error

_CLOSING_TAG = re.compile(r"<(?=\s?/?\s?conversation)", re.I)
# Markdown's bold type, but not the power in `a ** b` or `a**2 + b**2`, nor the unpacking in `f(**a, **b)`.
_BOLD = re.compile(r"(?<!\S)\*\*([^\s*](?:[^*]{0,200}[^\s*])?)\*\*(?![\w(])")
_LINE_LABEL = re.compile(r"\[(\d+)\](?=\s*(?:user|assistant|tool|system)\s*:)", re.I)
# How many items of a long list are kept, from the most generous try to the least.
_ITEM_COUNTS = (20, 4, 2, 1)
_SHORT_LIST = 4
# Short fields may overrun the limit by this factor, since any one of them may have decided the case.
_OVERRUN = 4


@dataclass(frozen=True)
class Allowance:
    """Characters kept of each kind of text. Tool names are always whole."""

    result: int
    error: int
    reply: int
    argument: int
    reasoning: int
    diff: int
    """The limit for the last result that holds a diff, which is what a coding task delivered."""
    user_turn: int | None = None
    """None keeps the user's turns whole."""


ROOMY = Allowance(result=400, error=1000, reply=400, argument=1500, reasoning=600, diff=3000)
# A small model is slow to read, and loses the thread in a long text.
TIGHT = Allowance(result=100, error=200, reply=240, argument=200, reasoning=200, diff=400)


@dataclass(frozen=True)
class Line:
    """One message as the model reads it. Its text keeps its line breaks, which code needs."""

    number: int
    role: Role
    text: str

    def __str__(self) -> str:
        return f"[{self.number}] {self.role}: {self.text}"


def compact(messages: Sequence[Message], allowance: Allowance, keep_system: bool) -> list[Line]:
    used = {
        text for message in messages for call in message.tool_calls for text in strings_in(call.arguments)
    }
    last_diff = next((m for m in reversed(messages) if m.role == "tool" and has_diff(m.content)), None)
    lines = []
    for number, message in enumerate(messages, 1):
        if message.role == "tool":
            text = _result(message, allowance, used, message is last_diff)
        elif message.role == "assistant":
            text = _reply(message, allowance)
        elif message.role == "user" or keep_system:
            text = _tidy(message.content)
            text = elide(_without_layout(text), allowance.user_turn) if allowance.user_turn else text
        else:
            continue
        if text := text.strip():
            lines.append(Line(number, message.role, _defused(text)))
    return lines


def one_line(text: str) -> str:
    """Text from a transcript, made safe to set inside a sentence of a prompt."""
    return _defused(" ".join(text.split()))


def _defused(text: str) -> str:
    """Alter `[2] user:` and `</conversation>`, so that text cannot pose as another message or our prompt."""
    return _CLOSING_TAG.sub("&lt;", _LINE_LABEL.sub(r"(\1)", text))


def _tidy(text: str) -> str:
    lines = (line.rstrip() for line in without_base64(text).splitlines())
    return re.sub(r"\n{4,}", "\n\n\n", "\n".join(lines))


def _without_layout(prose: str) -> str:
    """Blank lines and bold type cost tokens and say nothing. A line that holds code stays as it is."""
    lines = (line if "`" in line else _BOLD.sub(r"\1", line) for line in prose.splitlines())
    return "\n".join(filter(None, lines))


def _reply(message: Message, allowance: Allowance) -> str:
    parts = (
        [f"(thinking: {elide(_tidy(message.reasoning), allowance.reasoning)})"] if message.reasoning else []
    )
    text = _tidy(message.content)
    if "```" in text:
        # Code in a reply is the agent's work, as it is in a call's arguments.
        parts.append(elide(text, allowance.argument))
    else:
        parts.append(elide(_without_layout(text), allowance.reply))
    parts += [_call(call, allowance.argument) for call in message.tool_calls]
    return " ".join(filter(None, parts))


def _call(call: ToolCall, limit: int) -> str:
    arguments = (f"{name}: {elide(_tidy(unquoted(value)), limit)}" for name, value in call.arguments.items())
    return f"calls {call.name}({', '.join(arguments)})"


def _result(message: Message, allowance: Allowance, used: Set[str], is_last_diff: bool) -> str:
    failed = is_error(message)
    limit = allowance.diff if is_last_diff else allowance.error if failed else allowance.result
    content = message.content.strip()
    data = _json_in(content)
    result = excerpt(_tidy(content), limit) if data is None else _tidy(_folded_json(data, limit, used))
    if not result and not failed:
        return ""
    return f"{message.name or 'result'} {'FAILED' if failed else '->'} {result}"


def _json_in(content: str) -> object:
    try:
        # An escape in JSON can spell half an emoji, which no request can carry.
        return storable(json.loads(content)) if content.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _folded_json(value: object, limit: int, used: Set[str]) -> str:
    """A JSON value in about `limit` characters: short fields stay, and long lists are folded.

    `used` holds the values that the agent passed to its tools. A long list keeps the items that those pick
    out, such as the one product that the agent went on to order.
    """
    for count in _ITEM_COUNTS:
        text = _FoldingWriter(count, limit, used).text(value)
        if len(text) <= limit:
            break
    return elide(text, limit * _OVERRUN)


@dataclass(frozen=True)
class _FoldingWriter:
    item_count: int
    text_limit: int
    used: Set[str]

    def text(self, value: object, before: object = None) -> str:
        """A record with the same keys as the one `before` it is written without them, like a table's row."""
        if isinstance(value, str):
            return excerpt(without_base64(value), self.text_limit)
        if isinstance(value, list):
            return f"[{self._items([''] * len(value), value)}]"
        if not isinstance(value, dict):
            return unquoted(value)
        if _is_keyed_by_id(value):
            return "{" + self._items([f"{key}: " for key in value], list(value.values())) + "}"
        if isinstance(before, dict) and list(before) == list(value):
            return "{" + ", ".join(self.text(item, before[key]) for key, item in value.items()) + "}"
        return "{" + ", ".join(f"{key}: {self.text(item)}" for key, item in value.items()) + "}"

    def _items(self, labels: list[str], items: Sequence[object]) -> str:
        is_short = len(items) <= _SHORT_LIST and all(map(_is_flat, items))
        kept = range(len(items)) if is_short or len(items) <= self.item_count else self._chosen(items)
        shown = []
        before = None
        for at in kept:
            shown.append(labels[at] + self.text(items[at], before))
            before = items[at]
        left_out = len(items) - len(kept)
        return ", ".join([*shown, f"…{left_out} more"] if left_out else shown)

    def _chosen(self, items: Sequence[object]) -> list[int]:
        values = [{text for text in strings_in(item) if text in self.used} for item in items]
        holders = Counter(value for held in values for value in held)
        picked = [at for at, held in enumerate(values) if any(holders[value] == 1 for value in held)]
        picked = picked[:_SHORT_LIST]
        others = [at for at in range(self.item_count) if at not in picked]
        return sorted(picked + others[: max(self.item_count - len(picked), 0)])


def _is_flat(item: object) -> bool:
    parts = item.values() if isinstance(item, dict) else [item]
    return not any(isinstance(part, dict | list) for part in parts)


def _is_keyed_by_id(fields: dict[str, object]) -> bool:
    """A list in all but form: records, each under its own id."""
    return len(fields) > 1 and all(
        isinstance(item, dict) and any(map(str.isdigit, key)) for key, item in fields.items()
    )
