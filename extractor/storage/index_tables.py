"""The recall index's tables. A change here needs a migration."""

from sqlalchemy import Column, LargeBinary, Table, Text

from extractor.storage.tables import metadata

entries = Table(
    "episode_index",
    metadata,
    Column("episode_id", Text, primary_key=True),
    Column("vector", LargeBinary, nullable=False),
    Column("record", Text, nullable=False),
)
