"""Which conversations of a running agent were given memory, and which were held out to compare them with."""

from typing import NamedTuple

from sqlalchemy import Boolean, Column, Float, Integer, Table, Text, case, exists, func, select

from extractor.records import Filters, Outcome
from extractor.records.base import Record
from extractor.storage.database import Rows
from extractor.storage.episodes import in_period
from extractor.storage.tables import conversations, episodes, metadata

# A row exists only beside its conversation's, which says whose it is and when it was.
arms = Table(
    "episode_arms",
    metadata,
    Column("conversation_key", Text, primary_key=True),
    Column("held_out", Boolean, nullable=False),
    Column("holdout", Float, nullable=False),
    Column("tokens", Integer, nullable=False),
)


class Arm(Record):
    """A conversation's place in the comparison. Only `tokens` changes once it has begun."""

    held_out: bool
    holdout: float
    """The share that was being held out. With 0 or 1, there is nothing to compare the conversation with."""
    tokens: int = 0
    """The most that memory added to one of its prompts."""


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


class ArmRows(Rows):
    """The arm of each conversation that the middleware or a tracker recorded."""

    def get(self, key: str) -> Arm | None:
        query = select(arms.c.held_out, arms.c.holdout, arms.c.tokens).where(arms.c.conversation_key == key)
        row = self._connection.execute(query).first()
        return Arm(**row._asdict()) if row else None

    def put(self, key: str, arm: Arm) -> None:
        """Keep the arm that the conversation began in. One that is not stored, or is forgotten, gets none."""
        stored = select(conversations.c.key).where(conversations.c.key == key).with_for_update()
        if self._connection.scalar(stored) is None:
            return
        row = self._database.insert(arms).values(conversation_key=key, **arm.model_dump())
        self._connection.execute(row.on_conflict_do_nothing())
        self._update(arms, arms.c.conversation_key == key, arms.c.tokens < arm.tokens, tokens=arm.tokens)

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
