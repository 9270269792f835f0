"""Recognise a text in its redacted form, whichever rules redacted it and however they numbered it.

The stored text serves as a pattern in which each placeholder stands for a value. A hash of the original
would be simpler, but a short value such as a birth date could be guessed back from it.
"""

import itertools
import json
import re
from typing import Any

from extractor.privacy.redact import PLACEHOLDER, Redaction, Redactor
from extractor.records import Message

Values = list[tuple[str, str]]
"""Placeholders, each with the value that it stood for."""

_NUMBER = re.compile(r"(?=.*\d).{1,60}")
_SHAPES = {
    "EMAIL": re.compile(r"\S+(?:[@＠]|%40)\S+"),
    "KEY": re.compile(r"\S+|-----.*", re.S),
    "NAME": re.compile(r"\S+(?:\s\S+){0,5}"),
    **dict.fromkeys(("PHONE", "CARD", "IBAN", "NATIONAL_ID", "BIRTH_DATE"), _NUMBER),
}
_ANY_SHAPE = re.compile(r".{1,200}", re.S)
_TELLING_CHARACTERS = 8


def hidden_values(stored: Any, raw: Any) -> Values | None:
    """What the placeholders in `stored` stand for in `raw`, or None if the two differ in anything else."""
    values: Values = []
    return values if _fits(stored, raw, values) else None


def are_alike(one: Any, other: Any) -> bool:
    """Whether two redacted texts, or pieces of JSON data, can have had the same original."""
    return hidden_values(one, other) is not None or hidden_values(other, one) is not None


def shown_parts(message: Message) -> list[object]:
    return [message.content, [[call.name, call.arguments] for call in message.tool_calls]]


class MessageMatcher:
    """Tells whether a stored message is the redacted form of one that has just come in."""

    def __init__(self, redaction: Redaction) -> None:
        self._custom = redaction if callable(redaction) else None
        self._redacted: dict[int, Message] = {}

    def __call__(self, stored: Message, raw: Message) -> bool:
        if stored.role != raw.role or _differ(stored.tool_call_id, raw.tool_call_id):
            return False
        if any(_differ(a.id, b.id) for a, b in zip(stored.tool_calls, raw.tool_calls, strict=False)):
            return False
        if stored.content and bool(stored.tool_calls) != bool(raw.tool_calls):
            # Many clients keep only the text of their history.
            stored = stored.model_copy(update={"tool_calls": raw.tool_calls})
        if hidden_values(shown_parts(stored), shown_parts(raw)) is not None:
            return True
        if self._custom is None:
            return False
        # The user's own function leaves no placeholder that we know, so it is asked what it makes of this.
        if id(raw) not in self._redacted:
            self._redacted[id(raw)] = Redactor(self._custom).messages([raw])[0]
        again = self._redacted[id(raw)]
        return are_alike(shown_parts(stored), shown_parts(again)) or _has_same_ends(stored, again, raw)


def _differ(one: str | None, other: str | None) -> bool:
    return bool(one and other and one != other)


def _has_same_ends(stored: Message, again: Message, raw: Message) -> bool:
    """A function may put in another pseudonym each time, but it leaves the same words around it."""
    if again.content == raw.content:
        return False
    words = [re.split(r"\b", message.content) for message in (raw, again)]
    start = "".join(_common_start(*words))
    end = "".join(_common_start(*(some[::-1] for some in words))[::-1])
    is_telling = len(start) + len(end) >= _TELLING_CHARACTERS
    return is_telling and stored.content.startswith(start) and stored.content.endswith(end)


def _common_start(one: list[str], other: list[str]) -> list[str]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [word for word, _ in pairs]


def _fits(stored: Any, raw: Any, values: Values) -> bool:
    if stored == raw:
        return True
    if isinstance(stored, dict) and isinstance(raw, dict):
        return _fits(list(stored.items()), list(raw.items()), values)
    if isinstance(stored, list | tuple) and isinstance(raw, list | tuple):
        return len(stored) == len(raw) and all(_fits(a, b, values) for a, b in zip(stored, raw, strict=True))
    if not isinstance(stored, str) or not isinstance(raw, str | int) or not PLACEHOLDER.search(stored):
        return False
    # Redaction writes JSON text anew, with its own spacing and escapes.
    stored_data, raw_data = (_as_json(str(text)) for text in (stored, raw))
    if stored_data is not None and raw_data is not None:
        return _fits(stored_data, raw_data, values)
    return _text_fits(stored, str(raw), values)


def _text_fits(stored: str, raw: str, values: Values) -> bool:
    placeholders = list(PLACEHOLDER.finditer(stored))
    at = placeholders[0].start()
    if raw[:at] != stored[:at]:
        return False
    for placeholder, following in zip(placeholders, [*placeholders[1:], None], strict=True):
        between = stored[placeholder.end() : following.start() if following else None]
        end = raw.find(between, at + 1) if following else len(raw) - len(between)
        value = raw[at:end]
        if end <= at or not raw.startswith(between, end):
            return False
        if not PLACEHOLDER.fullmatch(value):
            if not _SHAPES.get(placeholder[1], _ANY_SHAPE).fullmatch(value):
                return False
            values.append((placeholder[0], value))
        at = end + len(between)
    return True


def _as_json(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip()[:1] in ("{", "[") else None
    except (ValueError, RecursionError):
        return None
