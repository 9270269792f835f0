"""Take enrolled conversations through the provider's batches, round by round, until they are stored."""

import functools
import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from extractor.jobs.attempts import OVERTAKEN, Attempts, conversation_report, leave_to_workers
from extractor.jobs.courier import Courier, Outgoing
from extractor.jobs.tally import Tally
from extractor.llm.batch_api import request_line
from extractor.llm.deferred import UnansweredError, from_replies
from extractor.llm.direct import direct
from extractor.llm.meter import CapReachedError, CostCap, Meter
from extractor.llm.model import Model
from extractor.pipeline.accept.acceptor import Accepted
from extractor.records import Report
from extractor.records.batches import Enrolment
from extractor.storage.batches import EnrolmentRows
from extractor.storage.transaction import Transaction
from extractor.threads import DaemonPool

MAX_ROUNDS = 4
"""A round may take a day, so what a conversation still needs after these is asked directly."""
PART_REQUESTS = 1_000
PART_BYTES = 50_000_000
CANCELLED = "Its batch was cancelled."


@dataclass
class BatchResources:
    """What a batch run works with."""

    attempts: Attempts
    """These use a model that makes no calls, so it learns no per-minute limit to change the requests."""
    direct_model: Model
    """The model to call for a conversation that is still unfinished after `MAX_ROUNDS`."""
    concurrency: int


class BatchRun:
    """Collects ended batches and sends the next ones. Each `step` does what it can now, without waiting."""

    def __init__(
        self,
        resources: BatchResources,
        tally: Tally,
        stop: threading.Event,
        max_cost: float | None = None,
        cancel: bool = False,
    ) -> None:
        configuration = resources.attempts.pipeline.configuration
        self._resources = resources
        self._catalog = configuration.catalog
        self._model = configuration.model
        self._recipe = configuration.recipe.id
        self._courier = Courier(self._catalog, self._model)
        self._tally = tally
        self._stop = stop
        self._cap = None if max_cost is None else CostCap(max_cost)
        self._cancel = cancel
        self._reserved: dict[str, float] = {}
        """The dollars held against the cost cap for each open batch, by its tag."""
        self._part: list[Outgoing] = []
        """The requests gathered for the next batch."""
        self._part_bytes = 0
        self.at_cap: CapReachedError | None = None
        """Set if the last step left conversations waiting for the sake of the cost cap."""

    def step(self) -> bool:
        """Returns False, having done nothing, if another process holds the lock on batches."""
        with self._catalog.database.lock("batches", 0) as lease:
            if lease:
                self._collect()
                self._advance()
        return lease is not None

    def withdraw_waiting(self, reason: str, *, keep_paid: bool) -> None:
        """Hand the enrolled conversations that are in no batch right now back to the workers."""
        recipe = None if self._cancel else self._recipe
        for enrolment in itertools.chain(
            self._waiting(recipe, has_begun=True), self._waiting(recipe, has_begun=False)
        ):
            if keep_paid and enrolment.is_paid_for:
                continue
            if report := self._withdraw(enrolment, reason):
                self._tally.count(report)

    def _collect(self) -> None:
        for batch in self._courier.batches():
            if self._cap and batch.tag not in self._reserved and batch.recipe == self._recipe:
                self._reserved[batch.tag] = batch.most_cost
                self._cap.spend(batch.most_cost)
            used = self._courier.collect(batch, cancel=self._cancel)
            if used is not None:
                self._tally.count_usage(used)
                if self._cap:
                    self._cap.spend(used.cost - self._reserved.pop(batch.tag, 0.0))

    def _advance(self) -> None:
        """Conversations with replies come first, so that a cost cap is spent on finishing what was begun."""
        self.at_cap = None
        fresh = itertools.takewhile(
            lambda _: self.at_cap is None, self._waiting(self._recipe, has_begun=False)
        )
        waiting = itertools.chain(self._waiting(self._recipe, has_begun=True), fresh)
        concurrency = self._resources.concurrency
        with DaemonPool(concurrency) as pool:
            while not self._stop.is_set() and (some := list(itertools.islice(waiting, concurrency * 2))):
                self._gather([pool.submit(functools.partial(self._take_further, each)) for each in some])
        self._send_part()

    def _take_further(self, enrolment: Enrolment) -> Report | Outgoing | None:
        """Replay the stored replies. Returns a report if they finish it, or else its next request."""
        with self._catalog.read() as transaction:
            conversation = transaction.conversations.get(enrolment.key)
            transcript = transaction.transcripts.get(enrolment.key)
        if not conversation or not transcript or conversation.content_hash != enrolment.content_hash:
            return self._withdraw(enrolment, None)
        meter = Meter(self._stop, self._cap)
        is_cancelled = self._cancel or enrolment.is_cancelled
        is_last_resort = enrolment.rounds >= MAX_ROUNDS and not is_cancelled
        otherwise = direct(self._resources.direct_model, meter) if is_last_resort else None
        send = from_replies(self._model, enrolment.exchanges, otherwise)
        try:
            report = self._resources.attempts.make(Accepted(conversation, transcript), meter, send=send)
        except UnansweredError as request:
            if is_cancelled:
                return self._withdraw(enrolment, CANCELLED)
            line = request_line(enrolment.key, request.body)
            return Outgoing(enrolment, request.exchange, line, request.most_cost)
        except CapReachedError as error:
            self.at_cap = error
            return None
        with self._catalog.write() as transaction:
            transaction.rows(EnrolmentRows).remove_if_same(enrolment)
        return report

    def _gather(self, futures: list[Future[Report | Outgoing | None]]) -> None:
        """Count the reports, and then add the requests to the next batch, which may raise."""
        outcomes = [future.result() for future in futures if future.exception() is None]
        for outcome in outcomes:
            if isinstance(outcome, Report):
                self._tally.count(outcome)
        for future in futures:
            outcome = future.result()
            if isinstance(outcome, Outgoing) and self._reserve(outcome.most_cost):
                self._part.append(outcome)
                self._part_bytes += len(outcome.line)
                if len(self._part) >= PART_REQUESTS or self._part_bytes >= PART_BYTES:
                    self._send_part()

    def _reserve(self, dollars: float) -> bool:
        try:
            if self._cap:
                self._cap.reserve(dollars)
        except CapReachedError as error:
            self.at_cap = error
            return False
        return True

    def _send_part(self) -> None:
        part = self._part
        self._part = []
        self._part_bytes = 0
        if self._cap:
            # The next step reserves for whatever batch the catalog then holds, even if sending fails.
            self._cap.spend(-sum(each.most_cost for each in part))
        batch = self._courier.send(part) if part else None
        if batch and self._cap:
            self._reserved[batch.tag] = batch.most_cost
            self._cap.spend(batch.most_cost)

    def _withdraw(self, enrolment: Enrolment, reason: str | None) -> Report | None:
        """Drop the enrolment and leave the conversation to workers. `reason` is None if it was replaced."""
        with self._catalog.write() as transaction:
            conversation = transaction.conversations.lock(enrolment.key)
            if not transaction.rows(EnrolmentRows).remove_if_same(enrolment) or conversation is None:
                return None
            if reason and conversation.content_hash == enrolment.content_hash:
                leave_to_workers(transaction, conversation, reason)
                return conversation_report(conversation, "pending", reason, Meter())
        return conversation_report(conversation, "skipped", OVERTAKEN, Meter())

    def _waiting(self, recipe: str | None, *, has_begun: bool) -> Iterator[Enrolment]:
        def page(transaction: Transaction, after: Enrolment | None) -> list[Enrolment]:
            return transaction.rows(EnrolmentRows).waiting_page(recipe, has_begun, after)

        return self._catalog.stream(page)
