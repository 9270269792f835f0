"""A worker's handling of one job: count crashes, and run a job alone if it may be causing them."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from extractor.errors import DamagedError, StorageError
from extractor.jobs.attempts import Attempts
from extractor.llm.meter import Meter, StoppedError
from extractor.pipeline.accept.acceptor import Accepted
from extractor.records import Report, utc_now
from extractor.records.conversation import Conversation
from extractor.storage.catalog import Catalog

# A crash takes down every job in hand, so one is blamed only after it has crashed alone.
CRASHES_BEFORE_ISOLATION = 2
MAX_CRASHES = 4
STORAGE_PAUSE_SECONDS = 3

log = logging.getLogger(__name__)


class JobHandler:
    """Runs the jobs that a queue delivers.

    An error that holds up every job goes to `on_halt`. With `is_patient`, a database outage is waited out.
    """

    def __init__(
        self,
        catalog: Catalog,
        attempts: Attempts,
        stop: threading.Event,
        on_report: Callable[[Report], None],
        on_halt: Callable[[Exception], None],
        is_patient: bool,
    ) -> None:
        self._catalog = catalog
        self._attempts = attempts
        self._stop = stop
        self._on_report = on_report
        self._on_halt = on_halt
        self._is_patient = is_patient
        self._in_hand: dict[str, tuple[Conversation, Meter]] = {}
        self._true_crashes: dict[str, int] = {}
        """The crash counts of jobs that met a database outage, which left the stored count one too high."""
        self._turns = threading.Condition()
        self._running = 0
        self._solo_jobs = 0
        """How many jobs are running alone or waiting to."""

    def run(self, key: str) -> None:
        try:
            self._run(key)
        except StoppedError:
            log.debug("A job was returned to the queue.")
        except StorageError as error:
            self._wait_out(error)
        except Exception as error:  # noqa: BLE001 - the queue would drop it and repeat the job for ever
            self._on_halt(error)

    def return_jobs(self) -> None:
        """Put back the jobs that outlasted the grace period, so that they do not count as crashes."""
        for conversation, meter in list(self._in_hand.values()):
            self._attempts.put_back(conversation, "The worker was stopped.", meter)

    def _run(self, key: str) -> None:
        with self._catalog.read() as transaction:
            seen = transaction.conversations.get(key)
        if not seen or seen.status != "pending" or seen.due_at > utc_now():
            return
        seen = seen.model_copy(update={"crashes": self._true_crashes.get(key, seen.crashes)})
        meter = Meter(self._stop)
        with self._turn(alone=seen.crashes >= CRASHES_BEFORE_ISOLATION):
            meter.check()
            report = self._attempt(seen, meter)
        if report:
            if report.status in ("failed", "pending"):
                log.warning("Conversation %s is %s: %s", report.conversation_id, report.status, report.reason)
            self._on_report(report)

    def _attempt(self, seen: Conversation, meter: Meter) -> Report | None:
        if seen.crashes >= MAX_CRASHES:
            cause = f"The worker died {seen.crashes} times while extracting it."
            return self._attempts.fail(seen, cause, meter, is_final=True)
        # A crash gives no chance to count it, so one is counted beforehand and cleared afterwards.
        counted = seen.model_copy(update={"crashes": seen.crashes + 1})
        try:
            # In one transaction, so that an outage during the read takes the count back too.
            with self._catalog.write() as transaction:
                if not transaction.conversations.change_if_current(seen, crashes=counted.crashes):
                    return None
                transcript = transaction.transcripts.get(seen.key)
        except DamagedError as error:
            return self._attempts.fail(seen, str(error), meter, is_final=True)
        if transcript is None:
            return self._attempts.fail(seen, "Its transcript was pruned.", meter, is_final=True)
        self._in_hand[seen.key] = seen, meter
        self._true_crashes.pop(seen.key, None)
        try:
            return self._attempts.make(Accepted(seen, transcript, row=counted), meter, retry_later=True)
        except StorageError:
            self._true_crashes[seen.key] = seen.crashes
            raise
        finally:
            self._in_hand.pop(seen.key, None)

    def _wait_out(self, error: StorageError) -> None:
        if not self._is_patient:
            self._on_halt(error)
            return
        log.warning("%s The worker waits.", error)
        self._stop.wait(STORAGE_PAUSE_SECONDS)

    @contextmanager
    def _turn(self, alone: bool) -> Iterator[None]:
        """A job that must run alone waits for the running ones to end, and new ones wait for it."""
        with self._turns:
            self._solo_jobs += alone
            self._turns.wait_for(lambda: not self._running if alone else not self._solo_jobs)
            self._running += 1
        try:
            yield
        finally:
            with self._turns:
                self._running -= 1
                self._solo_jobs -= alone
                self._turns.notify_all()
