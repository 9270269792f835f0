"""The one loop of extraction: take a job, attempt it on a thread, and account for how it ended.

A caller's conversations, stored ones, the queue's and those in batches are all just its sources of jobs.
"""

import contextvars
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue

from extractor.errors import ExtractorError, PausedError, SetupError, StorageError
from extractor.jobs.attempt import Attempts, Job
from extractor.jobs.batches import CANCELLED, Batches, has_any_in_batches
from extractor.jobs.queue import GRACE_SECONDS, POLL_SECONDS
from extractor.jobs.status import is_showing, note_halt
from extractor.llm.batch import has_batches
from extractor.llm.failures import UnavailableError
from extractor.llm.meter import BudgetReachedError, CapReachedError, CostCap, StoppedError
from extractor.records import Report
from extractor.records.conversation import Conversation
from extractor.records.report import Summary
from extractor.text.strings import count
from extractor.threads import DaemonPool

OnReport = Callable[[Report, Summary], None]
"""Called with each conversation's report, and the summary so far."""

FIRST_POLL_SECONDS = 1.0
LONGEST_POLL_SECONDS = 60.0
TRIES_WITHOUT_WAITING = 3
TELL_EVERY = 5_000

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
        *,
        max_cost: float | None = None,
        on_report: OnReport | None = None,
        cancel: threading.Event | None = None,
        publish_every: int | None = 25,
    ) -> None:
        self._attempts = attempts
        self._catalog = attempts.catalog
        self._concurrency = concurrency
        self._cap = None if max_cost is None else CostCap(max_cost)
        self._on_report = on_report
        self._cancel = cancel or threading.Event()
        self._publish_every = publish_every
        self._batches: Batches | None = None
        self._in_hand: set[Job] = set()
        self._ended: SimpleQueue[tuple[Job, Report | BaseException | None]] = SimpleQueue()
        self._summary = Summary()
        self.stop = threading.Event()
        """Set once no further call is to be made."""
        self.halt: ExtractorError | None = None

    @property
    def summary(self) -> Summary:
        return self._summary.model_copy(update={"stopped": self.halt and str(self.halt)})

    def work(self, jobs: Iterable[Job | Report | None]) -> None:
        """Attempt every job, and count every report. A None only gives the loop a turn."""
        with DaemonPool(self._concurrency) as pool:
            try:
                for job in jobs:
                    if isinstance(job, Job):
                        self._start(job, pool)
                    elif job:
                        self._count(job)
                    # A few wait their turn, so that no thread idles while the next one is read.
                    self._settle_while(lambda: len(self._in_hand) > self._concurrency + 2)
                    if self._cancel.is_set():
                        break
                self._settle_while(lambda: bool(self._in_hand))
            except KeyboardInterrupt:
                self.halt = StoppedError("Interrupted. Run the same command again to go on.")
                raise
            finally:
                if self._in_hand:
                    self._wind_down()

    def wait_for(self, key: str) -> None:
        """Wait while this conversation is in hand."""
        self._settle_while(lambda: any(job.key == key for job in self._in_hand))

    def work_in_batches(
        self,
        items: Iterable[Conversation | Report],
        *,
        wait: bool,
        cancel: bool = False,
        is_redo: bool = False,
    ) -> None:
        """Enrol the conversations, and take them through rounds with what earlier runs left unfinished.

        It ends when nothing is left with the provider, or without `wait` when all is sent.
        """
        batches = self._batches = Batches(self._attempts.pipeline.configuration, self._cap, cancel)
        # All are enrolled before any is finished, or `force` would enrol a finished one again.
        for number, item in enumerate(items, 1):
            self._count(item if isinstance(item, Report) else batches.enrol(item, is_redo))
            if number % TELL_EVERY == 0:
                log.info("Read %s.", count(number, "conversation"))
        try:
            self._follow(batches, wait)
        except (SetupError, PausedError, UnavailableError) as error:
            self._halt(error)
        # After an outage, or at the daily budget, they stay enrolled and go on later at the batch price.
        if not isinstance(self.halt, UnavailableError | BudgetReachedError) and (self.halt or cancel):
            for report in batches.withdraw_waiting(str(self.halt or CANCELLED), keep_paid=bool(self.halt)):
                self._count(report)
        left = batches.leave()
        self._summary += Summary(conversations=left, pending=left)

    def look_at_batches(self) -> None:
        """A worker's part: one round, unless a command is extracting. A failure is left for the next."""
        has_work = has_batches(self._attempts.model.name) and has_any_in_batches(self._catalog)
        if not has_work or is_showing(self._catalog, "extracting"):
            return
        batches = self._batches = Batches(self._attempts.pipeline.configuration, None)
        try:
            if self._round(batches) and batches.at_limit:
                raise batches.at_limit
        except (SetupError, PausedError, UnavailableError) as error:
            self._halt(error)
            if not isinstance(error, StoppedError | BudgetReachedError):
                log.warning("%s The worker looks at its batches again shortly.", error)

    def _start(self, job: Job, pool: DaemonPool) -> None:
        job.meter.stop = self.stop
        job.meter.cap = self._cap or job.meter.cap
        self._in_hand.add(job)
        if self._concurrency:
            # The caller's context goes along, so that the attempt's span joins the caller's trace.
            pool.submit(functools.partial(contextvars.copy_context().run, self._attempt, job))
        else:
            self._attempt(job)

    def _attempt(self, job: Job) -> None:
        """This runs on one of the pool's threads."""
        outcome: Report | BaseException | None
        try:
            outcome = self._attempts.make(job)
        except BaseException as error:  # noqa: BLE001 - `_settle` deals with it on the loop's thread
            outcome = error
            # A limit on spending does not end a round: batches that are under way may give money back.
            if not (job.enrolment and isinstance(error, CapReachedError | BudgetReachedError)):
                if isinstance(error, SetupError | PausedError):
                    self.halt = self.halt or error
                self.stop.set()
        self._ended.put((job, outcome))
        job.release()

    def _settle_while(self, must_wait: Callable[[], bool]) -> None:
        """Settle the jobs that have ended, and wait for more as long as the condition holds."""
        while not self._ended.empty() or (must_wait() and not self._cancel.is_set()):
            try:
                job, outcome = self._ended.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            self._in_hand.remove(job)
            self._settle(job, outcome)

    def _settle(self, job: Job, outcome: Report | BaseException | None) -> None:
        is_halted = self.halt and isinstance(outcome, SetupError | PausedError)
        if job.enrolment and self._batches and not is_halted:
            if not isinstance(outcome, Report | Exception | None):
                raise outcome
            self._count(self._batches.settle(job.enrolment, outcome))
        elif not isinstance(outcome, BaseException):
            self._count(outcome)
        elif is_halted:
            self._put_back(job)
            if outcome is self.halt and self.halt:
                self._halt(self.halt)
        else:
            if not isinstance(outcome, StorageError):
                self._put_back(job)
            raise outcome

    def _put_back(self, job: Job) -> None:
        if not job.enrolment:
            resume_at = self.halt.resume_at if isinstance(self.halt, PausedError) else None
            self._count(self._attempts.put_back(job, str(self.halt or "The run was stopped."), resume_at))

    def _halt(self, error: ExtractorError) -> None:
        self.halt = error
        note_halt(self._catalog, self._attempts.model.name, error)

    def _wind_down(self) -> None:
        """Give the calls under way a few seconds. The jobs that outlast them do not count as crashes."""
        self.stop.set()
        log.info("Stopping: calls under way get %d seconds to finish.", GRACE_SECONDS)
        deadline = time.monotonic() + GRACE_SECONDS
        while self._in_hand:
            try:
                job, outcome = self._ended.get(timeout=max(deadline - time.monotonic(), 0))
            except Empty:
                break
            self._in_hand.remove(job)
            if isinstance(outcome, BaseException):
                self._put_back(job)
            else:
                self._settle(job, outcome)
        while self._in_hand:
            job = self._in_hand.pop()
            job.release()
            self._put_back(job)

    def _count(self, report: Report | None) -> None:
        if report is None:
            return
        self._summary = self._summary.including(report)
        if self._publish_every and self._summary.conversations % self._publish_every == 0:
            self._catalog.publish(wait=False)
        if self._on_report:
            self._on_report(report, self.summary)

    def _round(self, batches: Batches) -> bool:
        """Collect, attempt and send, without waiting. False if another process is doing so."""
        with self._catalog.database.lock("batches", 0) as lease:
            if lease:
                for used in batches.collect():
                    self._summary += Summary(**used.model_dump())
                self.work(job for job in batches.jobs() if not self.stop.is_set())
                if self.halt:
                    raise self.halt
                batches.send()
        return lease is not None

    def _follow(self, batches: Batches, wait: bool) -> None:
        pause = FIRST_POLL_SECONDS
        outages = 0
        told = ""
        while True:
            try:
                has_had_round = self._round(batches)
            except UnavailableError as error:
                outages += 1
                if not wait and outages == TRIES_WITHOUT_WAITING:
                    raise
                log.warning("%s Trying again.", error)
                has_had_round = False
                self.stop.clear()
            progress = batches.progress()
            if has_had_round and not (wait and progress):
                if batches.at_limit:
                    raise batches.at_limit
                return
            if progress and progress != told:
                log.info("%s", progress)
                told = progress
            time.sleep(pause)
            pause = min(pause * 1.3, LONGEST_POLL_SECONDS)
