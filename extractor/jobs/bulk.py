"""Run many conversations concurrently, in constant memory, accounting for each."""

import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from extractor.errors import ExtractorError, InputError, PausedError, SetupError
from extractor.jobs.attempts import Attempts, conversation_report
from extractor.llm.meter import CostCap, Meter
from extractor.pipeline.accept.acceptor import Accepted, transcript_report
from extractor.pipeline.accept.cleaning import identified, key_of
from extractor.records import Report, Transcript, utc_now
from extractor.records.report import Summary
from extractor.storage.catalog import Catalog
from extractor.threads import DaemonPool

OnReport = Callable[[Report, Summary], None]

GRACE_SECONDS = 5
PUBLISH_EVERY = 25
_REPEATED_ID = (
    "The id %s comes again with other contents, which replace the earlier ones. "
    "If these are two conversations, give them their own ids or scopes."
)

log = logging.getLogger(__name__)


class RunStoppedError(SetupError):
    """A set-up problem ended a bulk run. `summary` accounts for every conversation all the same."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary.stopped)
        self.summary = summary


class BulkRun:
    """One run. Once it stops calling the model, what is left is still accepted, as pending."""

    def __init__(
        self,
        attempts: Attempts,
        catalog: Catalog,
        concurrency: int,
        max_cost: float | None,
        on_report: OnReport | None,
    ) -> None:
        self._attempts = attempts
        self._catalog = catalog
        self._concurrency = concurrency
        self._on_report = on_report
        self._cap = None if max_cost is None else CostCap(max_cost)
        self._stop = threading.Event()
        self._running: dict[Future[Report], tuple[Accepted, Meter]] = {}
        self._halt: ExtractorError | None = None
        self._summary = Summary()

    def accepting(
        self, items: Iterable[Transcript | Report], take: Callable[[Transcript], Accepted | Report]
    ) -> Iterator[Accepted | Report]:
        started = utc_now()
        for item in items:
            if isinstance(item, Report):
                yield item
                continue
            item = identified(item)
            # A file may hold a conversation twice; the second must see how the first ended.
            key = key_of(item)
            while any(accepted.conversation.key == key for accepted, _ in self._running.values()):
                self._collect()
            try:
                taken = take(item)
            except InputError as error:
                taken = transcript_report(item, "failed", str(error))
            if isinstance(taken, Accepted) and taken.replaced and taken.replaced.submitted_at >= started:
                log.warning(_REPEATED_ID, item.id)
            yield taken

    def run(self, items: Iterable[Accepted | Report]) -> Summary:
        with DaemonPool(self._concurrency) as pool:
            try:
                for item in items:
                    self._start(item, pool)
                    # A few wait their turn, so that no thread idles while the next one is read.
                    self._collect(timeout=None if len(self._running) > self._concurrency + 2 else 0)
                while self._running:
                    self._collect()
            except KeyboardInterrupt:
                self._halt = PausedError("Interrupted. Run the same command again to go on.")
                self._wind_down()
                raise
            finally:
                self._stop.set()
        self._catalog.publish()
        if isinstance(self._halt, SetupError):
            raise RunStoppedError(self.summary)
        return self.summary

    @property
    def summary(self) -> Summary:
        return self._summary.model_copy(update={"stopped": self._halt and str(self._halt)})

    def _start(self, item: Accepted | Report, pool: DaemonPool) -> None:
        if isinstance(item, Report):
            self._count(item)
            return
        meter = Meter(self._stop, self._cap)
        if self._halt:
            self._attempts.put_back(item.conversation, str(self._halt), meter)
            self._count_pending(item, meter)
        else:
            self._running[pool.submit(functools.partial(self._process, item, meter))] = item, meter

    def _process(self, accepted: Accepted, meter: Meter) -> Report:
        try:
            return self._attempts.make(accepted, meter)
        except (SetupError, PausedError) as error:
            self._halt = self._halt or error
            self._stop.set()
            raise

    def _collect(self, timeout: float | None = None) -> None:
        for future in wait(self._running, timeout, FIRST_COMPLETED).done:
            accepted, meter = self._running.pop(future)
            if isinstance(future.exception(), SetupError | PausedError):
                self._count_pending(accepted, meter)
            else:
                self._count(future.result())

    def _wind_down(self) -> None:
        log.info("Stopping: calls under way get %d seconds to finish.", GRACE_SECONDS)
        self._stop.set()
        wait(self._running, GRACE_SECONDS)
        self._collect(timeout=0)
        for accepted, meter in self._running.values():
            self._attempts.put_back(accepted.conversation, "The run was stopped.", meter)
            self._count_pending(accepted, meter)
        self._catalog.publish()

    def _count_pending(self, accepted: Accepted, meter: Meter) -> None:
        self._count(conversation_report(accepted.conversation, "pending", str(self._halt), meter))

    def _count(self, report: Report) -> None:
        self._summary = self._summary.including(report)
        if self._summary.conversations % PUBLISH_EVERY == 0 or self._concurrency == 1:
            self._catalog.publish(wait=False)
        if self._on_report:
            self._on_report(report, self.summary)
