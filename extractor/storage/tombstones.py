"""Hashes of what was forgotten, so that the next import does not bring it back."""

from datetime import datetime

from sqlalchemy import Connection, bindparam, delete, select

from extractor.records import utc_now
from extractor.records.base import digest
from extractor.storage.database import Database
from extractor.storage.tables import tombstones

_FIND = select(tombstones).where(tombstones.c.digest.in_([bindparam(f"d{n}") for n in range(4)]))


def of_conversation(key: str) -> str:
    return digest("forgotten conversation", key)


def of_owner(scope: str | None, user: str | None) -> str:
    return digest("forgotten owner", scope, user)


def leave(database: Database, connection: Connection, mark: str, at: datetime | None = None) -> None:
    when = {"forgotten_at": at or utc_now()}
    row = database.insert(tombstones).values(digest=mark, **when)
    connection.execute(row.on_conflict_do_update(index_elements=["digest"], set_=when))


def lift(connection: Connection, key: str) -> None:
    connection.execute(delete(tombstones).where(tombstones.c.digest == of_conversation(key)))


def forbids(
    connection: Connection, key: str, scope: str, user: str | None, ended_at: datetime | None
) -> bool:
    """A forgotten user or scope may have new conversations; only those from before stay out."""
    own = of_conversation(key)
    marks = (own, of_owner(scope, None), of_owner(scope, user), of_owner(None, user))
    rows = connection.execute(_FIND, {f"d{n}": mark for n, mark in enumerate(marks)})
    return any(row.digest == own or (ended_at and ended_at <= row.forgotten_at) for row in rows)
