"""Which episodes a listing or a recall may return, and the pages in which a listing comes."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from extractor.errors import InputError
from extractor.records.base import (
    DEFAULT_SCOPE,
    EPOCH,
    JsonObject,
    Moment,
    Name,
    Outcome,
    Record,
    Text,
    digest,
    microseconds,
)
from extractor.records.episode import EpisodeState, StoredEpisode

MAX_PHRASE = 500
# Thai, Chinese and their like do not mark a word's end.
_IN_A_WORD = r"[^\W\u0e00-\u109f\u1780-\u17ff\u2e80-\U0003ffff]"


class Filters(Record):
    """Every given condition must hold. `scope=None` spans all scopes, and is for listings only."""

    scope: Name | None = DEFAULT_SCOPE
    user: Name | None = None
    outcomes: tuple[Outcome, ...] = ()
    states: tuple[EpisodeState, ...] = ()
    approved: bool | None = None
    since: Moment | None = None
    """Inclusive, by when it happened."""
    until: Moment | None = None
    """Exclusive."""
    tags: tuple[Text, ...] = ()
    metadata: JsonObject = {}
    conversation_id: Name | None = None
    exclude_conversation: Name | None = None

    def admit(self, episode: StoredEpisode) -> bool:
        """The definition that SQL and the indexes must agree with."""
        return (
            self.scope in (None, episode.scope)
            and self.user in (None, episode.user)
            and (not self.outcomes or episode.outcome in self.outcomes)
            and (not self.states or episode.state in self.states)
            and self.approved in (None, episode.approved)
            and (self.since is None or episode.occurred_at >= self.since)
            and (self.until is None or episode.occurred_at < self.until)
            and self.conversation_id in (None, episode.conversation_id)
            and self.exclude_conversation != episode.conversation_id
            and labels(self.tags, self.metadata) <= labels(episode.tags, episode.metadata)
        )


def labels(tags: tuple[str, ...] | list[str], metadata: dict[str, object]) -> set[str]:
    """Tags and metadata entries as opaque strings, so that every backend compares them alike."""
    return {digest("tag", tag) for tag in tags} | {digest("metadata", *entry) for entry in metadata.items()}


def phrase_pattern(phrase: str) -> re.Pattern[str]:
    """Finds the phrase in any case and spacing, as whole words: `refund` is not in `refund_v2`."""
    words = phrase.split() if isinstance(phrase, str) else []
    if not words or len(phrase) > MAX_PHRASE:
        raise InputError(f"matching must be a phrase or a tool's name, of at most {MAX_PHRASE} characters.")
    before = f"(?<!{_IN_A_WORD})" if re.match(_IN_A_WORD, words[0]) else ""
    after = f"(?!{_IN_A_WORD})" if re.match(_IN_A_WORD, words[-1][-1]) else ""
    return re.compile(before + r"\s+".join(map(re.escape, words)) + after, re.IGNORECASE)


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
