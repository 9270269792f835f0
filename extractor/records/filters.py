"""Which episodes a listing or a recall may return."""

import re

from extractor.errors import InputError
from extractor.records.base import DEFAULT_SCOPE, JsonObject, Moment, Name, Outcome, Record, Text, digest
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
