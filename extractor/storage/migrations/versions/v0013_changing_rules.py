"""Contradictions get a table, episodes a rating from feedback alone, and lessons a count of people."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.create_table(
        "episode_contradictions",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("episode_id", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("is_older", sa.Boolean(), nullable=False),
        sa.Column("group_hash", sa.Text()),
        sa.Column("dismissed", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id", "episode_id"),
    )
    op.create_index("episode_contradictions_episode", "episode_contradictions", ["episode_id"])
    connection = op.get_bind()
    for name, record in connection.execute(sa.text("SELECT id, record FROM episode_lessons")).all():
        record = json.dumps(upgraded_lesson(json.loads(record)), ensure_ascii=False, separators=(",", ":"))
        change = sa.text("UPDATE episode_lessons SET record = :record WHERE id = :id")
        connection.execute(change, {"record": record, "id": name})
    # This column held `usefulness`. The counting is left to `Corrections`, which also tells the store.
    op.execute("UPDATE episode_index SET rating = 0 WHERE rating != 0")
    op.execute(
        "INSERT INTO episode_settings (name, value) SELECT 'counts_due', 'true' FROM episode_records LIMIT 1"
    )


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
