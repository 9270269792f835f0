"""Count what a db holds and what it has cost."""

from extractor.jobs import presence
from extractor.jobs.queue import JobQueue
from extractor.jobs.trouble import current_trouble
from extractor.records.report import MemoryStatus
from extractor.sharing.sharer import DEFAULT_SHARING
from extractor.storage.batches import BatchRows, EnrolmentRows
from extractor.storage.catalog import Catalog
from extractor.storage.term_owners import SHARING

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
            "delayed": transaction.queue.delayed(scope, FAILURES_SHOWN),
            "sharing": transaction.settings.get(SHARING) or DEFAULT_SHARING,
            "in_batches": transaction.rows(EnrolmentRows).count(scope=scope),
            "batches": transaction.rows(BatchRows).all(),
        }
        trouble = current_trouble(transaction)
    extracting = presence.is_showing(catalog, presence.EXTRACTING)
    has_work = extracting or counts.get("pending") or counts["in_batches"]
    return MemoryStatus(
        **counts,
        workers=queue.workers() + extracting + presence.is_showing(catalog, presence.WAITING),
        extracting=extracting,
        trouble=trouble if has_work else None,
        paused_until=trouble.next_try_at if trouble and trouble.kind == "daily_limit" else None,
    )
