"""Counts of terms by user. A db that is in use already keeps the strict way of sharing."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "episode_term_owners",
        sa.Column("term", sa.BigInteger(), nullable=False),
        sa.Column("owner", sa.BigInteger(), nullable=False),
        sa.Column("episode_id", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("term", "owner", "episode_id"),
        sqlite_with_rowid=False,
    )
    op.create_index("episode_term_owners_episode", "episode_term_owners", ["episode_id"])
    used = (sa.exists().select_from(sa.table(name)) for name in ("episode_settings", "episode_conversations"))
    if op.get_bind().scalar(sa.select(sa.or_(*used))):
        settings = sa.table("episode_settings", sa.column("name", sa.Text()), sa.column("value", sa.JSON()))
        op.bulk_insert(
            settings, [{"name": "sharing", "value": "strict"}, {"name": "terms_uncounted", "value": True}]
        )
