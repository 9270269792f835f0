"""Sending by batch: at half the price, with a reply up to a day later.

A conversation is enrolled, and then goes through rounds. In each it is attempted like any other, with the
replies that it has. That either finishes it, or gives its next request, which goes into the next batch.
"""

import itertools
import logging
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from extractor.errors import PausedError, SetupError
from extractor.jobs.attempt import BATCH_WAIT, IN_BATCHES, OVERTAKEN, Job, conversation_report, leave_pending
from extractor.jobs.budget import budget_left, budget_reached, resume_after_budget
from extractor.llm.batch import BatchApi, BatchMeter, Result, UnansweredError, request_line
from extractor.llm.meter import BudgetReachedError, CapReachedError, CostCap
from extractor.llm.model import Model
from extractor.llm.providers import provider_of
from extractor.pipeline.configuration import Configuration
from extractor.records import Report, Usage, utc_now
from extractor.records.batches import Enrolment, Exchange, ProviderBatch
from extractor.records.conversation import Conversation
from extractor.storage.batches import BatchRows, EnrolmentRows
from extractor.storage.catalog import Catalog, Transaction
from extractor.text.strings import count

MAX_ROUNDS = 4
"""A round may take a day, so what a conversation still needs after these is asked directly."""
PART_REQUESTS = 1_000
PART_BYTES = 50_000_000
SETTLING = timedelta(seconds=20)
"""How long a batch may take to appear in the provider's list, when we never heard that it was made."""
CANCELLED = "Its batch was cancelled."
OVER_ALLOWANCE = "Another request could pass the cost cap of the run that sent it."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outgoing:
    """A conversation's next request."""

    enrolment: Enrolment
    exchange: Exchange
    line: bytes
    most_cost: float


class Batches:
    """The enrolled conversations of one recipe, as one run sees them.

    `cap` is that run's. A run without one keeps to the allowances that earlier caps left.
    """

    def __init__(self, configuration: Configuration, cap: CostCap | None, cancel: bool = False) -> None:
        self._catalog = configuration.catalog
        self._recipe = configuration.recipe.id
        self._client = BatchClient(self._catalog, configuration.model)
        self._cap = cap
        self._cancel = cancel
        self._started = utc_now()
        self._reserved: dict[str, float] = {}
        """The dollars held against the cap for each open batch, by its tag."""
        self._part: list[Outgoing] = []
        """The requests gathered for the next batch."""
        self._part_bytes = 0
        self._budget_left = 0.0
        """What the daily budget allows this round, so that no more requests are prepared than can be sent."""
        self.at_limit: PausedError | None = None
        """Set if this round left conversations waiting for the sake of the cap or the daily budget."""

    def enrol(self, seen: Conversation, is_redo: bool) -> Report | None:
        """Returns a report only if the conversation is gone, or this run has enrolled it already."""
        enrolment = Enrolment(
            key=seen.key,
            content_hash=seen.content_hash,
            recipe=self._recipe,
            enrolled_at=utc_now(),
            is_redo=is_redo,
            allowance=0.0 if self._cap else None,
        )
        with self._catalog.write() as transaction:
            if not (current := transaction.conversations.lock_if_current(seen)):
                return conversation_report(seen, "skipped", OVERTAKEN)
            known = transaction.rows(EnrolmentRows).enrol(enrolment)
            leave_pending(transaction, current, IN_BATCHES, utc_now() + BATCH_WAIT, crashes=0)
        if known is None or known.enrolled_at < self._started:
            return None
        if known.content_hash == seen.content_hash:
            return conversation_report(seen, "unchanged", None)
        return conversation_report(seen, "skipped", OVERTAKEN)

    def collect(self) -> Iterator[Usage]:
        """Begin a round: store the replies of the batches that have ended, and yield what each used."""
        self.at_limit = None
        self._reserve_for_open_batches()
        for batch in self._client.batches():
            if (used := self._client.collect(batch, cancel=self._cancel)) is not None:
                if self._cap:
                    self._cap.spend(used.cost - self._reserved.pop(batch.tag, 0.0))
                yield used
        with self._catalog.write() as transaction:
            self._budget_left = budget_left(transaction)

    def jobs(self) -> Iterator[Job]:
        """Conversations with replies come first, so that money goes to finishing what was begun."""
        fresh = itertools.takewhile(lambda _: not self.at_limit, self._waiting(self._recipe, has_begun=False))
        for enrolment in itertools.chain(self._waiting(self._recipe, has_begun=True), fresh):
            job = Job(enrolment.key, is_redo=enrolment.is_redo, enrolment=enrolment)
            is_last_resort = enrolment.rounds >= MAX_ROUNDS and not self._is_cancelled(enrolment)
            allowed = None if enrolment.allowance is None else CostCap(enrolment.allowance)
            job.meter = BatchMeter(cap=allowed, unused=list(enrolment.exchanges), may_call=is_last_resort)
            yield job

    def settle(self, enrolment: Enrolment, outcome: Report | Exception | None) -> Report | None:
        """Act on an attempt's outcome. Returns a report once the conversation has left the batches."""
        if not isinstance(outcome, Exception):
            with self._catalog.write() as transaction:
                transaction.rows(EnrolmentRows).remove_if_same(enrolment)
            return outcome
        try:
            if not isinstance(outcome, UnansweredError):
                raise outcome
            if self._is_cancelled(enrolment):
                return self._withdraw(enrolment, CANCELLED, keep_paid=False)
            self._add(enrolment, outcome)
        except (CapReachedError, BudgetReachedError) as limit:
            if isinstance(limit, CapReachedError) and not self._cap:
                return self._withdraw(enrolment, OVER_ALLOWANCE, keep_paid=True)
            self.at_limit = limit
        return None

    def send(self) -> None:
        """Send the requests gathered so far."""
        part = self._part
        self._part = []
        self._part_bytes = 0
        try:
            if part:
                self._client.send(part)
        except BudgetReachedError as limit:
            self.at_limit = limit
        finally:
            if self._cap:
                self._cap.spend(-sum(each.most_cost for each in part))
                self._reserve_for_open_batches()

    def withdraw_waiting(self, reason: str, *, keep_paid: bool) -> Iterator[Report]:
        """Take out of the batches the conversations that are in none right now."""
        recipe = None if self._cancel else self._recipe
        for has_begun in (True, False):
            for enrolment in self._waiting(recipe, has_begun):
                # After a halt the same command, `collect` or a worker goes on with what was paid for.
                if keep_paid and enrolment.is_paid_for and not self._cap:
                    continue
                if report := self._withdraw(enrolment, reason, keep_paid):
                    yield report

    def leave(self) -> int:
        """End the run. Returns how many conversations are still on their way."""
        with self._catalog.write() as transaction:
            if self._cap:
                transaction.rows(EnrolmentRows).share_out(self._recipe, self._cap.left)
            return transaction.rows(EnrolmentRows).count(recipe=self._recipe)

    def progress(self) -> str:
        """A sentence for the log, or an empty string when the provider has no batch to wait for."""
        batches = [batch for batch in self._client.batches() if self._cancel or batch.recipe == self._recipe]
        if not batches:
            return ""
        requests = count(sum(batch.requests for batch in batches), "request")
        answered = sum(batch.answered for batch in batches)
        return f"Waiting for the provider, which has answered {answered:,} of {requests}."

    def _add(self, enrolment: Enrolment, request: UnansweredError) -> None:
        if request.most_cost > self._budget_left:
            raise budget_reached()
        if self._cap:
            self._cap.reserve(request.most_cost)
        elif enrolment.allowance is not None:
            CostCap(enrolment.allowance).reserve(request.most_cost)
        self._budget_left -= request.most_cost
        line = request_line(enrolment.key, request.body)
        self._part.append(Outgoing(enrolment, request.exchange, line, request.most_cost))
        self._part_bytes += len(line)
        if len(self._part) >= PART_REQUESTS or self._part_bytes >= PART_BYTES:
            self.send()

    def _reserve_for_open_batches(self) -> None:
        for batch in self._client.batches():
            if self._cap and batch.recipe == self._recipe and batch.tag not in self._reserved:
                self._reserved[batch.tag] = batch.most_cost
                self._cap.spend(batch.most_cost)

    def _is_cancelled(self, enrolment: Enrolment) -> bool:
        return self._cancel or enrolment.is_cancelled

    def _withdraw(self, enrolment: Enrolment, reason: str, keep_paid: bool) -> Report | None:
        """The conversation goes back to the queue, or stays held if its run had a cost cap."""
        with self._catalog.write() as transaction:
            conversation = transaction.conversations.lock(enrolment.key)
            enrolments = transaction.rows(EnrolmentRows)
            if keep_paid and enrolment.is_paid_for:
                is_ours = enrolments.change(enrolment, is_capped=True)
            else:
                is_ours = enrolments.remove_if_same(enrolment)
            if not is_ours or conversation is None:
                return None
            if conversation.content_hash != enrolment.content_hash:
                return conversation_report(conversation, "skipped", OVERTAKEN)
            leave_pending(transaction, conversation, reason, utc_now())
        return conversation_report(conversation, "pending", reason)

    def _waiting(self, recipe: str | None, has_begun: bool) -> Iterator[Enrolment]:
        return self._catalog.stream(
            lambda read, after: read.rows(EnrolmentRows).waiting_page(recipe, has_begun, after)
        )


class BatchClient:
    """Carries requests to the provider, and their replies back into the catalog.

    Each step is noted in the catalog before the next begins, so that a process can die anywhere:

    1. A batch is noted as `sending` under a random tag, with its conversations.
    2. Its file is uploaded under that tag, and the file's id is noted.
    3. The provider's batch is made with that tag, and its id is noted: `sent`.
    4. Its replies and their cost are stored in one transaction: `collected`.
    5. Its files are deleted at the provider, and then the note is.

    The caller holds the lock on batches, so a batch that is found `sending` was left by a failure. Its tag
    then finds whatever the provider has.
    """

    def __init__(self, catalog: Catalog, model: Model) -> None:
        self._catalog = catalog
        self._model_name = model.name
        self._api = BatchApi(model)

    def batches(self) -> list[ProviderBatch]:
        """The open batches at this model's provider, whichever process sent them."""
        with self._catalog.read() as transaction:
            noted = transaction.rows(BatchRows).all()
        return [batch for batch in noted if provider_of(batch.model) == provider_of(self._model_name)]

    def send(self, part: Sequence[Outgoing]) -> None:
        """Send the requests as one batch, less those whose conversations were changed or forgotten since.

        If the daily budget covers only some, those are sent, and then `BudgetReachedError` is raised.
        """
        tag = uuid.uuid4().hex
        going: list[Outgoing] = []
        over_budget = None
        with self._catalog.write() as transaction:
            enrolments = transaction.rows(EnrolmentRows)
            left = budget_left(transaction)
            for each in part:
                if each.most_cost > left:
                    over_budget = budget_reached()
                    break
                if enrolments.advance(each.enrolment, tag, each.exchange, each.most_cost):
                    going.append(each)
                    left -= each.most_cost
            batch = ProviderBatch(
                tag=tag,
                model=self._model_name,
                recipe=part[0].enrolment.recipe,
                requests=len(going),
                most_cost=sum(each.most_cost for each in going),
                sent_at=utc_now(),
            )
            if going:
                transaction.rows(BatchRows).put(batch)
        if going:
            self._upload(batch, [each.line for each in going])
        if over_budget:
            raise over_budget

    def collect(self, batch: ProviderBatch, *, cancel: bool = False) -> Usage | None:
        """Take a batch as far as it can go now. Returns what it used once it is over, and None before."""
        if batch.state == "collected":
            self._delete(batch)
            return Usage()
        if batch.provider_id:
            remote = self._api.fetch(batch.provider_id)
        else:
            remote = self._api.find(batch.tag) if batch.files else None
        if remote is None:
            return self._give_up(batch, cancel)
        if (batch.provider_id, batch.answered) != (remote.id, remote.answered):
            batch = self._change(batch, state="sent", provider_id=remote.id, answered=remote.answered)
        if not remote.has_ended:
            if remote.status != "cancelling" and (cancel or self._is_deserted(batch)):
                self._api.cancel(remote.id)
            return None
        if remote.status == "failed":
            log.warning(
                "The provider failed the batch %s (%s).", remote.id, remote.problem or "no cause given"
            )
        results = {result.custom_id: result for result in self._api.results(remote)}
        batch = batch.model_copy(update={"state": "collected", "files": batch.files + remote.result_files})
        used = self._store(batch, results, is_cancelled=remote.status == "cancelled")
        self._delete(batch)
        return used

    def _upload(self, batch: ProviderBatch, lines: list[bytes]) -> None:
        try:
            file_id = self._api.upload(batch.tag, lines)
            batch = self._change(batch, files=[file_id], sent_at=utc_now())
            remote = self._api.create(batch.tag, file_id)
        except SetupError:
            # The provider refused outright, so it has no batch. After any other failure it may have one.
            self._take_back(batch)
            raise
        log.info("Sent a batch of %s.", count(len(lines), "request"))
        self._change(batch, state="sent", provider_id=remote.id)

    def _change(self, batch: ProviderBatch, **values: object) -> ProviderBatch:
        changed = batch.model_copy(update=values)
        with self._catalog.write() as transaction:
            transaction.rows(BatchRows).put(changed)
        return changed

    def _give_up(self, batch: ProviderBatch, cancel: bool) -> Usage | None:
        """Deal with a batch that the provider does not have. Returns None while it may yet appear."""
        if batch.provider_id and not cancel:
            raise SetupError(
                f"This key's account has no batch {batch.provider_id}. Use the key that sent it, "
                "or give it up with `episodes collect --cancel`."
            )
        if batch.files and not batch.provider_id and utc_now() < batch.sent_at + SETTLING:
            return None
        self._take_back(batch.model_copy(update={"files": batch.files or self._api.find_files(batch.tag)}))
        return Usage()

    def _take_back(self, batch: ProviderBatch) -> None:
        """Undo a batch that the provider never ran, so that it does not count as a round."""
        batch = batch.model_copy(update={"state": "collected"})
        with self._catalog.write() as transaction:
            enrolments = transaction.rows(EnrolmentRows)
            for enrolment in enrolments.in_batch(batch.tag):
                enrolments.bring_back(enrolment, enrolment.exchanges[:-1])
            transaction.rows(BatchRows).put(batch)
        self._delete(batch)

    def _is_deserted(self, batch: ProviderBatch) -> bool:
        """Whether all of the batch's conversations have since been forgotten or extracted another way."""
        with self._catalog.read() as transaction:
            return not transaction.rows(EnrolmentRows).has_any_in(batch.tag)

    def _store(self, batch: ProviderBatch, results: dict[str, Result], is_cancelled: bool) -> Usage:
        used = {key: result.usage(batch.model) for key, result in results.items()}
        with self._catalog.write() as transaction:
            transaction.usage.lock()
            if not transaction.rows(BatchRows).mark_collected(batch):
                return Usage()
            enrolments = transaction.rows(EnrolmentRows)
            for enrolment in enrolments.in_batch(batch.tag):
                *earlier, last = enrolment.exchanges
                if result := results.get(enrolment.key):
                    last = result.added_to(last)
                enrolments.bring_back(enrolment, [*earlier, last], is_cancelled=is_cancelled)
            for scope, usage in _by_scope(transaction, used).items():
                transaction.usage.add(scope, batch.model, usage)
            # A batch costs less than was set aside for it.
            resume_after_budget(transaction)
        return sum(used.values(), Usage())

    def _delete(self, batch: ProviderBatch) -> None:
        for file_id in batch.files:
            self._api.delete(file_id)
        with self._catalog.write() as transaction:
            transaction.rows(BatchRows).remove(batch.tag)


def has_any_in_batches(catalog: Catalog) -> bool:
    with catalog.read() as transaction:
        return bool(transaction.rows(BatchRows).all()) or transaction.rows(EnrolmentRows).has_any()


def _by_scope(transaction: Transaction, used: dict[str, Usage]) -> dict[str, Usage]:
    """A conversation that was forgotten meanwhile has no scope, so it counts only toward the db's total."""
    by_scope: dict[str, Usage] = {}
    for key, usage in used.items():
        conversation = transaction.conversations.get(key)
        scope = conversation.scope if conversation else ""
        by_scope[scope] = by_scope.get(scope, Usage()) + usage
    return by_scope
