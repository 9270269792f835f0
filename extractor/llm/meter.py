"""What one job's calls have used, and the two things that may stop them: a cost cap and a shutdown."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from extractor.errors import PausedError
from extractor.records import Usage


class StoppedError(PausedError):
    """The run is shutting down."""


class CostCap:
    """Each call sets aside the most it could cost, so concurrent calls cannot overshoot together."""

    def __init__(self, dollars: float) -> None:
        self._dollars = dollars
        self._spent = 0.0
        self._set_aside: list[float] = []
        self._changed = threading.Condition()

    @contextmanager
    def setting_aside(self, at_most: float) -> Iterator[None]:
        with self._changed:
            while self._spent + sum(self._set_aside) + at_most > self._dollars:
                if not self._set_aside:
                    raise PausedError(f"Another call could pass the cost cap of ${self._dollars:g}.")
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
            self._spent += dollars


@dataclass
class Meter:
    stop: threading.Event = field(default_factory=threading.Event)
    cap: CostCap | None = None
    usage: Usage = field(default_factory=Usage)

    def add(self, usage: Usage) -> None:
        self.usage += usage
        if self.cap:
            self.cap.spend(usage.cost)

    def check(self) -> None:
        if self.stop.is_set():
            raise StoppedError("The run was stopped.")

    def sleep(self, seconds: float) -> None:
        self.stop.wait(seconds)
        self.check()
