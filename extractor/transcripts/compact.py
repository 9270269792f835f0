"""Write messages as the numbered lines that the model reads, with the bulk left out."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from extractor.records import Message, Role
from extractor.text import elide, unquoted
from extractor.transcripts.tools import is_error


@dataclass(frozen=True)
class Allowance:
    """Characters kept of each kind of text. User turns and tool names are always whole."""

    result: int
    error: int
    reply: int
    argument: int
    reasoning: int


ROOMY = Allowance(result=280, error=1000, reply=600, argument=1500, reasoning=600)
# A small model is slow to read, and loses the thread in a long text.
TIGHT = Allowance(result=100, error=200, reply=240, argument=200, reasoning=200)


@dataclass(frozen=True)
class Line:
    number: int
    role: Role
    text: str

    def __str__(self) -> str:
        return f"[{self.number}] {self.role}: {self.text}"


def compact(messages: Sequence[Message], allowance: Allowance, keep_system: bool) -> list[Line]:
    return [
        Line(number, message.role, text)
        for number, message in enumerate(messages, 1)
        if (keep_system or message.role != "system") and (text := one_line(_text(message, allowance)))
    ]


def one_line(text: str) -> str:
    """With no line break and no closing tag, text cannot pose as another message or as our prompt."""
    return re.sub(r"<(?=\s?/?\s?conversation)", "&lt;", " ".join(text.split()), flags=re.I)


def _text(message: Message, allowance: Allowance) -> str:
    if message.role == "tool":
        failed = is_error(message)
        limit = allowance.error if failed else allowance.result
        result = elide(_plain_result(message.content, limit), limit)
        return (
            f"{message.name or 'result'} {'FAILED' if failed else '->'} {result}" if result or failed else ""
        )
    if message.role != "assistant":
        return message.content
    parts = [f"(thinking: {elide(message.reasoning, allowance.reasoning)})"] if message.reasoning else []
    parts.append(elide(" ".join(message.content.replace("**", "").split()), allowance.reply))
    parts += [
        f"calls {c.name}({unquoted(c.arguments, allowance.argument)[1:-1]})" for c in message.tool_calls
    ]
    return " ".join(parts)


def _plain_result(content: str, limit: int) -> str:
    if content[:1] not in ("{", "["):
        return content
    try:
        return unquoted(json.loads(content), limit)
    except (ValueError, RecursionError):
        return content
