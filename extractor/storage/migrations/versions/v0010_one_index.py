"""Lessons and trails join the episodes' index.

Terms and trails are now worked out by other rules. That takes today's code, so `RecallIndex.finish_upgrade`
does it when the db is first used. The vectors stay as they are.
"""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("episode_index", sa.Column("advice", sa.LargeBinary()))
    op.add_column("episode_index", sa.Column("trail", sa.LargeBinary()))
    op.execute("ALTER TABLE episode_index RENAME COLUMN usefulness TO rating")
    if op.get_bind().dialect.name == "sqlite":
        op.drop_index("episode_index_sample", "episode_index")
        op.create_index("episode_index_sample", "episode_index", ["space", "scope", "draw", "seq"])
    op.create_index(
        "episode_index_latest", "episode_index", ["space", "scope", "occurred"], sqlite_where=sa.text("0")
    )
    is_lesson = sa.text("outcome >= 8")
    op.create_index(
        "episode_index_lessons",
        "episode_index",
        ["scope", "outcome", "space", "user"],
        sqlite_where=is_lesson,
        postgresql_where=is_lesson,
    )
    op.drop_table("episode_lesson_index")
    op.drop_table("episode_trails")
    op.execute("DELETE FROM episode_settings WHERE name = 'index_outdated_after'")
    has_records = "SELECT EXISTS (SELECT 1 FROM episode_records) OR EXISTS (SELECT 1 FROM episode_lessons)"
    if op.get_bind().scalar(sa.text(has_records)):
        op.execute("""INSERT INTO episode_settings (name, value) VALUES ('index_outdated_after', '""')""")
