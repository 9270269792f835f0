"""Threads, deleted cases, rewrites, the fingerprints of masked values, and no dates in the future."""

import hashlib
from datetime import UTC, datetime
from typing import Any

import orjson
import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

_AWAITS_REWRITING = (
    "Its outcome was reported afterwards, and the model is yet to write it again knowing that."
)


def with_rewrite(conversation: dict[str, Any]) -> dict[str, Any]:
    """An exported conversation from before this format."""
    is_rewrite = conversation.get("reason") == _AWAITS_REWRITING
    return conversation | {"is_rewrite": True, "reason": None} if is_rewrite else conversation


def upgrade() -> None:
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
        thread = hashlib.sha256(orjson.dumps([scope, name.partition("~part-")[0]])).hexdigest()[:32]
        update("thread_key = :thread WHERE key = :key", thread=thread, key=key)

    op.create_index("episode_conversations_thread", table, ["thread_key"])
    op.drop_index("episode_conversations_status")
    op.create_index("episode_conversations_status", table, ["scope", "status", "prompt_version"])
    op.drop_index("episode_records_user")
    op.create_index("episode_records_user", "episode_records", ["scope", "user", "occurred_at", "id"])
