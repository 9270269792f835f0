"""What a recall reads from the catalog: its settings, the index's rows, and the lessons that it shows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Float,
    Integer,
    ScalarSelect,
    Select,
    bindparam,
    case,
    cast,
    exists,
    func,
    literal,
    select,
    union_all,
)
from sqlalchemy.dialects.postgresql import ARRAY, BIT

from extractor.records import utc_now
from extractor.records.knowledge import Lesson
from extractor.storage.database import Database, Rows
from extractor.storage.index import (
    CODE_BITS,
    IS_LESSON,
    LESSON,
    PINNED_LESSON,
    SPACE_NUMBER,
    UNEMBEDDED,
    RowFilter,
    entries,
    key,
    packed_label,
    removals,
)
from extractor.storage.learning import evidence, lessons, preferences
from extractor.storage.store import IS_DUE
from extractor.storage.tables import settings
from extractor.storage.term_owners import SHARING

APPROVED_ONLY = "approved_only"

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
_IN_SCOPE = _row.scope == bindparam("scope_key")
_UNEMBEDDED = (
    IS_LESSON & _IN_SCOPE,
    _row.outcome.in_([literal(LESSON), literal(PINNED_LESSON)]),
    _row.space == UNEMBEDDED,
    _row.user.in_([literal(0), bindparam("user_key")]),
)


def _setting(name: str) -> ScalarSelect[Any]:
    return select(settings.c.value).where(settings.c.name == name).scalar_subquery()


_STATE = select(
    SPACE_NUMBER,
    _setting(APPROVED_ONLY),
    _setting(SHARING),
    exists().where(IS_DUE),
    exists().where(IS_LESSON, _IN_SCOPE),
    exists().where(*_UNEMBEDDED),
    exists().where(preferences.c.scope == bindparam("scope"), preferences.c.user == bindparam("user")),
    _ROWS.with_only_columns(func.coalesce(func.max(_row.seq), 0)).where(_IN_SCOPE).scalar_subquery(),
    select(func.coalesce(func.max(removals.c.seq), 0)).scalar_subquery(),
)
_RECORDS = select(lessons.c.record)
_UNEMBEDDED_LESSONS = _RECORDS.where(lessons.c.id.in_(select(_row.episode_id).where(*_UNEMBEDDED)))
_PINNED = select(_row.episode_id).where(IS_LESSON, _IN_SCOPE, _row.outcome == PINNED_LESSON)
_CITING = select(evidence.c.lesson_id).where(evidence.c.episode_id.in_(bindparam("cited", expanding=True)))
_LESSONS = _RECORDS.add_columns(lessons.c.id.in_(_CITING)).where(
    lessons.c.id.in_(bindparam("ids", expanding=True)) | lessons.c.id.in_(union_all(_PINNED, _CITING))
)


class ScopeState(NamedTuple):
    """All that a recall for one user needs to know before it searches a scope."""

    space_number: int | None
    approved_only: bool | None
    sharing: Any
    """The db's setting, or None while it has the default."""
    has_unpublished: bool
    has_lessons: bool
    has_unembedded_lessons: bool
    """Among those that this user can find by their text: the user's own, and those without an owner."""
    has_preferences: bool
    last_row: int
    last_removal: int


class SearchRows(Rows):
    """The reads that both kinds of db make."""

    def state(self, scope: str, user: str | None) -> ScopeState:
        asked = {"scope": scope, "user": user, "scope_key": key(scope), "user_key": key(user)}
        return ScopeState(*self._connection.execute(_STATE, asked | {"now": utc_now()}).one())

    def trails(self, seqs: Sequence[int]) -> dict[str, bytes]:
        # Binding fifty numbers would take SQLAlchemy longer than reading their rows takes the db.
        listed = ",".join(map(str, seqs))
        query = f"SELECT episode_id, trail FROM episode_index WHERE seq IN ({listed})"
        return dict(self._connection.exec_driver_sql(query).all()) if listed else {}

    def lessons(self, scope: str, ids: Sequence[str], cited: Sequence[str]) -> list[tuple[Lesson, bool]]:
        """These lessons, the pinned ones and those that cite these episodes, each with whether it does."""
        found = self._connection.execute(_LESSONS, {"scope_key": key(scope), "ids": ids, "cited": cited})
        return [(Lesson.model_validate_json(record), bool(cites)) for record, cites in found]

    def unembedded_lessons(self, scope: str, user: str | None) -> list[Lesson]:
        asked = {"scope_key": key(scope), "user_key": key(user)}
        return list(map(Lesson.model_validate_json, self._connection.scalars(_UNEMBEDDED_LESSONS, asked)))


class ScopeRows(Rows):
    """The rows of one scope. A folder's are all read, and Postgres searches its own."""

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

    def has_more(self, chosen: RowFilter, count: int) -> bool:
        beyond = self._admitted(chosen).with_only_columns(_row.seq).offset(count).limit(1)
        return self._connection.scalar(beyond) is not None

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
        starts = [func.pg_catalog.position(_row.labels, packed_label(label)) for label in chosen.labels]
        # A label has eight bytes, so one that starts elsewhere is only the parts of two others.
        return self._rows.where(chosen.applied_to(_row), *(cast(at, Integer) % 8 == 1 for at in starts))

    def _fetch(self, query: Select[*tuple[Any, ...]], limit: int) -> Found:
        with self._connection.execute(query.limit(limit)) as result:
            # The driver's plain tuples: wrapping each in a Row would double a cold start.
            return list(result.cursor.fetchall())


def _holds_any(terms: list[int]) -> ColumnElement[bool]:
    return _row.term_list.bool_op("&&")(cast(terms, ARRAY(Integer)))
