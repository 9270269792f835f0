"""A worker's handling of one job: count crashes, and isolate the suspects."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from extractor.errors import ExtractorError, PausedError, SetupError, StorageError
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
    """A patient one waits out a database outage. Whatever else holds up every job goes to `on_halt`."""

    def __init__(
        self,
        catalog: Catalog,
        attempts: Attempts,
        stop: threading.Event,
        on_report: Callable[[Report], None],
        on_halt: Callable[[ExtractorError], None],
        is_patient: bool,
    ) -> None:
        self._catalog = catalog
        self._attempts = attempts
        self._stop = stop
        self._on_report = on_report
        self._on_halt = on_halt
        self._is_patient = is_patient
        self._in_hand: dict[str, tuple[Conversation, Meter]] = {}
        self._not_crashed: dict[str, int] = {}
        self._turns = threading.Condition()
        self._running = 0
        self._wanting_solitude = 0

    def run(self, key: str) -> None:
        try:
            self._run(key)
        except StoppedError:
            log.debug("A job was returned to the queue.")
        except StorageError as error:
            self._wait_out(error)
        except (SetupError, PausedError) as error:
            self._on_halt(error)

    def return_jobs(self) -> None:
        """Calls that outlast the grace period are not crashes."""
        for conversation, meter in list(self._in_hand.values()):
            self._attempts.put_back(conversation, "The worker was stopped.", meter)

    def _run(self, key: str) -> None:
        with self._catalog.read() as transaction:
            seen = transaction.conversations.get(key)
        if not seen or seen.status != "pending" or seen.due_at > utc_now():
            return
        seen = seen.model_copy(update={"crashes": self._not_crashed.get(key, seen.crashes)})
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
        with self._catalog.write() as transaction:
            if not transaction.conversations.lock_if_current(seen):
                return None
            # Counted beforehand and cleared afterwards, since a crash gives no chance to count.
            transaction.conversations.change(seen.key, crashes=seen.crashes + 1)
            transcript = transaction.transcripts.get(seen.key)
        if transcript is None:
            return self._attempts.fail(seen, "Its transcript was pruned.", meter, is_final=True)
        self._in_hand[seen.key] = seen, meter
        self._not_crashed.pop(seen.key, None)
        try:
            return self._attempts.make(Accepted(seen, transcript), meter, retry_later=True)
        except StorageError:
            self._not_crashed[seen.key] = seen.crashes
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
        with self._turns:
            self._wanting_solitude += alone
            self._turns.wait_for(lambda: not self._running if alone else not self._wanting_solitude)
            self._running += 1
        try:
            yield
        finally:
            with self._turns:
                self._running -= 1
                self._wanting_solitude -= alone
                self._turns.notify_all()
