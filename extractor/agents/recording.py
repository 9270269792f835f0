"""Write live conversations to the db as they grow, on threads that the agent does not wait for."""

import atexit
import hashlib
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from extractor.agents.history import OVERLAP, History, Place
from extractor.errors import ExtractorError, StorageError
from extractor.forking import ForkSafeLock, renew_after_fork
from extractor.manager import EpisodeManager
from extractor.records import Transcript
from extractor.records.base import validated
from extractor.records.conversation import DELEGATED_BY, LiveHistory, conversation_key
from extractor.storage.arms import Arm, ArmRows
from extractor.threads import DaemonPool

WRITERS = 4
MAX_UNWRITTEN = 100
"""How many snapshots of one conversation may wait."""
MAX_WAITING = 2000
"""How many conversations may wait for a thread, and how many for the db to come back."""
CURRENT_SECONDS = 20
"""A snapshot older than this removes no stored turns, since another process may have recorded later ones."""
RETRY_SECONDS = (1.0, 15.0)
"""The first and the longest pause before the db is tried again in an outage."""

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


@dataclass(frozen=True)
class Address:
    """One user's side of a thread."""

    thread: str
    scope: str
    user: str | None
    delegated_by: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """The history at one moment, waiting to be written."""

    history: History
    after: timedelta
    saw_turn_begin: bool
    """If False, the last turn may be somebody else's, as when a reviewer resumes a customer's run."""
    starts_over: bool = False
    taken_at: float = field(default_factory=time.monotonic)


class Recorder:
    """Writes one conversation in order: its turns, what it was shown, and its arm of the holdout."""

    def __init__(
        self, memory: EpisodeManager, address: Address, metadata: Mapping[str, Any], holdout: float
    ) -> None:
        self.address = address
        self._memory = memory
        self._metadata = {
            **metadata,
            **({DELEGATED_BY: address.delegated_by} if address.delegated_by else {}),
        }
        self._holdout = holdout
        self._writing = ForkSafeLock()
        self._unwritten: deque[Snapshot] = deque()
        self._written: Place | None = None
        self._conversation_id: str | None = None
        self._arm: Arm | None = None
        self._shown: tuple[frozenset[str], int] = (frozenset(), 0)
        self._shown_as_written: tuple[frozenset[str], int] = (frozenset(), -1)

    def conversation_id(self) -> str:
        """The thread's id, or this user's part's if the thread is another user's. It may read the db."""
        if self._conversation_id is None:
            address = self.address
            self._conversation_id = self._memory.components.acceptor.id_for(
                address.thread, address.scope, address.user
            )
        return self._conversation_id

    def arm(self) -> Arm:
        """The arm that it began in, which neither a sign-in nor a new share changes. It may read the db."""
        if self._arm is None:
            address = self.address
            # A sub-agent goes with its caller.
            key = conversation_key(address.scope, address.delegated_by or self.conversation_id())
            with self._memory.components.catalog.read() as transaction:
                stored = transaction.rows(ArmRows).get(key)
            unit = address.user or address.delegated_by or address.thread
            draw = int.from_bytes(hashlib.sha256(f"holdout {unit}".encode()).digest()[:6]) / 2**48
            self._arm = stored or Arm(held_out=draw < self._holdout, holdout=self._holdout)
        return self._arm

    def add(self, snapshot: Snapshot) -> None:
        if len(self._unwritten) < MAX_UNWRITTEN:
            self._unwritten.append(snapshot)
            return
        # The latest history says most about the turns before it.
        self._unwritten[-1] = snapshot
        log.error("Memory is too far behind, so a turn of conversation %s may be lost.", self.address.thread)

    def note_shown(self, episode_ids: Iterable[str], tokens: int) -> bool:
        """Note what a prompt has from memory. Return whether that leaves something to write."""
        before = self._shown
        self._shown = (before[0].union(episode_ids), max(before[1], tokens))
        return self._shown != before

    def write(self) -> None:
        """Write all that waits. If the db fails, that is raised and nothing is dropped."""
        with self._writing:
            while self._unwritten:
                snapshot = self._unwritten.popleft()
                try:
                    self._write_history(snapshot)
                except StorageError:
                    # It is dated back, so that it no longer counts as current when it is tried again.
                    self._unwritten.appendleft(replace(snapshot, taken_at=-CURRENT_SECONDS))
                    raise
                except ExtractorError as error:
                    log.error("A turn of conversation %s was not recorded: %s", self.address.thread, error)
            if self._written and (shown := self._shown) != self._shown_as_written:
                self._write_shown(*shown)
                self._shown_as_written = shown

    def _write_history(self, snapshot: Snapshot) -> None:
        """Send only the end of a history that has merely grown. The db works out what is new in it."""
        history, address = snapshot.history, self.address
        start = self._written.length - OVERLAP if self._written and history.passes(self._written) else 0
        if not (messages := history.between(start)):
            return
        transcript = validated(
            Transcript,
            messages=messages,
            id=address.thread,
            scope=address.scope,
            user=address.user,
            metadata=self._metadata,
        )
        live = LiveHistory(
            saw_turn_begin=snapshot.saw_turn_begin,
            is_current=time.monotonic() - snapshot.taken_at < CURRENT_SECONDS,
            starts_over=snapshot.starts_over,
        )
        report = self._memory.components.jobs.submit(transcript, snapshot.after, append=True, live=live)
        self._conversation_id = report.conversation_id
        self._written = history.end

    def _write_shown(self, episode_ids: frozenset[str], tokens: int) -> None:
        address, components = self.address, self._memory.components
        new = sorted(episode_ids - self._shown_as_written[0])
        components.corrections.record_shown(new, address.scope, self.conversation_id(), address.user)
        if not address.delegated_by and tokens != self._shown_as_written[1]:
            key = conversation_key(address.scope, self.conversation_id())
            arm = self.arm().model_copy(update={"tokens": tokens})
            with components.catalog.write() as transaction:
                transaction.rows(ArmRows).put(key, arm)


class Writers:
    """A tracker's writing threads and worker. None starts before the first turn, as a server may fork."""

    def __init__(self, memory: EpisodeManager, wants_worker: bool, timeout: float) -> None:
        self._timeout = timeout
        self._worker = memory.worker() if wants_worker else None
        self._pool = DaemonPool(WRITERS)
        self._lock = ForkSafeLock()
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        self._writes: set[Future[None]] = set()
        self._waiting: dict[Recorder, None] = {}
        """Those that could not be written, oldest first."""
        self._retry: threading.Timer | None = None
        self._pause = RETRY_SECONDS[0]
        self._has_tried_worker = False

    def write(self, recorder: Recorder) -> Future[None] | None:
        """Start writing what waits in `recorder`. None if that is put off, because memory is far behind."""
        _open.add(self)
        if self._pool.backlog >= MAX_WAITING:
            self._put_off(recorder)
            return None
        return self._start(recorder)

    def close(self) -> None:
        _open.discard(self)
        with self._lock:
            retry, self._retry = self._retry, None
        if retry:
            retry.cancel()
        self._catch_up()
        _, late = wait(self._writes.copy(), self._timeout)
        if unwritten := len(late) + len(self._waiting):
            log.error(
                "The db is down or slow, so the last turns of %d conversations are not recorded.", unwritten
            )
        self._pool.close()
        if self._worker and self in _working:
            _working.discard(self)
            self._has_tried_worker = False
            with logged("The worker"):
                self._worker.stop()

    def _start(self, recorder: Recorder) -> Future[None]:
        writing = self._pool.submit(lambda: self._write(recorder))
        self._writes.add(writing)
        writing.add_done_callback(self._writes.discard)
        return writing

    def _write(self, recorder: Recorder) -> None:
        with logged(f"Recording conversation {recorder.address.thread}"):
            try:
                recorder.write()
            except StorageError:
                self._put_off(recorder)
                raise
            self._pause = RETRY_SECONDS[0]
            self._catch_up()
            self._start_worker()

    def _put_off(self, recorder: Recorder) -> None:
        with self._lock:
            if len(self._waiting) >= MAX_WAITING and recorder not in self._waiting:
                log.error(
                    "%d conversations wait for the db, so conversation %s is recorded only if it goes on.",
                    MAX_WAITING,
                    recorder.address.thread,
                )
                return
            self._waiting[recorder] = None
            if self._retry is None and self in _open:
                self._retry = threading.Timer(self._pause, self._try_again)
                self._retry.daemon = True
                self._retry.start()
                self._pause = min(2 * self._pause, RETRY_SECONDS[1])

    def _try_again(self) -> None:
        """One conversation tries the db. If it gets through, it brings the others."""
        with self._lock:
            self._retry = None
            if (oldest := next(iter(self._waiting), None)) is None:
                return
            del self._waiting[oldest]
        self._start(oldest)

    def _catch_up(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, {}
        for recorder in waiting:
            self._start(recorder)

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
                self._has_tried_worker = False  # An outage passes, so the next write tries again.
                raise


_open: weakref.WeakSet[Writers] = weakref.WeakSet()
_working: set[Writers] = set()
"""Held until they are closed, so that a worker is stopped at exit even if its tracker was dropped."""


@atexit.register
def _close_all() -> None:
    for writers in list(_open):
        writers.close()
