"""Appended messages, erasures that outlive a crash, and outbox rows that wait their turn."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for name in ("prompt_version", "redaction_version"):
        op.add_column(
            "episode_conversations", sa.Column(name, sa.Integer(), nullable=False, server_default="1")
        )
    op.add_column(
        "episode_conversations", sa.Column("sealed", sa.JSON(), nullable=False, server_default="[]")
    )
    op.add_column("episode_records", sa.Column("model_agreed", sa.Boolean()))
    op.create_index("episode_records_agreement", "episode_records", ["model_agreed", "scope"])
    op.add_column("episode_outbox", sa.Column("refusals", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("episode_outbox", sa.Column("retry_at", sa.DateTime()))
    # A record now has one row in the outbox: its latest.
    op.execute(
        "DELETE FROM episode_outbox WHERE seq NOT IN "
        "(SELECT max(seq) FROM episode_outbox GROUP BY collection, record_id)"
    )
    op.create_table(
        "episode_appendices",
        sa.Column("conversation_key", sa.Text(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("record", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("conversation_key", "position"),
    )
    op.create_table(
        "episode_erasures",
        sa.Column("request", sa.Text(), nullable=False),
        sa.Column("conversation_key", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("request", "conversation_key"),
    )
