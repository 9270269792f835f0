"""`hook`: answer one event of a coding agent. Whatever goes wrong, the agent must go on."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from extractor.agents.hooks.events import Event, answer, parse, repository_of
from extractor.agents.hooks.workspace import Workspace
from extractor.cli import filters
from extractor.cli.invocation import app_manager
from extractor.errors import ExtractorError

if TYPE_CHECKING:
    from extractor.agents.hooks.session import Session
    from extractor.manager import EpisodeManager

DEFAULT_DB = ".episodes"
RECALL_SECONDS = 15

log = logging.getLogger(__name__)


def _setting(name: str, text: str) -> Any:
    return typer.Option(help=text, envvar=f"EPISODES_{name.upper()}", show_default=False, show_envvar=False)


def hook(
    db: Annotated[
        str | None, _setting("db", "A folder or a URL. Default: the repository's .episodes")
    ] = None,
    app: Annotated[str | None, _setting("app", "Use a manager configured in code.")] = None,
    scope: Annotated[str | None, _setting("scope", "Default: the repository's path.")] = None,
    model: Annotated[str | None, _setting("model", "Default: Groq's with a key, else verbatim.")] = None,
    schema: Annotated[str | None, _setting("schema", "A preset or a JSON Schema file.")] = None,
    embeddings: Annotated[str | None, _setting("embeddings", "The embedding model of a new db.")] = None,
    after: Annotated[
        str, typer.Option(help="How long a session must be quiet before a model reads it.")
    ] = "10m",
    no_extract: Annotated[bool, typer.Option("--no-extract", help="Leave extraction to a worker.")] = False,
    detached: Annotated[bool, typer.Option("--detached", hidden=True)] = False,
) -> None:
    """Answer a Claude Code, Codex or Gemini CLI hook event from standard input. See install-hooks.

    It does not read episodes.toml, since a repository that you have only cloned must not choose code to run.
    """
    event = None
    with _faults_logged():
        payload = sys.stdin.buffer.read()
        event = parse(payload)
    if event is None:
        return
    with _faults_logged():
        repository = repository_of(event.folder)
        call = _Call(
            event=event,
            payload=payload,
            db=_located(db) if db else str(repository / DEFAULT_DB),
            app=app,
            repository=repository,
            scope=scope or str(repository),
            # A hook must not download and run a language model unasked.
            model=model or (None if os.environ.get("GROQ_API_KEY") else "verbatim"),
            options={"schema": schema, "embeddings": embeddings},
            after=filters.period(after) or timedelta(),
            extracts=not no_extract,
        )
        with _logging_to(call.workspace), _faults_logged():
            if detached:
                call.extract()
            else:
                call.respond()


@dataclass(frozen=True)
class _Call:
    """One event with its settings. The memory is imported only once the event is known to need it."""

    event: Event
    payload: bytes
    db: str
    app: str | None
    repository: Path
    scope: str
    model: str | None
    options: dict[str, Any]
    after: timedelta
    extracts: bool

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.app or self.db, is_folder=self._is_folder)

    @property
    def _is_folder(self) -> bool:
        return not self.app and "://" not in self.db

    def respond(self) -> None:
        event = self.event
        if event.kind == "end":
            self._detach()  # The agent is exiting, and waits for a second or two at most.
        elif event.kind == "stop":
            with self._session() as session:
                session.submit_log(self._wait)
            if self.extracts:
                self._detach()
        elif self._is_folder and not Path(self.db).exists():
            return
        elif context := _in_time(self._context):
            print(answer(event, context))

    def extract(self) -> None:
        """Do the slow work, in the detached process."""
        with self._session() as session:
            if self.event.kind == "end":
                session.submit_unfinished_turn()
            if self.event.kind == "stop" and self._wait:
                session.extract_when_quiet()
            elif self.extracts:
                session.extract_now()

    def _context(self) -> str:
        with self._session() as session:
            if self.event.kind == "failure":
                return session.context_for_failure()
            is_opening = self.workspace.mark_seen(self.event, "prompt")
            context = session.context_for_prompt(is_opening=is_opening)
            if is_opening and self.extracts and session.has_pending():
                self._detach()  # The session before this one may hold the fix that it is about to need.
            return context

    @property
    def _wait(self) -> timedelta:
        """How long a session must be quiet. Without a model, extracting after every turn costs nothing."""
        return timedelta() if self.model == "verbatim" and not self.app else self.after

    @contextmanager
    def _session(self) -> Iterator["Session"]:
        from extractor.agents.hooks.session import Session

        self.workspace.create()
        with self._memory() as memory:
            yield Session(memory, self.scope, self.event, self.workspace)

    def _memory(self) -> "EpisodeManager":
        from extractor.manager import EpisodeManager

        if not self.app:
            return EpisodeManager(self.model, db=self.db, **self.options)
        os.chdir(self.repository)
        return app_manager(self.app)

    def _detach(self) -> None:
        """Run the same command again without the agent's pipes, so that the agent does not wait for it."""
        process = subprocess.Popen(
            # -P keeps the repository's own files from being imported in place of ours.
            [sys.executable, "-P", "-m", "extractor", *sys.argv[1:], "--detached"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            creationflags=getattr(subprocess, "DETACHED_PROCESS", 0),
        )
        assert process.stdin
        with process.stdin as pipe:
            pipe.write(self.payload)
        process.returncode = 0  # This keeps `subprocess` from warning that it is still running.


def _located(db: str) -> str:
    return db if "://" in db else str(Path(db).expanduser().absolute())


def _in_time(work: Callable[[], str]) -> str:
    from extractor.threads import DaemonPool

    with DaemonPool(1) as pool:
        try:
            return pool.submit(work).result(RECALL_SECONDS)
        except TimeoutError:
            log.error("Recall took over %d s, so the agent goes on without memory.", RECALL_SECONDS)
            os._exit(0)  # Closing the db would wait for whatever holds it up.


@contextmanager
def _faults_logged() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - memory never takes the agent down
        # Only our own messages, and the system's, are known to hold no transcript text.
        cause = error if isinstance(error, ExtractorError | OSError) else type(error).__name__
        log.error("The memory hook failed, and the agent goes on: %s", cause)


@contextmanager
def _logging_to(workspace: Workspace) -> Iterator[None]:
    """Copy warnings to the workspace's log file, since nobody sees a hook's standard error."""

    class Faults(logging.Handler):
        """Hands each warning to the workspace."""

        def emit(self, record: logging.LogRecord) -> None:
            with suppress(OSError):  # The fault has gone to standard error all the same.
                workspace.note_fault(record.getMessage())

    handler = Faults(logging.WARNING)
    logging.getLogger("extractor").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("extractor").removeHandler(handler)
