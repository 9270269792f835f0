"""The current lessons with their vectors, so that a recall reads only the few that it shows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, delete, select, update

from extractor.records.knowledge import Lesson
from extractor.storage.database import PAGE, Rows
from extractor.storage.index_tables import lesson_index
from extractor.storage.learning_tables import evidence, lessons

NOBODY = ""
"""The owner of a lesson that is not from one user's task."""

_row = lesson_index.c
_OF_OWNER = select(_row.seq, _row.lesson_id, _row.verified, _row.space, _row.vector).where(
    _row.scope == bindparam("scope"), _row.owner == bindparam("owner")
)
_CITING = (
    select(_row.lesson_id, _row.verified)
    .join(evidence, evidence.c.lesson_id == _row.lesson_id)
    .where(evidence.c.episode_id.in_(bindparam("ids", expanding=True)))
    .order_by(_row.seq.desc())
    .limit(PAGE)
)
_RECORDS = select(lessons.c.record).where(lessons.c.id.in_(bindparam("ids", expanding=True)))
_KEEP_VECTOR = update(lesson_index).where(_row.seq == bindparam("row"))


class IndexedLesson(NamedTuple):
    """A row. It has no vector until a recall first needs one."""

    seq: int
    lesson_id: str
    verified: bool
    space: int | None
    vector: bytes | None


class LessonIndexRows(Rows):
    """The current lessons. A changed one gets a new row, so the count and sum of `seq` show any change."""

    def put(self, lesson: Lesson) -> None:
        self.remove(lesson.id)
        if lesson.is_current:
            row = {"lesson_id": lesson.id, "scope": lesson.scope, "owner": lesson.user or NOBODY}
            self._connection.execute(lesson_index.insert(), row | {"verified": lesson.state == "verified"})

    def remove(self, lesson_id: str) -> None:
        self._connection.execute(delete(lesson_index).where(_row.lesson_id == lesson_id))

    def of_owner(self, scope: str, owner: str) -> list[IndexedLesson]:
        found = self._connection.execute(_OF_OWNER, {"scope": scope, "owner": owner})
        return sorted(IndexedLesson(*row) for row in found)

    def citing(self, episode_ids: Sequence[str]) -> dict[str, bool]:
        """The newest lessons that have any of these episodes as evidence, and whether each is verified."""
        return dict(self._connection.execute(_CITING, {"ids": episode_ids}).all()) if episode_ids else {}

    def records(self, lesson_ids: Sequence[str]) -> dict[str, Lesson]:
        found = (
            Lesson.model_validate_json(record)
            for start in range(0, len(lesson_ids), PAGE)
            for record in self._connection.scalars(_RECORDS, {"ids": lesson_ids[start : start + PAGE]})
        )
        return {lesson.id: lesson for lesson in found}

    def keep_vectors(self, space: int, vectors: Mapping[int, bytes]) -> None:
        """`vectors` goes by `seq`, so a lesson that has changed since it was embedded is left alone."""
        for seq, vector in sorted(vectors.items()):
            # A writer may hold the row and wait for another of ours. Its vector is then made again later.
            is_free = select(_row.seq).where(_row.seq == seq).with_for_update(skip_locked=True)
            if self._connection.scalar(is_free) is not None:
                self._connection.execute(_KEEP_VECTOR, {"row": seq, "space": space, "vector": vector})
