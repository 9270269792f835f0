"""An episode as a row of the index, and filters as conditions on such rows."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from extractor.recall.embedder import Embedder, Vectors
from extractor.recall.sheet import TERM
from extractor.recall.space import Space
from extractor.recall.trails import Trail, trail_of
from extractor.recall.words import excerpt, terms
from extractor.records import EpisodeState, Filters, Outcome, StoredEpisode
from extractor.records.base import microseconds
from extractor.records.episode import Purpose
from extractor.records.filters import labels
from extractor.storage.index_search import RowFilter
from extractor.text.strings import strings_in

# Stored by their place, so new ones go at the end.
VERDICTS: tuple[tuple[Outcome, Purpose], ...] = (
    ("success", "example"),
    ("partial", "warning"),
    ("failure", "warning"),
    ("unknown", "example"),
    ("success", "warning"),
    ("partial", "limit"),
    ("failure", "limit"),
    ("unknown", "warning"),
)
USUAL_VERDICTS = VERDICTS[:4]
"""Each outcome with the purpose that it has unless the agent's conduct was judged otherwise."""
PROVEN = VERDICTS.index(("success", "example"))
UNCONFIRMED = VERDICTS.index(("unknown", "example"))
STATES: tuple[EpisodeState, ...] = ("active", "flagged", "retired")

SITUATION_WORDS = 40
EMBEDDED_WORDS = 32
OWN_WORDS = 16
MAX_TERMS = 256
MAX_ERRORS = 64

LABEL = np.dtype("<i8")


def key(name: str | None) -> int:
    """A name as a signed 64-bit hash, so that the index holds nothing readable."""
    if name is None:
        return 0
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), signed=True)


def label_keys(tags: tuple[str, ...] | list[str], metadata: dict[str, object]) -> list[int]:
    return sorted(key(label) for label in labels(tags, metadata))


def embedded_text(episode: StoredEpisode) -> str:
    """The situation, then those of the user's own words that it does not already hold."""
    situation = excerpt(episode.situation, SITUATION_WORDS)
    whole = excerpt(episode.situation, 1000)
    turns = [excerpt(turn, EMBEDDED_WORDS) for turn in episode.user_turns[:EMBEDDED_WORDS]]
    unquoted = [turn for turn in turns if turn not in whole]
    room = max(EMBEDDED_WORDS - len(situation.split()), 0)
    if len(unquoted) == len(turns):
        # A model's summary speaks of "the user"; the next user will speak as this one did.
        room = max(room, OWN_WORDS)
    return f"{situation} {excerpt(' '.join(unquoted), room)}".strip()


def facets(episode: StoredEpisode) -> dict[str, Any]:
    """The columns that `Filters` can ask about."""
    return {
        "scope": key(episode.scope),
        "user": key(episode.user),
        "conversation": key(episode.conversation_id),
        "outcome": VERDICTS.index((episode.outcome, episode.purpose)),
        "state": STATES.index(episode.state),
        "approved": episode.approved,
        "occurred": microseconds(episode.occurred_at),
        "labels": np.array(label_keys(episode.tags, episode.metadata), LABEL).tobytes(),
    }


def row_filter(
    filters: Filters, purposes: Collection[Purpose] = (), owners: Collection[str | None] = ()
) -> RowFilter:
    """The rows that `filters` admits, if they also have one of the given purposes and owners."""
    verdicts = [
        place
        for place, (outcome, purpose) in enumerate(VERDICTS)
        if outcome in (filters.outcomes or [outcome]) and purpose in (purposes or [purpose])
    ]
    among = {"outcome": verdicts} if len(verdicts) < len(VERDICTS) else {}
    if filters.user is not None:
        among["user"] = [key(filters.user)] if not owners or filters.user in owners else []
    elif owners:
        among["user"] = [key(owner) for owner in owners]
    if filters.conversation_id is not None:
        among["conversation"] = [key(filters.conversation_id)]
    if filters.states:
        among["state"] = [STATES.index(state) for state in filters.states]
    if filters.approved is not None:
        among["approved"] = [filters.approved]
    return RowFilter(
        among=among,
        not_conversation=key(filters.exclude_conversation) if filters.exclude_conversation else None,
        since=microseconds(filters.since) if filters.since else None,
        until=microseconds(filters.until) if filters.until else None,
        labels=label_keys(filters.tags, filters.metadata),
    )


def packed(vector: Vectors) -> bytes:
    """A signed byte for each dimension."""
    return np.rint(vector * (127 / max(np.abs(vector).max(), 1e-12))).astype(np.int8).tobytes()


@dataclass(frozen=True)
class Entry:
    """An episode with its row, made before the transaction that writes it."""

    episode: StoredEpisode
    space: Space
    row: dict[str, Any]
    trail: Trail


def prepare(
    episodes: Sequence[StoredEpisode], embedder: Embedder, space: Space, is_postgres: bool
) -> list[Entry]:
    if not episodes:
        return []
    texts = [embedded_text(episode) for episode in episodes]
    vectors = space.checked(embedder.embed(texts))
    return [_entry(*parts, space, is_postgres) for parts in zip(episodes, vectors, strict=True)]


def plain_columns(episode: StoredEpisode, trail: Trail, is_postgres: bool) -> dict[str, Any]:
    """All of a row that can be computed without the embedding model."""
    keys, leading = _term_keys(episode, embedded_text(episode))
    # An error's key is a term that no query has, so it can be looked up like a word.
    keys += [error for error in dict.fromkeys(trail["error"].tolist()) if error][:MAX_ERRORS]
    columns = facets(episode) | {
        "terms": np.array(keys, TERM).tobytes(),
        "leading": leading,
        "usefulness": episode.usefulness,
    }
    return columns | {"term_list": keys} if is_postgres else columns


def _entry(episode: StoredEpisode, vector: Vectors, space: Space, is_postgres: bool) -> Entry:
    trail = trail_of(episode)
    row = {
        **plain_columns(episode, trail, is_postgres),
        "episode_id": episode.id,
        "space": space.number,
        "draw": key(episode.id),
        "vector": packed(vector),
    }
    if is_postgres:
        row["code"] = space.code(vector)
    return Entry(episode, space, row, trail)


def _term_keys(episode: StoredEpisode, text: str) -> tuple[list[int], int]:
    """The episode's terms, and how many at the front say what it is about."""
    others = [
        episode.takeaway or "",
        *(f"{step.tool or ''} {step.error or ''}" for step in episode.steps if step.tool or step.error),
        *episode.user_turns,
        *strings_in(episode.content),
        episode.avoid or "",
        *(step.text for step in episode.steps),
    ]
    rest = [term for other in dict.fromkeys(others) for term in terms(other)]
    codes = [term for term in rest if term.is_code][: MAX_TERMS // 4]
    leading = dict.fromkeys(term.key for term in (*terms(text), *codes))
    keys = list(leading | dict.fromkeys(term.key for term in rest))[:MAX_TERMS]
    return keys, min(len(leading), MAX_TERMS)
