"""For a folder, the catalog's pending rows are the queue."""

import functools
import threading
from concurrent.futures import Future, wait

from extractor.forking import renew_after_fork
from extractor.jobs.queue import POLL_SECONDS, Consumer
from extractor.records.conversation import Conversation
from extractor.storage.catalog import Catalog
from extractor.storage.locks import Lease
from extractor.storage.transaction import Transaction
from extractor.threads import DaemonPool


class FolderQueue:
    """A file lock elects one worker. When it dies or freezes, the next one takes what is pending."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.after_fork()
        renew_after_fork(self)

    def prepare(self) -> None:
        """There is nothing to create, since this queue needs only the catalog."""

    def enqueue(self, transaction: Transaction, conversation: Conversation) -> None:
        """The pending row is the job, and the worker's next poll finds it."""

    def after_fork(self) -> None:
        self._news = threading.Event()

    def wake(self) -> None:
        self._news.set()

    def workers(self) -> int:
        with self._catalog.database.lock("worker", 0) as was_free:
            return int(not was_free)

    def serve(self, consumer: Consumer) -> None:
        while not consumer.stop.is_set():
            with self._catalog.database.lock("worker", 0) as lease:
                if lease:
                    self._work(consumer, lease)
            consumer.stop.wait(POLL_SECONDS)

    def _work(self, consumer: Consumer, lease: Lease) -> None:
        in_hand: dict[str, Future[None]] = {}
        with DaemonPool(consumer.concurrency) as pool:
            try:
                while not consumer.stop.is_set() and lease.is_held():
                    self._news.clear()
                    in_hand = {key: job for key, job in in_hand.items() if not job.done()}
                    # Jobs are fetched in bulk: a query for each finished job would cost more than it saves.
                    is_running_low = len(in_hand) <= consumer.concurrency
                    due = self._due(consumer.concurrency * 2) if is_running_low else []
                    for key in due:
                        if key not in in_hand:
                            in_hand[key] = pool.submit(functools.partial(consumer.run, key))
                            in_hand[key].add_done_callback(lambda _: self._news.set())
                    self._news.wait(POLL_SECONDS)
            finally:
                wait(in_hand.values(), consumer.grace_seconds)

    def _due(self, limit: int) -> list[str]:
        with self._catalog.read() as transaction:
            return transaction.queue.due(limit)
