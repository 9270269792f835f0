"""The server's own worker, and why it halted if it did."""

from typing import Literal, Self

from extractor.errors import ExtractorError
from extractor.jobs.worker import Worker


class Background:
    """Runs the worker. If it halts, the server stays up: it still accepts conversations and recalls."""

    def __init__(self, worker: Worker | None = None) -> None:
        self._worker = worker

    @property
    def state(self) -> Literal["running", "halted", "off"]:
        if self._worker is None:
            return "off"
        return "halted" if self._worker.wait(0) else "running"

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
