"""One batch's way to the provider and back, on which a crash never pays twice."""

import logging
import uuid
from collections.abc import Sequence
from datetime import timedelta

from extractor.errors import SetupError
from extractor.jobs.budget import budget_left, budget_reached, resume_after_budget
from extractor.llm.batch import BatchApi, Outgoing, Result
from extractor.llm.model import Model
from extractor.records import Usage, utc_now
from extractor.records.batches import ProviderBatch
from extractor.storage.batches import BatchRows, EnrolmentRows
from extractor.storage.catalog import Catalog
from extractor.text.strings import count

SETTLING = timedelta(seconds=20)
"""How long a batch may take to appear in the provider's list, when we never heard that it was made."""

log = logging.getLogger(__name__)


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
        """The open batches, whichever process sent them."""
        with self._catalog.read() as transaction:
            return transaction.rows(BatchRows).all()

    def send(self, part: Sequence[Outgoing]) -> None:
        """Send the requests as one batch, less those whose conversations were changed or forgotten since.

        If the daily budget covers only some, those are sent, and then `BudgetReachedError` is raised.
        """
        tag = uuid.uuid4().hex
        going: list[Outgoing] = []
        with self._catalog.write() as transaction:
            enrolments = transaction.rows(EnrolmentRows)
            left = budget_left(transaction)
            for each in part:
                left -= each.most_cost
                if left >= 0 and enrolments.advance(each.enrolment, tag, each.exchange, each.most_cost):
                    going.append(each)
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
        if left < 0:
            raise budget_reached()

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
            # Its conversations may all have been forgotten since, or extracted another way.
            with self._catalog.read() as transaction:
                is_wanted = not cancel and transaction.rows(EnrolmentRows).count(batch=batch.tag)
            if not is_wanted and remote.status != "cancelling":
                self._api.cancel(remote.id)
            return None
        if remote.status == "failed":
            log.warning("The provider failed the batch %s (%s).", remote.id, remote.problem or "no cause")
        results = dict(self._api.results(remote))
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

    def _store(self, batch: ProviderBatch, results: dict[str, Result], is_cancelled: bool) -> Usage:
        with self._catalog.write() as transaction:
            transaction.usage.lock()
            if not transaction.rows(BatchRows).mark_collected(batch):
                return Usage()
            enrolments = transaction.rows(EnrolmentRows)
            for enrolment in enrolments.in_batch(batch.tag):
                *earlier, last = enrolment.exchanges
                if result := results.get(enrolment.key):
                    last = last.model_copy(update=result.answer)
                enrolments.bring_back(enrolment, [*earlier, last], is_cancelled=is_cancelled)
            for key, result in results.items():
                # One that was forgotten meanwhile has no scope, and counts only toward the db's total.
                scope = known.scope if (known := transaction.conversations.get(key)) else ""
                if result.usage.calls:
                    transaction.usage.add(scope, batch.model, result.usage)
            # A batch costs less than was set aside for it.
            resume_after_budget(transaction)
        return sum((result.usage for result in results.values()), Usage())

    def _delete(self, batch: ProviderBatch) -> None:
        for file_id in batch.files:
            self._api.delete(file_id)
        with self._catalog.write() as transaction:
            transaction.rows(BatchRows).remove(batch.tag)
