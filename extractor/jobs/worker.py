"""Background extraction on threads of its own, leaving the host's event loop and signals alone."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Self

from extractor.errors import ExtractorError, PausedError, StorageError
from extractor.jobs.attempt import Attempts
from extractor.jobs.batches import collect_ended
from extractor.jobs.queue import GRACE_SECONDS, JobQueue
from extractor.jobs.run import Run
from extractor.jobs.status import last_request_to_try, note_halt, showing
from extractor.llm.failures import MendableError
from extractor.pipeline.commit.eraser import Eraser
from extractor.records import utc_now
from extractor.records.report import Summary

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
        self.summary = Summary()
        """What it has finished. This is complete once it has stopped."""
        self.chores = chores
        """The upkeep that it does every ten minutes, such as pruning."""
        self._attempts = attempts
        self._catalog = attempts.catalog
        self._queue = queue
        self._eraser = eraser
        self._concurrency = concurrency
        self._started_in: int | None = None
        """The id of the process that has its threads. A forked child can start its own."""
        self._reset()

    @property
    def halted_by(self) -> Exception | None:
        """Why it is not working now, unless that is a daily limit or the daily budget."""
        return self._halted_by

    def start(self) -> Self:
        """Start the threads, unless they run already.

        Raises:
            SetupError: The model has no key, or the db was set up another way.
        """
        if self._started_in == os.getpid():
            return self
        self._attempts.model.check()
        self._attempts.pipeline.configuration.checked_recipe()
        self._reset()
        self._seen_request = last_request_to_try(self._catalog)
        self._started_in = os.getpid()
        for duty, every_seconds in (
            (self._serve_queue, 0),
            (self._listen, 0.5),
            (lambda: self._catalog.publish(wait=False), 0.5),
            (self.collect_batches, 30),
            (self._eraser.finish_interrupted, 30),
            (self._do_chores, 600),
        ):
            thread = threading.Thread(target=self._repeat, args=(duty, every_seconds), daemon=True)
            thread.start()
            self._threads.append(thread)
        return self

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the worker halts, as on a refused key, or stops. False if `timeout` seconds pass."""
        return self._at_rest.wait(timeout)

    def join(self, timeout: float | None = None) -> bool:
        """Like `wait`, but a halt from which the worker may recover does not count."""
        return self._stop.wait(timeout)

    def stop(self) -> None:
        """Stop the worker. Running jobs get a few seconds to finish, and the others stay pending.

        Raises:
            Exception: `halted_by`, if the worker is halted at that moment.
        """
        if self._started_in != os.getpid():
            return
        self._started_in = None
        self._signal_stop()
        for thread in self._threads:
            thread.join(GRACE_SECONDS * 2)
        if self._halted_by:
            raise self._halted_by
        self._catalog.publish()

    def collect_batches(self) -> None:
        """Finish the batches that have ended. A running worker does so every half minute."""
        with self._new_run() as run:
            collect_ended(run)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *raised: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.start)

    async def __aexit__(self, *raised: object) -> None:
        await asyncio.to_thread(self.stop)

    def _reset(self) -> None:
        self._threads: list[threading.Thread] = []
        self._halted_by: Exception | None = None
        self._halts_in_a_row = 0
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._try_now = threading.Event()
        self._at_rest = threading.Event()
        """Set while the worker is halted, and once it has stopped."""

    def _repeat(self, duty: Callable[[], object], seconds: float) -> None:
        stop = self._stop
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

    @contextmanager
    def _new_run(self) -> Iterator[Run]:
        run = Run(self._attempts, self._concurrency, cancel=self._stop)
        try:
            yield run
        finally:
            with self._lock:
                self.summary += run.summary.finished()

    def _serve_queue(self) -> None:
        """One turn at the queue. A halted worker leaves it, so that one with a good key can take its jobs."""
        if not self._stop.is_set():
            self._try_now.clear()
        with self._new_run() as run, self._queue.consume(self._concurrency, run.stop) as jobs:
            run.work(jobs)
        if run.summary.stored:
            self._halts_in_a_row = 0
        if isinstance(run.halt, MendableError | PausedError):
            self._wait_out(run.halt)
        elif run.halt:
            raise run.halt

    def _wait_out(self, setback: MendableError | PausedError) -> None:
        next_try_at = setback.resume_at if isinstance(setback, PausedError) else None
        if isinstance(setback, MendableError):
            self._halted_by = setback
            self._at_rest.set()
            next_try_at = utc_now() + min(FIRST_HALT * 2 ** min(self._halts_in_a_row, 10), LONGEST_HALT)
            self._halts_in_a_row += 1
        if next_try_at is None or self._stop.is_set():
            return
        log.warning("%s The worker tries again at %s UTC.", setback, f"{next_try_at:%H:%M:%S}")
        with showing(self._catalog, "waiting"):
            if not self._try_now.is_set():
                note_halt(self._catalog, self._attempts.model.name, setback, next_try_at)
            self._try_now.wait((next_try_at - utc_now()).total_seconds())
        with self._lock:
            if not self._stop.is_set():
                self._halted_by = None
                self._at_rest.clear()

    def _listen(self) -> None:
        """Stop waiting when someone has called `retry` or changed the budget, in any process."""
        request = last_request_to_try(self._catalog)
        if request != self._seen_request:
            self._seen_request = request
            self._attempts.model.pacer.release()
            self._try_now.set()

    def _do_chores(self) -> None:
        for chore in self.chores:
            with self._catalog.database.lock("chores", 0) as is_elected:
                try:
                    if is_elected:
                        chore()
                except ExtractorError as error:
                    log.warning("Upkeep failed and will be tried again: %s", error)

    def _signal_stop(self) -> None:
        with self._lock:
            for event in (self._stop, self._try_now, self._at_rest):
                event.set()
