"""How pending conversations reach workers. For a folder, the catalog's pending rows are the queue."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Protocol

from sqlalchemy import Connection, select

from extractor.records import utc_now
from extractor.records.conversation import Conversation
from extractor.storage.database import Database
from extractor.storage.tables import conversations
from extractor.threads import DaemonPool

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Shift:
    """What a worker hands to its queue."""

    run: Callable[[str], None]
    """Process the conversation with this key, if it is still due. It never raises."""
    concurrency: int
    stop: threading.Event
    grace_seconds: float


class Queue(Protocol):
    def prepare(self) -> None:
        """Create what the queue needs. Call it before the transaction that enqueues."""

    def enqueue(self, connection: Connection, conversation: Conversation) -> None:
        """Inside the transaction that stores the transcript."""

    def serve(self, shift: Shift) -> None:
        """Run due jobs until told to stop, then give those in hand their grace."""

    def wake(self) -> None:
        """Rows were made due without `enqueue`."""

    def workers(self) -> int:
        """How many are at work, in any process."""


class FolderQueue:
    """A file lock elects one worker. It ends with its process, and the next one takes what is pending."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._news = threading.Event()

    def prepare(self) -> None:
        """It needs only the catalog."""

    def enqueue(self, connection: Connection, conversation: Conversation) -> None:
        """The pending row is the job, and the worker's next poll finds it."""

    def wake(self) -> None:
        self._news.set()

    def workers(self) -> int:
        with self._database.lock("worker", wait=False) as was_free:
            return int(not was_free)

    def serve(self, shift: Shift) -> None:
        while not shift.stop.is_set():
            with self._database.lock("worker", wait=False) as elected:
                if elected:
                    return self._work(shift)
            shift.stop.wait(POLL_SECONDS)
        return None

    def _work(self, shift: Shift) -> None:
        in_hand: dict[str, Future[None]] = {}
        with DaemonPool(shift.concurrency) as pool:
            try:
                while not shift.stop.is_set():
                    self._news.clear()
                    in_hand = {key: job for key, job in in_hand.items() if not job.done()}
                    # Topped up in bulk: a query for each finished job would cost more than it saves.
                    for key in self._due(shift.concurrency * 2) if len(in_hand) <= shift.concurrency else ():
                        if key not in in_hand:
                            in_hand[key] = pool.submit(functools.partial(shift.run, key))
                            in_hand[key].add_done_callback(lambda _: self._news.set())
                    self._news.wait(POLL_SECONDS)
            finally:
                wait(in_hand.values(), shift.grace_seconds)

    def _due(self, limit: int) -> list[str]:
        due = (conversations.c.status == "pending", conversations.c.due_at <= utc_now())
        query = select(conversations.c.key).where(*due).order_by(conversations.c.due_at).limit(limit)
        with self._database.read() as connection:
            return list(connection.scalars(query))


def open_queue(database: Database) -> Queue:
    if not database.is_postgres:
        return FolderQueue(database)
    from extractor.jobs.postgres_queue import PostgresQueue

    return PostgresQueue(database)
