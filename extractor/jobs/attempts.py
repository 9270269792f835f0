"""One attempt to extract a conversation, and what becomes of the conversation when it goes wrong."""

import logging
import random
import traceback
from datetime import datetime, timedelta

from extractor.errors import ExtractorError, InputError, PausedError, SetupError, StorageError
from extractor.jobs.trouble import clear_trouble, current_trouble, note_halt, note_retry
from extractor.llm.deferred import UnansweredError
from extractor.llm.failures import UnusableReplyError
from extractor.llm.meter import Meter, StoppedError
from extractor.llm.request import Send
from extractor.pipeline.accept.acceptor import Accepted
from extractor.pipeline.run import Pipeline
from extractor.records import Report, Status, utc_now
from extractor.records.conversation import Conversation
from extractor.records.trouble import Trouble
from extractor.storage.batches import EnrolmentRows
from extractor.storage.catalog import Catalog
from extractor.storage.transaction import Transaction

MAX_ATTEMPTS = 5
FIRST_RETRY = timedelta(seconds=10)
BATCH_WAIT = timedelta(hours=24)

OVERTAKEN = "It was replaced or forgotten while it was being extracted."
IN_BATCHES = "It is on its way through the provider's batches. `episodes collect` or a worker finishes it."

log = logging.getLogger(__name__)


class Attempts:
    """Runs the pipeline on one conversation at a time.

    However an attempt ends, the cost of its calls is booked and the conversation gets a status and a reason.
    """

    def __init__(self, catalog: Catalog, pipeline: Pipeline, model_name: str) -> None:
        self._catalog = catalog
        self.pipeline = pipeline
        self._model_name = model_name

    def make(
        self, accepted: Accepted, meter: Meter, *, retry_later: bool = False, send: Send | None = None
    ) -> Report:
        """Extract the conversation, and report how that ended.

        An error that is not this conversation's fault, such as a refused key, is raised and leaves it
        pending. A worker passes `retry_later`, and a batch run passes `send`.
        """
        seen = accepted.conversation
        with self._catalog.read() as transaction:
            is_enrolled = transaction.rows(EnrolmentRows).get(seen.key) is not None
            trouble = current_trouble(transaction)
        if is_enrolled and send is None and self._belongs_to_batches(seen, is_worker=retry_later):
            return conversation_report(seen, "pending", IN_BATCHES, meter)

        def note_wait(cause: str, next_try_at: datetime) -> None:
            nonlocal trouble
            trouble = self._note_wait(seen, cause, next_try_at)

        meter.on_wait = note_wait
        try:
            stored = self.pipeline.run(accepted, meter, send)
        except (StorageError, UnansweredError):
            raise
        except (SetupError, PausedError, KeyboardInterrupt) as error:
            self._stop_at(error, seen, meter)
            raise
        except Exception as error:  # noqa: BLE001 - one conversation must not stop the others
            is_final = not retry_later or isinstance(error, UnusableReplyError | InputError)
            return self.fail(seen, _cause(error), meter, is_final=is_final)
        if stored is None or stored.conversation is None:
            self.book_usage(seen, meter)
            return conversation_report(seen, "skipped", OVERTAKEN, meter)
        if trouble and (stored.episodes or meter.usage.calls):
            clear_trouble(self._catalog, trouble)
        status: Status = "stored" if stored.episodes else "skipped"
        report = conversation_report(seen, status, stored.conversation.reason, meter)
        return report.model_copy(update={"episodes": stored.episodes})

    def put_back(self, seen: Conversation, reason: str, meter: Meter) -> None:
        """Return the conversation to the queue, without counting an attempt or a crash."""
        with self._catalog.write() as transaction:
            self._put_back(transaction, seen, reason, meter, due_at=None)

    def fail(self, seen: Conversation, cause: str, meter: Meter, *, is_final: bool) -> Report:
        """Count a failed attempt, and schedule the next if any is left. Earlier episodes stay in recall."""
        attempts = seen.attempts + 1
        status: Status = "failed" if is_final or attempts >= MAX_ATTEMPTS else "pending"
        due_at = utc_now()
        if status == "pending":
            due_at += FIRST_RETRY * 4 ** (attempts - 1) * random.uniform(0.5, 1.5)
        with self._catalog.write() as transaction:
            if not self._book_and_lock(transaction, seen, meter):
                return conversation_report(seen, "skipped", OVERTAKEN, meter)
            transaction.conversations.change(
                seen.key, status=status, reason=cause, attempts=attempts, crashes=0, due_at=due_at
            )
            if status == "pending":
                note_retry(transaction, self._model_name, cause, due_at)
        return conversation_report(seen, status, cause, meter)

    def book_usage(self, seen: Conversation, meter: Meter) -> None:
        with self._catalog.write() as transaction:
            transaction.usage.add(seen.scope, self._model_name, meter.usage)

    def _belongs_to_batches(self, seen: Conversation, is_worker: bool) -> bool:
        """Whether to leave an enrolled conversation to the batches. If not, its enrolment is dropped.

        A worker leaves it unless its transcript has changed. A direct call also takes it over when
        nothing has been paid for yet, or when it was enrolled with another recipe.
        """
        recipe = self.pipeline.configuration.recipe.id
        with self._catalog.write() as transaction:
            current = transaction.conversations.lock(seen.key)
            enrolment = transaction.rows(EnrolmentRows).get(seen.key)
            if current is None or enrolment is None:
                return False
            would_pay_twice = enrolment.recipe == recipe and enrolment.is_paid_for
            if enrolment.content_hash == current.content_hash and (is_worker or would_pay_twice):
                leave_to_batches(transaction, current)
                return True
            transaction.rows(EnrolmentRows).remove([seen.key])
        return False

    def _note_wait(self, seen: Conversation, cause: str, next_try_at: datetime) -> Trouble:
        with self._catalog.write() as transaction:
            current = transaction.conversations.lock_if_current(seen)
            if current and current.status == "pending":
                # The due time never moves earlier, or a worker could take what a caller is still extracting.
                due_at = max(current.due_at, next_try_at)
                transaction.conversations.change(seen.key, reason=cause, due_at=due_at)
            return note_retry(transaction, self._model_name, cause, next_try_at)

    def _stop_at(self, error: BaseException, seen: Conversation, meter: Meter) -> None:
        resume_at = error.resume_at if isinstance(error, PausedError) else None
        reason = str(error) or "The run was stopped."
        with self._catalog.write() as transaction:
            trouble = current_trouble(transaction)
            if isinstance(error, StoppedError) and trouble and trouble.kind != "retrying":
                reason = trouble.cause
            self._put_back(transaction, seen, reason, meter, resume_at)
            note_halt(transaction, self._model_name, error, resume_at)

    def _put_back(
        self, transaction: Transaction, seen: Conversation, reason: str, meter: Meter, due_at: datetime | None
    ) -> None:
        current = self._book_and_lock(transaction, seen, meter)
        if current and current.status == "pending":
            transaction.conversations.change(
                seen.key, reason=reason, due_at=due_at or utc_now(), crashes=seen.crashes
            )

    def _book_and_lock(
        self, transaction: Transaction, seen: Conversation, meter: Meter
    ) -> Conversation | None:
        """Book what the calls cost, and lock the conversation if it is still the one that was read."""
        transaction.usage.add(seen.scope, self._model_name, meter.usage)
        return transaction.conversations.lock_if_current(seen)


def leave_to_batches(transaction: Transaction, current: Conversation) -> None:
    """Keep workers off a pending conversation until its batch would have expired."""
    if current.status == "pending":
        due_at = utc_now() + BATCH_WAIT
        transaction.conversations.change(current.key, reason=IN_BATCHES, due_at=due_at, crashes=0)


def leave_to_workers(transaction: Transaction, current: Conversation, reason: str) -> None:
    if current.status == "pending":
        transaction.conversations.change(current.key, reason=reason, due_at=utc_now())


def conversation_report(
    conversation: Conversation, status: Status, reason: str | None, meter: Meter
) -> Report:
    return Report(
        conversation_id=conversation.id,
        scope=conversation.scope,
        status=status,
        reason=reason,
        usage=meter.usage,
    )


def _cause(error: Exception) -> str:
    if isinstance(error, ExtractorError):
        return str(error)
    # The message of an unknown error may quote the transcript; its place in the code cannot.
    frames = traceback.extract_tb(error.__traceback__)
    log.error("Unexpected %s:\n%s", type(error).__name__, "".join(frames.format()))
    return f"Unexpected {type(error).__name__} in {frames[-1].name}; the log has the traceback."
