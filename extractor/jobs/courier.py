"""Carry requests to the provider in batches, and their replies back into the catalog.

Each step is noted in the catalog before the next begins, so that a process can die anywhere:

1. A batch is noted as `sending` under a random tag, with its conversations.
2. Its file is uploaded under that tag, and the file's id is noted.
3. The provider's batch is made with that tag, and its id is noted: `sent`.
4. Its replies and their cost are stored in one transaction: `collected`.
5. Its files are deleted at the provider, and then the note is.

After a crash between 1 and 3, the tag finds whatever the provider has.
"""

import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from extractor.errors import SetupError
from extractor.llm.batch_api import BatchApi, RemoteBatch, Result, provider_of
from extractor.llm.deferred import answered, usage_of
from extractor.llm.model import Model
from extractor.records import Usage, utc_now
from extractor.records.batches import Enrolment, Exchange, ProviderBatch
from extractor.storage.batches import BatchRows, EnrolmentRows
from extractor.storage.catalog import Catalog
from extractor.storage.transaction import Transaction
from extractor.text.strings import count

SETTLING = timedelta(seconds=20)
"""How long a batch may take to appear in the provider's list, when we never heard that it was made."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outgoing:
    """A conversation's next request."""

    enrolment: Enrolment
    exchange: Exchange
    line: bytes
    most_cost: float


class Courier:
    """Sends and collects batches.

    Its caller holds the lock on batches, so any batch that it finds still `sending` was left by a failure.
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

    def send(self, part: Sequence[Outgoing]) -> ProviderBatch | None:
        """Send the requests as one batch. None if all their conversations were changed or forgotten since."""
        batch, lines = self._note(part)
        if not lines:
            return None
        try:
            file_id = self._api.upload(batch.tag, lines)
            batch = self._change(batch, files=[file_id], sent_at=utc_now())
            remote = self._api.create(batch.tag, file_id)
        except SetupError:
            # The provider refused outright, so it has no batch. After any other failure it may have one.
            self._take_back(batch)
            raise
        log.info("Sent a batch of %s.", count(len(lines), "request"))
        return self._change(batch, state="sent", provider_id=remote.id)

    def collect(self, batch: ProviderBatch, *, cancel: bool = False) -> Usage | None:
        """Take a batch as far as it can go now. Returns what it used once it is over, and None before."""
        if batch.state == "collected":
            self._delete(batch)
            return Usage()
        remote = self._api.fetch(batch.provider_id) if batch.provider_id else self._find(batch)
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

    def _note(self, part: Sequence[Outgoing]) -> tuple[ProviderBatch, list[bytes]]:
        tag = uuid.uuid4().hex
        with self._catalog.write() as transaction:
            enrolments = transaction.rows(EnrolmentRows)
            going = [each for each in part if enrolments.advance(each.enrolment, tag, each.exchange)]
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
        return batch, [each.line for each in going]

    def _change(self, batch: ProviderBatch, **values: object) -> ProviderBatch:
        changed = batch.model_copy(update=values)
        with self._catalog.write() as transaction:
            transaction.rows(BatchRows).put(changed)
        return changed

    def _find(self, batch: ProviderBatch) -> RemoteBatch | None:
        return self._api.find(batch.tag) if batch.files else None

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
        used = {key: usage_of(batch.model, result) for key, result in results.items()}
        with self._catalog.write() as transaction:
            if not transaction.rows(BatchRows).mark_collected(batch):
                return Usage()
            enrolments = transaction.rows(EnrolmentRows)
            for enrolment in enrolments.in_batch(batch.tag):
                *earlier, last = enrolment.exchanges
                if result := results.get(enrolment.key):
                    last = answered(last, result)
                enrolments.bring_back(enrolment, [*earlier, last], is_cancelled=is_cancelled)
            _book(transaction, batch.model, used)
        return sum(used.values(), Usage())

    def _delete(self, batch: ProviderBatch) -> None:
        for file_id in batch.files:
            self._api.delete(file_id)
        with self._catalog.write() as transaction:
            transaction.rows(BatchRows).remove(batch.tag)


def _book(transaction: Transaction, model: str, used: dict[str, Usage]) -> None:
    """A conversation that was forgotten meanwhile has no scope, so it counts only toward the db's total."""
    by_scope: dict[str, Usage] = {}
    for key, usage in used.items():
        conversation = transaction.conversations.get(key)
        scope = conversation.scope if conversation else ""
        by_scope[scope] = by_scope.get(scope, Usage()) + usage
    for scope, usage in by_scope.items():
        transaction.usage.add(scope, model, usage)
