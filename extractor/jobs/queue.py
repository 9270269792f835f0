"""How pending conversations reach workers."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from extractor.records.conversation import Conversation
from extractor.storage.transaction import Transaction

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Consumer:
    """What a worker hands to its queue."""

    run: Callable[[str], None]
    """Process the conversation with this key, if it is still due. It never raises."""
    concurrency: int
    stop: threading.Event
    grace_seconds: float


class JobQueue(Protocol):
    """Delivers due conversations to workers. `FolderQueue` and `PostgresQueue` implement it."""

    def prepare(self) -> None:
        """Create what the queue needs. Call it before the transaction that enqueues."""

    def enqueue(self, transaction: Transaction, conversation: Conversation) -> None:
        """Add a job, inside the transaction that stores the transcript."""

    def serve(self, consumer: Consumer) -> None:
        """Run due jobs until told to stop, then give the running ones `grace_seconds` to finish."""

    def wake(self) -> None:
        """Look for due conversations now, since some were made due without `enqueue`."""

    def workers(self) -> int:
        """How many workers serve this queue, in any process."""
