"""What recall needs for next steps, fixes and lessons. It fills in older episodes' trails itself."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("episode_index", sa.Column("usefulness", sa.Float(), nullable=False, server_default="0"))
    op.create_table(
        "episode_trails",
        sa.Column("episode_id", sa.Text(), nullable=False),
        sa.Column("moves", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("episode_id"),
    )
    if op.get_bind().scalar(sa.select(sa.exists().select_from(sa.table("episode_records")))):
        settings = sa.table("episode_settings", sa.column("name", sa.Text()), sa.column("value", sa.JSON()))
        op.bulk_insert(settings, [{"name": "index_outdated_after", "value": ""}])
    _index_lessons()


def _index_lessons() -> None:
    lesson_index = op.create_table(
        "episode_lesson_index",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("lesson_id", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("verified", sa.Boolean(), nullable=False),
        sa.Column("space", sa.Integer()),
        sa.Column("vector", sa.LargeBinary()),
        sa.PrimaryKeyConstraint("seq"),
        sqlite_autoincrement=True,
    )
    op.create_index("episode_lesson_index_lesson", "episode_lesson_index", ["lesson_id"], unique=True)
    op.create_index("episode_lesson_index_owner", "episode_lesson_index", ["scope", "owner", "seq"])
    current = sa.text("SELECT record FROM episode_lessons WHERE state IN ('hypothesis', 'verified')")
    rows = [
        {
            "lesson_id": lesson["id"],
            "scope": lesson["scope"],
            "owner": lesson.get("user") or "",
            "verified": lesson["state"] == "verified",
        }
        for lesson in map(json.loads, op.get_bind().scalars(current).all())
    ]
    if rows:
        op.bulk_insert(lesson_index, rows)
