"""Background extraction on threads of its own, leaving the host's event loop and signals alone."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from sqlalchemy import ColumnElement, or_, update

from extractor.errors import ExtractorError, PausedError, StorageError
from extractor.jobs.process import Processor, paused_until
from extractor.jobs.queue import Queue, Shift
from extractor.jobs.runner import STORAGE_PAUSE_SECONDS, Runner
from extractor.jobs.setup import Setup
from extractor.records import Report, utc_now
from extractor.records.report import Summary
from extractor.storage.catalog import Catalog
from extractor.storage.tables import conversations

GRACE_SECONDS = 8.0
TICK_SECONDS = 0.1
CHORES_EVERY_SECONDS = 600

log = logging.getLogger(__name__)


@dataclass
class Jobs:
    """What a worker works with."""

    catalog: Catalog
    setup: Setup
    processor: Processor
    queue: Queue
    concurrency: int

    def retry(self, scope: str | None) -> int:
        failed = [conversations.c.status == "failed", *([conversations.c.scope == scope] if scope else [])]
        requeued = (
            update(conversations)
            .where(*failed)
            .values(status="pending", attempts=0, crashes=0, due_at=utc_now())
        )
        with self.catalog.database.write() as connection:
            count = connection.execute(requeued).rowcount
        self.queue.wake()
        return count

    def drain(self, *, due_only: bool) -> Summary:
        """Work until nothing is left, here or through another worker. Retries do not wait their turn."""
        started, column = utc_now(), conversations.c
        wanted = [column.status == "pending", column.submitted_at <= started]
        if due_only:
            wanted = [
                column.status == "pending",
                or_(column.due_at <= started, column.attempts > 0, column.due_at == column.submitted_at),
            ]
        worker = Worker(self, is_patient=False)
        if self.catalog.conversations.any(*wanted):
            has_company = self.queue.workers() > 0
            with worker:
                while self._hurry(wanted, started, has_company) and not worker.wait(TICK_SECONDS):
                    pass
        self.catalog.outbox.publish()
        return worker.summary

    def _hurry(self, wanted: Sequence[ColumnElement[bool]], started: datetime, has_company: bool) -> bool:
        """Make the wanted conversations due; False when none is left."""
        now, conversation = utc_now(), self.catalog.conversations
        until = paused_until(self.catalog.database, self.setup.model.name)
        if until and has_company and conversation.any(*wanted):
            # The other worker sleeps until then. Alone, we would just try: the key may have changed.
            raise PausedError(
                f"The daily limit is used up. Come back at {until:%Y-%m-%d %H:%M:%S} UTC.", until
            )
        if conversation.any(*wanted, conversations.c.due_at > now):
            with self.catalog.database.write() as connection:
                connection.execute(
                    update(conversations).where(*wanted, conversations.c.due_at > now).values(due_at=started)
                )
            self.queue.wake()
        return conversation.any(*wanted)


class Worker:
    """Use it in `with` or `async with`, or call `start` and `stop`."""

    def __init__(
        self, jobs: Jobs, chores: Sequence[Callable[[], object]] = (), *, is_patient: bool = True
    ) -> None:
        self._jobs, self._chores, self._is_patient = jobs, chores, is_patient
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []
        self._counting = threading.Lock()
        self._error: Exception | None = None
        self.summary = Summary()
        """What this worker has finished so far."""

    def start(self) -> Self:
        """Raises at once for a missing key, or a db that was set up another way."""
        if not self._threads:
            self._jobs.setup.model.check()
            self._jobs.setup.check()
            self._stop.clear()
            loops = [self._serve, self._publish, *([self._do_chores] if self._chores else [])]
            self._threads = [
                threading.Thread(target=self._keep_going, args=(loop,), daemon=True) for loop in loops
            ]
            for thread in self._threads:
                thread.start()
        return self

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the worker stops by itself, as on a refused key; `stop` then raises the cause."""
        return self._stop.wait(timeout)

    def stop(self) -> None:
        """Jobs in hand get a few seconds to finish; the others stay pending."""
        self._stop.set()
        threads, self._threads = self._threads, []
        for thread in threads:
            thread.join(GRACE_SECONDS * 2)
        error, self._error = self._error, None
        if error:
            raise error
        self._jobs.catalog.outbox.publish()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *raised: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.start)

    async def __aexit__(self, *raised: object) -> None:
        await asyncio.to_thread(self.stop)

    def _keep_going(self, loop: Callable[[], None]) -> None:
        while not self._stop.is_set():
            try:
                loop()
            except Exception as error:  # noqa: BLE001 - `stop` raises it in the caller's thread
                if not (self._is_patient and isinstance(error, StorageError)):
                    self._halt(error)
                    return
                log.warning("%s The worker tries again shortly.", error)
                self._stop.wait(STORAGE_PAUSE_SECONDS)

    def _serve(self) -> None:
        jobs = self._jobs
        runner = Runner(jobs.catalog, jobs.processor, self._stop, self._count, self._halt, self._is_patient)
        jobs.queue.serve(Shift(runner.run, jobs.concurrency, self._stop, GRACE_SECONDS))
        runner.return_jobs()

    def _publish(self) -> None:
        self._jobs.catalog.outbox.publish(wait=False)
        self._stop.wait(TICK_SECONDS * 2)

    def _do_chores(self) -> None:
        with self._jobs.catalog.database.lock("chores", wait=False) as elected:
            for chore in self._chores if elected else ():
                try:
                    chore()
                except ExtractorError as error:
                    log.error("Upkeep failed and will be tried again: %s", error)
        self._stop.wait(CHORES_EVERY_SECONDS)

    def _count(self, report: Report) -> None:
        if report.status != "pending":
            with self._counting:
                self.summary = self.summary.including(report)

    def _halt(self, error: Exception) -> None:
        if self._error is None and self._is_patient:
            log.error(
                "The worker stopped: %s", error if isinstance(error, ExtractorError) else type(error).__name__
            )
        self._error = self._error or error
        self._stop.set()
