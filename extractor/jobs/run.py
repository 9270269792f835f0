"""The one loop of extraction: claim a job, attempt it on a thread, and settle how it ended.

A caller's conversations, stored ones, the queue's and those in batches are all just its sources of jobs.
"""

import contextvars
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from extractor.errors import ExtractorError, PausedError, SetupError, StorageError
from extractor.jobs.attempt import Attempts, Job
from extractor.jobs.queue import GRACE_SECONDS, POLL_SECONDS
from extractor.jobs.status import note_halt
from extractor.llm.meter import CostCap, StoppedError
from extractor.records import Report
from extractor.records.report import Summary
from extractor.threads import DaemonPool

OnReport = Callable[[Report, Summary], None]
"""Called with each conversation's report, and the summary so far."""

PUBLISH_EVERY = 25

log = logging.getLogger(__name__)


class Run:
    """Attempts jobs, `concurrency` at a time, in constant memory. With 0 it uses the caller's thread.

    An error that would hold up every job, such as a refused key, becomes `halt`. No further call is made,
    and the jobs that still come stay pending. `cancel` ends the run from another thread.
    """

    def __init__(
        self,
        attempts: Attempts,
        concurrency: int,
        on_report: OnReport | None = None,
        max_cost: float | None = None,
        cancel: threading.Event | None = None,
    ) -> None:
        self.attempts = attempts
        self.cap = None if max_cost is None else CostCap(max_cost)
        self.summary = Summary()
        self.halt: ExtractorError | None = None
        self.stop = threading.Event()
        """Set once no further call is to be made."""
        self._concurrency = concurrency
        self._on_report = on_report
        self._cancel = cancel or threading.Event()
        self._in_hand: set[Job] = set()
        self._ended: SimpleQueue[tuple[Job, Report | BaseException | None]] = SimpleQueue()

    def work(self, jobs: Iterable[Job | Report | None]) -> None:
        """Attempt every job, and count every report. A None only gives the loop a turn."""
        with DaemonPool(self._concurrency) as pool:
            try:
                for job in jobs:
                    if self._cancel.is_set():
                        self.stop.set()
                        break
                    if isinstance(job, Job):
                        self._start(job, pool)
                    else:
                        self.count(job)
                    # A few wait their turn, so that no thread idles while the next one is read.
                    self._settle_while(lambda: len(self._in_hand) > self._concurrency + 2)
                self._settle_while(lambda: self._in_hand)
            except KeyboardInterrupt:
                self.halt = StoppedError("Interrupted. Run the same command again to go on.")
                raise
            finally:
                if self._in_hand:
                    self._wind_down()

    def wait_for(self, key: str) -> None:
        """Wait while this conversation is in hand."""
        self._settle_while(lambda: any(job.key == key for job in self._in_hand))

    def count(self, report: Report | None) -> None:
        if report is None:
            return
        self.summary = self.summary.including(report)
        # A model that takes one call at a time is slow enough for each episode to be published at once.
        if report.status == "stored" and (self._concurrency == 1 or self.summary.stored % PUBLISH_EVERY == 0):
            self.attempts.catalog.publish(wait=False)
        if self._on_report:
            self._on_report(report, self.summary)

    def halt_with(self, error: ExtractorError) -> None:
        self.halt = error
        self.summary += Summary(stopped=str(error))
        note_halt(self.attempts.catalog, self.attempts.model.name, error)

    def _start(self, job: Job, pool: DaemonPool) -> None:
        job.meter.stop = self.stop
        job.meter.cap = self.cap or job.meter.cap
        self.attempts.claim(job)
        self._settle_while(lambda: job.must_run_alone and self._in_hand)
        self._in_hand.add(job)
        if self._concurrency:
            # The caller's context goes along, so that the attempt's span joins the caller's trace.
            pool.submit(functools.partial(contextvars.copy_context().run, self._attempt, job))
        else:
            self._attempt(job)
        self._settle_while(lambda: job.must_run_alone and self._in_hand)

    def _attempt(self, job: Job) -> None:
        outcome: Report | BaseException | None
        try:
            outcome = self.attempts.make(job)
        except BaseException as error:  # noqa: BLE001 - `_settle` deals with it on the loop's thread
            outcome = error
            if isinstance(error, SetupError | PausedError):
                self.halt = self.halt or error
            self.stop.set()
        self._ended.put((job, outcome))
        job.release()

    def _settle_while(self, must_wait: Callable[[], object]) -> None:
        """Settle the jobs that have ended, and wait for more as long as the condition holds."""
        while not self._ended.empty() or (must_wait() and not self._cancel.is_set()):
            with suppress(Empty):
                self._settle(*self._ended.get(timeout=POLL_SECONDS))

    def _settle(self, job: Job, outcome: Report | BaseException | None) -> None:
        self._in_hand.remove(job)
        if not isinstance(outcome, BaseException):
            self.count(outcome)
            return
        if not isinstance(outcome, StorageError):
            self._put_back(job)
        if not isinstance(outcome, SetupError | PausedError):
            raise outcome
        if outcome is self.halt:
            self.halt_with(outcome)

    def _put_back(self, job: Job) -> None:
        resume_at = self.halt.resume_at if isinstance(self.halt, PausedError) else None
        self.count(self.attempts.put_back(job, str(self.halt or "The run was stopped."), resume_at))

    def _wind_down(self) -> None:
        """Give the calls under way a few seconds. The jobs that outlast them do not count as crashes."""
        self.stop.set()
        log.info("Stopping: calls under way get %d seconds to finish.", GRACE_SECONDS)
        deadline = time.monotonic() + GRACE_SECONDS
        with suppress(Empty):
            while self._in_hand:
                job, outcome = self._ended.get(timeout=max(deadline - time.monotonic(), 0))
                self._settle(job, StoppedError("") if isinstance(outcome, BaseException) else outcome)
        while self._in_hand:
            self._put_back(self._in_hand.pop())
