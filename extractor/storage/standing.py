"""All that a recall needs to know before it searches, in one statement."""

from dataclasses import dataclass

from sqlalchemy import bindparam, exists, select

from extractor.records import utc_now
from extractor.storage.learning_tables import lessons
from extractor.storage.outbox import IS_DUE
from extractor.storage.rows import Rows
from extractor.storage.tables import settings

APPROVED_ONLY = "approved_only"

_STANDING = select(
    select(settings.c.value).where(settings.c.name == APPROVED_ONLY).scalar_subquery(),
    exists().where(lessons.c.scope == bindparam("scope")),
    exists().where(IS_DUE),
)


@dataclass(frozen=True)
class Standing:
    """The state of a scope."""

    approved_only: bool
    has_lessons: bool
    has_unpublished: bool


class StandingRows(Rows):
    """Reads from the settings, the lessons and the outbox at once."""

    def of(self, scope: str) -> Standing:
        row = self._connection.execute(_STANDING, {"scope": scope, "now": utc_now()}).one()
        return Standing(*map(bool, row))
