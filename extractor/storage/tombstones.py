"""Hashes of what was forgotten, so that the next import does not bring it back."""

from datetime import datetime

from sqlalchemy import bindparam, delete, select

from extractor.records import utc_now
from extractor.records.base import digest
from extractor.storage.rows import Rows
from extractor.storage.tables import tombstones

_FIND = select(tombstones).where(tombstones.c.digest.in_([bindparam(f"d{n}") for n in range(4)]))


class TombstoneRows(Rows):
    """The tombstones: one for each forgotten conversation, user or scope."""

    def leave_for_conversation(self, key: str) -> None:
        self._leave(_of_conversation(key))

    def leave_for_owner(self, scope: str | None, user: str | None) -> None:
        """None stands for every scope, or every user."""
        self._leave(_of_owner(scope, user))

    def lift(self, key: str) -> None:
        self._connection.execute(delete(tombstones).where(tombstones.c.digest == _of_conversation(key)))

    def forbid(self, key: str, scope: str, user: str | None, ended_at: datetime | None) -> bool:
        """Whether a tombstone keeps this conversation out. A forgotten user or scope may have new ones."""
        own = _of_conversation(key)
        marks = (own, _of_owner(scope, None), _of_owner(scope, user), _of_owner(None, user))
        rows = self._connection.execute(_FIND, {f"d{n}": mark for n, mark in enumerate(marks)}).all()
        return any(row.digest == own or (ended_at and ended_at <= row.forgotten_at) for row in rows)

    def _leave(self, mark: str) -> None:
        when = {"forgotten_at": utc_now()}
        row = self._database.insert(tombstones).values(digest=mark, **when)
        self._connection.execute(row.on_conflict_do_update(index_elements=["digest"], set_=when))


def _of_conversation(key: str) -> str:
    return digest("forgotten conversation", key)


def _of_owner(scope: str | None, user: str | None) -> str:
    return digest("forgotten owner", scope, user)
