"""Rank episodes in the same way on both backends. A backend only narrows a scope down to candidates."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from extractor.recall.embedder import Vectors, unit
from extractor.recall.entries import PROVEN, UNCONFIRMED
from extractor.recall.matches import Ranking
from extractor.recall.query import Query
from extractor.recall.sheet import Sheet
from extractor.recall.space import Space

SAMPLE = 2000
"""A scope's statistics come from this many of its episodes, the same ones on both backends."""
POOL = 300
"""How many of the best candidates are judged when the first few do not settle it."""

# The order. `benchmarks/recall_quality.py` shows what a change to these does.
WORDS_WEIGHT = 0.04
CODE_WEIGHT = 2.0
PASSING_MENTION = 0.5
USUAL_TERMS = 40
MAX_RARITY = 4.5
RARITY_PRIOR = 30
USEFULNESS_WEIGHT = 0.08
"""The most that usefulness moves a score: enough to reorder similar hits, not to promote a poor one."""
UNCONFIRMED_PENALTY = 0.25
"""An unconfirmed example goes behind a success unless it is a far better match."""

# The cut-off, in units of `Space.closeness`. A pair is for a scope without crowding, and for a crowded one.
BAR = (0.60, 1.33)
WORDS_EVIDENCE = (0.30, 0.55)
LENGTH_EVIDENCE = 0.16
HANDFUL = 3
FADED = 0.25
"""A turn with less of the heaviest turn's weight cannot make an episode relevant."""
MAX_USUAL_CLOSENESS = 0.45
NEIGHBOURLY = 0.6
"""With this much of the best match's score, an episode below the cut-off still votes on the next step."""
TELLING_RARITY = 2.0
"""A code this rare makes a match by itself."""


@dataclass(frozen=True)
class Background:
    """What is usual in a scope, whatever the filters."""

    size: int
    mean: Vectors
    terms: NDArray[np.int32]
    """Sorted, once for each episode that has the term."""

    @classmethod
    def of(cls, sample: Sheet) -> "Background":
        return cls(len(sample), unit(sample.vectors).sum(axis=0) / max(len(sample), 1), np.sort(sample.terms))

    def rarity(self, keys: NDArray[np.int32]) -> NDArray[np.float32]:
        holders = self.terms.searchsorted(keys, "right") - self.terms.searchsorted(keys, "left")
        # The prior keeps a word from looking common just because the scope is small.
        rarity: NDArray[np.float64] = np.log((self.size + RARITY_PRIOR) / (holders + 0.5))
        return rarity.clip(max=MAX_RARITY).astype(np.float32)

    def crowding(self, space: Space) -> float:
        """From 0 to 1: how likely the scope is to hold something that resembles a query by chance."""
        alike = float(space.closeness(self.mean @ self.mean[:, None])[0])
        variety = min(max((1.1 - alike) / 0.7, 0.0), 1.0)
        return variety * math.log(max(self.size / HANDFUL, 1)) / math.log(SAMPLE / HANDFUL)


def length_discount(lengths: NDArray[np.int64]) -> NDArray[np.float32]:
    """A long episode holds more words by chance."""
    return (1 / (0.8 + 0.2 * lengths / USUAL_TERMS)).astype(np.float32)


class Ranker:
    """Scores episodes for one query in one scope.

    An episode's merit is `cosine_weight` times its cosine with `direction`, plus the `term_weights` of the
    terms it holds: in full for its leading terms, `PASSING_MENTION` for the rest, times `length_discount`.
    """

    def __init__(self, query: Query, turn_vectors: Vectors, background: Background, space: Space) -> None:
        self._query = query
        self._turn_vectors = turn_vectors
        self._space = space
        self.keys = np.array([term.key for term, _ in query.terms], np.int32)
        self.rarity = background.rarity(self.keys)
        focus = np.array([weight for _, weight in query.terms], np.float32)
        is_code = np.array([term.is_code for term, _ in query.terms], bool)
        self._importance = focus * self.rarity
        self._telling = is_code & (focus >= 0.3) & (self.rarity >= TELLING_RARITY)
        self.term_weights = np.where(is_code, CODE_WEIGHT, 1).astype(np.float32) * self._importance
        self.term_weights *= WORDS_WEIGHT
        self.heaviest_first = (-self.term_weights).argsort(kind="stable")

        turn_weights = np.array([turn.weight for turn in query.turns], np.float32)
        summed = turn_weights @ turn_vectors
        self.direction = unit(summed)
        self.cosine_weight = float(np.linalg.norm(summed)) / space.gap
        self._floor = float(turn_weights.sum()) * space.unrelated / space.gap

        # How close an episode must be to each turn. Closeness that the whole scope has proves little.
        crowding = background.crowding(space)
        usual = space.closeness(turn_vectors @ background.mean).clip(max=MAX_USUAL_CLOSENESS)
        self._bars = float(np.interp(crowding, (0, 1), BAR)) + crowding * usual
        # Follow-ups resemble an episode's opening less than an opening does.
        self._bars -= crowding * LENGTH_EVIDENCE * math.log(min(query.length, 12))
        self._bars[turn_weights < FADED * turn_weights.max()] = np.inf
        self._words_evidence = float(np.interp(crowding, (0, 1), WORDS_EVIDENCE))

    def ranked(self, candidates: Sheet, count: int, *, prefers_proven: bool) -> Ranking:
        """Those of the best `count` candidates that are relevant."""
        vectors = unit(candidates.vectors)
        strengths = self._strengths(candidates)
        merits = self.cosine_weight * (vectors @ self.direction)
        merits += strengths @ self.term_weights * length_discount(candidates.lengths)
        scores = self._scores(merits)
        # Ties go by id, so that both backends agree.
        by_id = candidates.ids.argsort()
        best = by_id[(-scores[by_id]).argsort(kind="stable")[:count]]
        cosines = vectors @ self._turn_vectors.T
        held = strengths > 0
        is_relevant = self._relevant(cosines[best], held[best])
        rows = best[is_relevant]
        if not len(rows):
            return Ranking(may_go_on=len(candidates) >= count)
        near = best[is_relevant | (scores[best] >= NEIGHBOURLY * scores[rows[0]])]
        standings = scores[rows] + USEFULNESS_WEIGHT * candidates.usefulness[rows]
        if prefers_proven:
            standings -= UNCONFIRMED_PENALTY * (candidates.verdicts[rows] == UNCONFIRMED)
        rows = rows[(-standings).argsort(kind="stable")]
        vectors = vectors[rows]
        return Ranking(
            ids=candidates.ids[rows].tolist(),
            scores=scores[rows].tolist(),
            proven=set(candidates.ids[near[candidates.verdicts[near] == PROVEN]].tolist()),
            neighbours=dict(zip(candidates.ids[near].tolist(), scores[near].tolist(), strict=True)),
            may_go_on=len(candidates) >= count,
            why=lambda at: self._why(cosines[rows[at]], held[rows[at]]),
            copies_of=cache(
                lambda at: np.flatnonzero(vectors @ vectors[at] >= self._space.copy_above).tolist()
            ),
        )

    def _strengths(self, sheet: Sheet) -> NDArray[np.float32]:
        """For each episode and each term of the query: 1, `PASSING_MENTION` or 0."""
        strengths = np.zeros((len(sheet), len(self.keys)), np.float32)
        columns, places = np.divmod(np.flatnonzero(self.keys[:, None] == sheet.terms), len(sheet.terms) or 1)
        rows = sheet.starts.searchsorted(places, "right") - 1
        is_leading = places - sheet.starts[rows] < sheet.leading[rows]
        strengths[rows, columns] = np.where(is_leading, 1, PASSING_MENTION)
        return strengths

    def _scores(self, merits: NDArray[np.float32]) -> NDArray[np.float64]:
        perfect = self.cosine_weight + float(self.term_weights.sum()) * 1.25
        scores = (merits.astype(np.float64) - self._floor) / max(perfect - self._floor, 1e-6)
        # Rounded, so that equal episodes tie whatever the order of the additions.
        return scores.clip(0, 1).round(5)

    def _relevant(self, cosines: NDArray[np.float32], held: NDArray[np.bool_]) -> NDArray[np.bool_]:
        shared = held @ self._importance
        margin = (self._space.closeness(cosines) - self._bars).max(axis=1)
        resembles = margin + self._words_evidence * shared / np.linalg.norm(self._importance) >= 0
        has_every_word = shared >= 0.95 * self._importance.sum()
        return np.asarray(resembles | has_every_word | held[:, self._telling].any(axis=1))

    def _why(self, cosines: NDArray[np.float32], held: NDArray[np.bool_]) -> str:
        closest = int(cosines.argmax())
        why = f"Closest to message {self._query.turns[closest].number} (similarity {cosines[closest]:.2f})"
        heaviest = self.heaviest_first[held[self.heaviest_first]][:4].tolist()
        words = ", ".join(self._query.terms[at][0].word for at in heaviest)
        return f"{why}; shares the words: {words}." if words else f"{why}; no words in common."
