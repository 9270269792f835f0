"""Background extraction on threads of its own, leaving the host's event loop and signals alone."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from extractor.errors import ExtractorError, PausedError, StorageError
from extractor.forking import renew_after_fork
from extractor.jobs import presence
from extractor.jobs.attempts import Attempts
from extractor.jobs.batching import BatchExtraction
from extractor.jobs.handler import STORAGE_PAUSE_SECONDS, JobHandler
from extractor.jobs.queue import Consumer, JobQueue
from extractor.jobs.trouble import last_retry_request, note_halt
from extractor.llm.failures import MendableError
from extractor.pipeline.commit.eraser import Eraser
from extractor.pipeline.configuration import Configuration
from extractor.records import Report, utc_now
from extractor.records.report import Summary
from extractor.storage.catalog import Catalog

GRACE_SECONDS = 8.0
TICK_SECONDS = 0.1
PUBLISH_EVERY_SECONDS = 0.5
CHORES_EVERY_SECONDS = 600
ERASURES_EVERY_SECONDS = 30
BATCHES_EVERY_SECONDS = 30
LISTEN_EVERY_SECONDS = 0.5
FIRST_HALT = timedelta(seconds=30)
LONGEST_HALT = timedelta(minutes=10)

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
        self.leave_queue = threading.Event()
        """Ends the present turn at the queue, for a halt or for good."""
        self.at_rest = threading.Event()
        """Set while the worker is halted, and once it has stopped."""
        self.try_now = threading.Event()
        self.counting = threading.Lock()


class Worker:
    """Extracts submitted conversations in the background.

    Use it in `with` or `async with`, or call `start` and `stop`. Its threads do not run in a forked child.

    A refused key, an empty account or a broken embedder halts it. It then tries again by itself,
    after half a minute at first and every ten minutes at most, or as soon as someone calls `retry`.
    """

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
        """False for `drain`, which raises at an outage, a halt or a daily limit instead of waiting."""
        self._error: Exception | None = None
        """What stopped the worker for good."""
        self._setback: MendableError | PausedError | None = None
        """What the worker is waiting out before it tries again."""
        self._halts_in_a_row = 0
        self._seen_retry_request: object = None
        self.summary = Summary()
        """What this worker has finished so far."""
        self._threads = _Threads()

    @property
    def halted_by(self) -> Exception | None:
        """Why it is not working now, unless that is a daily limit."""
        return self._error or (self._setback if isinstance(self._setback, MendableError) else None)

    def start(self) -> Self:
        """Start the threads. It raises at once for a missing key, or a db that was set up another way."""
        if not self._threads.running:
            self._resources.configuration.model.check()
            self._resources.configuration.checked_recipe()
            self._seen_retry_request = last_retry_request(self._resources.catalog)
            self._error = None
            self._setback = None
            self._threads.stop.clear()
            self._threads.at_rest.clear()
            loops = [self._serve, self._publish, self._listen, self._finish_erasures]
            if self._is_patient:
                loops.append(self._follow_batches)
            if self._chores:
                loops.append(self._do_chores)
            self._threads.running = [
                threading.Thread(target=self._keep_going, args=(loop,), daemon=True) for loop in loops
            ]
            for thread in self._threads.running:
                thread.start()
        return self

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the worker halts, as on a refused key, or stops. `stop` then raises the cause."""
        return self._threads.at_rest.wait(timeout)

    def join(self, timeout: float | None = None) -> bool:
        """Block until the worker has stopped for good. A halt from which it may recover does not count."""
        return self._threads.stop.wait(timeout)

    def stop(self) -> None:
        """Stop the worker. Running jobs get a few seconds to finish, and the others stay pending."""
        self._signal_stop()
        threads = self._threads.running
        self._threads.running = []
        for thread in threads:
            thread.join(GRACE_SECONDS * 2)
        if threads and self.halted_by:
            raise self.halted_by
        self._resources.catalog.publish()

    def collect_batches(self) -> None:
        """Finish the batches that have ended. A running worker does so every half minute."""
        batches = BatchExtraction(self._resources.attempts, self._resources.concurrency)
        done = batches.step_for_worker(self._threads.stop)
        with self._threads.counting:
            self.summary += done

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
                    self._give_up(error)
                    return
                log.warning("%s The worker tries again shortly.", error)
                self._threads.stop.wait(STORAGE_PAUSE_SECONDS)

    def _serve(self) -> None:
        """One turn at the queue. A halted worker leaves it, so that one with a good key can take its jobs."""
        resources = self._resources
        threads = self._threads
        leave = threading.Event()
        threads.leave_queue = leave
        threads.try_now.clear()
        threads.at_rest.clear()
        if threads.stop.is_set():
            self._signal_stop()
            return
        self._setback = None
        handler = JobHandler(
            resources.catalog, resources.attempts, leave, self._count, self._halt, self._is_patient
        )
        resources.queue.serve(Consumer(handler.run, resources.concurrency, leave, GRACE_SECONDS))
        handler.return_jobs()
        if self._setback and not threads.stop.is_set():
            self._wait_out(self._setback)

    def _wait_out(self, setback: MendableError | PausedError) -> None:
        catalog = self._resources.catalog
        next_try_at = setback.resume_at if isinstance(setback, PausedError) else None
        if next_try_at is None:
            doublings = min(self._halts_in_a_row, 10)
            next_try_at = utc_now() + min(FIRST_HALT * 2**doublings, LONGEST_HALT)
            self._halts_in_a_row += 1
        log.warning("%s The worker tries again at %s UTC.", setback, f"{next_try_at:%H:%M:%S}")
        with presence.showing(catalog, presence.WAITING):
            with catalog.write() as transaction:
                note_halt(transaction, self._resources.configuration.model.name, setback, next_try_at)
            self._threads.try_now.wait((next_try_at - utc_now()).total_seconds())

    def _listen(self) -> None:
        """Stop waiting when someone has called `retry`, in any process."""
        request = last_retry_request(self._resources.catalog)
        if request != self._seen_retry_request:
            self._seen_retry_request = request
            self._resources.configuration.model.stop_waiting()
            self._threads.try_now.set()
        self._threads.stop.wait(LISTEN_EVERY_SECONDS)

    def _publish(self) -> None:
        self._resources.catalog.publish(wait=False)
        self._threads.stop.wait(PUBLISH_EVERY_SECONDS)

    def _finish_erasures(self) -> None:
        self._resources.eraser.finish_interrupted()
        self._threads.stop.wait(ERASURES_EVERY_SECONDS)

    def _follow_batches(self) -> None:
        self.collect_batches()
        self._threads.stop.wait(BATCHES_EVERY_SECONDS)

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
        if report.status == "stored":
            self._halts_in_a_row = 0

    def _halt(self, error: Exception) -> None:
        if not (self._is_patient and isinstance(error, MendableError | PausedError)):
            self._give_up(error)
            return
        self._setback = self._setback or error
        self._threads.leave_queue.set()
        if self.halted_by:
            self._threads.at_rest.set()

    def _give_up(self, error: Exception) -> None:
        if self._error is None and self._is_patient:
            cause = error if isinstance(error, ExtractorError) else type(error).__name__
            log.error("The worker stopped: %s", cause)
        self._error = self._error or error
        self._signal_stop()

    def _signal_stop(self) -> None:
        threads = self._threads
        for event in (threads.stop, threads.leave_queue, threads.try_now, threads.at_rest):
            event.set()
