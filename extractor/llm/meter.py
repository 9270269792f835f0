"""What calls cost, by the list prices of genai-prices, and the limits that stop them."""

import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from extractor.errors import InputError, PausedError
from extractor.llm.failures import MendableError
from extractor.records import DEFAULT_SCOPE, Usage, utc_now

ESTIMATE_MARGIN = 1.3
"""How far a provider's count of input tokens may be above our estimate."""

log = logging.getLogger(__name__)


class StoppedError(PausedError):
    """The run is shutting down."""


class CapReachedError(PausedError):
    """Another call could pass the cost cap."""


class BudgetReachedError(PausedError):
    """Another call could pass the db's daily budget."""


class CostCap:
    """A limit on a run's cost. Each call sets aside the most it could cost, so none can overshoot it."""

    def __init__(self, dollars: float) -> None:
        if not dollars >= 0:
            raise InputError(f"max_cost must be dollars from 0 up, and not {dollars!r}.")
        self._dollars = dollars
        self.spent = 0.0
        self.in_batches = 0.0
        """What the run's batches have cost, or may yet. It changes only while no call is under way."""
        self._set_aside: list[float] = []
        self._changed = threading.Condition()

    @property
    def left(self) -> float:
        return max(self._dollars - self.spent - self.in_batches, 0.0)

    @contextmanager
    def setting_aside(self, at_most: float) -> Iterator[None]:
        with self._changed:
            while at_most + sum(self._set_aside) > self.left:
                if not self._set_aside:
                    raise self.reached()
                self._changed.wait()
            self._set_aside.append(at_most)
        try:
            yield
        finally:
            with self._changed:
                self._set_aside.remove(at_most)
                self._changed.notify_all()

    def spend(self, dollars: float) -> None:
        with self._changed:
            self.spent += dollars

    def reached(self) -> CapReachedError:
        return CapReachedError(f"Another call could pass the cost cap of ${self._dollars:g}.")


@dataclass
class Meter:
    """Adds up what one job's calls use, and carries the job's stop signal and cost cap to each call."""

    scope: str = DEFAULT_SCOPE
    """Whose use the calls are booked as."""
    stop: threading.Event = field(default_factory=threading.Event)
    cap: CostCap | None = None
    usage: Usage = field(default_factory=Usage)
    on_wait: Callable[[str, datetime], None] | None = None
    """Called with the cause and the time of the next try whenever a call has to be repeated."""

    def check(self) -> None:
        if self.stop.is_set():
            raise StoppedError("The run was stopped.")

    def announce_wait(self, cause: Exception, seconds: float) -> None:
        log.debug("%s Trying again in %.1f seconds.", cause, seconds)
        if self.on_wait:
            self.on_wait(str(cause), utc_now() + timedelta(seconds=seconds))

    def sleep(self, seconds: float) -> None:
        self.stop.wait(seconds)
        self.check()


class Ledger:
    """Books calls, and keeps them within a daily budget. This one does neither, for a model without a db."""

    @property
    def daily_budget(self) -> float | None:
        return None

    def reserve(self, dollars: float, model: str, meter: Meter) -> int | None:
        """Set this much of the budget aside, or raise `BudgetReachedError`. Returns the reservation's id."""
        return None

    def book(self, reservation: int | None, scope: str, model: str, used: Usage) -> None:
        """Put what a call has used in place of its reservation. One that is never booked counts as spent."""


def estimate_tokens(text: str) -> int:
    # Bytes are counted, since scripts other than Latin take more tokens for each character.
    return math.ceil(len(text.encode(errors="replace")) / 3.8)


def price(model: str, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> float | None:
    """US dollars, or None when the model has no known price."""
    provider, _, name = model.partition(":")
    if provider in ("local", "verbatim", "ollama"):
        return 0.0
    from genai_prices import Usage, calc_price

    usage = Usage(input_tokens=input_tokens, output_tokens=output_tokens, cache_read_tokens=cached_tokens)
    try:
        return float(calc_price(usage, name, provider_id=provider).total_price) if name else None
    except LookupError:
        return None


def most_it_could_cost(model: str, estimated_input: int, output_limit: int) -> float:
    most = price(model, int(estimated_input * ESTIMATE_MARGIN), output_limit)
    if most is None:
        raise MendableError(f"No price is known for {model}, so no cost cap or daily budget can be kept.")
    return most
