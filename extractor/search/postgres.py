"""The index in Postgres: pgvector finds the nearest codes, and a GIN index the rare words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, Connection, Float, Integer, case, cast, func, literal, select
from sqlalchemy.dialects.postgresql import ARRAY, BIT

from extractor.recent import Recent
from extractor.records import Filters
from extractor.records.base import microseconds
from extractor.search.entries import LABEL, OUTCOMES, SHEET_COLUMNS, STATES, Sheet, key, label_keys
from extractor.search.ranking import SAMPLE, Background, Ranker
from extractor.search.space import Space
from extractor.storage.index_tables import CODE_BITS, entries

SHORTLIST = 1000
"""Up to this many admitted episodes are all ranked. It is also the most that `hnsw.ef_search` allows."""
SCAN_ROWS = 20_000
"""Up to this many admitted episodes are scanned. HNSW filters afterwards, and would miss a small tenant."""
WORD_SHORTLIST = 300
SEARCHED_TERMS = 8
SEARCHED_RARITY = 4.0
"""About one episode in fifty. A commoner word is slow to look up, and the nearest codes have it too."""
CHANGE_LOCK = key("episodes:index")

Conditions = list[ColumnElement[bool]]
Rows = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class PostgresView:
    connection: Connection
    space: Space
    in_scope: Conditions
    background: Background

    def candidates(self, ranker: Ranker, filters: Filters, count: int) -> Sheet:
        admitted = [*self.in_scope, *_conditions(filters)]
        wanted = max(SHORTLIST, count)
        rows = self._nearest(ranker, admitted, wanted)
        if len(rows) == wanted:
            rows = [*rows, *self._holding_rare_terms(ranker, admitted)]
        return Sheet.of(list({row[0]: row for row in rows}.values()), self.space.dimensions)

    def _nearest(self, ranker: Ranker, admitted: Conditions, wanted: int) -> Rows:
        code = cast(literal(self.space.code(ranker.direction)), BIT(CODE_BITS))
        distance = entries.c.code.op("<~>", return_type=Float)(code)
        shortlist = select(*SHEET_COLUMNS).where(*admitted).limit(wanted)
        if self.background.size >= min(SAMPLE, SCAN_ROWS) and self._has_more_than(SCAN_ROWS, admitted):
            self.connection.execute(
                select(
                    func.set_config("hnsw.ef_search", str(SHORTLIST), True),
                    func.set_config("hnsw.iterative_scan", "relaxed_order", True),
                )
            )
            rows = self.connection.execute(shortlist.order_by(distance)).all()
            if len(rows) == wanted:
                return rows
        # Adding zero hides the HNSW index from the planner.
        return self.connection.execute(shortlist.order_by(distance + 0)).all()

    def _has_more_than(self, count: int, admitted: Conditions) -> bool:
        beyond = select(entries.c.seq).where(*admitted).offset(count).limit(1)
        return self.connection.scalar(beyond) is not None

    def _holding_rare_terms(self, ranker: Ranker, admitted: Conditions) -> Rows:
        rare = [at for at in ranker.heaviest_first if ranker.rarity[at] >= SEARCHED_RARITY]
        weights = {int(ranker.keys[at]): float(ranker.term_weights[at]) for at in rare[:SEARCHED_TERMS]}
        if not weights:
            return []
        merits = [case((_holds_any([term]), weight), else_=0.0) for term, weight in weights.items()]
        holders = select(*SHEET_COLUMNS).where(*admitted, _holds_any(list(weights)))
        best = holders.order_by(sum(merits[1:], merits[0] + 0).desc()).limit(WORD_SHORTLIST)
        return self.connection.execute(best).all()


class PostgresBackend:
    def __init__(self) -> None:
        self._backgrounds: Recent[tuple[object, Background]] = Recent(256)

    def begin_snapshot(self, connection: Connection) -> None:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")

    def view(self, connection: Connection, space: Space, scope: str) -> PostgresView:
        # A plan made for one tenant is wrong for one a thousand times larger.
        connection.exec_driver_sql("SET LOCAL plan_cache_mode = force_custom_plan")
        in_scope = [entries.c.space == space.number, entries.c.scope == key(scope)]
        sample = select(entries.c.seq).where(*in_scope).order_by(entries.c.draw).limit(SAMPLE)
        totals = select(func.count(), func.sum(sample.subquery().c.seq))
        stamp = (space.number, *connection.execute(totals).one())
        known = self._backgrounds.get(scope)
        if known is None or known[0] != stamp:
            rows = connection.execute(sample.with_only_columns(*SHEET_COLUMNS)).all()
            known = self._backgrounds.put(scope, (stamp, Background.of(Sheet.of(rows, space.dimensions))))
        return PostgresView(connection, space, in_scope, known[1])

    def guard(self, connection: Connection, *, alone: bool = False) -> None:
        lock = func.pg_advisory_xact_lock if alone else func.pg_advisory_xact_lock_shared
        connection.execute(select(lock(CHANGE_LOCK)))

    def note_removed(self, connection: Connection, seqs: Sequence[int]) -> None:
        """Readers keep no rows."""


def _holds_any(terms: list[int]) -> ColumnElement[bool]:
    return entries.c.term_list.bool_op("&&")(cast(terms, ARRAY(Integer)))


def _conditions(filters: Filters) -> Conditions:
    row, conditions = entries.c, []
    if filters.user is not None:
        conditions.append(row.user == key(filters.user))
    if filters.outcomes:
        conditions.append(row.outcome.in_([OUTCOMES.index(outcome) for outcome in filters.outcomes]))
    if filters.states:
        conditions.append(row.state.in_([STATES.index(state) for state in filters.states]))
    if filters.approved is not None:
        conditions.append(row.approved == filters.approved)
    if filters.since is not None:
        conditions.append(row.occurred >= microseconds(filters.since))
    if filters.until is not None:
        conditions.append(row.occurred < microseconds(filters.until))
    if filters.conversation_id is not None:
        conditions.append(row.conversation == key(filters.conversation_id))
    if filters.exclude_conversation is not None:
        conditions.append(row.conversation != key(filters.exclude_conversation))
    for label in label_keys(filters.tags, filters.metadata):
        place = func.pg_catalog.position(row.labels, np.array(label, LABEL).tobytes(), type_=Integer)
        conditions.append(place % LABEL.itemsize == 1)
    return conditions
