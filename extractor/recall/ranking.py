"""Rank rows of the index for a query, and cut off those that are not relevant. Both kinds of db use this."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from extractor.recall.embedding import EmbeddingSpace, Vectors, dot_products, unit
from extractor.recall.query import Query
from extractor.records import utc_now
from extractor.records.base import microseconds
from extractor.storage.index import VERDICTS, RowFilter, is_among
from extractor.storage.index_scope import ROW, Found

TERM = np.dtype("<i4")
DAY = 86_400_000_000
"""In microseconds, as the index keeps time."""

EXAMPLES = [place for place, (_, purpose) in enumerate(VERDICTS) if purpose == "example"]
WARNINGS = [place for place in range(len(VERDICTS)) if place not in EXAMPLES]
UNCONFIRMED = VERDICTS.index(("unknown", "example"))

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
LATEST = (0.05, 2000)
"""The best of this share of the rows, and at most of so many, are ranked too, or old ones would hide them."""
NEAR_COPY = 0.9
COPY_TOLERANCE = 0.1
RARE = 0.02
"""A case never stands in for one that shares a word this rare with the query, unless it has the word too."""

# The cut-off, in units of `EmbeddingSpace.closeness`. A pair is for a scope without crowding, and with it.
BAR = (0.60, 1.33)
WORDS_EVIDENCE = (0.30, 0.55)
LENGTH_EVIDENCE = 0.16
LESSON_LEEWAY = 0.12
"""A lesson is worded for a kind of case, and says when it applies, so a near miss costs little."""
HANDFUL = 3
FADED = 0.25
"""A turn with less of the heaviest turn's weight cannot make an episode relevant."""
MAX_USUAL_CLOSENESS = 0.45
TELLING_RARITY = 2.0
"""A code this rare makes a match by itself."""
CLOSE_ENOUGH = 0.6
"""With this share of the best score, a case below the cut-off still gives its takeaway and its vote."""
NEIGHBOURS = (40, 10)
"""So many of the best examples, and of the best warnings, tell what comes next and can be overtaken."""

Rows = NDArray[np.void]
"""Rows of the index, with the fields of `ROW`."""

_ROW = np.dtype(list(ROW.items()), align=True)


def as_rows(found: Found) -> Rows:
    return np.array(found, _ROW)


def vectors_of(stored: Iterable[bytes], dimensions: int) -> Vectors:
    return unit(np.frombuffer(b"".join(stored), np.int8).reshape(-1, dimensions))


def terms_of(rows: Rows) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.float32]]:
    """The terms of all the rows, end to end: each one's key, its row, and how much it counts there."""
    stored = rows["terms"].tolist()
    lengths = np.fromiter(map(len, stored), np.intp) // TERM.itemsize
    # A long episode holds more words by chance.
    discounts = 1 / (0.8 + 0.2 * lengths / USUAL_TERMS)
    runs = np.column_stack([rows["leading"], lengths - rows["leading"]]).ravel()
    strengths = np.outer(discounts, [1, PASSING_MENTION]).astype(np.float32).repeat(runs)
    holders = np.arange(len(rows), dtype=np.int32).repeat(lengths)
    return np.frombuffer(b"".join(stored), TERM), holders, strengths


class ScopeStatistics:
    """What is usual among a scope's episodes, whatever the filters."""

    def __init__(self, sample: Rows, space: EmbeddingSpace) -> None:
        sample = sample[sample["outcome"] < len(VERDICTS)]
        self.size = len(sample)
        # The lowest draws of a larger scope lie closer together.
        drawn = float(sample["draw"].max(initial=-(2**63))) / 2**64 + 0.5
        self.estimated_episodes = self.size if self.size < SAMPLE else int(SAMPLE / drawn)
        self._sample = {name: sample[name].copy() for name in ROW if name not in ("vector", "terms")}
        latest = int(self.size * min(LATEST[0], LATEST[1] / max(self.estimated_episodes, 1)))
        self.latest_after = int(np.sort(sample["occurred"])[-latest - 1]) if self.size else 0
        self.mean = vectors_of(sample["vector"], space.dimensions).sum(axis=0) / max(self.size, 1)
        self._terms = np.sort(np.frombuffer(b"".join(sample["terms"]), TERM))
        alike = float(space.closeness(self.mean @ self.mean[:, None])[0])
        # In a small scope, a word is rare if one episode has it.
        self.rare_above = math.log(1 / (RARE + 1 / (self.size + RARITY_PRIOR)))
        self.crowding = min(max((1.1 - alike) / 0.7, 0.0), 1.0) * _crowding(self.size)

    def admitted(self, chosen: RowFilter) -> float:
        """About how many episodes a filter admits."""
        labels = self._sample["labels"][chosen.applied_to(self._sample)].tolist()
        for label in chosen.labels:
            labels = [own for own in labels if label in own]
        return len(labels) * self.estimated_episodes / max(self.size, 1)

    def holders(self, keys: NDArray[np.int32]) -> NDArray[np.intp]:
        """How many of the sample have each term."""
        return self._terms.searchsorted(keys, "right") - self._terms.searchsorted(keys, "left")


def _crowding(size: int) -> float:
    """From 0 to 1: how likely so many varied records are to hold one that resembles a query by chance."""
    return math.log(min(max(size, HANDFUL), SAMPLE) / HANDFUL) / math.log(SAMPLE / HANDFUL)


class Fit(NamedTuple):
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
    that it holds, each by its strength in `terms_of`.
    """

    def __init__(self, query: Query, turns: Vectors, scope: ScopeStatistics, space: EmbeddingSpace) -> None:
        self.query = query
        self.space = space
        self._turns = turns
        self.scope = scope
        self.keys = np.array([term.key for term, _ in query.terms], np.int32)
        # The prior keeps a word from looking common just because the scope is small.
        rarity = np.log((scope.size + RARITY_PRIOR) / (scope.holders(self.keys) + 0.5))
        rarity = rarity.clip(max=MAX_RARITY).astype(np.float32)
        focus = np.array([weight for _, weight in query.terms], np.float32)
        is_code = np.array([term.is_code for term, _ in query.terms], bool)
        self._importance = focus * rarity
        self._is_telling = (focus >= 0.3) & is_code & (rarity >= TELLING_RARITY)
        self.is_rare = self._is_telling | ((focus >= 0.3) & (rarity >= scope.rare_above))
        self.term_weights = WORDS_WEIGHT * np.where(is_code, CODE_WEIGHT * self._importance, self._importance)

        self._turn_weights = np.array([turn.weight for turn in query.turns], np.float32)
        summed = self._turn_weights @ turns
        self.direction = unit(summed)
        self.cosine_weight = float(summed @ self.direction) / space.gap

    def lessons(self, rows: Rows) -> dict[str, float]:
        """The scores of the relevant ones. They compete among themselves, however many episodes there are."""
        fit = self.fit(rows, _crowding(len(rows)), LESSON_LEEWAY)
        return {rows["episode_id"][at]: float(fit.scores[at]) for at in np.flatnonzero(fit.is_relevant)}

    def fit(self, rows: Rows, crowding: float, leeway: float = 0.0) -> Fit:
        vectors = vectors_of(rows["vector"], self.space.dimensions)
        keys, holders, counted = terms_of(rows)
        columns, places = np.divmod(np.flatnonzero(self.keys[:, None] == keys), len(keys) or 1)
        strengths = np.zeros((len(rows), len(self.keys)), np.float32)
        strengths[holders[places], columns] = counted[places]
        merits = self.cosine_weight * (vectors @ self.direction) + strengths @ self.term_weights
        floor = float(self._turn_weights.sum()) * self.space.unrelated / self.space.gap
        perfect = self.cosine_weight + float(self.term_weights.sum()) * 1.25
        scores = (merits.astype(np.float64) - floor) / max(perfect - floor, 1e-6)
        cosines = dot_products(self._turns, vectors).T
        held = strengths > 0
        # Rounded, so that equal episodes tie whatever the order of the additions.
        scores = scores.clip(0, 1).round(5)
        return Fit(
            vectors, scores, self._relevant(cosines + leeway * self.space.gap, held, crowding), cosines, held
        )

    def _relevant(
        self, cosines: NDArray[np.float32], held: NDArray[np.bool_], crowding: float
    ) -> NDArray[np.bool_]:
        # Closeness that the whole scope has proves little.
        usual = np.minimum(self.space.closeness(self._turns @ self.scope.mean), MAX_USUAL_CLOSENESS)
        # Follow-ups resemble an episode's opening less than an opening does.
        allowance = LENGTH_EVIDENCE * math.log(min(self.query.length, 12))
        bars = np.interp(crowding, (0, 1), BAR) + crowding * (usual - allowance)
        bars[self._turn_weights < FADED * self._turn_weights.max()] = np.inf
        shared = held @ self._importance
        evidence = np.interp(crowding, (0, 1), WORDS_EVIDENCE) / math.sqrt(
            self._importance @ self._importance
        )
        resembles = (self.space.closeness(cosines) - bars).max(axis=1) + evidence * shared >= 0
        has_every_word = shared >= 0.95 * self._importance.sum()
        return np.asarray(resembles | has_every_word | (held @ self._is_telling))


class Match(NamedTuple):
    """A candidate episode, as far as the index knows it."""

    id: str
    is_example: bool
    user: int
    advice: bytes
    """Hashes of the user, and of the words of the takeaway if it has one."""
    score: float | None = None
    is_relevant: bool = True
    row: int = 0


def newest_first(rows: Rows) -> list[Match]:
    """Rows as the matches of no query, which give no takeaways."""
    listed = sorted(rows[["occurred", "episode_id", "outcome", "user"]].tolist(), reverse=True)
    return [Match(name, outcome in EXAMPLES, user, advice=b"") for _, name, outcome, user in listed]


class Ranking:
    """Candidate episodes for one query, best first."""

    def __init__(self, ranker: Ranker, rows: Rows, prefers_proven: bool) -> None:
        self._ranker = ranker
        self._fit = fit = ranker.fit(rows, ranker.scope.crowding)
        self._rows = rows
        self._is_example = is_among(rows["outcome"], EXAMPLES)
        # A date in the future must not lead for ever.
        self._times = np.minimum(rows["occurred"], microseconds(utc_now()))
        self._lacks_rare = (~fit.held[:, ranker.is_rare]).astype(np.float32)
        self._preference = RATING_WEIGHT * rows["rating"].astype(np.float64)
        self._preference -= prefers_proven * UNCONFIRMED_PENALTY * (rows["outcome"] == UNCONFIRMED)
        best_score = fit.scores[fit.is_relevant].max() if fit.is_relevant.any() else np.inf
        self._is_close = fit.is_relevant | (fit.scores >= CLOSE_ENOUGH * best_score)
        self._lift = self._overtake(fit.scores + self._preference)

        columns = (rows["episode_id"], self._is_example, rows["user"], rows["advice"], fit.scores)
        listed = [column.tolist() for column in (*columns, fit.is_relevant)]
        self.candidates = list(map(Match, *listed, range(len(rows))))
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
        keys = (self._rows["draw"][group], -self._times[group], -self._preference[group], fits_worse)
        return [self.candidates[at] for at in group[np.lexsort(keys)].tolist()]

    def neighbours(self) -> tuple[Rows, list[float]]:
        """The best cases, copies and near misses included. One that overtook another has that one's score."""
        lifted = np.minimum(self._fit.scores + self._lift, 1)
        best = self._neighbours(lifted, self._is_close)
        return self._rows[best], lifted[best].tolist()

    def why(self, match: Match) -> str:
        query, cosines = self._ranker.query, self._fit.cosines[match.row]
        closest = int(cosines.argmax())
        why = f"Closest to message {query.turns[closest].number} (similarity {cosines[closest]:.2f})"
        heaviest_first = (-self._ranker.term_weights).argsort(kind="stable")
        shared = heaviest_first[self._fit.held[match.row, heaviest_first]]
        words = ", ".join(query.terms[term][0].word for term in shared[:4])
        why += f"; shares the words: {words}." if words else "; no words in common."
        return f"{why} It goes ahead of an older case of its kind." if self._lift[match.row] else why

    def _sorted(self, values: NDArray[np.float64], among: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Highest first. Ties go to the newer, and then by the id's hash, so that both backends agree."""
        order = np.lexsort((self._rows["draw"], -self._times, -values))
        return order[among[order]]

    def _neighbours(self, values: NDArray[np.float64], among: NDArray[np.bool_]) -> NDArray[np.intp]:
        order = self._sorted(values, among)
        is_example = self._is_example[order]
        most = np.where(is_example, *NEIGHBOURS)
        return order.compress(np.where(is_example, is_example.cumsum(), (~is_example).cumsum()) <= most)

    def _overtake(self, standing: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each row, the lift that puts it just ahead of the older cases that it overtakes."""
        fit = self._fit
        first = self._neighbours(standing, fit.is_relevant)
        days = (self._times // DAY).astype(np.float32)
        # Pairs of one kind, of which the second has not been rated down. Unless it is newer, its share is 0.
        is_pair = dot_products(fit.vectors[first], fit.vectors) >= self._ranker.space.cosine_at(SAME_KIND)
        is_pair &= self._rows["rating"] >= 0
        is_pair &= (1 - self._lacks_rare[first]) @ self._lacks_rare.T == 0
        share = TOLERANCE * (1 - np.exp2(np.minimum(days[first, None] - days, 0) / HALF_TOLERANCE_DAYS))
        slack = share * fit.scores[first, None] - np.maximum(standing[first, None] - standing, 0)
        leads = np.where(is_pair & (slack > 0), slack / 100, -np.inf)
        lifted = standing
        # One that has overtaken may be overtaken in its turn.
        for _ in range(OVERTAKING_ROUNDS):
            lifted = np.maximum(lifted, (lifted[first, None] + leads).max(axis=0, initial=-np.inf))
        return lifted - standing
