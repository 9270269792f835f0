"""An agent's messages. Only those that are read are decoded, so a long thread costs no extra time."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from extractor.errors import InputError
from extractor.readers.messages import decode_messages
from extractor.records import Message, Role
from extractor.text.injected import without_injected

OVERLAP = 8
"""How many messages must be unchanged for a history to count as a longer version of an earlier one."""
HEAD = 30
"""How many messages count as the opening of a history."""
TAIL = 80
"""How many of the latest messages are read at each call."""

# The OpenAI Agents SDK gives this one id to every message of a model that has none.
_PLACEHOLDER_ID = "__fake_id__"


class Position(NamedTuple):
    """A point in a history: how many messages come before it, and a hash of the last few."""

    length: int
    content: int


class History:
    """A snapshot of messages in any shape that the readers know."""

    def __init__(self, messages: Iterable[Any]) -> None:
        if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
            raise InputError(f"messages must be a list of messages, not {type(messages).__name__}.")
        self._items = list(messages)

    def __len__(self) -> int:
        return len(self._items)

    def between(self, start: int, end: int | None = None) -> list[Message]:
        decoded = decode_messages(self._items[max(start, 0) : end])
        return [
            kept.model_copy(update={"id": None}) if kept.id == _PLACEHOLDER_ID else kept
            for kept in filter(None, map(without_injected, decoded))
        ]

    @functools.cached_property
    def end(self) -> Position:
        return self._position(len(self))

    def _position(self, length: int) -> Position:
        latest = self.between(length - OVERLAP, length)
        # Ids are left out, since a client that resends its history may give it new ones.
        said = [(m.role, m.content, [call.id for call in m.tool_calls]) for m in latest]
        return Position(length, hash(repr(said)))

    def passes(self, position: Position) -> bool:
        """False after an edit, a regeneration or a summary has changed what came before `position`."""
        return position.length <= len(self) and self._position(position.length) == position

    @functools.cached_property
    def last_speaker(self) -> Role | None:
        latest_first = reversed(self.between(len(self) - OVERLAP))
        return next((message.role for message in latest_first if message.role != "system"), None)

    @property
    def awaits_answer(self) -> bool:
        """Whether the user has just spoken, so that a turn begins."""
        return self.last_speaker == "user"

    def ends(self) -> list[Message]:
        """All that recall reads: how the conversation began, and where it is now."""
        if len(self) <= HEAD + TAIL:
            return self.between(0)
        return self.between(0, OVERLAP) + self.between(len(self) - TAIL)
