"""Count what a db holds and what it has cost."""

from extractor.jobs.attempts import paused_until
from extractor.jobs.queue import JobQueue
from extractor.records.report import MemoryStatus
from extractor.storage.catalog import Catalog

FAILURES_SHOWN = 20


def read_status(catalog: Catalog, queue: JobQueue, scope: str | None) -> MemoryStatus:
    with catalog.read() as transaction:
        states = transaction.episodes.count_by_state(scope)
        agreed, compared = transaction.episodes.count_agreement(scope)
        counts = {
            **transaction.conversations.count_by_status(scope),
            **transaction.usage.total(scope).model_dump(),
            "episodes": sum(states.values()),
            "flagged": states.get("flagged", 0),
            "retired": states.get("retired", 0),
            "oldest_pending": transaction.queue.oldest(scope),
            "unpublished": transaction.outbox.count(scope),
            "improvable": transaction.conversations.count_written_by_older_prompts(scope),
            "outcomes_compared": compared,
            "outcomes_agreed": agreed,
            "failures": transaction.conversations.latest_with_status("failed", scope, FAILURES_SHOWN),
        }
    return MemoryStatus(**counts, workers=queue.workers(), paused_until=paused_until(catalog))
