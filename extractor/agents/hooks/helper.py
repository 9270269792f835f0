"""The process that keeps one db's memory loaded between hooks, and what a hook does where there is none."""

import json
import logging
import os
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from extractor.agents.hooks.client import FAULT, RECALL_SECONDS, cause_of
from extractor.agents.hooks.workspace import Request, Setup, Workspace
from extractor.threads import DaemonPool

if TYPE_CHECKING:
    from extractor.agents.hooks.sessions import Sessions

RETRY_SECONDS = 30.0
"""How often it tries again to store the turns that an outage has held up."""
TICK_SECONDS = 0.5

log = logging.getLogger("extractor.hooks")


class Helper:
    """Answers hooks until it has been idle for a while, or is outdated. The first hook decides its setup.

    Prompts and errors are answered on a pool of threads, and one more thread stores and extracts. Only those
    import the memory, so the end of a turn never waits for that.
    """

    def __init__(self, question: dict[str, Any]) -> None:
        self._setup = Setup(*question["setup"])
        self._identity = (question["setup"], question["surroundings"])
        self.workspace = Workspace(self._setup)
        # Holding the folder open keeps a new one from being given the same inode.
        self._folder = os.open(self.workspace.folder, os.O_RDONLY)
        sources = [*Path(__file__).parents[2].rglob("*.py"), Path(self._setup.schema or __file__)]
        self._stamps = {path: _stamp(path) for path in sources}
        self._opening = threading.Lock()
        self._loaded: Sessions | None = None
        self._answering = DaemonPool(8)
        self._answers: list[Future[None]] = []
        self._turns: deque[Request] = deque()
        self._has_work = threading.Event()
        self._is_working = threading.Lock()
        self._is_leaving = False
        self._idle_at = 0.0
        threading.Thread(target=self._work, daemon=True).start()

    def take(self, question: dict[str, Any], connection: socket.socket) -> bool:
        """Answer a hook. False, without an answer, if a new helper should."""
        has_changed = any(_stamp(path) != stamp for path, stamp in self._stamps.copy().items())
        if (
            has_changed
            or self._has_lost_db()
            or (question["setup"], question["surroundings"]) != self._identity
        ):
            return False
        request = Request.from_json(question["request"])
        self._idle_at = time.monotonic() + question["idle"]
        if request.event.ends_turn:
            self._turns.append(request)
            self._has_work.set()
            _reply(connection)
        else:
            self._answers.append(self._answering.submit(lambda: self._answer(request, connection)))
        return True

    def is_done(self) -> bool:
        self._answers = [answer for answer in self._answers if not answer.done()]
        is_busy = self._answers or self._has_work.is_set() or self._is_working.locked()
        awaits_quiet = self._loaded is not None and self._loaded.seconds_to_quiet() is not None
        return self._has_lost_db() or (not is_busy and not awaits_quiet and time.monotonic() > self._idle_at)

    def finish(self) -> None:
        """Let a call to the model end, since it is paid for. What has not begun waits for the next helper."""
        self._is_leaving = True
        wait(self._answers, RECALL_SECONDS)
        with self._is_working:
            if self._loaded:
                self._loaded.close()

    def _answer(self, request: Request, connection: socket.socket) -> None:
        if request.event.kind == "start":
            _reply(connection)
            with _faults_logged():
                self._sessions().warm_up(request.scope)
        else:
            try:
                context = self._sessions().context_for(request)
            except Exception as error:  # noqa: BLE001 - the hook reports it
                _reply(connection, fault=cause_of(error))
                return
            if not _reply(connection, context):
                self.workspace.forget_seen(request.event)  # The hook has given up, so the model never saw it.
        self._has_work.set()

    def _work(self) -> None:
        while True:
            quiet_in = self._loaded.seconds_to_quiet() if self._loaded else None
            is_asked = self._has_work.wait(
                RETRY_SECONDS if quiet_in is None else min(quiet_in, RETRY_SECONDS)
            )
            with self._is_working, _faults_logged():
                self._has_work.clear()
                if self._is_leaving or self._has_lost_db():
                    return
                if is_asked or self._loaded:
                    self._sessions().catch_up([self._turns.popleft() for _ in range(len(self._turns))])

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
            return not os.path.samestat(os.fstat(self._folder), self.workspace.folder.stat())
        except OSError:
            return True


def _stamp(path: Path) -> int | None:
    """Changes when the file does. An installer may keep the time of modification, but cannot keep this."""
    try:
        return path.stat().st_ctime_ns
    except OSError:
        return None


def serve(listener: socket.socket, lock: int) -> None:
    """Be the helper. The hook that started this process holds a connection already."""
    helper = None
    with listener:
        while helper is None or not helper.is_done():
            if not select.select([listener], [], [], TICK_SECONDS if helper else RECALL_SECONDS)[0]:
                if helper:
                    continue
                break
            connection, _ = listener.accept()
            if not (question := _question(connection)):
                continue
            if helper is None:
                helper = Helper(question)
                logging.getLogger("extractor").addHandler(_Faults(helper.workspace))
            if not helper.take(question, connection):
                connection.close()
                break
        if helper:
            helper.workspace.socket.unlink(missing_ok=True)
    os.close(lock)  # A successor may start while this one finishes.
    if helper:
        helper.finish()


def work_without_helper(setup: Setup, request: Request, *, is_handed_over: bool) -> str:
    """Do in the hook's own process what a helper would, and return the context for the model."""
    from extractor.agents.hooks.sessions import Sessions

    logger = logging.getLogger("extractor")
    handlers = [_Faults(Workspace(setup)), *([] if logger.handlers else [logging.StreamHandler()])]
    for handler in handlers:
        logger.addHandler(handler)
    try:
        with closing(Sessions(setup)) as sessions, DaemonPool(1) as pool:
            if request.event.ends_turn:
                if not is_handed_over:
                    sessions.store(request)
                sessions.catch_up([request])
                return ""
            try:
                return pool.submit(lambda: sessions.context_for(request)).result(RECALL_SECONDS)
            except TimeoutError:
                log.error(FAULT.format(f"Recall took over {RECALL_SECONDS:g} s."))
                os._exit(0)  # Closing the db would wait for whatever holds it up.
    finally:
        for handler in handlers:
            logger.removeHandler(handler)


def _question(connection: socket.socket) -> dict[str, Any] | None:
    """None if the hook was killed before it had said everything."""
    connection.settimeout(RECALL_SECONDS / 3)
    try:
        with connection.makefile("rb") as stream:
            return dict(json.load(stream))
    except (OSError, ValueError):
        connection.close()
        return None


def _reply(connection: socket.socket, context: str = "", fault: str = "") -> bool:
    """Return whether the hook was still waiting."""
    with connection:
        try:
            connection.sendall(json.dumps({"context": context, "fault": fault}).encode())
        except OSError:
            return False
    return True


@contextmanager
def _faults_logged() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the helper goes on, and tries again later
        log.error(FAULT.format(cause_of(error)))


class _Faults(logging.Handler):
    """Copies warnings to the db's log of faults, since nobody sees a hook's standard error."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(logging.WARNING)
        self._workspace = workspace

    def emit(self, record: logging.LogRecord) -> None:
        self._workspace.note_fault(record.getMessage())


if __name__ == "__main__":
    # numpy would start a thread for each core, and they spin while they wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
