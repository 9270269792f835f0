"""What the index asks of a kind of db."""

from typing import Protocol

from extractor.records import Filters
from extractor.search.entries import Sheet
from extractor.search.ranking import Background, Ranker
from extractor.search.space import Space
from extractor.storage.transaction import Transaction


class ScopeView(Protocol):
    """One scope, as one read transaction sees it."""

    @property
    def background(self) -> Background:
        """The same object for as long as the scope's sample stays the same."""

    def candidates(self, ranker: Ranker, filters: Filters, count: int) -> Sheet:
        """Admitted episodes, among them the `count` of the highest merit."""


class Backend(Protocol):
    """A folder's mirrors in memory, or Postgres."""

    def view(self, transaction: Transaction, space: Space, scope: str) -> ScopeView: ...
