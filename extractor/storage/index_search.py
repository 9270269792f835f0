"""Searches of the index in Postgres: pgvector finds the nearest codes, and a GIN index the rare words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Float, Integer, Select, case, cast, func, literal, select
from sqlalchemy.dialects.postgresql import ARRAY, BIT

from extractor.storage.database import Rows
from extractor.storage.index_rows import SHEET_COLUMNS
from extractor.storage.index_tables import CODE_BITS, entries

Found = Sequence[Sequence[Any]]
"""Rows with `SHEET_COLUMNS`."""

_SHEET = [entries.c[name] for name in SHEET_COLUMNS]


@dataclass(frozen=True)
class RowFilter:
    """`Filters` in the index's own terms."""

    among: Mapping[str, Sequence[int]]
    """For some columns, the values that they may have."""
    not_conversation: int | None = None
    since: int | None = None
    until: int | None = None
    labels: Sequence[int] = ()


class IndexSearchRows(Rows):
    """Searches of the index. Only Postgres runs them, since a folder's index is searched in memory."""

    def plan_for_each_scope(self) -> None:
        # A plan made for one tenant is wrong for one a thousand times larger.
        self._connection.exec_driver_sql("SET LOCAL plan_cache_mode = force_custom_plan")

    def sample_stamp(self, chosen: RowFilter, size: int) -> tuple[Any, ...]:
        """It changes whenever `sample` would."""
        totals = select(func.count(), func.sum(_sample(chosen, size).subquery().c.seq))
        return tuple(self._connection.execute(totals).one())

    def sample(self, chosen: RowFilter, size: int) -> Found:
        return self._connection.execute(_sample(chosen, size).with_only_columns(*_SHEET)).all()

    def has_more_than(self, count: int, chosen: RowFilter) -> bool:
        beyond = select(entries.c.seq).where(*_conditions(chosen)).offset(count).limit(1)
        return self._connection.scalar(beyond) is not None

    def nearest_by_scan(self, code: str, chosen: RowFilter, limit: int) -> Found:
        # Adding zero hides the HNSW index from the planner.
        return self._connection.execute(_admitted(chosen).order_by(_distance(code) + 0).limit(limit)).all()

    def nearest_by_graph(self, code: str, chosen: RowFilter, limit: int, breadth: int) -> Found:
        self._connection.execute(
            select(
                func.set_config("hnsw.ef_search", str(breadth), True),
                func.set_config("hnsw.iterative_scan", "relaxed_order", True),
            )
        )
        return self._connection.execute(_admitted(chosen).order_by(_distance(code)).limit(limit)).all()

    def holding_terms(self, weights: Mapping[int, float], chosen: RowFilter, limit: int) -> Found:
        """Those whose terms weigh the most."""
        merits = [case((_holds_any([term]), weight), else_=0.0) for term, weight in weights.items()]
        holders = _admitted(chosen).where(_holds_any(list(weights)))
        return self._connection.execute(
            holders.order_by(sum(merits[1:], merits[0] + 0).desc()).limit(limit)
        ).all()

    def newest_holding(self, term: int, chosen: RowFilter, limit: int) -> dict[str, int]:
        """Episode ids, each with its `outcome`."""
        holders = select(entries.c.episode_id, entries.c.outcome).where(
            *_conditions(chosen), _holds_any([term])
        )
        newest_first = (entries.c.occurred.desc(), entries.c.draw)
        return dict(self._connection.execute(holders.order_by(*newest_first).limit(limit)).all())


def _admitted(chosen: RowFilter) -> Select[*tuple[Any, ...]]:
    return select(*_SHEET).where(*_conditions(chosen))


def _sample(chosen: RowFilter, size: int) -> Select[Any]:
    return select(entries.c.seq).where(*_conditions(chosen)).order_by(entries.c.draw).limit(size)


def _distance(code: str) -> ColumnElement[float]:
    return entries.c.code.op("<~>", return_type=Float)(cast(literal(code), BIT(CODE_BITS)))


def _holds_any(terms: list[int]) -> ColumnElement[bool]:
    return entries.c.term_list.bool_op("&&")(cast(terms, ARRAY(Integer)))


def _conditions(chosen: RowFilter) -> list[ColumnElement[bool]]:
    row = entries.c
    found = [
        row[name] == values[0] if len(values) == 1 else row[name].in_(values)
        for name, values in chosen.among.items()
    ]
    if chosen.not_conversation is not None:
        found.append(row.conversation != chosen.not_conversation)
    if chosen.since is not None:
        found.append(row.occurred >= chosen.since)
    if chosen.until is not None:
        found.append(row.occurred < chosen.until)
    for label in chosen.labels:
        packed = label.to_bytes(8, "little", signed=True)
        found.append(func.pg_catalog.position(row.labels, packed, type_=Integer) % len(packed) == 1)
    return found
