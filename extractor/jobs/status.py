"""What processes that share a db know of each other: who is at work, and why extraction is held up."""

import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from typing import Literal

from extractor.errors import PausedError, SetupError, StorageError
from extractor.llm.meter import BudgetReachedError
from extractor.records import utc_now
from extractor.records.report import Trouble
from extractor.storage.catalog import Catalog, Transaction

Activity = Literal["extracting", "waiting"]
"""A run of many conversations that its caller waits for, or a worker that has left the queue for a while."""

OVERDUE = timedelta(minutes=3)
"""A retry that has reported nothing for this long is no longer under way."""

_TROUBLE = "trouble"
_TRY_NOW = "try_now"
_GLANCE_SECONDS = 0.05


@contextmanager
def showing(catalog: Catalog, activity: Activity) -> Iterator[None]:
    """Show other processes the activity, unless one shows it already. It is a lock, which a crash frees."""
    with ExitStack() as held:
        # It may be taken only by someone who is looking. If the db has failed, the work itself reports that.
        with suppress(StorageError):
            held.enter_context(catalog.database.lock(activity, 10 * _GLANCE_SECONDS))
        yield


def is_showing(catalog: Catalog, activity: Activity) -> bool:
    with catalog.database.lock(activity, 0) as was_free:
        if was_free:
            return False
    # Someone else may have held the lock only to ask this same question.
    time.sleep(_GLANCE_SECONDS)
    with catalog.database.lock(activity, 0) as was_free:
        return not was_free


def current_trouble(transaction: Transaction) -> Trouble | None:
    noted = transaction.settings.get(_TROUBLE)
    trouble = Trouble.model_validate(noted) if noted else None
    if trouble is None or trouble.kind == "halted" or trouble.next_try_at is None:
        return trouble
    ends_at = trouble.next_try_at + (OVERDUE if trouble.kind == "retrying" else timedelta())
    return trouble if ends_at > utc_now() else None


def note_retry(transaction: Transaction, model: str, cause: str, next_try_at: datetime) -> Trouble:
    trouble = Trouble(kind="retrying", model=model, cause=cause, since=utc_now(), next_try_at=next_try_at)
    transaction.settings.put(_TROUBLE, trouble.model_dump(mode="json"))
    return trouble


def note_halt(catalog: Catalog, model: str, error: Exception, next_try_at: datetime | None = None) -> None:
    """Note an error that holds up every run. An interruption or a cost cap stops only one, and is ignored."""
    kind: Literal["daily_limit", "budget", "halted"] = "halted"
    if isinstance(error, PausedError) and error.resume_at:
        kind = "budget" if isinstance(error, BudgetReachedError) else "daily_limit"
        next_try_at = error.resume_at
    elif not isinstance(error, SetupError):
        return
    trouble = Trouble(kind=kind, model=model, cause=str(error), since=utc_now(), next_try_at=next_try_at)
    with catalog.write() as transaction:
        transaction.settings.put(_TROUBLE, trouble.model_dump(mode="json"))


def clear_trouble(catalog: Catalog, outlived: Trouble) -> None:
    """Clear the trouble after a call has succeeded. A newer one stays, since the call began before it."""
    with catalog.write() as transaction:
        if current_trouble(transaction) == outlived:
            transaction.settings.put(_TROUBLE, {})


def ask_to_try_now(transaction: Transaction) -> None:
    """End the waits of workers in every process."""
    transaction.settings.put(_TROUBLE, {})
    transaction.settings.put(_TRY_NOW, uuid.uuid4().hex)


def last_request_to_try(catalog: Catalog) -> object:
    """A token that changes whenever `ask_to_try_now` is called."""
    with catalog.read() as transaction:
        return transaction.settings.get(_TRY_NOW)
