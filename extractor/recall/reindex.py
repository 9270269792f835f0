"""Moving a db to another embedding model while it is in use.

The new rows are written beside the old ones under another space number, and one setting makes the switch.
Other writers remove an episode's rows from every space, so a new row that exists is up to date.
"""

from collections.abc import Callable, Sequence

from extractor.errors import SetupError
from extractor.recall.embedder import Embedder
from extractor.recall.entries import prepare
from extractor.recall.space import Space, measure
from extractor.records import Filters, StoredEpisode
from extractor.storage.catalog import Catalog
from extractor.storage.index_rows import SPACE_SETTING, IndexRows, ReindexRows

BATCH = 64
SWEEP = 5000
CATCH_UP_PASSES = 5

Progress = Callable[[int, int], None]


class Reindex:
    """One move to the given embedding model."""

    def __init__(self, catalog: Catalog, embedder: Embedder) -> None:
        self._catalog = catalog
        self._embedder = embedder

    def run(self, on_progress: Progress, on_switch: Callable[[], None]) -> int:
        with self._catalog.database.lock("reindex", 0) as lease:
            if lease is None:
                raise SetupError(f"The db at {self._catalog} is being reindexed already. Wait for that run.")
            # Measured first: a model that cannot be loaded then changes nothing.
            space = measure(self._embedder)
            current = self._catalog.settle(SPACE_SETTING, space.model_dump())["number"]
            self._sweep(keep=current)
            for passes in range(CATCH_UP_PASSES + 1):
                self._copy_missing(space, on_progress)
                if (count := self._switch(space, at_any_cost=passes == CATCH_UP_PASSES)) is not None:
                    break
            on_switch()
            self._sweep(keep=space.number)
            assert count is not None
            on_progress(count, count)
            return count

    def _copy_missing(self, space: Space, on_progress: Progress) -> None:
        with self._catalog.read() as transaction:
            total = transaction.episodes.count(Filters(scope=None))
            done = total - transaction.rows(ReindexRows).count_missing(space.number)
        after = ""
        while True:
            with self._catalog.read() as transaction:
                records = transaction.rows(ReindexRows).missing(space.number, after, BATCH)
            if not records:
                return
            prepared = self._rows_for(list(records.values()), space)
            with self._catalog.write() as transaction:
                index = transaction.rows(IndexRows)
                index.guard(alone=True)
                now = transaction.rows(ReindexRows).missing_among(space.number, list(records))
                unchanged = {
                    episode_id for episode_id, record in now.items() if record == records[episode_id]
                }
                index.insert([row for row in prepared if row["episode_id"] in unchanged])
            after = list(records)[-1]
            done += len(records)
            on_progress(min(done, total), total)

    def _switch(self, space: Space, at_any_cost: bool) -> int | None:
        """The number of episodes, or None if some arrived since the last pass."""
        with self._catalog.write() as transaction:
            index = transaction.rows(IndexRows)
            index.guard(alone=True)
            missing = transaction.rows(ReindexRows).missing(space.number)
            if missing and not at_any_cost:
                return None
            # Writers that never pause would put the switch off for ever, so they wait for these last few.
            index.insert(self._rows_for(list(missing.values()), space))
            transaction.settings.put(SPACE_SETTING, space.model_dump())
            return transaction.episodes.count(Filters(scope=None))

    def _rows_for(self, records: Sequence[str], space: Space) -> list[dict[str, object]]:
        stored = [StoredEpisode.model_validate_json(record) for record in records]
        return [
            entry.row for entry in prepare(stored, self._embedder, space, self._catalog.database.is_postgres)
        ]

    def _sweep(self, keep: int) -> None:
        """Delete the rows of other spaces, in transactions short enough for writers to get between."""
        while True:
            with self._catalog.write() as transaction:
                transaction.rows(IndexRows).guard(alone=True)
                if not transaction.rows(ReindexRows).remove_other_spaces(keep, SWEEP):
                    return
