"""Threads, deleted cases, rewrites, the reasons for erasures, and the fingerprints of masked values."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from extractor.records.conversation import thread_key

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
    added = (
        sa.Column("thread_key", sa.Text, nullable=False, server_default=""),
        sa.Column("is_rewrite", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("deleted_spans", sa.JSON, nullable=False, server_default="[]"),
    )
    for column in added:
        op.add_column("episode_conversations", column)
    op.add_column("episode_erasures", sa.Column("reason", sa.Text, nullable=False, server_default="request"))
    op.add_column("episode_erasures", sa.Column("before", sa.DateTime))
    op.create_table(
        "episode_fingerprints",
        sa.Column("conversation_key", sa.Text, primary_key=True),
        sa.Column("record", sa.JSON, nullable=False),
    )

    names = ("key", "scope", "conversation_id", "reason", "thread_key", "is_rewrite")
    conversations = sa.table("episode_conversations", *map(sa.column, names))
    column = conversations.c
    connection = op.get_bind()
    rewrites = conversations.update().where(column.reason == _AWAITS_REWRITING)
    connection.execute(rewrites.values(is_rewrite=sa.true(), reason=None))
    connection.execute(conversations.update().values(thread_key=column.key))
    parts = sa.select(column.key, column.scope, column.conversation_id)
    for key, scope, name in connection.execute(parts.where(column.conversation_id.contains("~part-"))).all():
        part = conversations.update().where(column.key == key)
        connection.execute(part.values(thread_key=thread_key(scope, name)))
    op.create_index("episode_conversations_thread", "episode_conversations", ["thread_key"])
