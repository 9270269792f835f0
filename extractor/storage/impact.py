"""What became of the conversations that a holdout divided."""

from typing import NamedTuple

from sqlalchemy import case, exists, func, select

from extractor.records import Filters, Outcome
from extractor.storage.arms import arms
from extractor.storage.database import Rows
from extractor.storage.episodes import in_period
from extractor.storage.tables import conversations, episodes


class Trial(NamedTuple):
    """One conversation that could have fallen into either arm."""

    key: str
    content_hash: str
    person: str
    """Its user, or else its key."""
    held_out: bool
    holdout: float
    tokens: int
    supplied: Outcome | None
    judged: int | None
    """1 if every episode with a known outcome is a success, 0 if one is not, and None if there is none."""


class ImpactRows(Rows):
    def trials(self, filters: Filters) -> list[Trial]:
        """Those of the filters' scope and period, in the order of their keys, which is as good as random."""
        could_be_either = (arms.c.holdout > 0) & (arms.c.holdout < 1)
        # Most dbs have no holdout, and SQLite would walk all of a scope's conversations to learn that.
        if not self._connection.scalar(select(exists().where(could_be_either))):
            return []
        column = conversations.c
        judged = select(func.min(case((episodes.c.outcome == "success", 1), else_=0))).where(
            episodes.c.conversation_key == column.key, episodes.c.outcome != "unknown"
        )
        query = select(
            column.key,
            column.content_hash,
            func.coalesce(column.user, column.key),
            arms.c.held_out,
            arms.c.holdout,
            arms.c.tokens,
            func.nullif(column.outcome, "unknown"),
            judged.scalar_subquery(),
        ).where(arms.c.conversation_key == column.key, could_be_either, column.scope == filters.scope)
        query = query.where(*in_period(conversations, filters)).order_by(column.key)
        return [Trial(*row) for row in self._connection.execute(query)]
