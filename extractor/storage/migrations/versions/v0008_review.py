"""Ratings that a person has overruled, and browser sessions that were ended before their time."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("episode_uses", sa.Column("pardoned", sa.Boolean()))
    op.create_table(
        "episode_ended_sessions",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("expires_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("digest"),
    )
