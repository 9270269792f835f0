"""The server's own worker, and why it halted if it did."""

import threading
from typing import Literal, Self

from extractor.errors import ExtractorError
from extractor.jobs.worker import Worker


class Background:
    """A halted worker leaves the server up: conversations are still accepted, and recall needs no model."""

    def __init__(self, worker: Worker | None = None) -> None:
        self._worker = worker
        self._error: Exception | None = None
        self._stopping = threading.Lock()

    @property
    def state(self) -> Literal["running", "halted", "off"]:
        return "off" if self._worker is None else "halted" if self._worker.wait(0) else "running"

    def halt_cause(self) -> str | None:
        if self.state != "halted":
            return None
        error = self._stop()
        # Only our own messages are known to hold no transcript text.
        return str(error) if isinstance(error, ExtractorError) else f"It failed with {type(error).__name__}."

    def __enter__(self) -> Self:
        if self._worker:
            self._worker.start()
        return self

    def __exit__(self, *raised: object) -> None:
        if error := self._stop():
            raise error

    def _stop(self) -> Exception | None:
        with self._stopping:
            if self._worker and self._error is None:
                try:
                    self._worker.stop()
                except Exception as error:  # noqa: BLE001 - `stop` raises it only once; `__exit__` does again
                    self._error = error
            return self._error
