"""What listings give: a page of episodes, the way to the next, and how much waits for review."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from extractor.errors import InputError
from extractor.records.base import EPOCH, microseconds
from extractor.records.episode import StoredEpisode

# The first letter of a cursor as text.
_NEWER = "n"
_OLDER = "o"


@dataclass(frozen=True)
class Cursor:
    """A place between two episodes. Unlike an offset, it stays put while episodes arrive."""

    occurred_at: datetime
    episode_id: str
    towards_newer: bool = False

    def __str__(self) -> str:
        direction = _NEWER if self.towards_newer else _OLDER
        return f"{direction}{microseconds(self.occurred_at)}.{self.episode_id}"

    @classmethod
    def parse(cls, text: str) -> Self:
        time, _, episode_id = text[1:].partition(".")
        try:
            towards_newer = {_NEWER: True, _OLDER: False}[text[:1]]
            return cls(EPOCH + timedelta(microseconds=int(time)), episode_id, towards_newer)
        except (ValueError, OverflowError, KeyError):
            raise InputError("cursor: pass on what an earlier page gave, unchanged.") from None


@dataclass(frozen=True)
class Page:
    """Some episodes, newest first. A cursor is None where the listing ends."""

    episodes: list[StoredEpisode]
    newer: Cursor | None
    older: Cursor | None


@dataclass(frozen=True)
class Awaiting:
    """What waits for a person in one scope."""

    flagged: int
    lessons: int
    unapproved: int
    """Active episodes that are out of recall because it is limited to approved ones."""

    @property
    def total(self) -> int:
        return self.flagged + self.lessons + self.unapproved
