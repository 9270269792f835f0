"""Tables for the work that travels in a provider's batches."""

from sqlalchemy import Boolean, Column, Index, Integer, Table, Text

from extractor.storage.tables import UtcTime, metadata

batches = Table(
    "episode_batches",
    metadata,
    Column("tag", Text, primary_key=True),
    Column("state", Text, nullable=False),
    Column("record", Text, nullable=False),
)

enrolments = Table(
    "episode_enrolments",
    metadata,
    Column("key", Text, primary_key=True),
    Column("content_hash", Text, nullable=False),
    Column("recipe", Text, nullable=False),
    Column("enrolled_at", UtcTime, nullable=False),
    Column("batch", Text),
    Column("rounds", Integer, nullable=False),
    Column("is_cancelled", Boolean, nullable=False),
    # The model's replies so far. They are about the conversation, and are erased with it.
    Column("exchanges", Text, nullable=False),
    Index("episode_enrolments_batch", "batch"),
)
