"""Holds and edited fields become values of their own, and owned episodes are due their shared copies."""

import json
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


def upgrade() -> None:
    connection = op.get_bind()
    episodes = sa.table("episode_records", *map(sa.column, ("id", "user", "state", "record")))
    marks = map(episodes.c.record.contains, ('"lifted_flag":"', '"edited":true'))
    is_due = sa.or_(episodes.c.state != "active", *marks)
    for name in connection.scalars(sa.select(episodes.c.id).where(is_due)).all():
        record = connection.scalar(sa.select(episodes.c.record).where(episodes.c.id == name))
        updated = json.dumps(upgraded_episode(json.loads(record)), ensure_ascii=False, separators=(",", ":"))
        connection.execute(sa.update(episodes).where(episodes.c.id == name).values(record=updated))

    # Words are now counted by another rule. `Sharer.finish_upgrade` counts them again as it makes the copies,
    # a few at a time, since that takes today's code and must reach the store.
    op.execute("DELETE FROM episode_term_owners")
    op.execute("DELETE FROM episode_settings WHERE name = 'terms_uncounted'")
    if connection.scalar(sa.select(sa.exists().where(episodes.c.user.is_not(None)))):
        settings = sa.table("episode_settings", sa.column("name", sa.Text()), sa.column("value", sa.JSON()))
        op.bulk_insert(settings, [{"name": "copies_due", "value": True}])
