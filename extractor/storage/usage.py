"""What the calls to models have used and cost."""

from datetime import datetime

from sqlalchemy import delete, func, insert, or_, select, update

from extractor.records import Usage, utc_now
from extractor.records.base import digest
from extractor.storage.database import Rows
from extractor.storage.tables import usage

_ADD = insert(usage).returning(usage.c.seq)
_LOCK = digest("daily budget")
# The most that a call under way could cost. If its cost is never known, as after a crash, the row stays so.
_IS_RESERVATION = usage.c.calls == 0


class UsageRows(Rows):
    """Tokens and costs. The scope is hashed, so that totals outlive a forgotten scope without naming it."""

    def add(self, scope: str, model: str, used: Usage) -> int:
        """Returns the row's number. A cost without calls is a reservation."""
        row = {"at": utc_now(), "scope_digest": digest(scope), "model": model, **used.model_dump()}
        number: int = self._connection.execute(_ADD, row).scalar_one()
        return number

    def settle(self, reservation: int, used: Usage) -> None:
        self.lock()
        change = update(usage).values(at=utc_now(), **used.model_dump()) if used.calls else delete(usage)
        self._connection.execute(change.where(usage.c.seq == reservation))

    def lock(self) -> None:
        """Begin with this to compare spending with the budget, so that nothing changes between the sums."""
        self._database.serialise(self._connection, _LOCK)

    def cost_since(self, start: datetime | None, reserved_since: datetime) -> float:
        """What was booked since `start`, if one is given, and what is still reserved."""
        reserved = _IS_RESERVATION & (usage.c.at >= reserved_since)
        query = select(func.sum(usage.c.cost)).where(
            or_(reserved, usage.c.at >= start) if start else reserved
        )
        return self._connection.scalar(query) or 0.0

    def total(self, scope: str | None) -> Usage:
        sums = select(*(func.coalesce(func.sum(usage.c[name]), 0).label(name) for name in Usage.model_fields))
        query = sums.where(usage.c.scope_digest == digest(scope)) if scope else sums
        return Usage(**self._connection.execute(query.where(~_IS_RESERVATION)).one()._asdict())
