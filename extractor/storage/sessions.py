"""Browser sessions that were signed out. Every process that serves the db refuses their cookies."""

from datetime import datetime

from sqlalchemy import Column, Table, Text

from extractor.records import utc_now
from extractor.storage.database import Rows
from extractor.storage.tables import UtcTime, metadata

ended_sessions = Table(
    "episode_ended_sessions",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("expires_at", UtcTime, nullable=False),
)


class SessionRows(Rows):
    """The sessions that were signed out. A row is kept until its session would have expired anyway."""

    def end(self, digest: str, expires_at: datetime) -> None:
        self._remove(ended_sessions, ended_sessions.c.expires_at < utc_now())
        row = self._database.insert(ended_sessions).values(digest=digest, expires_at=expires_at)
        self._connection.execute(row.on_conflict_do_nothing())

    def has_ended(self, digest: str) -> bool:
        return bool(self._count(ended_sessions, ended_sessions.c.digest == digest))
