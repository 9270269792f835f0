"""Decoding a file's list of messages, where one odd message must not cost the conversation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from extractor.readers.envelopes import TIME_KEYS, message_fields, speaker_label, stated_role
from extractor.readers.messages import MessageDecoder
from extractor.readers.problems import Doubt, Origin
from extractor.readers.roles import role_within
from extractor.readers.speakers import GUESSED_ROLES, cast_speakers, is_named_agent
from extractor.readers.times import Dates
from extractor.readers.values import first, objects
from extractor.records import Message, Role

UNKNOWN_ROLE = (
    "its role is unknown, so it was kept as a system note; if it is the agent, name it with --agent"
)


def decode_listed(
    items: Sequence[object], dates: Dates, origin: Origin, agents: Sequence[str] = ()
) -> tuple[list[Message], list[Doubt]]:
    """The messages, and a doubt for each thing in them that was guessed or left out."""
    dates.learn(first(item, *TIME_KEYS) for item in objects(items))
    listing = _Listing(items, dates, origin, agents)
    return listing.decoder.decode(items), listing.doubts


class _Listing:
    """Finds a role for the messages of one list that state none, and notes each doubt."""

    def __init__(self, items: Sequence[object], dates: Dates, origin: Origin, agents: Sequence[str]) -> None:
        self._items = items
        self._origin = origin
        self._agents = agents
        self.decoder = MessageDecoder(dates, self._other_role, self._doubt)
        self.doubts: list[Doubt] = []

    def _doubt(self, cause: str) -> None:
        number = self.decoder.number if len(self._items) > 1 else None
        self.doubts.append(Doubt(replace(self._origin, message=number), cause))

    def _other_role(self, label: str | None) -> Role | None:
        if label and self._agents:
            return "assistant" if is_named_agent(self._agents, label) else "user"
        if label and (role := self._guessed_roles.get(label)):
            return role
        if not self._speakers:
            return None  # With no role on any message, this is no conversation.
        self._doubt(UNKNOWN_ROLE)
        return "system"

    @cached_property
    def _speakers(self) -> dict[str, Role | None]:
        """Each label with the role that it states, in order of first appearance."""
        return {
            label: stated_role(fields)
            for fields in map(message_fields, self._items)
            if (label := speaker_label(fields))
        }

    @cached_property
    def _guessed_roles(self) -> dict[str, Role]:
        """Where a user and an agent are both stated, another label is more likely a notice than a person."""
        if {"user", "assistant"} <= set(self._speakers.values()):
            return {}
        self.doubts.append(Doubt(self._origin, GUESSED_ROLES))
        stated = {label: role or role_within(label) for label, role in self._speakers.items()}
        return cast_speakers(stated, agents=()).roles
