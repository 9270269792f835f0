"""Write live conversations to the db as they grow, on threads that the agent does not wait for."""

import atexit
import hashlib
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

from extractor.agents.faults import cause_of, logged
from extractor.agents.history import OVERLAP, History, Position
from extractor.errors import StorageError
from extractor.forking import ForkSafeLock, renew_after_fork
from extractor.manager import EpisodeManager
from extractor.records import Transcript
from extractor.records.base import validated
from extractor.records.conversation import DELEGATED_BY, LiveHistory, conversation_key
from extractor.storage.arms import Arm, ArmRows
from extractor.threads import DaemonPool

WRITERS = 4
MAX_UNWRITTEN = 100
"""How many writes of one conversation may wait."""
MAX_WAITING = 2000
"""How many conversations may wait for a thread, and how many for the db to come back."""
CURRENT_SECONDS = 20
"""An older history removes no stored turns, since another process may have recorded later ones."""
RETRY_SECONDS = 2.0

log = logging.getLogger(__name__)


class Participant(NamedTuple):
    """One user's side of a thread."""

    thread: str
    scope: str
    user: str | None
    delegated_by: str | None


class Recorder:
    """Writes one conversation in order: its turns, what it was shown, and its arm of the holdout."""

    def __init__(
        self, memory: EpisodeManager, who: Participant, metadata: Mapping[str, Any], holdout: float
    ) -> None:
        self.who = who
        self._components = memory.components
        self._metadata = {**metadata, DELEGATED_BY: who.delegated_by} if who.delegated_by else metadata
        self._holdout = holdout
        self._writing = ForkSafeLock()
        self._unwritten: deque[Callable[[], None]] = deque()
        self._failed_at = 0.0
        self._written: Position | None = None
        self._conversation_id: str | None = None
        self._arm: Arm | None = None
        self._shown: set[str] = set()
        self._tokens = 0

    def conversation_id(self) -> str:
        """The thread's id, or this user's part's if the thread is another user's. It may read the db."""
        who = self.who
        return self._conversation_id or self._components.acceptor.id_for(who.thread, who.scope, who.user)

    def arm(self) -> Arm:
        """The arm that it began in, which neither a sign-in nor a new share changes. It may read the db."""
        if self._arm is None:
            who = self.who
            # A sub-agent goes with its caller.
            key = conversation_key(who.scope, who.delegated_by or self.conversation_id())
            with self._components.catalog.read() as transaction:
                stored = transaction.rows(ArmRows).get(key)
            unit = who.user or who.delegated_by or who.thread
            draw = int.from_bytes(hashlib.sha256(f"holdout {unit}".encode()).digest()[:6]) / 2**48
            self._arm = stored or Arm(held_out=draw < self._holdout, holdout=self._holdout)
        return self._arm

    def add_history(self, history: History, after: timedelta, live: LiveHistory) -> None:
        taken_at = time.monotonic()
        if len(self._unwritten) >= MAX_UNWRITTEN:
            self._unwritten.pop()  # The latest history says most about the turns before it.
            log.error("Memory is too far behind, so a turn of conversation %s may be lost.", self.who.thread)
        self._unwritten.append(lambda: self._write_history(history, after, live, taken_at))

    def add_shown(self, shown_ids: Iterable[str], tokens: int) -> bool:
        """Note what a prompt has from memory. Return whether any of that is new."""
        new = sorted(set(shown_ids) - self._shown)
        if not new and tokens <= self._tokens:
            return False
        self._shown.update(new)
        self._tokens = max(self._tokens, tokens)
        self._unwritten.append(lambda: self._write_shown(new))
        return True

    def write(self) -> None:
        """Write all that waits. If the db fails, that is raised and nothing is dropped."""
        with self._writing:
            while self._unwritten:
                try:
                    self._unwritten[0]()
                except StorageError:
                    self._failed_at = time.monotonic()
                    raise
                except Exception as error:  # noqa: BLE001 - one bad turn must not hold up the later ones
                    log.error("A turn of thread %s was not recorded: %s", self.who.thread, cause_of(error))
                self._unwritten.popleft()

    def _write_history(self, history: History, after: timedelta, live: LiveHistory, taken_at: float) -> None:
        """Send only the end of a history that has merely grown. The db works out what is new in it."""
        start = self._written.length - OVERLAP if self._written and history.passes(self._written) else 0
        if not (messages := history.between(start)):
            return
        thread, scope, user, _ = self.who
        transcript = validated(
            Transcript, messages=messages, id=thread, scope=scope, user=user, metadata=self._metadata
        )
        live = replace(live, is_current=taken_at > max(time.monotonic() - CURRENT_SECONDS, self._failed_at))
        report = self._components.jobs.submit(transcript, after, append=True, live=live)
        self._conversation_id = report.conversation_id
        if self._written is None:
            self._unwritten.append(lambda: self._write_shown([]))  # A held-out one needs its arm too.
        self._written = history.end

    def _write_shown(self, shown_ids: list[str]) -> None:
        who, conversation_id = self.who, self.conversation_id()
        self._components.corrections.record_shown(shown_ids, who.scope, conversation_id, who.user)
        if not who.delegated_by:
            arm = self.arm().model_copy(update={"tokens": self._tokens})
            with self._components.catalog.write() as transaction:
                transaction.rows(ArmRows).put(conversation_key(who.scope, conversation_id), arm)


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
        self._writes: set[Future[bool]] = set()
        self._waiting: dict[Recorder, bool] = {}
        """Those that could not be written. One that fails again goes last, so it holds up no other."""
        self._retry: threading.Timer | None = None
        self._has_tried_worker = False

    def write(self, recorder: Recorder) -> Future[bool] | None:
        """Start writing what waits in `recorder`. None if that is put off, because memory is far behind."""
        _open.add(self)
        if self._pool.backlog >= MAX_WAITING:
            self._put_off(recorder)
            return None
        return self._start(lambda: self._write(recorder))

    def close(self) -> None:
        _open.discard(self)
        atexit.unregister(self.close)
        if retry := self._retry:
            retry.cancel()
        self._start(self._write_waiting)
        _, late = wait(self._writes.copy(), self._timeout)
        if lost := len(late) + len(self._waiting):
            log.error("The db is down or slow, so the last turns of %d conversations are not recorded.", lost)
        self._pool.close()
        if self._worker and self._has_tried_worker:
            self._has_tried_worker = False
            with logged("The worker"):
                self._worker.stop()

    def _start(self, work: Callable[[], bool]) -> Future[bool]:
        writing = self._pool.submit(work)
        self._writes.add(writing)
        writing.add_done_callback(self._writes.discard)
        return writing

    def _write(self, recorder: Recorder) -> bool:
        with self._lock:
            was_waiting = self._waiting.pop(recorder, False)
        try:
            recorder.write()
        except StorageError as error:
            if not was_waiting:
                log.error("Conversation %s waits to be recorded: %s", recorder.who.thread, error)
            self._put_off(recorder)
            return False
        self._start_worker()
        return True

    def _put_off(self, recorder: Recorder) -> None:
        with self._lock:
            if len(self._waiting) < MAX_WAITING:
                self._waiting[recorder] = True
            else:
                log.error("Too many wait, so %s is recorded only if it goes on.", recorder.who.thread)
            if self._retry is None and self in _open:
                self._retry = threading.Timer(RETRY_SECONDS, self._start, [self._write_waiting])
                self._retry.daemon = True
                self._retry.start()

    def _write_waiting(self) -> bool:
        """Stop at the first that fails, which sets the timer again."""
        with self._lock:
            self._retry, waiting = None, list(self._waiting)
        return all(map(self._write, waiting))

    def _start_worker(self) -> None:
        with self._lock:
            if self._has_tried_worker or not self._worker or self not in _open:
                return
            self._has_tried_worker = True
        atexit.register(self.close)  # This stops the worker at exit even if its tracker was dropped.
        with logged("Starting the worker"):
            try:
                self._worker.start()
            except StorageError:
                self._has_tried_worker = False  # An outage passes, so the next write tries again.
                raise


_open: weakref.WeakSet[Writers] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for writers in list(_open):
        writers.close()
