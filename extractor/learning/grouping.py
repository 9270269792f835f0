"""Sort a scope's judged episodes into groups of similar ones."""

from typing import TYPE_CHECKING

from extractor.recall.index import RecallIndex
from extractor.records import Filters
from extractor.storage.catalog import Catalog
from extractor.storage.rows import PAGE

if TYPE_CHECKING:
    from extractor.recall.embedder import Vectors


def similar_groups(catalog: Catalog, index: RecallIndex, scope: str) -> list[list[str]]:
    """The ids in each group.

    Episodes join the nearest group or start one, oldest first, so a new episode never moves an older one.
    """
    judged = Filters(scope=scope, states=("active",), outcomes=("success", "partial", "failure"))
    with catalog.read() as transaction:
        ids = transaction.episodes.ids_oldest_first(judged)
    if not ids:
        return []
    groups = _Groups(index.similar_above)
    for start in range(0, len(ids), PAGE):
        page = ids[start : start + PAGE]
        vectors = index.vectors(page)
        for episode_id in page:
            if episode_id in vectors:
                groups.add(episode_id, vectors[episode_id])
    return groups.members


class _Groups:
    """Row n of `_sums` adds up the vectors of group n, and row n of `_centres` is its direction."""

    def __init__(self, threshold: float) -> None:
        import numpy as np

        self.members: list[list[str]] = []
        self._threshold = threshold
        self._sums = np.empty((0, 0), np.float32)
        self._centres = np.empty((0, 0), np.float32)

    def add(self, episode_id: str, vector: "Vectors") -> None:
        at = self._nearest(vector)
        if at is None:
            at = self._start_group(len(vector))
        self.members[at].append(episode_id)
        self._sums[at] += vector
        length = float(self._sums[at] @ self._sums[at]) ** 0.5
        self._centres[at] = self._sums[at] / max(length, 1e-9)

    def _nearest(self, vector: "Vectors") -> int | None:
        if not self.members:
            return None
        likeness = self._centres[: len(self.members)] @ vector
        return int(likeness.argmax()) if likeness.max() >= self._threshold else None

    def _start_group(self, dimensions: int) -> int:
        import numpy as np

        at = len(self.members)
        if at == len(self._sums):
            shape = (2 * at + 64, dimensions)
            self._sums = np.resize(self._sums, shape)
            self._centres = np.resize(self._centres, shape)
        self._sums[at] = 0
        self.members.append([])
        return at
