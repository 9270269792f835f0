"""Lessons, preferences and recorded tasks."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "episode_lesson_evidence",
        sa.Column("lesson_id", sa.Text(), nullable=False),
        sa.Column("episode_id", sa.Text(), nullable=False),
        sa.Column("words", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("lesson_id", "episode_id"),
    )
    op.create_index("episode_lesson_evidence_episode", "episode_lesson_evidence", ["episode_id"])
    op.create_table(
        "episode_lessons",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("group_hash", sa.Text(), nullable=True),
        sa.Column("conversation_key", sa.Text(), nullable=True),
        sa.Column("record", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("episode_lessons_conversation", "episode_lessons", ["conversation_key"])
    op.create_index("episode_lessons_scope", "episode_lessons", ["scope", "state"])
    op.create_table(
        "episode_preferences",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("conversation_key", sa.Text(), nullable=True),
        sa.Column("record", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("episode_preferences_conversation", "episode_preferences", ["conversation_key"])
    op.create_index("episode_preferences_user", "episode_preferences", ["user", "scope"])
    op.create_table(
        "episode_task_entries",
        sa.Column("conversation_key", sa.Text(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("record", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("conversation_key", "position"),
    )
