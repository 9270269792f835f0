"""Rank rows of the index for a query, and cut off those that are not relevant. Both kinds of db use this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
SAME_KIND = 0.7
TOLERANCE = 0.8
"""A much newer case overtakes one of its kind even if it scores less by this share."""
HALF_TOLERANCE_DAYS = 20
OVERTAKING_ROUNDS = 4
OVERTAKEN = (40, 10)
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
CLOSE_ENOUGH = 0.8
"""With this share of the best score, a case below the cut-off still gives its takeaway, a single line."""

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
    def join(cls, parts: Sequence["RowArrays"]) -> "RowArrays":
        if len(parts) == 1:
            return parts[0]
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
        # The lowest draws of a larger scope lie closer together.
        drawn = float(sample.numbers["draw"].max(initial=-(2**63))) / 2**64 + 0.5
        self.estimated_episodes = self.size if self.size < SAMPLE else int(SAMPLE / drawn)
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


class Match(NamedTuple):
    """A candidate episode, as far as the index knows it."""

    id: str
    is_example: bool
    user: int
    advice: int
    """Hashes of the user and of the takeaway, or 0."""
    score: float | None = None
    is_relevant: bool = True
    row: int = 0


class Ranking:
    """Candidate episodes for one query, best first."""

    def __init__(self, ranker: Ranker, rows: RowArrays, fit: Fit, prefers_proven: bool) -> None:
        self._ranker = ranker
        self._fit = fit
        self._numbers = numbers = rows.numbers
        self._is_example = _IS_EXAMPLE[numbers["outcome"]]
        # A date in the future must not lead for ever.
        self._times = np.minimum(numbers["occurred"], microseconds(utc_now()))
        self._lacks_rare = (~fit.held[:, ranker.is_rare]).astype(np.float32)
        self._preference = RATING_WEIGHT * numbers["rating"].astype(np.float64)
        self._preference -= prefers_proven * UNCONFIRMED_PENALTY * (numbers["outcome"] == UNCONFIRMED)
        self._best_score = fit.scores[fit.is_relevant].max() if fit.is_relevant.any() else np.inf
        self._is_close = fit.is_relevant | (fit.scores >= CLOSE_ENOUGH * self._best_score)
        self._lift = self._overtake(fit.scores + self._preference)

        columns = (
            rows.ids,
            self._is_example,
            numbers["user"],
            numbers["advice"],
            fit.scores,
            fit.is_relevant,
        )
        self.candidates = list(map(Match, *(column.tolist() for column in columns), range(len(rows))))
        order = self._sorted(fit.scores + self._preference + self._lift + 2 * fit.is_relevant, self._is_close)
        self.matches = [self.candidates[row] for row in order.tolist()]
        """The relevant ones, and then those that are close enough to give a takeaway."""

    def copies(self, match: Match) -> list[Match]:
        """The match and its near-copies, with the one to keep first: the best rated, then the newest."""
        fit, row = self._fit, match.row
        is_copy = fit.vectors @ fit.vectors[row] >= self._ranker.space.cosine_at(NEAR_COPY)
        group = np.flatnonzero(is_copy & self._is_close & (self._is_example == match.is_example))
        if len(group) < 2:
            return [match]
        fits_worse = fit.scores[group] < fit.scores[row] - COPY_TOLERANCE
        fits_worse |= (self._lacks_rare[group] > self._lacks_rare[row]).any(axis=1)
        # Nor does a better rating bring back what this one has overtaken.
        fits_worse |= (self._lift[row] > 0) & (self._times[group] < self._times[row])
        keys = (self._numbers["draw"][group], -self._times[group], -self._preference[group], fits_worse)
        return [self.candidates[at] for at in group[np.lexsort(keys)].tolist()]

    def neighbours(self) -> dict[str, float]:
        """The best cases, copies and near misses included. One that overtook another has that one's score."""
        scores = self._fit.scores
        lifted = np.minimum(scores + self._lift, 1)
        order = self._sorted(lifted, self._fit.is_relevant | (scores >= NEIGHBOURLY * self._best_score))
        best = self._first_of_each_purpose(order, *NEIGHBOURS)
        return dict(zip([self.candidates[at].id for at in best.tolist()], lifted[best].tolist(), strict=True))

    def why(self, match: Match) -> str:
        query, cosines = self._ranker.query, self._fit.cosines[match.row]
        closest = int(cosines.argmax())
        why = f"Closest to message {query.turns[closest].number} (similarity {cosines[closest]:.2f})"
        shared = [term for term in self._ranker.heaviest_first if self._fit.held[match.row, term]]
        words = ", ".join(query.terms[term][0].word for term in shared[:4])
        why += f"; shares the words: {words}." if words else "; no words in common."
        return f"{why} It goes ahead of an older case of its kind." if self._lift[match.row] else why

    def _sorted(self, values: NDArray[np.float64], among: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Highest first. Ties go to the newer, and then by the id's hash, so that both backends agree."""
        order = np.lexsort((self._numbers["draw"], -self._times, -values))
        return order[among[order]]

    def _first_of_each_purpose(self, order: NDArray[np.intp], examples: int, others: int) -> NDArray[np.intp]:
        is_example = self._is_example[order]
        return order[np.where(is_example, is_example.cumsum() <= examples, (~is_example).cumsum() <= others)]

    def _overtake(self, standing: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each row, the lift that puts it just ahead of the older cases that it overtakes."""
        fit = self._fit
        first = self._first_of_each_purpose(self._sorted(standing, fit.is_relevant), *OVERTAKEN)
        days = (self._times // DAY).astype(np.float32)
        # Pairs of one kind, of which the second is newer and has not been rated down.
        is_pair = fit.vectors[first] @ fit.vectors.T >= self._ranker.space.cosine_at(SAME_KIND)
        is_pair &= (days > days[first, None]) & (self._numbers["rating"] >= 0)
        is_pair &= (1 - self._lacks_rare[first]) @ self._lacks_rare.T == 0
        older, newer = np.nonzero(is_pair)
        older = first[older]
        share = TOLERANCE * (1 - np.exp2((days[older] - days[newer]) / HALF_TOLERANCE_DAYS))
        slack = share * fit.scores[older] - np.maximum(standing[older] - standing[newer], 0)
        older, newer, slack = older[slack > 0], newer[slack > 0], slack[slack > 0]
        lifted = standing.copy()
        # One that has overtaken may be overtaken in its turn.
        for _ in range(OVERTAKING_ROUNDS):
            np.maximum.at(lifted, newer, lifted[older] + slack / 100)
        return lifted - standing
