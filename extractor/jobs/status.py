"""Count what a db holds and what it has cost."""

from typing import Any

from sqlalchemy import func, select

from extractor.jobs.process import paused_until
from extractor.jobs.queue import Queue
from extractor.records.base import digest
from extractor.records.report import MemoryStatus
from extractor.storage.catalog import Catalog
from extractor.storage.tables import conversations, episodes, outbox, usage

FAILURES_SHOWN = 20


def read_status(catalog: Catalog, queue: Queue, scope: str | None) -> MemoryStatus:
    chats, records, calls, changes = (
        (
            [conversations.c.scope == scope],
            [episodes.c.scope == scope],
            [usage.c.scope_digest == digest(scope)],
            [outbox.c.scope == scope],
        )
        if scope
        else ([], [], [], [])
    )
    by_status = select(conversations.c.status, func.count()).where(*chats).group_by(conversations.c.status)
    by_state = select(episodes.c.state, func.count()).where(*records).group_by(episodes.c.state)
    oldest = select(func.min(conversations.c.submitted_at)).where(conversations.c.status == "pending", *chats)
    sums = [
        func.coalesce(func.sum(usage.c[name]), 0).label(name)
        for name in ("calls", "input_tokens", "output_tokens", "cost")
    ]
    with catalog.database.read() as connection:
        states = {row[0]: row[1] for row in connection.execute(by_state)}
        counts: dict[str, Any] = {row[0]: row[1] for row in connection.execute(by_status)}
        counts |= connection.execute(select(*sums).where(*calls)).one()._asdict()
        counts["oldest_pending"] = connection.scalar(oldest)
        counts["unpublished"] = connection.scalar(select(func.count()).select_from(outbox).where(*changes))
    return MemoryStatus(
        **counts,
        episodes=sum(states.values()),
        flagged=states.get("flagged", 0),
        retired=states.get("retired", 0),
        workers=queue.workers(),
        paused_until=paused_until(catalog.database),
        failures=catalog.conversations.latest(
            conversations.c.status == "failed", *chats, limit=FAILURES_SHOWN
        ),
    )
