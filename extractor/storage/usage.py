"""What the calls to models have used and cost."""

from sqlalchemy import func, insert, select

from extractor.records import Usage, utc_now
from extractor.records.base import digest
from extractor.storage.rows import Rows
from extractor.storage.tables import usage

_ADD = insert(usage)


class UsageRows(Rows):
    """Tokens and costs. The scope is hashed, so that totals outlive a forgotten scope without naming it."""

    def add(self, scope: str, model: str, used: Usage) -> None:
        if used.calls:
            row = {"at": utc_now(), "scope_digest": digest(scope), "model": model, **used.model_dump()}
            self._connection.execute(_ADD, row)

    def total(self, scope: str | None) -> Usage:
        sums = select(*(func.coalesce(func.sum(usage.c[name]), 0).label(name) for name in Usage.model_fields))
        query = sums.where(usage.c.scope_digest == digest(scope)) if scope else sums
        return Usage(**self._connection.execute(query).one()._asdict())

    def models(self) -> list[str]:
        """Every model that has been called for this db."""
        return sorted(self._connection.scalars(select(usage.c.model).distinct()))
