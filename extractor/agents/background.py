"""The threads that write for a tracker, and the worker that extracts what they wrote."""

import atexit
import logging
import weakref
from collections.abc import Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

from extractor.agents.recording import Recorder
from extractor.errors import ExtractorError, StorageError
from extractor.forking import ForkSafeLock, renew_after_fork
from extractor.manager import EpisodeManager
from extractor.threads import DaemonPool

WRITERS = 4
MAX_BACKLOG = 1000

log = logging.getLogger(__name__)


@contextmanager
def logged(what: str) -> Iterator[None]:
    """Log an error in the block instead of raising it, since memory must never take the agent down."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        # Only our own messages are known to hold no transcript text.
        cause = error if isinstance(error, ExtractorError) else type(error).__name__
        log.error("%s failed, and the agent goes on: %s", what, cause)


class Background:
    """A tracker's threads and worker. None starts before the first turn, as a web server may still fork."""

    def __init__(self, memory: EpisodeManager, wants_worker: bool, timeout: float) -> None:
        self._timeout = timeout
        self._worker = memory.worker() if wants_worker else None
        self._writers = DaemonPool(WRITERS)
        self._lock = ForkSafeLock()
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        self._writes: set[Future[None]] = set()
        self._failed_writes: dict[Recorder, Collection[str]] = {}
        self._has_tried_worker = False

    def write(self, recorder: Recorder, shown: Collection[str]) -> Future[None] | None:
        if self._writers.backlog >= MAX_BACKLOG:
            log.error(
                "Memory is %d writes behind, so conversation %s waits for its next turn to be recorded.",
                MAX_BACKLOG,
                recorder.address.conversation_id,
            )
            return None
        _open.add(self)
        writing = self._writers.submit(lambda: self._write(recorder, shown))
        self._writes.add(writing)
        writing.add_done_callback(self._writes.discard)
        return writing

    def close(self) -> None:
        self._catch_up()
        wait(self._writes.copy(), self._timeout)
        self._writers.close()
        _open.discard(self)
        if self._worker and self in _working:
            _working.discard(self)
            self._has_tried_worker = False
            with logged("The worker"):
                self._worker.stop()

    def _write(self, recorder: Recorder, shown: Collection[str]) -> None:
        with logged(f"Recording conversation {recorder.address.conversation_id}"):
            try:
                recorder.write(shown)
            except StorageError:
                if len(self._failed_writes) < MAX_BACKLOG:
                    self._failed_writes[recorder] = shown
                raise
            self._failed_writes.pop(recorder, None)
            self._catch_up()
            self._start_worker()

    def _catch_up(self) -> None:
        """Try again the writes that failed while the db was unavailable."""
        with self._lock:
            failed = self._failed_writes
            self._failed_writes = {}
        for recorder, shown in failed.copy().items():
            self.write(recorder, shown)

    def _start_worker(self) -> None:
        with self._lock:
            if self._has_tried_worker or not self._worker or self not in _open:
                return
            self._has_tried_worker = True
        _working.add(self)
        with logged("Starting the worker"):
            try:
                self._worker.start()
            except StorageError:
                self._has_tried_worker = False  # An outage passes, so the next turn tries again.
                raise


_open: weakref.WeakSet[Background] = weakref.WeakSet()
_working: set[Background] = set()
"""Held until they are closed, so that a worker is stopped at exit even if its tracker was dropped."""


@atexit.register
def _close_all() -> None:
    for background in list(_open):
        background.close()
