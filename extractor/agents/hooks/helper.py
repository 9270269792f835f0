"""The process that keeps one db's memory loaded between hooks, and what a hook does where there is none."""

import json
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from extractor.agents.hooks.client import RECALL_SECONDS
from extractor.agents.hooks.workspace import Request, Setup, Workspace, cause_of, faults_reported
from extractor.threads import DaemonPool

if TYPE_CHECKING:
    from extractor.agents.hooks.sessions import Sessions

TICK_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 4 * 3600
"""How long past its idle time it stays for a session to go quiet, or for the db to come back."""


class Helper:
    """Answers hooks until it has been idle for a while, or is outdated.

    Prompts and errors are answered on a pool of threads, and one more thread stores and extracts. Only those
    import the memory, so the end of a turn never waits for that.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._workspace = Workspace(setup)
        # Holding the folder open keeps a new one from being given the same inode.
        self._folder = os.open(self._workspace.folder, os.O_RDONLY)
        sources = [*Path(__file__).parents[2].rglob("*.py"), Path(setup.schema or __file__)]
        self._stamps = {path: _stamp(path) for path in sources}
        self._opening = threading.Lock()
        self._loaded: Sessions | None = None
        self._answering, self._storing = DaemonPool(8), DaemonPool(1)
        self._jobs: set[Future[None]] = set()
        self._idle_at = time.monotonic() + RECALL_SECONDS

    def serve(self, listener: socket.socket, lock: int) -> None:
        """Take over the socket and the lock from the hook that started this process."""
        listener.settimeout(TICK_SECONDS)
        with _warnings_reported(self._workspace):
            with listener:
                while self._has_reason_to_stay():
                    # A tick has passed, or a hook was killed before it had said everything.
                    with suppress(OSError, ValueError):
                        if not self._take(listener.accept()[0]):
                            break
                self._workspace.socket.unlink(missing_ok=True)
            # A successor may start while this one lets a call to the model end, since that is paid for.
            os.close(lock)
            wait([job for job in self._jobs.copy() if not job.cancel()])

    def _has_reason_to_stay(self) -> bool:
        is_busy, now = bool(self._jobs), time.monotonic()
        due_at = self._loaded.due_at() if self._loaded else None
        if not is_busy and due_at is not None and due_at <= now:
            self._catch_up()
        leaves_at = self._idle_at + (0 if due_at is None else LONGEST_WAIT_SECONDS)
        return not self._has_lost_db() and (is_busy or now < leaves_at)

    def _take(self, connection: socket.socket) -> bool:
        """Answer a hook. False, without an answer, if a new helper should."""
        connection.settimeout(RECALL_SECONDS / 3)
        with connection.makefile("rb") as stream:
            setup, idle, fields = json.load(stream)
        has_changed = any(_stamp(path) != stamp for path, stamp in self._stamps.copy().items())
        if has_changed or self._has_lost_db() or Setup(*setup) != self._setup:
            connection.close()
            return False
        request = Request.from_json(fields)
        self._idle_at = time.monotonic() + idle
        if request.event.kind in ("prompt", "failure"):
            self._start(self._answering, lambda: self._answer(request, connection))
            return True
        _reply(connection)
        if request.event.kind == "start":
            self._start(self._answering, lambda: self._sessions().warm_up(request.scope))
            self._catch_up()
        else:
            self._catch_up(request)
        return True

    def _answer(self, request: Request, connection: socket.socket) -> None:
        try:
            context = self._sessions().context_for(request)
        except Exception as error:  # noqa: BLE001 - the hook reports it
            _reply(connection, fault=cause_of(error))
            return
        if not _reply(connection, context):
            self._workspace.forget_seen(request.event)  # The hook has given up, so the model never saw it.
        self._catch_up()

    def _catch_up(self, *turns: Request) -> None:
        self._start(self._storing, lambda: self._sessions().catch_up(turns))

    def _start(self, pool: DaemonPool, work: Callable[[], None]) -> None:
        def run() -> None:
            with faults_reported(self._workspace.report):
                work()

        job = pool.submit(run)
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

    def _has_lost_db(self) -> bool:
        try:
            return not os.path.samestat(os.fstat(self._folder), self._workspace.folder.stat())
        except OSError:
            return True


def work_without_helper(setup: Setup, request: Request, *, is_handed_over: bool) -> str:
    """Do in the hook's own process what a helper would, and return the context for the model."""
    from extractor.agents.hooks.sessions import Sessions

    workspace = Workspace(setup)
    with _warnings_reported(workspace), closing(Sessions(setup)) as sessions, DaemonPool(1) as pool:
        if request.event.ends_turn:
            if not is_handed_over:
                sessions.store(request)
            sessions.catch_up([request])
            return ""
        try:
            return pool.submit(lambda: sessions.context_for(request)).result(RECALL_SECONDS)
        except TimeoutError:
            workspace.report(f"Recall took over {RECALL_SECONDS:g} s, so the agent goes on without memory.")
            os._exit(0)  # Closing the db would wait for whatever holds it up.


def _stamp(path: Path) -> int | None:
    """Changes when the file does. An installer may keep the time of modification, but cannot keep this."""
    try:
        return path.stat().st_ctime_ns
    except OSError:
        return None


def _reply(connection: socket.socket, context: str = "", fault: str = "") -> bool:
    """Return whether the hook was still waiting."""
    with connection, suppress(OSError):
        connection.sendall(json.dumps([context, fault]).encode())
        return True
    return False


@contextmanager
def _warnings_reported(workspace: Workspace) -> Iterator[None]:
    class Reporter(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            workspace.report(record.getMessage())

    logger, handler = logging.getLogger("extractor"), Reporter(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


if __name__ == "__main__":
    # numpy would start a thread for each core, and they spin while they wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    Helper(Setup(*json.load(sys.stdin))).serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
