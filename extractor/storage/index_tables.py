"""The recall index's tables. Names and words are stored as hashes. A change here needs a migration."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Float,
    Index,
    Integer,
    LargeBinary,
    SmallInteger,
    Table,
    Text,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, BIT

from extractor.storage.tables import Serial, metadata

CODE_BITS = 512

entries = Table(
    "episode_index",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("episode_id", Text, nullable=False),
    # Which embedding model; two are present during a reindex.
    Column("space", Integer, nullable=False),
    Column("scope", BigInteger, nullable=False),
    # A scope's statistics come from its episodes with the lowest draws.
    Column("draw", BigInteger, nullable=False),
    Column("user", BigInteger, nullable=False),
    Column("conversation", BigInteger, nullable=False),
    # A place in `search.entries.VERDICTS`.
    Column("outcome", SmallInteger, nullable=False),
    Column("state", SmallInteger, nullable=False),
    Column("approved", Boolean, nullable=False),
    # Microseconds since 1970.
    Column("occurred", BigInteger, nullable=False),
    Column("labels", LargeBinary, nullable=False),
    # A signed byte for each dimension.
    Column("vector", LargeBinary, nullable=False),
    Column("terms", LargeBinary, nullable=False),
    # How many of the terms, from the front, say what the episode is about.
    Column("leading", SmallInteger, nullable=False),
    # The vector and the terms as Postgres can index them. SQLite leaves these two, and their indexes, empty.
    Column("code", Text().with_variant(BIT(CODE_BITS), "postgresql")),
    Column("term_list", Text().with_variant(ARRAY(Integer), "postgresql")),
    Column("usefulness", Float, nullable=False, server_default="0"),
    Index("episode_index_episode", "episode_id", "space", unique=True),
    Index("episode_index_scope", "space", "scope", "seq"),
    Index("episode_index_sample", "space", "scope", "draw", "seq", sqlite_where=text("0")),
    Index("episode_index_terms", "term_list", postgresql_using="gin", sqlite_where=text("0")),
    Index(
        "episode_index_nearest",
        "code",
        postgresql_using="hnsw",
        postgresql_ops={"code": "bit_hamming_ops"},
        sqlite_where=text("0"),
    ),
    sqlite_autoincrement=True,
)

# The latest removed rows, for processes that mirror a folder's index in memory.
removals = Table(
    "episode_index_removals",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("entry", BigInteger, nullable=False),
    sqlite_autoincrement=True,
)

# An episode's steps in the form that `search.trails` gives them. They do not depend on the embedding model.
trails = Table(
    "episode_trails",
    metadata,
    Column("episode_id", Text, primary_key=True),
    Column("moves", LargeBinary, nullable=False),
)

# A row for each current lesson. Unlike the tables above, it holds the scope and the user by name.
lesson_index = Table(
    "episode_lesson_index",
    metadata,
    Column("seq", Serial, primary_key=True),
    Column("lesson_id", Text, nullable=False),
    Column("scope", Text, nullable=False),
    Column("owner", Text, nullable=False),
    Column("verified", Boolean, nullable=False),
    Column("space", Integer),
    Column("vector", LargeBinary),
    Index("episode_lesson_index_lesson", "lesson_id", unique=True),
    Index("episode_lesson_index_owner", "scope", "owner", "seq"),
    sqlite_autoincrement=True,
)
