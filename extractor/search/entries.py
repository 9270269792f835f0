"""An episode as a row of the index, and many such rows as arrays."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractor.records import EpisodeState, Outcome, StoredEpisode
from extractor.records.base import microseconds
from extractor.records.filters import labels
from extractor.search.embedder import Embedder, Vectors
from extractor.search.space import Space
from extractor.search.words import excerpt, terms
from extractor.text import strings_in

# Stored by their place, so new ones go at the end.
OUTCOMES: tuple[Outcome, ...] = ("success", "partial", "failure", "unknown")
STATES: tuple[EpisodeState, ...] = ("active", "flagged", "retired")

SITUATION_WORDS = 40
EMBEDDED_WORDS = 32
OWN_WORDS = 16
MAX_TERMS = 256

TERM = np.dtype("<i4")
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
        "outcome": OUTCOMES.index(episode.outcome),
        "state": STATES.index(episode.state),
        "approved": episode.approved,
        "occurred": microseconds(episode.occurred_at),
        "labels": np.array(label_keys(episode.tags, episode.metadata), LABEL).tobytes(),
    }


@dataclass(frozen=True)
class Entry:
    """An episode with its row, made before the transaction that writes it."""

    episode: StoredEpisode
    space: Space
    row: dict[str, Any]


def prepare(
    episodes: Sequence[StoredEpisode], embedder: Embedder, space: Space, is_postgres: bool
) -> list[Entry]:
    if not episodes:
        return []
    texts = [embedded_text(episode) for episode in episodes]
    vectors = space.checked(embedder.embed(texts))
    return [_entry(*parts, space, is_postgres) for parts in zip(episodes, vectors, strict=True)]


def plain_columns(episode: StoredEpisode, is_postgres: bool) -> dict[str, Any]:
    """All of a row that can be computed without the embedding model."""
    keys, leading = _term_keys(episode, embedded_text(episode))
    columns = {**facets(episode), "terms": np.array(keys, TERM).tobytes(), "leading": leading}
    return columns | {"term_list": keys} if is_postgres else columns


def _entry(episode: StoredEpisode, vector: Vectors, space: Space, is_postgres: bool) -> Entry:
    row = {
        **plain_columns(episode, is_postgres),
        "episode_id": episode.id,
        "space": space.number,
        "draw": key(episode.id),
        "vector": np.rint(vector * (127 / max(np.abs(vector).max(), 1e-12))).astype(np.int8).tobytes(),
    }
    if is_postgres:
        row["code"] = space.code(vector)
    return Entry(episode, space, row)


def _term_keys(episode: StoredEpisode, text: str) -> tuple[list[int], int]:
    """The episode's terms, and how many at the front say what it is about."""
    others = [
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


@dataclass(frozen=True)
class Sheet:
    """What ranking needs of some episodes. Their terms lie end to end, from `starts[i]` to `starts[i+1]`."""

    ids: NDArray[Any]
    vectors: NDArray[np.int8]
    terms: NDArray[np.int32]
    starts: NDArray[np.int64]
    leading: NDArray[np.int16]

    @classmethod
    def of(cls, rows: Sequence[Sequence[Any]], dimensions: int) -> "Sheet":
        """From rows that begin with `SHEET_COLUMNS`."""
        return cls(
            ids=np.array([row[0] for row in rows], np.dtypes.StringDType()),
            vectors=np.frombuffer(b"".join([row[1] for row in rows]), np.int8).reshape(-1, dimensions),
            terms=np.frombuffer(b"".join([row[2] for row in rows]), TERM),
            starts=np.cumsum([0, *(len(row[2]) // TERM.itemsize for row in rows)]),
            leading=np.array([row[3] for row in rows], np.int16),
        )

    @classmethod
    def join(cls, sheets: Sequence["Sheet"], dimensions: int) -> "Sheet":
        if len(sheets) < 2:
            return sheets[0] if sheets else cls.of([], dimensions)
        return cls(
            ids=np.concatenate([sheet.ids for sheet in sheets]),
            vectors=np.concatenate([sheet.vectors for sheet in sheets]),
            terms=np.concatenate([sheet.terms for sheet in sheets]),
            starts=np.concatenate([[0], *(sheet.lengths for sheet in sheets)]).cumsum(),
            leading=np.concatenate([sheet.leading for sheet in sheets]),
        )

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.starts)

    def take(self, rows: NDArray[np.intp]) -> "Sheet":
        lengths = self.starts[rows + 1] - self.starts[rows]
        starts = np.concatenate([[0], lengths.cumsum()])
        places = np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], lengths)
        return Sheet(self.ids[rows], self.vectors[rows], self.terms[places], starts, self.leading[rows])
