"""The daily budget: the most that all processes of a db may spend on models in one day, by UTC."""

import math
import numbers
from datetime import datetime, timedelta

from extractor.errors import InputError
from extractor.jobs.status import ask_to_try_now, current_trouble
from extractor.llm.meter import BudgetReachedError, Ledger, Meter
from extractor.records import Usage, utc_now
from extractor.storage.batches import BatchRows
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.queue import QueueRows

SETTING = "daily_budget"
USUAL_CALL = timedelta(minutes=2)
"""A reservation this young probably gives most of itself back, which is worth waiting for."""
LONGEST_CALL = timedelta(minutes=15)
_POLL_SECONDS = 0.2


class Budget(Ledger):
    """Books every call of a manager's model in the db, and refuses one that could pass the budget.

    A call sets aside the most that it could cost, and a batch does the same until it is collected.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @property
    def daily_budget(self) -> float | None:
        with self._catalog.read() as transaction:
            return budget_of(transaction)

    def set(self, dollars: float | None) -> None:
        """None removes the budget. Work that waited for the old one is tried again at once."""
        is_number = isinstance(dollars, numbers.Real) and not isinstance(dollars, bool)
        if dollars is not None and not (is_number and 0 <= dollars < math.inf):
            raise InputError(f"The daily budget must be dollars from 0 up, or None, and not {dollars!r}.")
        with self._catalog.write() as transaction:
            transaction.settings.put(SETTING, {"dollars": None if dollars is None else float(dollars)})
            resume_after_budget(transaction)

    def reserve(self, dollars: float, model: str, meter: Meter) -> int | None:
        while True:
            with self._catalog.write() as transaction:
                left = budget_left(transaction)
                if dollars <= left:
                    return transaction.usage.add(meter.scope, model, Usage(cost=dollars))
                if dollars > left + transaction.usage.cost_since(None, utc_now() - USUAL_CALL):
                    raise budget_reached()
            meter.sleep(_POLL_SECONDS)

    def book(self, reservation: int | None, scope: str, model: str, used: Usage) -> None:
        with self._catalog.write() as transaction:
            if reservation:
                transaction.usage.settle(reservation, used)
            else:
                transaction.usage.add(scope, model, used)


def budget_of(transaction: Transaction) -> float | None:
    dollars: float | None = (transaction.settings.get(SETTING) or {}).get("dollars")
    return dollars


def spent_today(transaction: Transaction) -> float:
    """What is under way counts in full, whenever it began: its cost will be booked today, or later."""
    batches = [batch for batch in transaction.rows(BatchRows).all() if batch.state != "collected"]
    calls = transaction.usage.cost_since(_midnight(), reserved_since=utc_now() - LONGEST_CALL)
    return calls + sum(batch.most_cost for batch in batches)


def budget_left(transaction: Transaction) -> float:
    """No other process can take any of it until the transaction ends."""
    if (budget := budget_of(transaction)) is None:
        return math.inf
    transaction.usage.lock()
    return budget - spent_today(transaction)


def budget_reached() -> BudgetReachedError:
    return BudgetReachedError(
        "Another call could pass the daily budget. "
        "Work waits until midnight UTC, or until `episodes budget` raises it.",
        resume_at=_midnight() + timedelta(days=1),
    )


def resume_after_budget(transaction: Transaction) -> None:
    """There may be money again, so what waits for the budget is tried now."""
    if (trouble := current_trouble(transaction)) and trouble.kind in ("budget", "halted"):
        transaction.rows(QueueRows).end_delays()
        ask_to_try_now(transaction)


def _midnight() -> datetime:
    return utc_now().replace(hour=0, minute=0, second=0, microsecond=0)
