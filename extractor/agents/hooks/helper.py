"""The process that keeps one db's memory loaded between hooks."""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from extractor.agents.faults import cause_of, logged
from extractor.agents.hooks.events import Event
from extractor.agents.hooks.workspace import Setup, Workspace
from extractor.threads import DaemonPool

if TYPE_CHECKING:
    from extractor.agents.hooks.sessions import Sessions

TICK_SECONDS = 1.0
READ_SECONDS = 5.0
LONGEST_WAIT_SECONDS = 4 * 3600
"""How long past its idle time it stays for a session to go quiet, or for the db to come back."""


class Helper:
    """Answers hooks until it has been idle for a while, or is outdated.

    Prompts and errors are answered on a pool of threads, and one more thread stores and extracts. Only those
    import the memory, so the end of a turn never waits for that.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._workspace = workspace = Workspace(setup)
        # An upgrade changes the sources, and deleting the db or the cache takes one of the other files.
        watched = [*Path(__file__).parents[2].rglob("*.py"), Path(setup.schema or __file__)]
        watched += [workspace.folder / ".gitignore", workspace.socket]
        self._stamps = {path: _stamp(path) for path in watched}
        self._opening = threading.Lock()
        self._loaded: Sessions | None = None
        self._answering, self._storing = DaemonPool(8), DaemonPool(1)
        self._jobs: set[Future[None]] = set()
        self._idle_at = time.monotonic() + READ_SECONDS

    def serve(self, listener: socket.socket, lock: int) -> None:
        """Take over the socket and the lock from the hook that started this process."""
        listener.settimeout(TICK_SECONDS)
        with self._workspace.faults_logged():
            with listener:
                while self._has_reason_to_stay():
                    # A tick has passed, or a hook was killed before it had said everything.
                    with suppress(OSError, ValueError):
                        if not self._take(listener.accept()[0]):
                            break
            # A successor may start while this one lets a call to the model end, since that is paid for.
            os.close(lock)
            wait([job for job in self._jobs.copy() if not job.cancel()])

    def _has_reason_to_stay(self) -> bool:
        if self._is_outdated():
            return False
        due_at, now = self._loaded.due_at() if self._loaded else None, time.monotonic()
        if not self._jobs and due_at is not None and due_at <= now:
            self._catch_up()
        return bool(self._jobs) or now < self._idle_at + (0 if due_at is None else LONGEST_WAIT_SECONDS)

    def _is_outdated(self) -> bool:
        return any(_stamp(path) != stamp for path, stamp in self._stamps.copy().items())

    def _take(self, connection: socket.socket) -> bool:
        """Answer a hook. False, without an answer, if a new helper should."""
        connection.settimeout(READ_SECONDS)
        with connection.makefile("rb") as stream:
            request = json.load(stream)
        if self._is_outdated() or request["setup"] != list(self._setup):
            connection.close()
            return False
        event = Event(**request["event"])
        self._idle_at = time.monotonic() + request["idle"]
        if event.kind in ("prompt", "failure"):
            self._start(self._answering, lambda: self._answer(event, connection))
            return True
        _reply(connection)
        if event.kind == "start":
            self._start(self._answering, lambda: self._sessions().warm_up(event.scope))
        self._catch_up(event)
        return True

    def _answer(self, event: Event, connection: socket.socket) -> None:
        session = self._workspace.session(event)
        try:
            context = self._sessions().context_for(event)
        except Exception as error:  # noqa: BLE001 - the hook reports it
            _reply(connection, fault=cause_of(error))
            return
        if not _reply(connection, context):
            session.forget_seen()  # The hook has given up, so the model never saw it.
        if session.mark("served") and not event.subagent:
            self._catch_up(event)
        elif self._workspace.handed_over():
            self._catch_up()

    def _catch_up(self, event: Event | None = None) -> None:
        self._start(self._storing, lambda: self._sessions().catch_up(event))

    def _start(self, pool: DaemonPool, work: Callable[[], None]) -> None:
        job = pool.submit(logged("The memory hook")(work))
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)

    def _sessions(self) -> "Sessions":
        with self._opening:
            if self._loaded is None:
                from extractor.agents.hooks.sessions import Sessions

                self._loaded = Sessions(self._setup)
                app = sys.modules.get((self._setup.app or "").partition(":")[0])
                if app and app.__file__:
                    self._stamps[Path(app.__file__)] = _stamp(Path(app.__file__))
            return self._loaded


def _stamp(path: Path) -> int | None:
    """Changes when the file does. An installer may keep the time of modification, but cannot keep this."""
    with suppress(OSError):
        return path.stat().st_ctime_ns
    return None


def _reply(connection: socket.socket, context: str = "", fault: str = "") -> bool:
    """Return whether the hook was still waiting."""
    with connection, suppress(OSError):
        connection.sendall(json.dumps([context, fault]).encode())
        return True
    return False


if __name__ == "__main__":
    # numpy would start a thread for each core, and they spin while they wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    Helper(Setup(*json.load(sys.stdin))).serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
