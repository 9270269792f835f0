"""The server's own worker, and why it halted if it did."""

from typing import Literal, Self

from extractor.errors import ExtractorError
from extractor.jobs.worker import Worker


class Background:
    """A halted worker leaves the server up: conversations are still accepted, and recall needs no model."""

    def __init__(self, worker: Worker | None = None) -> None:
        self._worker = worker

    @property
    def state(self) -> Literal["running", "halted", "off"]:
        return "off" if self._worker is None else "halted" if self._worker.wait(0) else "running"

    def halt_cause(self) -> str | None:
        error = self._worker.halted_by if self._worker else None
        if error is None:
            return None
        # Only our own messages are known to hold no transcript text.
        return str(error) if isinstance(error, ExtractorError) else f"It failed with {type(error).__name__}."

    def __enter__(self) -> Self:
        if self._worker:
            self._worker.start()
        return self

    def __exit__(self, *raised: object) -> None:
        if self._worker:
            self._worker.stop()
