"""Compare short texts by meaning."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from extractor.recall.embedding import Vectors
from extractor.recall.index import RecallIndex
from extractor.recent import Recent

CACHED_TEXTS = 20_000

Item = TypeVar("Item")


class Relevance:
    """Scores texts that are in no index. Each is embedded when it is first compared."""

    def __init__(self, index: RecallIndex) -> None:
        self._index = index
        self._vectors: Recent[Vectors] = Recent(CACHED_TEXTS)

    def scores(self, texts: Sequence[str], queries: Sequence[str]) -> list[float]:
        """For each text, its best similarity to a query, less the level at which two are alike."""
        if not texts or not queries:
            return [-1.0] * len(texts)
        asked = self._index.embed(queries)
        space = self._index.space
        known = {text: self._vectors.get((space.number, text)) for text in texts}
        new = [text for text, vector in known.items() if vector is None]
        for text, vector in zip(new, self._index.embed(new, space), strict=True):
            known[text] = self._vectors.put((space.number, text), vector)
        similarities = np.array([known[text] for text in texts]) @ asked.T
        return [float(best) - space.similar_above for best in similarities.max(axis=1)]


def best_first(items: Sequence[Item], scores: Sequence[float]) -> list[Item]:
    """Those with a score of zero or more."""
    ranked = sorted(zip(scores, items, strict=True), key=lambda pair: pair[0], reverse=True)
    return [item for score, item in ranked if score >= 0]
