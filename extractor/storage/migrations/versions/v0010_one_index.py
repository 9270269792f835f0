"""Lessons join the episodes' index, and every episode's terms and trail are worked out again.

That needs no embedding model. The vectors stay as they are, and lessons get theirs when first searched.
"""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

PAGE = 500


def upgrade() -> None:
    op.add_column("episode_index", sa.Column("advice", sa.BigInteger(), nullable=False, server_default="0"))
    op.execute("ALTER TABLE episode_index RENAME COLUMN usefulness TO rating")
    if op.get_bind().dialect.name == "sqlite":
        op.drop_index("episode_index_sample", "episode_index")
        op.create_index("episode_index_sample", "episode_index", ["space", "scope", "draw", "seq"])
    is_lesson = sa.text("outcome >= 8")
    op.create_index(
        "episode_index_lessons",
        "episode_index",
        ["scope", "outcome", "space", "user"],
        sqlite_where=is_lesson,
        postgresql_where=is_lesson,
    )
    op.drop_table("episode_lesson_index")
    op.execute("DELETE FROM episode_settings WHERE name = 'index_outdated_after'")
    op.execute("DELETE FROM episode_trails")
    _index_episodes_again()
    _index_lessons()


def _index_episodes_again() -> None:
    db = op.get_bind()
    page = sa.text(f"SELECT id, record FROM episode_records WHERE id > :after ORDER BY id LIMIT {PAGE}")
    after = ""
    while records := db.execute(page, {"after": after}).all():
        from extractor.recall.index import plain_columns
        from extractor.recall.trails import stored_trail
        from extractor.records import StoredEpisode

        episodes = [StoredEpisode.model_validate_json(row.record) for row in records]
        rows = [plain_columns(one, db.dialect.name == "postgresql") | {"id": one.id} for one in episodes]
        index = _table("episode_index", "episode_id", *(name for name in rows[0] if name != "id"))
        db.execute(index.update().where(index.c.episode_id == sa.bindparam("id")), rows)
        trails = [{"episode_id": one.id, "moves": moves} for one in episodes if (moves := stored_trail(one))]
        if trails:
            db.execute(_table("episode_trails", *trails[0]).insert(), trails)
        after = records[-1].id


def _index_lessons() -> None:
    from extractor.records.knowledge import Lesson
    from extractor.storage.index import lesson_row

    db = op.get_bind()
    current = sa.text("SELECT record FROM episode_lessons WHERE state IN ('hypothesis', 'verified')")
    if rows := [lesson_row(Lesson.model_validate_json(record)) for record in db.scalars(current).all()]:
        db.execute(_table("episode_index", *rows[0]).insert(), rows)


def _table(name: str, *columns: str) -> sa.TableClause:
    return sa.table(name, *map(sa.column, columns))
