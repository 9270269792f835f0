"""Extraction at half price, through the provider's Batch API."""

import logging
import threading
import time
from collections.abc import Iterable
from datetime import datetime

from extractor.errors import ExtractorError, PausedError, SetupError
from extractor.jobs import presence
from extractor.jobs.attempts import OVERTAKEN, Attempts, conversation_report, leave_to_batches
from extractor.jobs.batch_run import CANCELLED, BatchResources, BatchRun
from extractor.jobs.tally import OnReport, Tally
from extractor.jobs.trouble import note_halt
from extractor.llm.batch_api import check_batches, has_batches
from extractor.llm.failures import UnavailableError
from extractor.llm.meter import Meter, StoppedError
from extractor.llm.prices import most_it_could_cost
from extractor.pipeline.accept.acceptor import Accepted
from extractor.records import Report, utc_now
from extractor.records.batches import Enrolment
from extractor.records.report import Summary
from extractor.storage.batches import BatchRows, EnrolmentRows
from extractor.text.strings import count

FIRST_POLL_SECONDS = 1.0
LONGEST_POLL_SECONDS = 60.0
TRIES_WITHOUT_WAITING = 3
TELL_EVERY = 5_000

log = logging.getLogger(__name__)


class BatchExtraction:
    """Implements the manager's `batch=True` and `collect`. A worker collects through it too."""

    def __init__(self, attempts: Attempts, concurrency: int) -> None:
        """`attempts` is set up for direct calls. The batches get their own, from the same pipeline."""
        direct = attempts.pipeline.configuration
        pipeline = attempts.pipeline.for_batches
        self._catalog = direct.catalog
        self._configuration = pipeline.configuration
        batch_attempts = Attempts(self._catalog, pipeline, direct.model.name)
        self._resources = BatchResources(batch_attempts, direct.model, concurrency)

    def check(self, max_cost: float | None) -> None:
        """Raise before anything is accepted, if the model has no batches or no price to keep a cap by."""
        model = self._configuration.model
        check_batches(model.name)
        if max_cost is not None:
            most_it_could_cost(model.name, 0, 0)

    def run(
        self,
        items: Iterable[Accepted | Report],
        max_cost: float | None,
        on_report: OnReport | None,
        *,
        wait: bool,
        cancel: bool = False,
    ) -> Summary:
        """Enrol and send the items. The summary includes what earlier runs of this recipe left unfinished."""
        catalog = self._catalog
        tally = Tally(catalog, on_report)
        stop = threading.Event()
        run = BatchRun(self._resources, tally, stop, max_cost, cancel)
        started = utc_now()
        with presence.showing(catalog, presence.EXTRACTING):
            # All are enrolled before any is finished, or `force` would enrol a finished one again.
            for number, item in enumerate(items, 1):
                report = item if isinstance(item, Report) else self._enrol(item, started)
                if report:
                    tally.count(report)
                if number % TELL_EVERY == 0:
                    log.info("Read %s.", count(number, "conversation"))
            try:
                self._follow(run, wait, cancel)
                if cancel:
                    run.withdraw_waiting(CANCELLED, keep_paid=False)
            except (SetupError, PausedError, UnavailableError) as error:
                tally.halt = error
                if not isinstance(error, UnavailableError):
                    run.withdraw_waiting(str(error), keep_paid=True)
            finally:
                stop.set()
            left = self._count_enrolled()
        tally.count_pending(left)
        return tally.close()

    def collect(self, on_report: OnReport | None, *, wait: bool, cancel: bool) -> Summary:
        if not self._has_any():
            return Summary()
        self.check(None)
        return self.run((), None, on_report, wait=wait, cancel=cancel)

    def step_for_worker(self, stop: threading.Event) -> Summary:
        """Take one step, unless a command is extracting. A failure is logged and left for the next step."""
        tally = Tally(self._catalog, None)
        has_work = has_batches(self._configuration.model.name) and self._has_any()
        if has_work and not presence.is_showing(self._catalog, presence.EXTRACTING):
            try:
                BatchRun(self._resources, tally, stop).step()
            except StoppedError:
                log.debug("The worker was stopped while it finished a batch.")
            except (SetupError, PausedError, UnavailableError) as error:
                log.warning("%s The worker looks at its batches again shortly.", error)
                self._note_halt(error)
        return tally.summary

    def _enrol(self, accepted: Accepted, started: datetime) -> Report | None:
        """Returns a report only if the conversation is gone, or this run has enrolled it already."""
        seen = accepted.conversation
        enrolment = Enrolment(
            key=seen.key,
            content_hash=seen.content_hash,
            recipe=self._configuration.recipe.id,
            enrolled_at=utc_now(),
        )
        with self._catalog.write() as transaction:
            current = transaction.conversations.lock_if_current(seen)
            if current is None:
                return conversation_report(seen, "skipped", OVERTAKEN, Meter())
            known = transaction.rows(EnrolmentRows).enrol(enrolment)
            leave_to_batches(transaction, current)
        if known is None or known.enrolled_at < started:
            return None
        if known.content_hash == seen.content_hash:
            return conversation_report(seen, "unchanged", None, Meter())
        return conversation_report(seen, "skipped", OVERTAKEN, Meter())

    def _follow(self, run: BatchRun, wait: bool, cancel: bool) -> None:
        """Step until nothing is left with the provider, or without `wait` until all is sent."""
        pause = FIRST_POLL_SECONDS
        outages = 0
        told = ""
        while True:
            try:
                has_stepped = run.step()
            except UnavailableError as error:
                outages += 1
                if not wait and outages == TRIES_WITHOUT_WAITING:
                    raise
                log.warning("%s Trying again.", error)
                has_stepped = False
            except (SetupError, PausedError) as error:
                self._note_halt(error)
                raise
            progress = self._progress(of_any_recipe=cancel)
            if has_stepped and not (wait and progress):
                if run.at_cap:
                    raise run.at_cap
                return
            if progress and progress != told:
                log.info("%s", progress)
                told = progress
            time.sleep(pause)
            pause = min(pause * 1.3, LONGEST_POLL_SECONDS)

    def _progress(self, of_any_recipe: bool) -> str:
        """A sentence for the log, or an empty string when the provider has no batch of ours."""
        recipe = self._configuration.recipe.id
        with self._catalog.read() as transaction:
            batches = [b for b in transaction.rows(BatchRows).all() if of_any_recipe or b.recipe == recipe]
        if not batches:
            return ""
        requests = count(sum(batch.requests for batch in batches), "request")
        answered = sum(batch.answered for batch in batches)
        return f"Waiting for the provider, which has answered {answered:,} of {requests}."

    def _note_halt(self, error: ExtractorError) -> None:
        resume_at = error.resume_at if isinstance(error, PausedError) else None
        with self._catalog.write() as transaction:
            note_halt(transaction, self._configuration.model.name, error, resume_at)

    def _has_any(self) -> bool:
        with self._catalog.read() as transaction:
            return bool(transaction.rows(BatchRows).all()) or transaction.rows(EnrolmentRows).has_any()

    def _count_enrolled(self) -> int:
        with self._catalog.read() as transaction:
            return transaction.rows(EnrolmentRows).count(recipe=self._configuration.recipe.id)
