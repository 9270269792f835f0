"""How submitted conversations reach workers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from extractor.jobs.attempt import Job
from extractor.records.conversation import Conversation
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.database import Lease
from extractor.storage.queue import QueueRows

POLL_SECONDS = 0.2
GRACE_SECONDS = 8.0
"""How long the calls under way get to finish when a run is stopped."""


class JobQueue:
    """Delivers each conversation that is due, at least once.

    In a folder the pending rows are the whole queue. A file lock elects one worker, until it dies or freezes.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def prepare(self) -> None:
        """Create what the queue needs. Call it before the transaction that enqueues."""

    def enqueue(self, transaction: Transaction, conversation: Conversation) -> None:
        """Add a job, inside the transaction that stores the transcript."""

    def workers(self) -> int:
        """How many workers serve this queue, in any process."""
        with self._catalog.database.lock("worker", 0) as was_free:
            return int(not was_free)

    @contextmanager
    def consume(self, concurrency: int, stop: threading.Event) -> Iterator[Iterator[Job | None]]:
        """Jobs as they come due, with a None at least every `POLL_SECONDS` in between.

        They end at `stop`, or sooner if it is another worker's turn. Settle them before the block ends.
        """
        with self._catalog.database.lock("worker", 0) as lease:
            if not lease:
                stop.wait(POLL_SECONDS)
            yield self._due(lease, concurrency, stop) if lease else iter([None])

    def _due(self, lease: Lease, concurrency: int, stop: threading.Event) -> Iterator[Job | None]:
        in_hand: dict[str, Job] = {}
        has_settled = threading.Event()
        while not stop.is_set() and lease.is_held():
            has_settled.clear()
            in_hand = {key: job for key, job in in_hand.items() if not job.settled.done()}
            # Jobs are fetched in bulk: a query for each finished job would cost more than it saves.
            if len(in_hand) <= concurrency:
                with self._catalog.read() as transaction:
                    due = transaction.rows(QueueRows).due(concurrency * 2)
                for key in due:
                    if key not in in_hand and not stop.is_set():
                        job = in_hand[key] = Job(key, is_queued=True)
                        job.settled.add_done_callback(lambda _: has_settled.set())
                        yield job
            yield None
            has_settled.wait(POLL_SECONDS)
