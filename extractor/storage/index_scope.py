"""The rows of one scope of the index. A folder's are all read, and Postgres searches its own."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import ColumnElement, Connection, Float, Integer, Select, case, cast, func, literal, select
from sqlalchemy.dialects.postgresql import ARRAY, BIT

from extractor.storage.database import Database, Rows
from extractor.storage.index import CODE_BITS, SPACE_NUMBER, RowFilter, entries, key, removals

ROW = {
    **dict.fromkeys(["episode_id", "vector", "terms", "labels", "advice"], "O"),
    **dict.fromkeys(["seq", "draw", "user", "conversation", "occurred"], "i8"),
    "rating": "f4",
    "leading": "i2",
    "outcome": "i1",
    "state": "i1",
    "approved": "?",
}
"""The columns that a search reads, each with its type in numpy's notation."""

Found = list[tuple[Any, ...]]

_row = entries.c
_ROWS = select(*(_row[name] for name in ROW)).where(_row.space == SPACE_NUMBER)


class ScopeRows(Rows):
    """In the space of the db's model."""

    def __init__(self, database: Database, connection: Connection, scope: str) -> None:
        super().__init__(database, connection)
        self._rows = _ROWS.where(_row.scope == key(scope))
        if database.is_postgres:
            # A plan made for one tenant is wrong for one a thousand times larger.
            connection.exec_driver_sql("SET LOCAL plan_cache_mode = force_custom_plan")

    def sample(self, size: int) -> Found:
        """Drawn at random, but the same each time."""
        return self._fetch(self._rows.order_by(_row.draw), size)

    def sample_stamp(self, size: int) -> tuple[Any, ...]:
        """It changes whenever `sample` would."""
        sample = self._rows.with_only_columns(_row.seq).order_by(_row.draw).limit(size).subquery()
        return tuple(self._connection.execute(select(func.count(), func.sum(sample.c.seq))).one())

    def rows_after(self, seq: int, limit: int) -> Found:
        return self._fetch(self._rows.where(_row.seq > seq).order_by(_row.seq), limit)

    def removed_after(self, removal: int) -> list[int] | None:
        """The rows of any scope that were removed since then, or None if that is too long ago to be known."""
        since = select(removals).where(removals.c.seq > removal).order_by(removals.c.seq)
        notes = self._connection.execute(since).all()
        return None if notes and notes[0].seq > removal + 1 else [note.entry for note in notes]

    # Only for Postgres: pgvector finds the nearest codes, and a GIN index the rare words.

    def nearest(self, code: str, chosen: RowFilter, limit: int, *, by_graph: bool = False) -> Found:
        distance = _row.code.op("<~>", return_type=Float)(cast(literal(code), BIT(CODE_BITS)))
        if by_graph:
            options = {"hnsw.ef_search": str(limit), "hnsw.iterative_scan": "relaxed_order"}
            self._connection.execute(select(*(func.set_config(*pair, True) for pair in options.items())))
        # Adding zero hides the HNSW index from the planner.
        return self._fetch(self._admitted(chosen).order_by(distance if by_graph else distance + 0), limit)

    def holding_terms(self, weights: Mapping[int, float], chosen: RowFilter, limit: int) -> Found:
        """Those whose terms weigh the most."""
        merits = [case((_holds_any([term]), weight), else_=0.0) for term, weight in weights.items()]
        holders = self._admitted(chosen).where(_holds_any(list(weights)))
        return self._fetch(holders.order_by(sum(merits[1:], merits[0] + 0).desc()), limit)

    def newest(self, chosen: RowFilter, limit: int, term: int | None) -> Found:
        rows = self._admitted(chosen) if term is None else self._admitted(chosen).where(_holds_any([term]))
        return self._fetch(rows.order_by(_row.occurred.desc()), limit)

    def _admitted(self, chosen: RowFilter) -> Select[*tuple[Any, ...]]:
        starts = [func.pg_catalog.position(_row.labels, label) for label in chosen.labels]
        # A label has eight bytes, so one that starts elsewhere is only the parts of two others.
        return self._rows.where(chosen.applied_to(_row), *(cast(at, Integer) % 8 == 1 for at in starts))

    def _fetch(self, query: Select[*tuple[Any, ...]], limit: int) -> Found:
        with self._connection.execute(query.limit(limit)) as result:
            # The driver's plain tuples: wrapping each in a Row would double a cold start.
            return list(result.cursor.fetchall())


def _holds_any(terms: list[int]) -> ColumnElement[bool]:
    return _row.term_list.bool_op("&&")(cast(terms, ARRAY(Integer)))
