"""One attempt to extract a conversation, and what becomes of the conversation when it goes wrong."""

import logging
import random
import traceback
from datetime import datetime, timedelta

from extractor.errors import ExtractorError, InputError, PausedError, SetupError, StorageError
from extractor.llm.failures import UnusableReplyError
from extractor.llm.meter import Meter
from extractor.pipeline.accept.acceptor import Accepted
from extractor.pipeline.run import Pipeline
from extractor.records import Report, Status, utc_now
from extractor.records.conversation import Conversation
from extractor.storage.catalog import Catalog
from extractor.storage.transaction import Transaction

MAX_ATTEMPTS = 5
FIRST_RETRY = timedelta(seconds=10)

_OVERTAKEN = "It was replaced or forgotten while it was being extracted."

log = logging.getLogger(__name__)


class Attempts:
    """Whatever happens, what the calls cost is booked and the conversation has a status with a reason."""

    def __init__(self, catalog: Catalog, pipeline: Pipeline, model_name: str) -> None:
        self._catalog = catalog
        self._pipeline = pipeline
        self._model_name = model_name

    def make(self, accepted: Accepted, meter: Meter, *, retry_later: bool = False) -> Report:
        """Raises only what is not this conversation's fault, and then leaves it pending."""
        seen = accepted.conversation
        try:
            stored = self._pipeline.run(accepted, meter)
        except StorageError:
            raise
        except (SetupError, PausedError, KeyboardInterrupt) as error:
            resume_at = error.resume_at if isinstance(error, PausedError) else None
            self.put_back(seen, str(error) or "The run was stopped.", meter, resume_at)
            raise
        except Exception as error:  # noqa: BLE001 - one conversation must not stop the others
            is_final = not retry_later or isinstance(error, UnusableReplyError | InputError)
            return self.fail(seen, _cause(error), meter, is_final=is_final)
        if stored is None or stored.conversation is None:
            self.book_usage(seen, meter)
            return conversation_report(seen, "skipped", _OVERTAKEN, meter)
        status: Status = "stored" if stored.episodes else "skipped"
        report = conversation_report(seen, status, stored.conversation.reason, meter)
        return report.model_copy(update={"episodes": stored.episodes})

    def put_back(self, seen: Conversation, reason: str, meter: Meter, due_at: datetime | None = None) -> None:
        with self._catalog.write() as transaction:
            if due_at:
                transaction.settings.put("pause", {"model": self._model_name, "until": due_at.isoformat()})
            current = self._settle(transaction, seen, meter)
            if current and current.status == "pending":
                transaction.conversations.change(
                    seen.key, reason=reason, due_at=due_at or utc_now(), crashes=seen.crashes
                )

    def fail(self, seen: Conversation, cause: str, meter: Meter, *, is_final: bool) -> Report:
        """Its old episodes, if it has any, go on serving."""
        attempts = seen.attempts + 1
        status: Status = "failed" if is_final or attempts >= MAX_ATTEMPTS else "pending"
        wait = (
            FIRST_RETRY * 4 ** (attempts - 1) * random.uniform(0.5, 1.5)
            if status == "pending"
            else timedelta()
        )
        with self._catalog.write() as transaction:
            if not self._settle(transaction, seen, meter):
                return conversation_report(seen, "skipped", _OVERTAKEN, meter)
            transaction.conversations.change(
                seen.key, status=status, reason=cause, attempts=attempts, crashes=0, due_at=utc_now() + wait
            )
        return conversation_report(seen, status, cause, meter)

    def book_usage(self, seen: Conversation, meter: Meter) -> None:
        with self._catalog.write() as transaction:
            transaction.usage.add(seen.scope, self._model_name, meter.usage)

    def _settle(self, transaction: Transaction, seen: Conversation, meter: Meter) -> Conversation | None:
        """Book what the calls cost, and lock the conversation if it is still the one that was read."""
        transaction.usage.add(seen.scope, self._model_name, meter.usage)
        return transaction.conversations.lock_if_current(seen)


def paused_until(catalog: Catalog, model: str | None = None) -> datetime | None:
    """When a daily limit that some process ran into ends, if it has not yet."""
    with catalog.read() as transaction:
        pause = transaction.settings.get("pause")
    until = datetime.fromisoformat(pause["until"]) if pause and model in (None, pause["model"]) else None
    return until if until and until > utc_now() else None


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
