"""Pair tool calls with their results, and tell an error from an answer."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from extractor.records import Message, ToolCall
from extractor.text.strings import unquoted, without_base64

_LARGEST_JSON = 200_000
_ERROR_FIELDS = ("error", "errors", "stderr", "message", "output", "stdout")
_ERROR_TEXT = re.compile(
    r"\W{0,3}(?:tool_use_error|error\b(?![ _](?:rate|count|log|handl))|fatal\b|failed\b|failure\b|exception\b"
    r"|traceback \(most recent|[\w.]{0,40}(?:error|exception)[:(]|permission denied|timed out"
    r"|(?:http )?[45]\d\d (?:bad|unauth|forbid|not found|conflict|too many|internal|service|gateway))",
    re.I,
)
_EXIT_CODE = re.compile(r"(?:^|\n)(?:process |command )?exit(?:ed with)?[ _](?:code|status):? -?[1-9]", re.I)


@dataclass
class ToolUse:
    """A call with its result, if one came. The numbers are those of their messages."""

    number: int
    call: ToolCall
    result_number: int | None = None
    result: Message | None = None

    @property
    def failed(self) -> bool:
        return self.result is not None and is_error(self.result)


def is_error(result: Message) -> bool:
    if result.is_error:
        return True
    text = result.content.lstrip()
    if (fields := _fields_of(text)) is not None:
        return _reports_error(fields)
    return bool(_ERROR_TEXT.match(text) or _EXIT_CODE.search(f"{text[:200]}\n{text[-200:]}"))


def error_text(result: Message) -> str:
    """What a failed result says, without the JSON that may wrap it."""
    fields = _fields_of(result.content.lstrip()) or {}
    # A flag such as `"error": true` or `"error": false` says nothing of what went wrong.
    telling = (value for value in map(fields.get, _ERROR_FIELDS) if value and value is not True)
    said = next(telling, None)
    return without_base64(result.content if said is None else unquoted(said))


def _fields_of(text: str) -> dict[str, object] | None:
    if not text.startswith("{") or len(text) > _LARGEST_JSON:
        return None
    try:
        fields: dict[str, object] = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return fields


def _reports_error(fields: dict[str, object]) -> bool:
    exit_code = fields.get("exit_code", fields.get("returncode"))
    return (
        any(fields.get(name) for name in ("error", "errors", "is_error", "isError"))
        or fields.get("success") is False
        or fields.get("ok") is False
        or fields.get("status") == "error"
        or (isinstance(exit_code, int) and exit_code != 0)
    )


def tool_uses(messages: Sequence[Message], first: int, last: int) -> list[ToolUse]:
    """Calls made in the span. Some logs reuse ids or have none, so a result answers the oldest open match."""
    uses: list[ToolUse] = []
    waiting: list[ToolUse] = []
    for number in range(first, len(messages) + 1):
        message = messages[number - 1]
        if message.role == "tool":
            use = next((u for u in waiting if u.call.id and u.call.id == message.tool_call_id), None)
            use = use or next((u for u in waiting if message.name in (None, u.call.name)), None)
            if use:
                use.result_number = number
                use.result = message
                waiting.remove(use)
        elif number > last:
            break
        elif message.tool_calls:
            calls = [ToolUse(number, call) for call in message.tool_calls]
            uses += calls
            waiting = [*waiting[-64:], *calls]
    return uses
