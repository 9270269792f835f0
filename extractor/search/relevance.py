"""Compare short texts by meaning."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from extractor.records import Message
from extractor.search.index import RecallIndex

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_CACHED_TEXTS = 20_000

Item = TypeVar("Item")


def recent_requests(messages: Sequence[Message]) -> list[str]:
    """The user's last few turns that say more than "yes" or a number."""
    said = [
        message.content[:600] for message in messages if message.role == "user" and message.content.strip()
    ]
    return [text for text in said if len(text.split()) > 2][-3:] or said[-1:]


class Relevance:
    """Lessons and preferences are few, so they are embedded when first compared and never indexed."""

    def __init__(self, index: RecallIndex) -> None:
        self._index = index
        self._vectors: dict[tuple[bytes, str], NDArray[np.float32]] = {}

    def scores(self, texts: Sequence[str], queries: Sequence[str]) -> list[float]:
        """For each text, its best similarity to a query, less the level at which two are alike."""
        if not texts or not queries:
            return [-1.0] * len(texts)
        # The probe's vector tells one embedding model from another after a reindex.
        embedded = self._index.embed(["memory", *queries])
        model, asked = embedded[0].round(2).tobytes(), embedded[1:]
        vectors = self._vectors if len(self._vectors) < _CACHED_TEXTS else {}
        if new := [text for text in dict.fromkeys(texts) if (model, text) not in vectors]:
            vectors.update(
                ((model, text), vector) for text, vector in zip(new, self._index.embed(new), strict=True)
            )
        self._vectors = vectors
        return [float((asked @ vectors[model, text]).max()) - self._index.similar_above for text in texts]


def best_first(items: Sequence[Item], scores: Sequence[float]) -> list[Item]:
    """Those with a score of zero or more."""
    ranked = sorted(zip(scores, items, strict=True), key=lambda pair: pair[0], reverse=True)
    return [item for score, item in ranked if score >= 0]
