"""Which conversations of a running agent were given memory, and which were held out to compare them with."""

from sqlalchemy import Boolean, Column, Float, Integer, Table, Text, select

from extractor.records.base import Record
from extractor.storage.database import Rows
from extractor.storage.tables import conversations, metadata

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
