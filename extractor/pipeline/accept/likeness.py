"""Recognise a text in its redacted form, and a conversation in a later version of itself.

The stored text serves as a pattern in which each placeholder stands for a value. A plain hash of the
original would be simpler, but a short value such as a birth date could be guessed back from it.
"""

import json
import re
from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import Any

from extractor.privacy.redact import PLACEHOLDER, Redaction, Redactor
from extractor.records import Message

Values = list[tuple[str, str]]
"""Placeholders, each with the value that it stood for."""
StandsFor = Callable[[str, str], bool | None]
"""Whether a placeholder hid this very value. None where nobody knows."""

# For placeholders whose values are not known.
_NUMBER = re.compile(r"(?!.*[a-z]{4})(?=.*\d).{1,60}")
_SHAPES = {
    "EMAIL": re.compile(r"\S+(?:[@＠]|%40)\S+"),
    "KEY": re.compile(r"\S+|-----.*", re.S),
    "NAME": re.compile(r"[^\s?!]+(?:\s[^\s\d?!]+){0,5}"),
    "BIRTH_DATE": re.compile(r"(?=.*\d).{1,40}"),
    **dict.fromkeys(("PHONE", "CARD", "IBAN", "NATIONAL_ID"), _NUMBER),
}
_ANY_SHAPE = re.compile(r".{1,200}", re.S)
_MOST_ENDS_TRIED = 100
_TELLING_CHARACTERS = 8

_PIECE_BYTES = 6
_CHARACTERS_COMPARED = 20_000


class MessageMatcher:
    """Tells whether a stored message is the redacted form of one that has just come in."""

    def __init__(self, redaction: Redaction, stands_for: StandsFor | None = None) -> None:
        self.custom = redaction if callable(redaction) else None
        self._stands_for = stands_for
        self._redacted: dict[int, Message | None] = {}

    def __call__(self, stored: Message, raw: Message) -> bool:
        """The same words, and no call's id that says otherwise."""
        calls = zip(stored.tool_calls, raw.tool_calls, strict=False)
        if ids_differ(stored.tool_call_id, raw.tool_call_id) or any(ids_differ(a.id, b.id) for a, b in calls):
            return False
        return self.has_same_words(stored, raw)

    def has_same_words(self, stored: Message, raw: Message) -> bool:
        if stored.role != raw.role:
            return False
        # Many clients keep only the text of their history.
        with_calls = not stored.content or bool(stored.tool_calls) == bool(raw.tool_calls)
        old = shown_parts(stored, with_calls)
        if hidden_values(old, shown_parts(raw, with_calls), self._stands_for) is not None:
            return True
        if self.custom is None:
            return False
        # The user's own function leaves no placeholder that we know, so it is asked what it makes of this.
        if id(raw) not in self._redacted:
            again = Redactor(self.custom).messages([raw])[0]
            self._redacted[id(raw)] = None if again == Redactor().messages([raw])[0] else again
        if (masked := self._redacted[id(raw)]) is None:
            return False
        return are_alike(old, shown_parts(masked, with_calls)) or _has_same_ends(stored, masked, raw)


def ids_differ(one: str | None, other: str | None) -> bool:
    return bool(one and other and one != other)


def shown_parts(message: Message, with_calls: bool = True) -> list[object]:
    return [message.content, [[call.name, call.arguments] for call in message.tool_calls if with_calls]]


def hidden_values(stored: Any, raw: Any, stands_for: StandsFor | None = None) -> Values | None:
    """What the placeholders in `stored` stand for in `raw`, or None if the two differ in anything else."""
    values: Values = []
    return values if _fits(stored, raw, stands_for, values) else None


def are_alike(one: Any, other: Any) -> bool:
    """Whether two redacted texts, or pieces of JSON data, can have had the same original."""
    return hidden_values(one, other) is not None or hidden_values(other, one) is not None


def is_version_of(stored: Sequence[Message], new: Sequence[Message]) -> bool:
    """Whether `new` is the stored conversation, edited or grown. Both are redacted.

    An agent greets everybody alike, and users may fill in one form, so neither side's words decide alone.
    """
    asked, spoken = (_surviving(stored, new, roles) for roles in ({"user"}, {"user", "assistant"}))
    if asked is None or spoken is None:  # Only the agent has spoken, if anyone has.
        return spoken is None or spoken >= 0.8
    # It has grown or was answered again; a question was reworded; or both, a little.
    return asked >= 0.95 or (asked >= 0.3 and spoken >= 0.8) or (asked >= 0.6 and spoken >= 0.5)


def _surviving(stored: Sequence[Message], new: Sequence[Message], roles: set[str]) -> float | None:
    """The share of these speakers' stored text that the new messages have. None if there is no such text."""
    before = _pieces(stored, roles, _CHARACTERS_COMPARED)
    after = _pieces(new, roles, 10 * _CHARACTERS_COMPARED)
    return len(before & after) / len(before) if before else None


def _pieces(messages: Sequence[Message], roles: set[str], limit: int) -> set[bytes]:
    """Overlapping runs of bytes, which serve as words in any language."""
    said = " ".join(message.content for message in messages if message.role in roles)[:limit]
    text = " ".join(PLACEHOLDER.sub("_", said).casefold().split()).encode()
    return {text[at : at + _PIECE_BYTES] for at in range(len(text) - _PIECE_BYTES + 1)}


def _has_same_ends(stored: Message, again: Message, raw: Message) -> bool:
    """A function may put in another pseudonym each time, but it leaves the same words around it."""
    if again.content == raw.content:
        return False
    words = [re.split(r"\b", message.content) for message in (raw, again)]
    start = "".join(commonprefix(words))  # noqa: RUF071 - lists of words
    end = "".join(commonprefix([some[::-1] for some in words])[::-1])  # noqa: RUF071
    is_telling = len(start) + len(end) >= _TELLING_CHARACTERS
    return is_telling and stored.content.startswith(start) and stored.content.endswith(end)


def _fits(stored: Any, raw: Any, stands_for: StandsFor | None, values: Values) -> bool:
    if stored == raw:
        return True
    if isinstance(stored, dict) and isinstance(raw, dict):
        return _fits(list(stored.items()), list(raw.items()), stands_for, values)
    if isinstance(stored, list | tuple) and isinstance(raw, list | tuple):
        pairs = zip(stored, raw, strict=False)
        return len(stored) == len(raw) and all(_fits(a, b, stands_for, values) for a, b in pairs)
    if not isinstance(stored, str) or not isinstance(raw, str | int) or not PLACEHOLDER.search(stored):
        return False
    # Redaction writes JSON text anew, with its own spacing and escapes.
    if (raw_data := _as_json(str(raw))) is not None and (stored_data := _as_json(stored)) is not None:
        return _fits(stored_data, raw_data, stands_for, values)
    return _text_fits(stored, str(raw), stands_for, values)


def _text_fits(stored: str, raw: str, stands_for: StandsFor | None, values: Values) -> bool:
    placeholders = list(PLACEHOLDER.finditer(stored))
    at = placeholders[0].start()
    if raw[:at] != stored[:at]:
        return False
    for placeholder, following in zip(placeholders, [*placeholders[1:], None], strict=True):
        between = stored[placeholder.end() : following.start() if following else None]
        end = at
        # What comes after a value may also be a part of it, as the space in a name is.
        for _ in range(_MOST_ENDS_TRIED if following else 1):
            end = raw.find(between, end + 1) if following else len(raw) - len(between)
            if end <= at or not raw.startswith(between, end):
                return False
            if _can_hide(placeholder, raw[at:end], stands_for):
                break
        else:
            return False
        if not PLACEHOLDER.fullmatch(raw, at, end):
            values.append((placeholder[0], raw[at:end]))
        at = end + len(between)
    return True


def _can_hide(placeholder: re.Match[str], value: str, stands_for: StandsFor | None) -> bool:
    if PLACEHOLDER.fullmatch(value):
        return True
    known = stands_for(placeholder[0], value) if stands_for else None
    return bool(_SHAPES.get(placeholder[1], _ANY_SHAPE).fullmatch(value)) if known is None else known


def _as_json(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip()[:1] in ("{", "[") else None
    except (ValueError, RecursionError):
        return None
