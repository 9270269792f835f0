"""Compare short texts, by their words and by meaning."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from extractor.records import Message
from extractor.search import RecallIndex

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_COMMON = frozenset(
    "about after again agent always and any are ask because been before but can case could "
    "customer did does for "
    "from had has have how into its made make mistake need never not only our should that the "
    "their them then "
    "there they this user want was were what when which while who will with would you your".split()
)
_CACHED_TEXTS = 20_000


def words(text: str) -> set[str]:
    """Lower-case words that carry meaning, without a plural's s."""
    found = {
        word.removesuffix("s") if len(word) > 3 else word for word in re.findall(r"[^\W_]{3,}", text.lower())
    }
    return {word for word in found if word not in _COMMON and f"{word}s" not in _COMMON}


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
