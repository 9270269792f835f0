"""All that a recall needs to know before it searches, in one statement."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import ScalarSelect, bindparam, exists, func, select

from extractor.records import utc_now
from extractor.storage.database import Rows
from extractor.storage.index_lessons import NOBODY
from extractor.storage.index_rows import OUTDATED_SETTING, SPACE_NUMBER
from extractor.storage.index_tables import lesson_index
from extractor.storage.learning_tables import preferences
from extractor.storage.store import IS_DUE
from extractor.storage.tables import settings
from extractor.storage.term_owners import SHARING

APPROVED_ONLY = "approved_only"


def _setting(name: str) -> ScalarSelect[Any]:
    return select(settings.c.value).where(settings.c.name == name).scalar_subquery()


def _lessons_stamp(owner: object) -> ScalarSelect[Any]:
    chosen = (lesson_index.c.scope == bindparam("scope"), lesson_index.c.owner == owner)
    return select(func.sum(lesson_index.c.seq) * 1_000_003 + func.count()).where(*chosen).scalar_subquery()


_STANDING = select(
    SPACE_NUMBER.scalar_subquery().label("space_number"),
    _setting(APPROVED_ONLY).label("approved_only"),
    _setting(SHARING).label("sharing"),
    _setting(OUTDATED_SETTING).label("outdated_after"),
    exists().where(IS_DUE).label("has_unpublished"),
    exists().where(lesson_index.c.scope == bindparam("scope")).label("has_lessons"),
    _lessons_stamp(NOBODY).label("common_lessons"),
    _lessons_stamp(bindparam("user")).label("own_lessons"),
    exists()
    .where(preferences.c.scope == bindparam("scope"), preferences.c.user == bindparam("user"))
    .label("has_preferences"),
)


@dataclass(frozen=True)
class Standing:
    """The state of a scope, for one user."""

    space_number: int | None
    approved_only: bool | None
    sharing: Any
    """The db's setting, or None while it has the default."""
    outdated_after: str | None
    """Not None while some index rows are as an older version wrote them."""
    has_unpublished: bool
    has_lessons: bool
    common_lessons: int | None
    """A number that changes whenever a lesson without an owner does. None when there is no such lesson."""
    own_lessons: int | None
    """The same for the lessons of the user's own tasks."""
    has_preferences: bool


class StandingRows(Rows):
    """Reads from the settings, the lessons, the preferences and the outbox at once."""

    def of(self, scope: str, user: str | None) -> Standing:
        asked = {"scope": scope, "user": user, "now": utc_now()}
        return Standing(**self._connection.execute(_STANDING, asked).mappings().one())
