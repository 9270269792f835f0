"""Rank rows of the index for a query, and cut off those that are not relevant. Both kinds of db use this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractor.recall.embedding import NEAR_COPY, EmbeddingSpace, Vectors, unit
from extractor.recall.query import Query
from extractor.records import utc_now
from extractor.records.base import microseconds
from extractor.storage.index import VERDICTS
from extractor.storage.index_search import NUMBER_COLUMNS, Found

TERM = np.dtype("<i4")
DAY = 86_400_000_000
"""In microseconds, as the index keeps time."""

EXAMPLES = [place for place, (_, purpose) in enumerate(VERDICTS) if purpose == "example"]
WARNINGS = [place for place in range(len(VERDICTS)) if place not in EXAMPLES]
UNCONFIRMED = VERDICTS.index(("unknown", "example"))
_IS_EXAMPLE = np.array([place in EXAMPLES for place in range(len(VERDICTS))])

SAMPLE = 2000
"""A scope's statistics come from this many of its episodes, the same ones on both backends."""

# The order. `benchmarks/recall_quality.py` shows what a change to these does.
WORDS_WEIGHT = 0.04
CODE_WEIGHT = 2.0
PASSING_MENTION = 0.5
USUAL_TERMS = 40
MAX_RARITY = 4.5
RARITY_PRIOR = 30
RATING_WEIGHT = 0.08
"""The most that feedback moves a score: enough to reorder similar hits, not to promote a poor one."""
UNCONFIRMED_PENALTY = 0.25
"""An unconfirmed example goes behind a success unless it is a far better match."""

# Newer evidence. Age counts only between cases of one kind, so that an old and rare case loses nothing.
SAME_KIND = 0.75
TOLERANCE = 0.8
"""A much newer case overtakes one of its kind even if it scores less by this share."""
HALF_TOLERANCE_DAYS = 20
OVERTAKING_ROUNDS = 3
OVERTAKEN = 16
"""So many of the best examples, and of the best warnings, can be overtaken."""
COPY_TOLERANCE = 0.1
RARE = 0.02
"""A case never stands in for one that shares a word this rare with the query, unless it has the word too."""

# The cut-off, in units of `EmbeddingSpace.closeness`. A pair is for a scope without crowding, and with it.
BAR = (0.60, 1.33)
WORDS_EVIDENCE = (0.30, 0.55)
LENGTH_EVIDENCE = 0.16
HANDFUL = 3
FADED = 0.25
"""A turn with less of the heaviest turn's weight cannot make an episode relevant."""
MAX_USUAL_CLOSENESS = 0.45
TELLING_RARITY = 2.0
"""A code this rare makes a match by itself."""

# The cases that tell what comes next: so many examples and warnings, with this share of the best score.
NEIGHBOURS = (40, 10)
NEIGHBOURLY = 0.6

_NUMBERS = np.dtype(list(NUMBER_COLUMNS.items()), align=True)


@dataclass(frozen=True)
class RowArrays:
    """Rows of the index as arrays. Their terms lie end to end, from `starts[i]` to `starts[i + 1]`."""

    ids: NDArray[Any]
    vectors: NDArray[np.int8]
    numbers: NDArray[np.void]
    terms: NDArray[np.int32]
    starts: NDArray[np.int64]

    @classmethod
    def of(cls, rows: Found, dimensions: int) -> "RowArrays":
        return cls(
            ids=np.array([row[0] for row in rows], np.dtypes.StringDType()),
            vectors=np.frombuffer(b"".join([row[1] for row in rows]), np.int8).reshape(-1, dimensions),
            numbers=np.array([row[4:] for row in rows], _NUMBERS),
            terms=np.frombuffer(b"".join([row[2] for row in rows]), TERM),
            starts=np.cumsum([0, *(len(row[2]) // TERM.itemsize for row in rows)]),
        )

    @classmethod
    def join(cls, parts: Sequence["RowArrays"], dimensions: int) -> "RowArrays":
        if len(parts) < 2:
            return parts[0] if parts else cls.of([], dimensions)
        return cls(
            ids=np.concatenate([part.ids for part in parts]),
            vectors=np.concatenate([part.vectors for part in parts]),
            numbers=np.concatenate([part.numbers for part in parts]),
            terms=np.concatenate([part.terms for part in parts]),
            starts=np.concatenate([[0], *(part.lengths for part in parts)]).cumsum(),
        )

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self.starts[1:] - self.starts[:-1]

    @property
    def length_discounts(self) -> NDArray[np.float32]:
        """A long episode holds more words by chance."""
        return (1 / (0.8 + 0.2 * self.lengths / USUAL_TERMS)).astype(np.float32)

    def take(self, rows: NDArray[np.intp]) -> "RowArrays":
        lengths = self.starts[rows + 1] - self.starts[rows]
        starts = np.concatenate([[0], lengths.cumsum()])
        places = np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], lengths)
        vectors = self.vectors.take(rows, axis=0)
        return RowArrays(self.ids[rows], vectors, self.numbers.take(rows), self.terms.take(places), starts)


class ScopeStatistics:
    """What is usual among a scope's episodes, whatever the filters."""

    def __init__(self, sample: RowArrays, space: EmbeddingSpace) -> None:
        sample = sample.take(np.flatnonzero(sample.numbers["outcome"] < len(VERDICTS)))
        self.size = len(sample)
        self.mean = unit(sample.vectors).sum(axis=0) / max(self.size, 1)
        self._terms = np.sort(sample.terms)
        alike = float(space.closeness(self.mean @ self.mean[:, None])[0])
        # In a small scope, a word is rare if one episode has it.
        self.rare_above = math.log(1 / (RARE + 1 / (self.size + RARITY_PRIOR)))
        self.crowding = min(max((1.1 - alike) / 0.7, 0.0), 1.0) * _crowding(self.size)

    def rarity(self, keys: NDArray[np.int32]) -> NDArray[np.float32]:
        holders = self._terms.searchsorted(keys, "right") - self._terms.searchsorted(keys, "left")
        # The prior keeps a word from looking common just because the scope is small.
        rarity = np.log((self.size + RARITY_PRIOR) / (holders + 0.5))
        return np.minimum(rarity, MAX_RARITY).astype(np.float32)


def _crowding(size: int) -> float:
    """From 0 to 1: how likely so many varied records are to hold one that resembles a query by chance."""
    return math.log(min(max(size, HANDFUL), SAMPLE) / HANDFUL) / math.log(SAMPLE / HANDFUL)


@dataclass(frozen=True)
class Fit:
    """How some rows fit a query."""

    vectors: Vectors
    scores: NDArray[np.float64]
    is_relevant: NDArray[np.bool_]
    cosines: NDArray[np.float32]
    """For each row and each turn of the query."""
    held: NDArray[np.bool_]
    """For each row and each term of the query."""


class Ranker:
    """Scores rows for one query in one scope.

    A row's merit is `cosine_weight` times its cosine with `direction`, plus the `term_weights` of the terms
    that it holds: in full for its leading terms, `PASSING_MENTION` for the rest, times its length discount.
    """

    def __init__(self, query: Query, turns: Vectors, scope: ScopeStatistics, space: EmbeddingSpace) -> None:
        self.query = query
        self.space = space
        self._turns = turns
        self._scope = scope
        self.keys = np.array([term.key for term, _ in query.terms], np.int32)
        self.rarity = scope.rarity(self.keys)
        focus = np.array([weight for _, weight in query.terms], np.float32)
        is_code = np.array([term.is_code for term, _ in query.terms], bool)
        self._importance = focus * self.rarity
        self._is_telling = (focus >= 0.3) & is_code & (self.rarity >= TELLING_RARITY)
        self.is_rare = self._is_telling | ((focus >= 0.3) & (self.rarity >= scope.rare_above))
        self.term_weights = np.where(is_code, CODE_WEIGHT, 1).astype(np.float32) * self._importance
        self.term_weights *= WORDS_WEIGHT
        self.heaviest_first = (-self.term_weights).argsort(kind="stable")

        self._turn_weights = np.array([turn.weight for turn in query.turns], np.float32)
        summed = self._turn_weights @ turns
        self.direction = unit(summed)
        self.cosine_weight = float(summed @ self.direction) / space.gap

    def episodes(self, rows: RowArrays, prefers_proven: bool) -> "Ranking":
        return Ranking(self, rows, self._fit(rows, self._scope.crowding), prefers_proven)

    def lessons(self, rows: RowArrays) -> dict[str, float]:
        """The scores of the relevant ones. They compete among themselves, however many episodes there are."""
        fit = self._fit(rows, _crowding(len(rows)))
        return dict(
            zip(rows.ids[fit.is_relevant].tolist(), fit.scores[fit.is_relevant].tolist(), strict=True)
        )

    def _fit(self, rows: RowArrays, crowding: float) -> Fit:
        vectors = unit(rows.vectors)
        strengths = self._strengths(rows)
        merits = self.cosine_weight * (vectors @ self.direction)
        merits += strengths @ self.term_weights * rows.length_discounts
        floor = float(self._turn_weights.sum()) * self.space.unrelated / self.space.gap
        perfect = self.cosine_weight + float(self.term_weights.sum()) * 1.25
        scores = (merits.astype(np.float64) - floor) / max(perfect - floor, 1e-6)
        cosines = vectors @ self._turns.T
        held = strengths > 0
        # Rounded, so that equal episodes tie whatever the order of the additions.
        return Fit(
            vectors, scores.clip(0, 1).round(5), self._relevant(cosines, held, crowding), cosines, held
        )

    def _strengths(self, rows: RowArrays) -> NDArray[np.float32]:
        """For each row and each term of the query: 1, `PASSING_MENTION` or 0."""
        strengths = np.zeros((len(rows), len(self.keys)), np.float32)
        columns, places = np.divmod(np.flatnonzero(self.keys[:, None] == rows.terms), len(rows.terms) or 1)
        holders = rows.starts.searchsorted(places, "right") - 1
        is_leading = places - rows.starts[holders] < rows.numbers["leading"][holders]
        strengths[holders, columns] = np.where(is_leading, 1, PASSING_MENTION)
        return strengths

    def _relevant(
        self, cosines: NDArray[np.float32], held: NDArray[np.bool_], crowding: float
    ) -> NDArray[np.bool_]:
        # Closeness that the whole scope has proves little.
        usual = np.minimum(self.space.closeness(self._turns @ self._scope.mean), MAX_USUAL_CLOSENESS)
        # Follow-ups resemble an episode's opening less than an opening does.
        bars = _between(BAR, crowding) + crowding * (
            usual - LENGTH_EVIDENCE * math.log(min(self.query.length, 12))
        )
        bars[self._turn_weights < FADED * self._turn_weights.max()] = np.inf
        shared = held @ self._importance
        evidence = _between(WORDS_EVIDENCE, crowding) / math.sqrt(self._importance @ self._importance)
        resembles = (self.space.closeness(cosines) - bars).max(axis=1) + evidence * shared >= 0
        has_every_word = shared >= 0.95 * self._importance.sum()
        return np.asarray(resembles | has_every_word | (held @ self._is_telling))


def _between(pair: tuple[float, float], share: float) -> float:
    return pair[0] + share * (pair[1] - pair[0])


class Ranking:
    """Candidate episodes for one query. `order` has the places of the relevant ones, best first."""

    def __init__(self, ranker: Ranker, rows: RowArrays, fit: Fit, prefers_proven: bool) -> None:
        self._ranker = ranker
        self._fit = fit
        self._numbers = rows.numbers
        self._is_example = _IS_EXAMPLE[rows.numbers["outcome"]]
        # A date in the future must not lead for ever.
        self._times = np.minimum(rows.numbers["occurred"], microseconds(utc_now()))
        self._rare = fit.held[:, ranker.is_rare].astype(np.float32)
        self._preference = RATING_WEIGHT * rows.numbers["rating"].astype(np.float64)
        self._preference -= prefers_proven * UNCONFIRMED_PENALTY * (rows.numbers["outcome"] == UNCONFIRMED)

        self._standing = fit.scores + self._preference
        self._lift = np.zeros(len(rows))
        if len(rows) and np.ptp(self._times) >= DAY:
            # One that has overtaken may be overtaken in its turn.
            for _ in range(OVERTAKING_ROUNDS):
                self._lift = np.maximum(self._lift, self._overtaking())
        self.order: list[int] = self._sorted(self._standing + self._lift, fit.is_relevant).tolist()
        self.ids: list[str] = rows.ids.tolist()
        self.scores: list[float] = fit.scores.tolist()
        self.is_example: list[bool] = self._is_example.tolist()
        self.users: list[int] = rows.numbers["user"].tolist()
        self.advice: list[int] = rows.numbers["advice"].tolist()

    def copies(self, at: int) -> list[int]:
        """This episode and its near-copies, with the one to keep first: the best rated, then the newest."""
        fit = self._fit
        is_copy = fit.vectors @ fit.vectors[at] >= self._ranker.space.cosine_at(NEAR_COPY)
        group = np.flatnonzero(is_copy & fit.is_relevant & (self._is_example == self._is_example[at]))
        if len(group) < 2:
            return [at]
        fits_worse = fit.scores[group] < fit.scores[at] - COPY_TOLERANCE
        fits_worse |= (self._rare[group] < self._rare[at]).any(axis=1)
        # Nor does a better rating bring back what this one has overtaken.
        fits_worse |= (self._lift[at] > 0) & (self._times[group] < self._times[at])
        keys = (self._numbers["draw"][group], -self._times[group], -self._preference[group], fits_worse)
        return list(group[np.lexsort(keys)].tolist())

    def neighbours(self) -> dict[str, float]:
        """The best cases, copies and near misses included, if any is relevant.

        One that has overtaken another gets that one's score.
        """
        if not self.order:
            return {}
        scores = self._fit.scores
        is_near = self._fit.is_relevant | (scores >= NEIGHBOURLY * scores[self._fit.is_relevant].max())
        lifted = np.minimum(scores + self._lift, 1)
        best = self._best_of_each_kind(self._sorted(lifted, is_near), *NEIGHBOURS)
        return dict(zip([self.ids[at] for at in best.tolist()], lifted[best].tolist(), strict=True))

    def below_the_cut_off(self) -> list[int]:
        return list(self._sorted(self._fit.scores, ~self._fit.is_relevant).tolist())

    def why(self, at: int) -> str:
        query, cosines = self._ranker.query, self._fit.cosines[at]
        closest = int(cosines.argmax())
        why = f"Closest to message {query.turns[closest].number} (similarity {cosines[closest]:.2f})"
        heaviest = self._ranker.heaviest_first[self._fit.held[at, self._ranker.heaviest_first]][:4].tolist()
        words = ", ".join(query.terms[term][0].word for term in heaviest)
        why += f"; shares the words: {words}." if words else "; no words in common."
        return f"{why} It goes ahead of an older case of its kind." if self._lift[at] else why

    def _sorted(self, values: NDArray[np.float64], among: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Highest first. Ties go to the newer, and then by the id's hash, so that both backends agree."""
        order = np.lexsort((self._numbers["draw"], -self._times, -values))
        return order[among[order]]

    def _best_of_each_kind(self, order: NDArray[np.intp], examples: int, warnings: int) -> NDArray[np.intp]:
        is_example = self._is_example[order]
        return order[
            np.where(is_example, is_example.cumsum() <= examples, (~is_example).cumsum() <= warnings)
        ]

    def _overtaking(self) -> NDArray[np.float64]:
        """For each row, the lift that puts it just ahead of the older cases that it overtakes."""
        fit, standing = self._fit, self._standing
        older = self._best_of_each_kind(
            self._sorted(standing + self._lift, fit.is_relevant), OVERTAKEN, OVERTAKEN
        )
        days = np.maximum(self._times - self._times[older, None], 0) // DAY
        tolerance = TOLERANCE * fit.scores[older, None] * (1 - np.exp2(-days / HALF_TOLERANCE_DAYS))
        slack = tolerance - np.maximum(standing[older, None] - standing, 0)
        overtakes = (slack > 0) & (self._numbers["rating"] >= 0)
        overtakes &= fit.vectors[older] @ fit.vectors.T >= self._ranker.space.cosine_at(SAME_KIND)
        overtakes &= self._rare[older] @ (1 - self._rare).T == 0
        lifts = (standing + self._lift)[older, None] - standing + slack / 100
        return np.asarray((lifts * overtakes).max(axis=0, initial=0))
