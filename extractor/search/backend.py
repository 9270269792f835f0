"""What the index asks of a database."""

from collections.abc import Sequence
from typing import Protocol

from sqlalchemy import Connection

from extractor.records import Filters
from extractor.search.entries import Sheet
from extractor.search.ranking import Background, Ranker
from extractor.search.space import Space


class ScopeView(Protocol):
    """One scope, as one read transaction sees it."""

    @property
    def background(self) -> Background:
        """The same object for as long as the scope's sample stays the same."""

    def candidates(self, ranker: Ranker, filters: Filters, count: int) -> Sheet:
        """Admitted episodes, among them the `count` of the highest merit."""


class Backend(Protocol):
    def begin_snapshot(self, connection: Connection) -> None:
        """Make the following reads see one moment."""

    def view(self, connection: Connection, space: Space, scope: str) -> ScopeView: ...

    def guard(self, connection: Connection, *, alone: bool = False) -> None:
        """Called before each change. `alone` excludes all other changes until the commit."""

    def note_removed(self, connection: Connection, seqs: Sequence[int]) -> None:
        """Tell the readers that these rows are gone."""
