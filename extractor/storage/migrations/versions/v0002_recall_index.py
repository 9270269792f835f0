"""The recall index."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY, BIT

from extractor.errors import SetupError

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    if op.get_bind().dialect.name == "postgresql":
        _enable_pgvector()
    serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "episode_index",
        sa.Column("seq", serial, nullable=False),
        sa.Column("episode_id", sa.Text(), nullable=False),
        sa.Column("space", sa.Integer(), nullable=False),
        sa.Column("scope", sa.BigInteger(), nullable=False),
        sa.Column("draw", sa.BigInteger(), nullable=False),
        sa.Column("user", sa.BigInteger(), nullable=False),
        sa.Column("conversation", sa.BigInteger(), nullable=False),
        sa.Column("outcome", sa.SmallInteger(), nullable=False),
        sa.Column("state", sa.SmallInteger(), nullable=False),
        sa.Column("approved", sa.Boolean(), nullable=False),
        sa.Column("occurred", sa.BigInteger(), nullable=False),
        sa.Column("labels", sa.LargeBinary(), nullable=False),
        sa.Column("vector", sa.LargeBinary(), nullable=False),
        sa.Column("terms", sa.LargeBinary(), nullable=False),
        sa.Column("leading", sa.SmallInteger(), nullable=False),
        sa.Column("code", sa.Text().with_variant(BIT(512), "postgresql"), nullable=True),
        sa.Column("term_list", sa.Text().with_variant(ARRAY(sa.Integer()), "postgresql"), nullable=True),
        sa.PrimaryKeyConstraint("seq"),
        sqlite_autoincrement=True,
    )
    never = sa.text("0")
    op.create_index("episode_index_episode", "episode_index", ["episode_id", "space"], unique=True)
    op.create_index("episode_index_scope", "episode_index", ["space", "scope", "seq"])
    op.create_index(
        "episode_index_sample", "episode_index", ["space", "scope", "draw", "seq"], sqlite_where=never
    )
    op.create_index(
        "episode_index_terms", "episode_index", ["term_list"], postgresql_using="gin", sqlite_where=never
    )
    op.create_index(
        "episode_index_nearest",
        "episode_index",
        ["code"],
        postgresql_using="hnsw",
        postgresql_ops={"code": "bit_hamming_ops"},
        sqlite_where=never,
    )
    op.create_table(
        "episode_index_removals",
        sa.Column("seq", serial, nullable=False),
        sa.Column("entry", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("seq"),
        sqlite_autoincrement=True,
    )


def _enable_pgvector() -> None:
    offered = (
        "SELECT coalesce(installed_version, default_version) "
        "FROM pg_available_extensions WHERE name = 'vector'"
    )
    version = op.get_bind().scalar(sa.text(offered))
    if version is None or [int(part) for part in version.split(".")[:2]] < [0, 8]:
        raise SetupError(
            f"Recall needs pgvector 0.8 or later, and this Postgres server has {version or 'none'}. "
            "Install or update the extension on the server."
        )
    op.execute("CREATE EXTENSION IF NOT EXISTS vector")
