"""Background extraction on threads of its own, leaving the host's event loop and signals alone."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from extractor.errors import ExtractorError, StorageError
from extractor.forking import renew_after_fork
from extractor.jobs.attempts import Attempts
from extractor.jobs.handler import STORAGE_PAUSE_SECONDS, JobHandler
from extractor.jobs.queue import Consumer, JobQueue
from extractor.pipeline.commit.eraser import Eraser
from extractor.pipeline.configuration import Configuration
from extractor.records import Report
from extractor.records.report import Summary
from extractor.storage.catalog import Catalog

GRACE_SECONDS = 8.0
TICK_SECONDS = 0.1
CHORES_EVERY_SECONDS = 600
ERASURES_EVERY_SECONDS = 30

log = logging.getLogger(__name__)


@dataclass
class WorkerResources:
    """What a worker works with."""

    catalog: Catalog
    configuration: Configuration
    attempts: Attempts
    queue: JobQueue
    eraser: Eraser
    concurrency: int


class _Threads:
    """A worker's threads and what they share. In a forked child there are none, and it can start its own."""

    def __init__(self) -> None:
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        self.running: list[threading.Thread] = []
        self.stop = threading.Event()
        self.counting = threading.Lock()


class Worker:
    """Use it in `with` or `async with`, or call `start` and `stop`. It does not follow a fork."""

    def __init__(
        self,
        resources: WorkerResources,
        chores: Sequence[Callable[[], object]] = (),
        *,
        is_patient: bool = True,
    ) -> None:
        self._resources = resources
        self._chores = chores
        self._is_patient = is_patient
        self._error: Exception | None = None
        self.summary = Summary()
        """What this worker has finished so far."""
        self._threads = _Threads()

    def start(self) -> Self:
        """Raises at once for a missing key, or a db that was set up another way."""
        if not self._threads.running:
            self._resources.configuration.model.check()
            self._resources.configuration.checked_recipe()
            self._threads.stop.clear()
            loops = [
                self._serve,
                self._publish,
                self._finish_erasures,
                *([self._do_chores] if self._chores else []),
            ]
            self._threads.running = [
                threading.Thread(target=self._keep_going, args=(loop,), daemon=True) for loop in loops
            ]
            for thread in self._threads.running:
                thread.start()
        return self

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the worker stops by itself, as on a refused key; `stop` then raises the cause."""
        return self._threads.stop.wait(timeout)

    def stop(self) -> None:
        """Jobs in hand get a few seconds to finish; the others stay pending."""
        self._threads.stop.set()
        threads, self._threads.running = self._threads.running, []
        for thread in threads:
            thread.join(GRACE_SECONDS * 2)
        error, self._error = self._error, None
        if error:
            raise error
        self._resources.catalog.publish()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *raised: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.start)

    async def __aexit__(self, *raised: object) -> None:
        await asyncio.to_thread(self.stop)

    def _keep_going(self, loop: Callable[[], None]) -> None:
        while not self._threads.stop.is_set():
            try:
                loop()
            except Exception as error:  # noqa: BLE001 - `stop` raises it in the caller's thread
                if not (self._is_patient and isinstance(error, StorageError)):
                    self._halt(error)
                    return
                log.warning("%s The worker tries again shortly.", error)
                self._threads.stop.wait(STORAGE_PAUSE_SECONDS)

    def _serve(self) -> None:
        resources = self._resources
        stop = self._threads.stop
        handler = JobHandler(
            resources.catalog, resources.attempts, stop, self._count, self._halt, self._is_patient
        )
        resources.queue.serve(Consumer(handler.run, resources.concurrency, stop, GRACE_SECONDS))
        handler.return_jobs()

    def _publish(self) -> None:
        self._resources.catalog.publish(wait=False)
        self._threads.stop.wait(TICK_SECONDS * 2)

    def _finish_erasures(self) -> None:
        self._resources.eraser.finish_interrupted()
        self._threads.stop.wait(ERASURES_EVERY_SECONDS)

    def _do_chores(self) -> None:
        with self._resources.catalog.database.lock("chores", 0) as elected:
            for chore in self._chores if elected else ():
                try:
                    chore()
                except ExtractorError as error:
                    log.error("Upkeep failed and will be tried again: %s", error)
        self._threads.stop.wait(CHORES_EVERY_SECONDS)

    def _count(self, report: Report) -> None:
        if report.status != "pending":
            with self._threads.counting:
                self.summary = self.summary.including(report)

    def _halt(self, error: Exception) -> None:
        if self._error is None and self._is_patient:
            log.error(
                "The worker stopped: %s", error if isinstance(error, ExtractorError) else type(error).__name__
            )
        self._error = self._error or error
        self._threads.stop.set()
