"""Run many conversations concurrently, in constant memory, accounting for each."""

import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from extractor.errors import InputError, PausedError, SetupError
from extractor.jobs import presence
from extractor.jobs.attempts import Attempts, conversation_report
from extractor.jobs.tally import PUBLISH_EVERY, OnReport, Tally
from extractor.llm.meter import CostCap, Meter
from extractor.pipeline.accept.acceptor import Accepted, transcript_report
from extractor.pipeline.accept.cleaning import identified, key_of
from extractor.records import Report, Transcript, utc_now
from extractor.records.report import Summary
from extractor.storage.catalog import Catalog
from extractor.threads import DaemonPool

GRACE_SECONDS = 5
_REPEATED_ID = (
    "The id %s comes again with other contents, which replace the earlier ones. "
    "If these are two conversations, give them their own ids or scopes."
)

log = logging.getLogger(__name__)


def accepting(
    items: Iterable[Transcript | Report],
    take: Callable[[Transcript], Accepted | Report],
    before_each: Callable[[str], None] | None = None,
) -> Iterator[Accepted | Report]:
    """Accept one transcript at a time with `take`. `before_each` is first called with its key."""
    started = utc_now()
    for item in items:
        if isinstance(item, Report):
            yield item
            continue
        item = identified(item)
        if before_each:
            before_each(key_of(item))
        try:
            taken = take(item)
        except InputError as error:
            taken = transcript_report(item, "failed", str(error))
        if isinstance(taken, Accepted) and taken.replaced and taken.replaced.submitted_at >= started:
            log.warning(_REPEATED_ID, item.id)
        yield taken


class BulkRun:
    """Extracts many conversations by direct calls. After a halt, it still accepts the rest, as pending."""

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
        self._cap = None if max_cost is None else CostCap(max_cost)
        self._stop = threading.Event()
        self._running: dict[Future[Report], tuple[Accepted, Meter]] = {}
        self._tally = Tally(catalog, on_report, publish_every=1 if concurrency == 1 else PUBLISH_EVERY)

    def wait_for(self, key: str) -> None:
        """Wait while this conversation is running. If a file holds it twice, the second sees the result."""
        while any(accepted.conversation.key == key for accepted, _ in self._running.values()):
            self._collect()

    def run(self, items: Iterable[Accepted | Report]) -> Summary:
        with presence.showing(self._catalog, presence.EXTRACTING), DaemonPool(self._concurrency) as pool:
            try:
                for item in items:
                    self._start(item, pool)
                    # A few wait their turn, so that no thread idles while the next one is read.
                    self._collect(timeout=None if len(self._running) > self._concurrency + 2 else 0)
                while self._running:
                    self._collect()
            except KeyboardInterrupt:
                self._tally.halt = PausedError("Interrupted. Run the same command again to go on.")
                self._wind_down()
                raise
            finally:
                self._stop.set()
        return self._tally.close()

    def _start(self, item: Accepted | Report, pool: DaemonPool) -> None:
        if isinstance(item, Report):
            self._tally.count(item)
            return
        meter = Meter(self._stop, self._cap)
        if self._tally.halt:
            self._attempts.put_back(item.conversation, str(self._tally.halt), meter)
            self._count_pending(item, meter)
        else:
            self._running[pool.submit(functools.partial(self._process, item, meter))] = item, meter

    def _process(self, accepted: Accepted, meter: Meter) -> Report:
        try:
            return self._attempts.make(accepted, meter)
        except (SetupError, PausedError) as error:
            self._tally.halt = self._tally.halt or error
            self._stop.set()
            raise

    def _collect(self, timeout: float | None = None) -> None:
        for future in wait(self._running, timeout, FIRST_COMPLETED).done:
            accepted, meter = self._running.pop(future)
            if isinstance(future.exception(), SetupError | PausedError):
                self._count_pending(accepted, meter)
            else:
                self._tally.count(future.result())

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
        self._tally.count(conversation_report(accepted.conversation, "pending", str(self._tally.halt), meter))
