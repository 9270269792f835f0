"""Moving a db to another embedding model while it is in use.

The new rows are written beside the old ones under another space number, and one setting makes the switch.
Other writers remove an episode's rows from every space, so a new row that exists is up to date.
"""

from collections.abc import Callable, Sequence

from sqlalchemy import Connection, Select, delete, exists, func, select

from extractor.errors import SetupError
from extractor.records import StoredEpisode
from extractor.search import rows
from extractor.search.backend import Backend
from extractor.search.embedder import Embedder
from extractor.search.entries import prepare
from extractor.search.space import SETTING, Space, measure
from extractor.storage.database import Database
from extractor.storage.index_tables import entries
from extractor.storage.tables import episodes

BATCH = 64
SWEEP = 5000
CATCH_UP_PASSES = 5

Progress = Callable[[int, int], None]


class Reindex:
    def __init__(self, database: Database, backend: Backend, embedder: Embedder) -> None:
        self._database, self._backend, self._embedder = database, backend, embedder

    def run(self, on_progress: Progress, on_switch: Callable[[], None]) -> int:
        with self._database.lock("reindex", wait=False) as held:
            if not held:
                raise SetupError(f"The db at {self._database} is being reindexed already. Wait for that run.")
            # Measured first: a model that cannot be loaded then changes nothing.
            space = measure(self._embedder)
            current = self._database.settle(SETTING, space.model_dump())["number"]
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
        with self._database.read() as connection:
            total = _count_episodes(connection)
            done = total - (
                connection.scalar(select(func.count()).select_from(_missing(space).subquery())) or 0
            )
        after = ""
        while True:
            with self._database.read() as connection:
                page = _missing(space).where(episodes.c.id > after).order_by(episodes.c.id).limit(BATCH)
                records = {row.id: row.record for row in connection.execute(page)}
            if not records:
                return
            prepared = self._rows_for(list(records.values()), space)
            with self._database.write() as connection:
                self._backend.guard(connection, alone=True)
                now = connection.execute(_missing(space).where(episodes.c.id.in_(records)))
                unchanged = {row.id for row in now if row.record == records[row.id]}
                rows.insert(connection, [row for row in prepared if row["episode_id"] in unchanged])
            after, done = list(records)[-1], done + len(records)
            on_progress(min(done, total), total)

    def _switch(self, space: Space, at_any_cost: bool) -> int | None:
        """The number of episodes, or None if some arrived since the last pass."""
        with self._database.write() as connection:
            self._backend.guard(connection, alone=True)
            missing = [row.record for row in connection.execute(_missing(space))]
            if missing and not at_any_cost:
                return None
            # Writers that never pause would put the switch off for ever, so they wait for these last few.
            rows.insert(connection, self._rows_for(missing, space))
            self._database.put_setting(connection, SETTING, space.model_dump())
            return _count_episodes(connection)

    def _rows_for(self, records: Sequence[str], space: Space) -> list[dict[str, object]]:
        stored = [StoredEpisode.model_validate_json(record) for record in records]
        return [entry.row for entry in prepare(stored, self._embedder, space, self._database.is_postgres)]

    def _sweep(self, keep: int) -> None:
        """Delete the rows of other spaces, in transactions short enough for writers to get between."""
        others = select(entries.c.seq).where((entries.c.space < keep) | (entries.c.space > keep)).limit(SWEEP)
        while True:
            with self._database.write() as connection:
                self._backend.guard(connection, alone=True)
                if not connection.execute(delete(entries).where(entries.c.seq.in_(others))).rowcount:
                    return


def _missing(space: Space) -> Select[str, str]:
    has_row = exists().where(entries.c.episode_id == episodes.c.id, entries.c.space == space.number)
    return select(episodes.c.id, episodes.c.record).where(~has_row)


def _count_episodes(connection: Connection) -> int:
    return connection.scalar(select(func.count()).select_from(episodes)) or 0
