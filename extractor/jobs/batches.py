"""Sending by batch: at half the price, with a reply up to a day later.

A conversation is enrolled, and then goes through rounds. In each it is attempted like any other, with the
replies that it has. That either finishes it, or gives its next request, which goes into the next batch.
"""

import itertools
import logging
import time
from collections.abc import Iterable, Iterator

from extractor.errors import PausedError, SetupError
from extractor.jobs.attempt import BATCH_WAIT, IN_BATCHES, OVERTAKEN, Job, leave_pending
from extractor.jobs.batch_client import BatchClient
from extractor.jobs.budget import budget_left, budget_reached
from extractor.jobs.run import Run
from extractor.jobs.status import is_showing
from extractor.llm.batch import BatchMeter, Outgoing, has_batches
from extractor.llm.failures import UnavailableError
from extractor.llm.meter import BudgetReachedError, CapReachedError, CostCap, StoppedError
from extractor.records import Report, utc_now
from extractor.records.batches import Enrolment
from extractor.records.report import Summary
from extractor.storage.batches import BatchRows, EnrolmentRows
from extractor.storage.catalog import Catalog
from extractor.text.strings import count

MAX_ROUNDS = 4
"""A round may take a day, so what a conversation still needs after these is asked directly."""
ATTEMPTED_AT_ONCE = 32
PART_REQUESTS = 1_000
PART_BYTES = 50_000_000
FIRST_POLL_SECONDS = 1.0
LONGEST_POLL_SECONDS = 60.0
TRIES_WITHOUT_WAITING = 3
CANCELLED = "Its batch was cancelled."
OVER_ALLOWANCE = "Another request could pass the cost cap of the run that sent it."

log = logging.getLogger(__name__)


class Batches:
    """Takes the enrolled conversations of a run's recipe through their rounds.

    A run without a cost cap keeps to the allowances that earlier runs' caps left.
    """

    def __init__(self, run: Run, cancel: bool = False) -> None:
        self._run = run
        self._cancel = cancel
        self._catalog = run.attempts.catalog
        self._recipe = run.attempts.pipeline.configuration.recipe.id
        self._client = BatchClient(self._catalog, run.attempts.model)
        self._started = utc_now()
        self._costs: dict[str, float] = {}
        """What each batch counts toward the cap, by its tag: the most that it could cost, until collected."""
        self._part: list[Outgoing] = []
        """The requests gathered for the next batch."""
        self._budget_left = 0.0
        """What the daily budget allows this round, so that no more requests are prepared than can be sent."""
        self.at_limit: PausedError | None = None
        """Set if this round left conversations waiting for the sake of the cap or the daily budget."""

    def work(self, jobs: Iterable[Job | Report], wait: bool) -> None:
        """Enrol the jobs, and take them through rounds with what earlier runs left unfinished.

        It ends when nothing is left with the provider, or without `wait` when all is sent.
        """
        run = self._run
        # All are enrolled before any is finished, or `force` would enrol a finished one again.
        for number, job in enumerate(jobs, 1):
            run.count(job if isinstance(job, Report) else self._enrol(job))
            if number % 5_000 == 0:
                log.info("Read %s.", count(number, "conversation"))
        try:
            self._follow(wait)
        except (SetupError, PausedError, UnavailableError) as error:
            run.halt_with(error)
        # After an outage, or at the daily budget, they stay enrolled and go on later at the batch price.
        if (run.halt or self._cancel) and not isinstance(run.halt, UnavailableError | BudgetReachedError):
            for enrolment in self._waiting(None if self._cancel else self._recipe):
                # After a halt the same command, `collect` or a worker goes on with what was paid for.
                if self._cancel or run.cap or not enrolment.is_paid_for:
                    self._withdraw(enrolment, str(run.halt or CANCELLED), keep_paid=not self._cancel)
        with self._catalog.write() as transaction:
            if run.cap:
                transaction.rows(EnrolmentRows).share_out(self._recipe, run.cap.left)
            left = transaction.rows(EnrolmentRows).count(recipe=self._recipe)
        run.summary += Summary(conversations=left, pending=left)

    def round(self) -> bool:
        """Collect, attempt and send, without waiting. False if another process is doing so."""
        with self._catalog.database.lock("batches", 0) as lease:
            if not lease:
                return False
            self.at_limit = None
            self._part = []
            self._collect()
            # Conversations with replies come first, so that money goes to finishing what was begun.
            fresh = itertools.takewhile(lambda _: not self.at_limit, self._waiting(self._recipe, False))
            jobs = map(self._job, itertools.chain(self._waiting(self._recipe, has_begun=True), fresh))
            while not self._run.stop.is_set() and (some := list(itertools.islice(jobs, ATTEMPTED_AT_ONCE))):
                self._run.work(some)
                if self._run.halt:
                    raise self._run.halt
                for job in some:
                    self._gather(job)
            self._send()
        return True

    def _follow(self, wait: bool) -> None:
        pause = FIRST_POLL_SECONDS
        outages = 0
        told = None
        while True:
            try:
                has_had_round = self.round()
            except UnavailableError as error:
                outages += 1
                if not wait and outages == TRIES_WITHOUT_WAITING:
                    raise
                log.warning("%s Trying again.", error)
                has_had_round = False
            batches = [each for each in self._client.batches() if self._cancel or each.recipe == self._recipe]
            if has_had_round and not (wait and batches):
                if self.at_limit:
                    raise self.at_limit
                return
            progress = (sum(each.answered for each in batches), sum(each.requests for each in batches))
            if batches and progress != told:
                log.info("Waiting for the provider, which has answered %d of %d requests.", *progress)
                told = progress
            time.sleep(pause)
            pause = min(pause * 1.3, LONGEST_POLL_SECONDS)

    def _enrol(self, job: Job) -> Report | None:
        """Returns a report only if the conversation is gone, or this run has enrolled it already."""
        seen = job.conversation
        assert seen
        enrolment = Enrolment(
            key=seen.key,
            content_hash=seen.content_hash,
            recipe=self._recipe,
            enrolled_at=utc_now(),
            is_redo=job.is_redo,
            allowance=0.0 if self._run.cap else None,
        )
        with self._catalog.write() as transaction:
            if not (current := transaction.conversations.lock_if_current(seen)):
                return job.report("skipped", OVERTAKEN)
            known = transaction.rows(EnrolmentRows).enrol(enrolment)
            leave_pending(transaction, current, IN_BATCHES, utc_now() + BATCH_WAIT, crashes=0)
        if known is None or known.enrolled_at < self._started:
            return None
        is_same = known.content_hash == seen.content_hash
        return job.report("unchanged", None) if is_same else job.report("skipped", OVERTAKEN)

    def _collect(self) -> None:
        self._count_toward_cap()
        for batch in self._client.batches():
            if (used := self._client.collect(batch, cancel=self._cancel)) is not None:
                self._run.summary += Summary(**used.model_dump())
                if batch.tag in self._costs:
                    self._costs[batch.tag] = used.cost
        self._count_toward_cap()
        with self._catalog.write() as transaction:
            self._budget_left = budget_left(transaction)

    def _job(self, enrolment: Enrolment) -> Job:
        meter = BatchMeter(
            cap=None if enrolment.allowance is None else CostCap(enrolment.allowance),
            enrolment=enrolment,
            may_call=enrolment.rounds >= MAX_ROUNDS and not (self._cancel or enrolment.is_cancelled),
        )
        return Job(enrolment.key, is_redo=enrolment.is_redo, enrolment=enrolment, meter=meter)

    def _gather(self, job: Job) -> None:
        """Add the request that an attempt ended with to the next batch, if it may be sent."""
        request, cap = job.waits_for, job.meter.cap
        if request is None or job.enrolment is None:
            return
        if self._cancel or job.enrolment.is_cancelled:
            self._withdraw(job.enrolment, CANCELLED, keep_paid=False)
            return
        if isinstance(request, Outgoing) and request.most_cost > self._budget_left:
            request = budget_reached()
        if isinstance(request, Outgoing) and cap and request.most_cost > cap.left:
            request = cap.reached()
        if isinstance(request, CapReachedError) and not self._run.cap:
            self._withdraw(job.enrolment, OVER_ALLOWANCE, keep_paid=True)
        elif isinstance(request, PausedError):
            # That does not end the run yet, since batches under way may give money back.
            self.at_limit = request
        else:
            self._budget_left -= request.most_cost
            if cap:
                cap.in_batches += request.most_cost
            self._part.append(request)
            if len(self._part) >= PART_REQUESTS or sum(len(each.line) for each in self._part) >= PART_BYTES:
                self._send()

    def _send(self) -> None:
        part = self._part
        self._part = []
        try:
            if part:
                self._client.send(part)
        except BudgetReachedError as limit:
            self.at_limit = limit
        self._count_toward_cap()

    def _count_toward_cap(self) -> None:
        if cap := self._run.cap:
            for batch in self._client.batches():
                if batch.recipe == self._recipe:
                    self._costs.setdefault(batch.tag, batch.most_cost)
            cap.in_batches = sum(self._costs.values())

    def _withdraw(self, enrolment: Enrolment, reason: str, keep_paid: bool) -> None:
        """The conversation goes back to the queue, or stays held if its run had a cost cap."""
        with self._catalog.write() as transaction:
            conversation = transaction.conversations.lock(enrolment.key)
            enrolments = transaction.rows(EnrolmentRows)
            if keep_paid and enrolment.is_paid_for:
                is_ours = enrolments.change(enrolment, is_capped=True)
            else:
                is_ours = enrolments.remove_if_same(enrolment)
            if not is_ours or conversation is None:
                return
            if is_current := conversation.content_hash == enrolment.content_hash:
                leave_pending(transaction, conversation, reason, utc_now())
        job = Job(enrolment.key, conversation)
        self._run.count(job.report("pending", reason) if is_current else job.report("skipped", OVERTAKEN))

    def _waiting(self, recipe: str | None, has_begun: bool | None = None) -> Iterator[Enrolment]:
        return self._catalog.stream(
            lambda read, after: read.rows(EnrolmentRows).waiting_page(recipe, has_begun, after)
        )


def has_any_in_batches(catalog: Catalog) -> bool:
    with catalog.read() as transaction:
        return bool(transaction.rows(BatchRows).all() or transaction.rows(EnrolmentRows).count())


def collect_ended(run: Run) -> None:
    """A worker's part: one round, unless a command is extracting. A failure is left for the next."""
    catalog = run.attempts.catalog
    has_work = has_batches(run.attempts.model.name) and has_any_in_batches(catalog)
    if not has_work or is_showing(catalog, "extracting"):
        return
    batches = Batches(run)
    try:
        if batches.round() and batches.at_limit:
            raise batches.at_limit
    except (SetupError, PausedError, UnavailableError) as error:
        run.halt_with(error)
        if not isinstance(error, StoppedError | BudgetReachedError):
            log.warning("%s The worker looks at its batches again shortly.", error)
