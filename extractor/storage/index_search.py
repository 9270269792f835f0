"""What a recall reads beside the index's rows: the db's settings, trails, and the lessons that it shows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ScalarSelect, bindparam, exists, func, literal, literal_column, select, union_all

from extractor.records import utc_now
from extractor.records.knowledge import Lesson
from extractor.storage.database import Rows
from extractor.storage.index import LESSON, PINNED_LESSON, SPACE_NUMBER, UNEMBEDDED, entries, key, removals
from extractor.storage.learning import evidence, lessons, preferences
from extractor.storage.store import IS_DUE
from extractor.storage.tables import settings
from extractor.storage.term_owners import SHARING

APPROVED_ONLY = "approved_only"

_row = entries.c
_IN_SCOPE = _row.scope == bindparam("scope_key")
# With a literal, since SQLite uses a partial index only for a condition that repeats its own.
_SCOPES_LESSONS = (_row.outcome >= literal_column(str(LESSON))) & _IN_SCOPE
_UNEMBEDDED = select(_row.episode_id).where(
    _SCOPES_LESSONS,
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
    exists().where(_SCOPES_LESSONS),
    _UNEMBEDDED.exists(),
    exists().where(preferences.c.scope == bindparam("scope"), preferences.c.user == bindparam("user")),
    select(func.coalesce(func.max(_row.seq), 0))
    .where(_row.space == SPACE_NUMBER, _IN_SCOPE)
    .scalar_subquery(),
    select(func.coalesce(func.max(removals.c.seq), 0)).scalar_subquery(),
)
_UNEMBEDDED_LESSONS = select(lessons.c.record).where(lessons.c.id.in_(_UNEMBEDDED))
_PINNED = select(_row.episode_id).where(_SCOPES_LESSONS, _row.outcome == PINNED_LESSON)
_CITING = select(evidence.c.lesson_id).where(evidence.c.episode_id.in_(bindparam("cited", expanding=True)))
_NAMED = select(_row.episode_id).where(_row.episode_id.in_(bindparam("ids", expanding=True)))
_WANTED = lessons.c.id.in_(union_all(_NAMED, _PINNED, _CITING))
_LESSONS = select(lessons.c.record, lessons.c.id.in_(_CITING)).where(_WANTED)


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
        return self._records(Lesson, _UNEMBEDDED_LESSONS, scope_key=key(scope), user_key=key(user))
