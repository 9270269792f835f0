"""What processes that share a db know of each other: who is at work, and why extraction is held up."""

import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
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
_RETRY_SECONDS = 0.5
_SECOND_LOOK_SECONDS = 0.02

log = logging.getLogger(__name__)


@contextmanager
def showing(catalog: Catalog, activity: Activity) -> Iterator[None]:
    """Let other processes see the activity. A lock shows it, since a crash frees locks.

    If another process shows the same activity, this one takes over when that one ends.
    """
    has_tried = threading.Event()
    is_over = threading.Event()

    def hold() -> None:
        while not is_over.is_set():
            try:
                with catalog.database.lock(activity, 0) as lease:
                    has_tried.set()
                    is_over.wait(None if lease else _RETRY_SECONDS)
            except (StorageError, OSError) as error:
                # The work itself meets the same failure, and reports it.
                log.debug("Other processes cannot see this one: %s", error)
                has_tried.set()
                is_over.wait(_RETRY_SECONDS)

    holder = threading.Thread(target=hold, name="episodes-presence", daemon=True)
    holder.start()
    try:
        has_tried.wait()
        yield
    finally:
        is_over.set()
        holder.join()


def is_showing(catalog: Catalog, activity: Activity) -> bool:
    if _is_free(catalog, activity):
        return False
    # Someone else may have held the lock only to ask this same question.
    time.sleep(_SECOND_LOOK_SECONDS)
    return not _is_free(catalog, activity)


def _is_free(catalog: Catalog, activity: Activity) -> bool:
    with catalog.database.lock(activity, 0) as lease:
        return lease is not None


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
