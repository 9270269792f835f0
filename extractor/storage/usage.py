"""What the calls to models have used and cost."""

import uuid
from datetime import datetime

from sqlalchemy import Column, Float, Table, Text, delete, func, insert, select

from extractor.records import Usage, utc_now
from extractor.records.base import digest
from extractor.storage.database import Rows
from extractor.storage.tables import UtcTime, metadata, usage

# The most that each call under way could cost. If its cost is never known, as after a crash, the row stays.
reservations = Table(
    "episode_reservations",
    metadata,
    Column("id", Text, primary_key=True),
    Column("at", UtcTime, nullable=False),
    Column("dollars", Float, nullable=False),
)

_ADD = insert(usage)
_LOCK = digest("daily budget")


class UsageRows(Rows):
    """Tokens and costs. The scope is hashed, so that totals outlive a forgotten scope without naming it."""

    def add(self, scope: str, model: str, used: Usage) -> None:
        if used.calls:
            row = {"at": utc_now(), "scope_digest": digest(scope), "model": model, **used.model_dump()}
            self._connection.execute(_ADD, row)

    def lock(self) -> None:
        """Begin with this to compare spending with the budget and then add to it, or to settle it."""
        self._database.serialise(self._connection, _LOCK)

    def cost_since(self, start: datetime) -> float:
        return self._connection.scalar(select(func.sum(usage.c.cost)).where(usage.c.at >= start)) or 0.0

    def reserved_since(self, start: datetime) -> float:
        query = select(func.sum(reservations.c.dollars)).where(reservations.c.at >= start)
        return self._connection.scalar(query) or 0.0

    def reserve(self, dollars: float, *, drop_before: datetime) -> str:
        self._connection.execute(delete(reservations).where(reservations.c.at < drop_before))
        name = uuid.uuid4().hex
        self._connection.execute(insert(reservations), {"id": name, "at": utc_now(), "dollars": dollars})
        return name

    def release(self, reservation: str) -> None:
        self._connection.execute(delete(reservations).where(reservations.c.id == reservation))

    def total(self, scope: str | None) -> Usage:
        sums = select(*(func.coalesce(func.sum(usage.c[name]), 0).label(name) for name in Usage.model_fields))
        query = sums.where(usage.c.scope_digest == digest(scope)) if scope else sums
        return Usage(**self._connection.execute(query).one()._asdict())
