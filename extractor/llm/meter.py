"""What one job's calls have used, and the two things that may stop them: a cost cap and a shutdown."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from extractor.errors import PausedError
from extractor.records import Usage, utc_now

log = logging.getLogger(__name__)


class StoppedError(PausedError):
    """The run is shutting down."""


class CapReachedError(PausedError):
    """Another call could pass the cost cap."""


class CostCap:
    """A limit on a run's cost. Each call sets aside the most it could cost, so none can overshoot it."""

    def __init__(self, dollars: float) -> None:
        self._dollars = dollars
        self.spent = 0.0
        self._set_aside: list[float] = []
        self._changed = threading.Condition()

    @contextmanager
    def setting_aside(self, at_most: float) -> Iterator[None]:
        with self._changed:
            while self._would_pass(at_most):
                if not self._set_aside:
                    raise self._reached()
                self._changed.wait()
            self._set_aside.append(at_most)
        try:
            yield
        finally:
            with self._changed:
                self._set_aside.remove(at_most)
                self._changed.notify_all()

    def reserve(self, at_most: float) -> None:
        """Count the amount as spent. The caller corrects that with `spend` once the true cost is known."""
        with self._changed:
            if self._would_pass(at_most):
                raise self._reached()
            self.spent += at_most

    def spend(self, dollars: float) -> None:
        with self._changed:
            self.spent += dollars

    def _would_pass(self, dollars: float) -> bool:
        return self.spent + sum(self._set_aside) + dollars > self._dollars

    def _reached(self) -> CapReachedError:
        return CapReachedError(f"Another call could pass the cost cap of ${self._dollars:g}.")


@dataclass
class Meter:
    """Adds up what one job's calls use, and carries the job's stop signal and cost cap to each call."""

    stop: threading.Event = field(default_factory=threading.Event)
    cap: CostCap | None = None
    usage: Usage = field(default_factory=Usage)
    on_wait: Callable[[str, datetime], None] | None = None
    """Called with the cause and the time of the next try whenever a call has to be repeated."""

    def add(self, usage: Usage) -> None:
        self.usage += usage
        if self.cap:
            self.cap.spend(usage.cost)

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
