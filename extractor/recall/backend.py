"""What the index asks of a kind of db."""

from typing import Protocol

from extractor.recall.ranking import Background, Ranker
from extractor.recall.sheet import Sheet
from extractor.recall.space import Space
from extractor.storage.catalog import Transaction
from extractor.storage.index_search import RowFilter


class ScopeView(Protocol):
    """One scope, as one read transaction sees it. It serves one query."""

    @property
    def background(self) -> Background:
        """What is usual in the scope."""

    def candidates(self, ranker: Ranker, chosen: RowFilter, count: int) -> Sheet:
        """Admitted episodes, among them the `count` of the highest merit."""

    def newest_holding(self, term: int, chosen: RowFilter, count: int) -> dict[str, int]:
        """The ids of the latest admitted episodes that have this term, each with its verdict."""


class Backend(Protocol):
    """A folder's mirrors in memory, or Postgres."""

    def view(self, transaction: Transaction, space: Space, scope: str) -> ScopeView: ...
