"""What one query can ask of the index while its read transaction is open."""

from collections.abc import Sequence

import numpy as np

from extractor.recall.backend import ScopeView
from extractor.recall.entries import PROVEN
from extractor.recall.matches import Ranking
from extractor.recall.ranking import POOL, Ranker
from extractor.recall.trails import MOVE, Trail
from extractor.storage.catalog import Transaction
from extractor.storage.index_rows import TrailRows
from extractor.storage.index_search import RowFilter
from extractor.storage.standing import Standing


class Search:
    """One query's use of the index. An empty db has no `view`, and a query without turns has no `ranker`."""

    def __init__(
        self,
        transaction: Transaction,
        standing: Standing,
        view: ScopeView | None = None,
        ranker: Ranker | None = None,
    ) -> None:
        self.transaction = transaction
        self.standing = standing
        self._view = view
        self._ranker = ranker

    def ranking(
        self, chosen: RowFilter, wanted: int, judged: int = 0, *, prefers_proven: bool = False
    ) -> Ranking:
        """Judge `judged` candidates, or more if that does not give `wanted` distinct matches."""
        if not all(chosen.among.values()) or self._ranker is None or self._view is None:
            return Ranking()
        # The first few candidates usually settle it. The pool is for when they are irrelevant or copies.
        count = max(2 * wanted + 2, judged)
        while True:
            candidates = self._view.candidates(self._ranker, chosen, count)
            ranking = self._ranker.ranked(candidates, count, prefers_proven=prefers_proven)
            if count >= POOL or not ranking.may_go_on or len(ranking.places(wanted)[0]) == wanted:
                return ranking
            count = POOL

    def having_error(self, error: int, chosen: RowFilter, count: int) -> dict[str, bool]:
        """The latest episodes that met this error, whatever their task, and whether each is proven."""
        if not error or not all(chosen.among.values()) or self._view is None:
            return {}
        holders = self._view.newest_holding(error, chosen, count)
        return {name: verdict == PROVEN for name, verdict in holders.items()}

    def trails(self, episode_ids: Sequence[str]) -> dict[str, Trail]:
        """In the order given, of those episodes that have any steps."""
        found = self.transaction.rows(TrailRows).of(episode_ids)
        return {name: np.frombuffer(found[name], MOVE) for name in episode_ids if name in found}
