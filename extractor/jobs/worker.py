"""Background extraction on threads of its own, leaving the host's event loop and signals alone."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Self

from extractor.errors import ExtractorError, PausedError, StorageError
from extractor.forking import renew_after_fork
from extractor.jobs.attempt import Attempts
from extractor.jobs.queue import GRACE_SECONDS, JobQueue
from extractor.jobs.run import Run
from extractor.jobs.status import last_request_to_try, note_halt, showing
from extractor.llm.failures import MendableError
from extractor.pipeline.commit.eraser import Eraser
from extractor.records import utc_now
from extractor.records.report import Summary

LISTEN_EVERY_SECONDS = 0.5
PUBLISH_EVERY_SECONDS = 0.5
BATCHES_EVERY_SECONDS = 30
ERASURES_EVERY_SECONDS = 30
CHORES_EVERY_SECONDS = 600
STORAGE_PAUSE_SECONDS = 3
FIRST_HALT = timedelta(seconds=30)
LONGEST_HALT = timedelta(minutes=10)

log = logging.getLogger(__name__)


class Worker:
    """Extracts submitted conversations in the background.

    Use it in `with` or `async with`, or call `start` and `stop`. Its threads do not run in a forked child.

    A refused key, an empty account or a broken embedder halts it. It then tries again by itself,
    after half a minute at first and every ten minutes at most, or as soon as someone calls `retry`.
    It waits out a daily limit, the daily budget and an outage of the db.
    """

    def __init__(
        self,
        attempts: Attempts,
        queue: JobQueue,
        eraser: Eraser,
        concurrency: int,
        chores: Sequence[Callable[[], object]],
    ) -> None:
        self._attempts = attempts
        self._catalog = attempts.catalog
        self._queue = queue
        self._eraser = eraser
        self._concurrency = concurrency
        self._chores = chores
        self._halted_by: Exception | None = None
        self._halts_in_a_row = 0
        self._seen_request: object = None
        self._finished = Summary()
        """What the runs that are over did."""
        self._shared = _Shared()

    @property
    def halted_by(self) -> Exception | None:
        """Why it is not working now, unless that is a daily limit or the daily budget."""
        return self._halted_by

    @property
    def summary(self) -> Summary:
        """What this worker has finished so far."""
        with self._shared.lock:
            return sum((run.summary for run in self._shared.runs), self._finished).finished()

    def start(self) -> Self:
        """Start the threads, unless they run already.

        Raises:
            SetupError: The model has no key, or the db was set up another way.
        """
        shared = self._shared
        if not shared.threads:
            self._attempts.model.check()
            self._attempts.pipeline.configuration.checked_recipe()
            self._seen_request = last_request_to_try(self._catalog)
            self._halted_by = None
            shared.stop.clear()
            shared.at_rest.clear()
            duties = [
                (self._serve_queue, 0),
                (self._listen, LISTEN_EVERY_SECONDS),
                (lambda: self._catalog.publish(wait=False), PUBLISH_EVERY_SECONDS),
                (lambda: self._do(Run.look_at_batches), BATCHES_EVERY_SECONDS),
                (self._eraser.finish_interrupted, ERASURES_EVERY_SECONDS),
                *([(self._do_chores, CHORES_EVERY_SECONDS)] if self._chores else []),
            ]
            shared.threads = [
                threading.Thread(target=self._repeat, args=each, daemon=True) for each in duties
            ]
            for thread in shared.threads:
                thread.start()
        return self

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the worker halts, as on a refused key, or stops. False if `timeout` seconds pass."""
        return self._shared.at_rest.wait(timeout)

    def join(self, timeout: float | None = None) -> bool:
        """Like `wait`, but a halt from which the worker may recover does not count."""
        return self._shared.stop.wait(timeout)

    def stop(self) -> None:
        """Stop the worker. Running jobs get a few seconds to finish, and the others stay pending.

        Raises:
            Exception: `halted_by`, if the worker is halted at that moment.
        """
        self._signal_stop()
        threads = self._shared.threads
        self._shared.threads = []
        for thread in threads:
            thread.join(GRACE_SECONDS * 2)
        if threads and self._halted_by:
            raise self._halted_by
        self._catalog.publish()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *raised: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.start)

    async def __aexit__(self, *raised: object) -> None:
        await asyncio.to_thread(self.stop)

    def _repeat(self, duty: Callable[[], object], seconds: float) -> None:
        stop = self._shared.stop
        while not stop.is_set():
            try:
                duty()
                stop.wait(seconds)
            except StorageError as error:
                log.warning("%s The worker tries again shortly.", error)
                stop.wait(STORAGE_PAUSE_SECONDS)
            except Exception as error:  # noqa: BLE001 - `stop` raises it in the caller's thread
                cause = error if isinstance(error, ExtractorError) else type(error).__name__
                log.error("The worker stopped: %s", cause)
                self._halted_by = error
                self._signal_stop()

    def _do(self, work: Callable[[Run], None]) -> Run:
        shared = self._shared
        run = Run(self._attempts, self._concurrency, cancel=shared.stop, publish_every=None)
        with shared.lock:
            shared.runs.add(run)
        try:
            work(run)
        finally:
            with shared.lock:
                shared.runs.remove(run)
                self._finished += run.summary
        return run

    def _serve_queue(self) -> None:
        """One turn at the queue. A halted worker leaves it, so that one with a good key can take its jobs."""

        def work(run: Run) -> None:
            with self._queue.consume(self._concurrency, run.stop) as jobs:
                run.work(jobs)

        self._shared.try_now.clear()
        run = self._do(work)
        if run.summary.stored:
            self._halts_in_a_row = 0
        if isinstance(run.halt, MendableError | PausedError):
            self._wait_out(run.halt)
        elif run.halt:
            raise run.halt

    def _wait_out(self, setback: MendableError | PausedError) -> None:
        shared = self._shared
        next_try_at = setback.resume_at if isinstance(setback, PausedError) else None
        if isinstance(setback, MendableError):
            self._halted_by = setback
            shared.at_rest.set()
            next_try_at = utc_now() + min(FIRST_HALT * 2 ** min(self._halts_in_a_row, 10), LONGEST_HALT)
            self._halts_in_a_row += 1
        if next_try_at is None or shared.stop.is_set():
            return
        log.warning("%s The worker tries again at %s UTC.", setback, f"{next_try_at:%H:%M:%S}")
        with showing(self._catalog, "waiting"):
            if not shared.try_now.is_set():
                note_halt(self._catalog, self._attempts.model.name, setback, next_try_at)
            shared.try_now.wait((next_try_at - utc_now()).total_seconds())
        with shared.lock:
            if not shared.stop.is_set():
                self._halted_by = None
                shared.at_rest.clear()

    def _listen(self) -> None:
        """Stop waiting when someone has called `retry` or changed the budget, in any process."""
        request = last_request_to_try(self._catalog)
        if request != self._seen_request:
            self._seen_request = request
            self._attempts.model.stop_waiting()
            self._shared.try_now.set()

    def _do_chores(self) -> None:
        with self._catalog.database.lock("chores", 0) as elected:
            for chore in self._chores if elected else ():
                try:
                    chore()
                except ExtractorError as error:
                    log.warning("Upkeep failed and will be tried again: %s", error)

    def _signal_stop(self) -> None:
        shared = self._shared
        with shared.lock:
            for event in (shared.stop, shared.try_now, shared.at_rest, *(run.stop for run in shared.runs)):
                event.set()


class _Shared:
    """A worker's threads and what they share. In a forked child there are none, and it can start its own."""

    def __init__(self) -> None:
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        self.threads: list[threading.Thread] = []
        self.runs: set[Run] = set()
        self.lock = threading.Lock()
        self.stop = threading.Event()
        self.at_rest = threading.Event()
        """Set while the worker is halted, and once it has stopped."""
        self.try_now = threading.Event()
