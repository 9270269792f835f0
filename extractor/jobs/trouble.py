"""Tell every process why extraction is held up, and pass on a person's request to try again now."""

import uuid
from datetime import datetime, timedelta

from extractor.errors import PausedError, SetupError
from extractor.records import utc_now
from extractor.records.trouble import Trouble
from extractor.storage.catalog import Catalog, Transaction

OVERDUE = timedelta(minutes=3)
"""A retry that has reported nothing for this long is no longer under way."""

_TROUBLE = "trouble"
_TRY_NOW = "try_now"


def note_retry(transaction: Transaction, model: str, cause: str, next_try_at: datetime) -> Trouble:
    trouble = Trouble(kind="retrying", model=model, cause=cause, since=utc_now(), next_try_at=next_try_at)
    transaction.settings.put(_TROUBLE, trouble.model_dump(mode="json"))
    return trouble


def note_halt(
    transaction: Transaction, model: str, error: BaseException, next_try_at: datetime | None
) -> None:
    """Note an error that holds up every run. An interruption or a cost cap stops only one, and is ignored."""
    is_daily_limit = isinstance(error, PausedError) and error.resume_at is not None
    if not (is_daily_limit or isinstance(error, SetupError)):
        return
    trouble = Trouble(
        kind="daily_limit" if is_daily_limit else "halted",
        model=model,
        cause=str(error),
        since=utc_now(),
        next_try_at=next_try_at,
    )
    transaction.settings.put(_TROUBLE, trouble.model_dump(mode="json"))


def current_trouble(transaction: Transaction) -> Trouble | None:
    noted = transaction.settings.get(_TROUBLE)
    trouble = Trouble.model_validate(noted) if noted else None
    if trouble is None or trouble.kind == "halted" or trouble.next_try_at is None:
        return trouble
    ends_at = trouble.next_try_at + (OVERDUE if trouble.kind == "retrying" else timedelta())
    return trouble if ends_at > utc_now() else None


def clear_trouble(catalog: Catalog, outlived: Trouble) -> None:
    """Clear the trouble after a call has succeeded. A newer one stays, since the call began before it."""
    with catalog.write() as transaction:
        if current_trouble(transaction) == outlived:
            transaction.settings.put(_TROUBLE, {})


def ask_to_try_now(transaction: Transaction) -> None:
    transaction.settings.put(_TROUBLE, {})
    transaction.settings.put(_TRY_NOW, uuid.uuid4().hex)


def last_retry_request(catalog: Catalog) -> object:
    """A token that changes whenever `ask_to_try_now` is called, in any process."""
    with catalog.read() as transaction:
        return transaction.settings.get(_TRY_NOW)
