"""Extraction that a worker does: submit, retry and drain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from extractor.jobs.trouble import ask_to_try_now
from extractor.jobs.worker import TICK_SECONDS, Worker, WorkerResources
from extractor.pipeline.accept.acceptor import Acceptor, Terms, transcript_report
from extractor.records import Report, Transcript, utc_now
from extractor.records.conversation import LiveTurn
from extractor.records.report import Summary


@dataclass
class BackgroundExtraction:
    """Implements the manager's `submit`, `worker`, `retry` and `drain`."""

    acceptor: Acceptor
    resources: WorkerResources

    def submit(
        self,
        raw: Transcript,
        wait: timedelta,
        append: bool,
        restore_forgotten: bool = False,
        live: LiveTurn | None = None,
    ) -> Report:
        queue = self.resources.queue
        queue.prepare()
        terms = Terms(wait, append, restore_forgotten, enqueue=queue.enqueue, live=live)
        accepted = self.acceptor.accept(raw, terms)
        return accepted if isinstance(accepted, Report) else transcript_report(accepted.transcript, "pending")

    def worker(self, chores: Sequence[Callable[[], object]]) -> Worker:
        return Worker(self.resources, chores)

    def retry(self, scope: str | None, conversation_id: str | None) -> int:
        """Make failed and delayed conversations due now, and end the waits of workers in every process."""
        with self.resources.catalog.write() as transaction:
            count = transaction.queue.try_now(scope, conversation_id)
            ask_to_try_now(transaction)
        self.resources.queue.wake()
        return count

    def drain(self, *, due_only: bool) -> Summary:
        """Work until the queue is empty, whichever worker empties it. Retries are made without their delay.

        Batches that have ended are collected, and the others are not waited for.
        """
        started = utc_now()
        worker = Worker(self.resources, is_patient=False)
        self.resources.eraser.finish_interrupted()
        worker.collect_batches()
        if self._has_work(started, due_only):
            with worker:
                while self._has_work(started, due_only):
                    self._hurry(started, due_only)
                    if worker.wait(TICK_SECONDS):
                        break
        self.resources.catalog.publish()
        return worker.summary

    def _has_work(self, started: datetime, due_only: bool) -> bool:
        with self.resources.catalog.read() as transaction:
            return transaction.queue.has_any_to_drain(started, due_only)

    def _hurry(self, started: datetime, due_only: bool) -> None:
        catalog = self.resources.catalog
        with catalog.read() as transaction:
            if not transaction.queue.has_any_to_hurry(started, due_only):
                return
        with catalog.write() as transaction:
            transaction.queue.hurry(started, due_only)
        self.resources.queue.wake()
