"""Release 0.3: shared copies, one index, retention, spending, changing rules and the holdout."""

import hashlib
import json
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_HOLD_BY_OPENING = {
    "Not grounded": "ungrounded",
    "A person has corrected": "ungrounded",
    "The outcome is in doubt": "disputed",
    "It came before a failure": "kept_failing",
}
_AWAITS_REWRITING = (
    "Its outcome was reported afterwards, and the model is yet to write it again knowing that."
)


def upgrade() -> None:
    for step in (_shared_copies, _one_index, _retention, _spending, _changing_rules, _holdout):
        step()


def _shared_copies() -> None:
    """Holds and edited fields become values, and owned episodes are due their shared copies."""
    connection = op.get_bind()
    episodes = sa.table("episode_records", *map(sa.column, ("id", "user", "state", "record")))
    marks = map(episodes.c.record.contains, ('"lifted_flag":"', '"edited":true'))
    is_due = sa.or_(episodes.c.state != "active", *marks)
    for name in connection.scalars(sa.select(episodes.c.id).where(is_due)).all():
        record = connection.scalar(sa.select(episodes.c.record).where(episodes.c.id == name))
        updated = _json(upgraded_episode(json.loads(record)))
        connection.execute(sa.update(episodes).where(episodes.c.id == name).values(record=updated))

    # Words are now counted by another rule. `Sharer.finish_upgrade` counts them again as it makes the copies,
    # a few at a time, since that takes today's code and must reach the store.
    op.execute("DELETE FROM episode_term_owners")
    op.execute("DELETE FROM episode_settings WHERE name = 'terms_uncounted'")
    if connection.scalar(sa.select(sa.exists().where(episodes.c.user.is_not(None)))):
        settings = sa.table("episode_settings", sa.column("name", sa.Text()), sa.column("value", sa.JSON()))
        op.bulk_insert(settings, [{"name": "copies_due", "value": True}])


def _one_index() -> None:
    """Lessons and trails join the index. `RecallIndex.finish_upgrade` works them out; vectors stay."""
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


def _retention() -> None:
    """Threads, deleted cases, rewrites, the fingerprints of masked values, and no dates in the future."""
    table = "episode_conversations"
    op.add_column(table, sa.Column("thread_key", sa.Text, nullable=False, server_default=""))
    op.add_column(table, sa.Column("is_rewrite", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column(table, sa.Column("deleted_spans", sa.JSON, nullable=False, server_default="[]"))
    op.create_table(
        "episode_fingerprints",
        sa.Column("conversation_key", sa.Text, primary_key=True),
        sa.Column("mask_key_id", sa.Text, primary_key=True),
        sa.Column("record", sa.JSON, nullable=False),
    )

    def update(change: str, **values: object) -> None:
        op.execute(sa.text(f"UPDATE {table} SET {change}").bindparams(**values))

    update("is_rewrite = true, reason = NULL WHERE reason = :reason", reason=_AWAITS_REWRITING)
    update("occurred_at = submitted_at WHERE occurred_at > :now", now=datetime.now(UTC).replace(tzinfo=None))
    update("thread_key = key")
    parts = sa.text(f"SELECT key, scope, conversation_id FROM {table} WHERE conversation_id LIKE '%~part-%'")
    for key, scope, name in op.get_bind().execute(parts).all():
        thread = hashlib.sha256(_json([scope, name.partition("~part-")[0]]).encode()).hexdigest()[:32]
        update("thread_key = :thread WHERE key = :key", thread=thread, key=key)

    op.create_index("episode_conversations_thread", table, ["thread_key"])
    op.drop_index("episode_conversations_status")
    op.create_index("episode_conversations_status", table, ["scope", "status", "prompt_version"])
    op.drop_index("episode_records_user")
    op.create_index("episode_records_user", "episode_records", ["scope", "user", "occurred_at", "id"])


def _spending() -> None:
    """What a cost cap allows a conversation in batches, and whether `reprocess` sent it."""
    op.add_column("episode_enrolments", sa.Column("allowance", sa.Float()))
    for name in ("is_capped", "is_redo"):
        flag: sa.Column[bool] = sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
        op.add_column("episode_enrolments", flag)
    # Replies to the earlier prompt cannot be used. Sending again costs money, so it waits to be asked for.
    hold = sa.text(
        "UPDATE episode_conversations SET due_at = :never, reason = 'Its batch was open at an upgrade.' "
        "WHERE status = 'pending' AND key IN (SELECT key FROM episode_enrolments)"
    )
    op.execute(hold.bindparams(never=datetime(9000, 1, 1)))  # noqa: DTZ001 - stored times have no zone
    op.execute("DELETE FROM episode_enrolments")


def _changing_rules() -> None:
    """Contradictions get a table, episodes a rating from feedback alone, and lessons a count of people."""
    op.create_table(
        "episode_contradictions",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("episode_id", sa.Text(), primary_key=True),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("is_older", sa.Boolean(), nullable=False),
        sa.Column("group_hash", sa.Text()),
        sa.Column("dismissed", sa.Boolean(), nullable=False),
    )
    op.create_index("episode_contradictions_episode", "episode_contradictions", ["episode_id"])
    connection = op.get_bind()
    for name, record in connection.execute(sa.text("SELECT id, record FROM episode_lessons")).all():
        record = _json(upgraded_lesson(json.loads(record)))
        change = sa.text("UPDATE episode_lessons SET record = :record WHERE id = :id")
        connection.execute(change, {"record": record, "id": name})
    # This column held `usefulness`. The counting is left to `Corrections`, which also tells the store.
    op.execute("UPDATE episode_index SET rating = 0 WHERE rating != 0")
    op.execute(
        "INSERT INTO episode_settings (name, value) SELECT 'counts_due', 'true' FROM episode_records LIMIT 1"
    )


def _holdout() -> None:
    """Which conversations were held out from memory, and the tokens that it added to the others."""
    op.create_table(
        "episode_arms",
        sa.Column("conversation_key", sa.Text(), primary_key=True),
        sa.Column("held_out", sa.Boolean(), nullable=False),
        sa.Column("holdout", sa.Float(), nullable=False),
        sa.Column("tokens", sa.Integer(), nullable=False),
    )


# Records from before this format. An import of an older export uses these too.


def upgraded_episode(record: dict[str, Any]) -> dict[str, Any]:
    """An episode from before this format, with the holds that its reasons stood for."""
    holds = {}
    for field, worded in (("hold", "state_reason"), ("lifted_hold", "lifted_flag")):
        if reason := record.get(worded):
            found = (hold for opening, hold in _HOLD_BY_OPENING.items() if reason.startswith(opening))
            holds[field] = next(found, "person")
    if record.get("edited") and not record.get("edited_fields") and not record.get("overruled"):
        # Version 0.1 noted only that an episode was edited, so either text may be a person's.
        texts = {"result": record["content"].get("result"), "avoid": record.get("avoid")}
        record = record | {"edited_fields": [name for name, text in texts.items() if text]}
    return holds | record


def with_rewrite(conversation: dict[str, Any]) -> dict[str, Any]:
    """An exported conversation from before this format."""
    is_rewrite = conversation.get("reason") == _AWAITS_REWRITING
    return conversation | {"is_rewrite": True, "reason": None} if is_rewrite else conversation


def upgraded_lesson(lesson: dict[str, Any]) -> dict[str, Any]:
    """A lesson from before this format, with the values that its sentences stood for."""
    if "hold" in lesson:
        return lesson
    is_erased = lesson.get("applies_when") == "(erased)"
    hold = None
    if lesson.get("state_reason") == "A person withdrew it.":
        hold = "person"
    elif lesson.get("state") == "withdrawn" and lesson.get("former_state") and not is_erased:
        hold = "support"
    # Right refusals counted as failures. Only they give a lesson of failures with nothing to avoid.
    side = lesson.get("side", "success") if lesson.get("avoid") or is_erased else "success"
    return lesson | {"hold": hold, "is_erased": is_erased, "side": side}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
