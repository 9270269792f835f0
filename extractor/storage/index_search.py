"""What a recall reads from the catalog: its settings, the index's rows, and the lessons that it shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import orjson
from sqlalchemy import (
    ColumnElement,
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
from extractor.storage.database import Rows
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
    trails,
)
from extractor.storage.learning import evidence, lessons, preferences
from extractor.storage.store import IS_DUE
from extractor.storage.tables import episodes, settings
from extractor.storage.term_owners import SHARING

APPROVED_ONLY = "approved_only"

NUMBER_COLUMNS = {
    **dict.fromkeys(["seq", "draw", "user", "conversation", "occurred", "advice"], "i8"),
    "rating": "f4",
    "leading": "i2",
    "outcome": "i1",
    "state": "i1",
    "approved": "?",
}
"""Each with its type in numpy's notation."""

Found = Sequence[Sequence[Any]]
"""Rows of the index: the id, the vector, the terms, the labels, and then the `NUMBER_COLUMNS`."""

_row = entries.c
_COLUMNS = [_row[name] for name in ("episode_id", "vector", "terms", "labels", *NUMBER_COLUMNS)]
_IDS = bindparam("ids", expanding=True, type_=_row.episode_id.type)
_IN_SCOPE = (_row.space == SPACE_NUMBER.scalar_subquery(), _row.scope == bindparam("scope_key"))
_SCOPES_LESSONS = (IS_LESSON, _row.scope == bindparam("scope_key"))
_UNEMBEDDED = (
    *_SCOPES_LESSONS,
    _row.outcome.in_([literal(LESSON), literal(PINNED_LESSON)]),
    _row.space == UNEMBEDDED,
    _row.user.in_([literal(0), bindparam("user_key")]),
)


def _setting(name: str) -> ScalarSelect[Any]:
    return select(settings.c.value).where(settings.c.name == name).scalar_subquery()


_STATE = select(
    SPACE_NUMBER.scalar_subquery(),
    _setting(APPROVED_ONLY),
    _setting(SHARING),
    exists().where(IS_DUE),
    exists().where(*_SCOPES_LESSONS),
    exists().where(*_UNEMBEDDED),
    exists().where(preferences.c.scope == bindparam("scope"), preferences.c.user == bindparam("user")),
    select(func.coalesce(func.max(_row.seq), 0)).where(*_IN_SCOPE).scalar_subquery(),
    select(func.coalesce(func.max(removals.c.seq), 0)).scalar_subquery(),
)
_TRAILS = select(trails).where(trails.c.episode_id.in_(_IDS))
_SAMPLED_RECORDS = select(episodes.c.record).where(
    episodes.c.id.in_(select(_row.episode_id).where(*_IN_SCOPE).order_by(_row.draw).limit(bindparam("count")))
)
_ROWS_AFTER = (
    select(*_COLUMNS)
    .where(*_IN_SCOPE, _row.seq > bindparam("after"))
    .order_by(_row.seq)
    .limit(bindparam("count"))
)
_LESSONS = select(lessons.c.record).where(lessons.c.id.in_(_IDS))
_UNEMBEDDED_LESSONS = select(lessons.c.record).where(
    lessons.c.id.in_(select(_row.episode_id).where(*_UNEMBEDDED))
)
_PINNED_OR_CITING = union_all(
    select(_row.episode_id, _row.outcome, _row.approved, _row.occurred).where(
        *_SCOPES_LESSONS, _row.outcome == PINNED_LESSON
    ),
    select(_row.episode_id, _row.outcome, _row.approved, _row.occurred)
    .join(evidence, evidence.c.lesson_id == _row.episode_id)
    .where(evidence.c.episode_id.in_(_IDS)),
)


@dataclass(frozen=True)
class ScopeState:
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

    def trails(self, episode_ids: Sequence[str]) -> dict[str, bytes]:
        return dict(self._connection.execute(_TRAILS, {"ids": episode_ids}).all()) if episode_ids else {}

    def sampled_records(self, scope: str, count: int) -> list[dict[str, Any]]:
        """Episodes of the scope, drawn at random but the same each time."""
        found = self._connection.scalars(_SAMPLED_RECORDS, {"scope_key": key(scope), "count": count})
        return [orjson.loads(record) for record in found]

    def lessons(self, lesson_ids: Sequence[str]) -> dict[str, Lesson]:
        records = self._connection.scalars(_LESSONS, {"ids": lesson_ids}) if lesson_ids else ()
        return {lesson.id: lesson for lesson in map(Lesson.model_validate_json, records)}

    def unembedded_lessons(self, scope: str, user: str | None) -> list[Lesson]:
        asked = {"scope_key": key(scope), "user_key": key(user)}
        return list(map(Lesson.model_validate_json, self._connection.scalars(_UNEMBEDDED_LESSONS, asked)))

    def pinned_and_citing(
        self, scope: str, episode_ids: Sequence[str], verified_only: bool
    ) -> tuple[list[str], list[str]]:
        """The ids of the pinned lessons, and of the others that cite any of the episodes, newest first."""
        rows = self._connection.execute(_PINNED_OR_CITING, {"scope_key": key(scope), "ids": episode_ids})
        newest_first = sorted(set(rows), key=lambda row: (-row.occurred, row.episode_id))
        found = [row for row in newest_first if row.approved or not verified_only]
        pinned = [row.episode_id for row in found if row.outcome == PINNED_LESSON]
        return pinned, [row.episode_id for row in found if row.outcome == LESSON]


class FolderRows(Rows):
    """What a process reads to keep its copy of a folder's index up to date."""

    def rows_after(self, scope: str, after: int, count: int) -> Found:
        asked = {"scope_key": key(scope), "after": after, "count": count}
        with self._connection.execute(_ROWS_AFTER, asked) as result:
            # The driver's plain tuples: wrapping each in a Row would double a cold start.
            return result.cursor.fetchall()

    def removed_after(self, removal: int) -> list[int] | None:
        """The rows removed since then, or None if that is too long ago to be known."""
        since = select(removals).where(removals.c.seq > removal).order_by(removals.c.seq)
        notes = self._connection.execute(since).all()
        return None if notes[0].seq > removal + 1 else [note.entry for note in notes]


class PostgresRows(Rows):
    """Searches that Postgres runs: pgvector finds the nearest codes, and a GIN index the rare words."""

    def plan_for_each_scope(self) -> None:
        # A plan made for one tenant is wrong for one a thousand times larger.
        self._connection.exec_driver_sql("SET LOCAL plan_cache_mode = force_custom_plan")

    def sample_stamp(self, chosen: RowFilter, size: int) -> tuple[Any, ...]:
        """It changes whenever `sample` would."""
        totals = select(func.count(), func.sum(_sample(chosen, size).subquery().c.seq))
        return tuple(self._connection.execute(totals).one())

    def sample(self, chosen: RowFilter, size: int) -> Found:
        return self._connection.execute(_sample(chosen, size).with_only_columns(*_COLUMNS)).all()

    def has_more_than(self, count: int, chosen: RowFilter) -> bool:
        beyond = select(_row.seq).where(*_conditions(chosen)).offset(count).limit(1)
        return self._connection.scalar(beyond) is not None

    def nearest_by_scan(self, code: str, chosen: RowFilter, limit: int) -> Found:
        # Adding zero hides the HNSW index from the planner.
        return self._connection.execute(_admitted(chosen).order_by(_distance(code) + 0).limit(limit)).all()

    def nearest_by_graph(self, code: str, chosen: RowFilter, limit: int) -> Found:
        self._connection.execute(
            select(
                func.set_config("hnsw.ef_search", str(limit), True),
                func.set_config("hnsw.iterative_scan", "relaxed_order", True),
            )
        )
        return self._connection.execute(_admitted(chosen).order_by(_distance(code)).limit(limit)).all()

    def nearest_among_latest(self, code: str, chosen: RowFilter, latest: int, limit: int) -> Found:
        """Of the rows that were written last."""
        last = select(_row.seq).where(*_conditions(chosen)).order_by(_row.seq.desc()).limit(latest)
        nearest = select(*_COLUMNS).where(_row.seq.in_(last)).order_by(_distance(code) + 0).limit(limit)
        return self._connection.execute(nearest).all()

    def holding_terms(self, weights: Mapping[int, float], chosen: RowFilter, limit: int) -> Found:
        """Those whose terms weigh the most."""
        merits = [case((_holds_any([term]), weight), else_=0.0) for term, weight in weights.items()]
        holders = _admitted(chosen).where(_holds_any(list(weights)))
        return self._connection.execute(
            holders.order_by(sum(merits[1:], merits[0] + 0).desc()).limit(limit)
        ).all()

    def newest_holding(self, term: int, chosen: RowFilter, limit: int) -> list[str]:
        holders = select(_row.episode_id).where(*_conditions(chosen), _holds_any([term]))
        return list(self._connection.scalars(holders.order_by(_row.occurred.desc(), _row.draw).limit(limit)))


def _admitted(chosen: RowFilter) -> Select[*tuple[Any, ...]]:
    return select(*_COLUMNS).where(*_conditions(chosen))


def _sample(chosen: RowFilter, size: int) -> Select[Any]:
    return select(_row.seq).where(*_conditions(chosen)).order_by(_row.draw).limit(size)


def _distance(code: str) -> ColumnElement[float]:
    return _row.code.op("<~>", return_type=Float)(cast(literal(code), BIT(CODE_BITS)))


def _holds_any(terms: list[int]) -> ColumnElement[bool]:
    return _row.term_list.bool_op("&&")(cast(terms, ARRAY(Integer)))


def _conditions(chosen: RowFilter) -> list[ColumnElement[bool]]:
    found = [
        _row[name] == values[0] if len(values) == 1 else _row[name].in_(values)
        for name, values in chosen.among.items()
    ]
    if chosen.not_conversation is not None:
        found.append(_row.conversation != chosen.not_conversation)
    if chosen.since is not None:
        found.append(_row.occurred >= chosen.since)
    if chosen.until is not None:
        found.append(_row.occurred < chosen.until)
    for label in map(packed_label, chosen.labels):
        found.append(func.pg_catalog.position(_row.labels, label, type_=Integer) % len(label) == 1)
    return found
