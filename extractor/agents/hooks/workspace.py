"""The files that outlast one hook's process, and the repository that a folder belongs to."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from extractor.agents.hooks.events import Event
from extractor.errors import ExtractorError

KEPT_SECONDS = 30 * 24 * 3600
MAX_LOG_BYTES = 1_000_000


class Setup(NamedTuple):
    """Which memory a hook uses. A helper serves one setup, and makes way for a hook that brings another."""

    db: str
    """A folder's absolute path or a URL. With `app`, the folder that the app is imported from."""
    app: str | None
    model: str | None
    schema: str | None
    embeddings: str | None
    extracts: bool
    surroundings: str = ""
    """A hash of what a helper can take only from the hook that starts it: an installation, and keys."""


class Request(NamedTuple):
    """An event, with what the hook's command says about its session."""

    event: Event
    scope: str
    after: str

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Request":
        return cls(Event(*fields[0]), *fields[1:])


class Workspace:
    """The hooks' files for one db.

    `folder` has what each session was shown, and a log of faults. It lies in the db's folder if there is one.
    The helper's socket and the turns that wait to be stored are in a folder of the account's own, where
    neither another account nor a cloned repository can put anything.
    """

    def __init__(self, setup: Setup) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "episode-extractor"
        self._name = hashed(setup.db, setup.app)
        self._is_in_db = not setup.app and "://" not in setup.db
        self._private = cache / "helpers"
        self.folder = Path(setup.db, "hooks") if self._is_in_db else cache / "hooks" / self._name
        self.socket = self._private / f"{self._name}.socket"
        self.helper_lock = self._private / f"{self._name}.lock"
        self.storing_lock = self.folder / "storing.lock"

    @property
    def lacks_db(self) -> bool:
        return self._is_in_db and not self.folder.parent.exists()

    def create(self) -> None:
        for folder in (self.folder.parent, self.folder):
            if not folder.exists():
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                # By default it lies in the repository, where a `git add .` would take it.
                (folder / ".gitignore").write_text("*\n", encoding="utf-8")

    def make_private(self) -> bool:
        """Make the account's own folder, and return whether it can be used."""
        try:
            self._private.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self._private.lstat()
        except OSError:
            return False
        return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)

    def report(self, text: str) -> None:
        """Print a fault, and copy it to the log of faults, since nobody may see a hook's standard error."""
        print(text, file=sys.stderr)
        with suppress(OSError):  # There is nowhere else to report that.
            self.create()
            path = self.folder / "faults.log"
            is_full = path.exists() and path.stat().st_size > MAX_LOG_BYTES
            with path.open("w" if is_full else "a", encoding="utf-8", errors="replace") as log:
                log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime())} UTC  {text}\n")

    # Turns that wait to be stored

    def hand_over(self, request: Request) -> bool:
        """Keep a turn until it is stored, whichever process dies. False if it cannot be kept."""
        if not self.make_private():
            return False
        draft = self._private / f"{self._name}-{time.time_ns()}-{os.getpid()}.draft"
        try:
            draft.write_text(json.dumps(request), encoding="ascii")
            draft.replace(draft.with_suffix(".turn"))
        except OSError:
            return False
        return True

    def handed_over(self) -> list[Path]:
        """Oldest first. Each file holds a `Request`."""
        return sorted(self._private.glob(f"{self._name}-*.turn")) if self.make_private() else []

    def keep_out(self, event: Event) -> None:
        """Note that memory was off in this session, whose log would bring those turns back on a resume."""
        if self.make_private():
            self._off_marker(event).touch()

    def is_kept_out(self, event: Event) -> bool:
        return self.make_private() and self._off_marker(event).exists()

    def _off_marker(self, event: Event) -> Path:
        return self._private / f"{hashed(event.session)}.off"

    # What each session has been shown

    def has_seen(self, event: Event, key: object) -> bool:
        return (self._session(event) / f"seen-{hashed(key)}").exists()

    def mark_seen(self, event: Event, key: object) -> bool:
        """Return whether the key was new to the session. Of hooks that fire together, only one gets True."""
        return _created(self._session(event) / f"seen-{hashed(key)}")

    def mark_begun(self, event: Event) -> bool:
        """Return whether this is the session's first prompt."""
        return _created(self._session(event) / "begun")

    def forget_seen(self, event: Event) -> None:
        """The model no longer has what it was shown, so all of it may be shown again."""
        for marker in self._session(event).glob("seen-*"):
            marker.unlink(missing_ok=True)

    def unread_lines(self, event: Event) -> Iterator[bytes]:
        """The lines that the session's log has gained since this was last asked."""
        place = self._session(event) / "log-offset"
        place.parent.mkdir(parents=True, exist_ok=True)
        with Path(event.log).open("rb") as log:
            log.seek(int(place.read_text() or 0) if place.exists() else 0)
            yield from log
            place.write_text(str(log.tell()))

    def drop_old_sessions(self) -> None:
        import shutil

        for session in self.folder.glob("session-*"):
            if time.time() - session.stat().st_mtime > KEPT_SECONDS:
                shutil.rmtree(session, ignore_errors=True)

    def _session(self, event: Event) -> Path:
        # A subagent has a context of its own, which holds nothing that its parent was shown.
        return self.folder / f"session-{hashed(event.session, event.subagent)}"


@contextmanager
def faults_reported(report: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - memory never takes the agent down
        report(f"The memory hook failed, and the agent goes on: {cause_of(error)}")


def cause_of(error: Exception) -> str:
    """Only our own messages, and the system's, are known to hold no transcript text."""
    return str(error) if isinstance(error, ExtractorError | OSError) else type(error).__name__


def _created(marker: Path) -> bool:
    marker.parent.mkdir(parents=True, exist_ok=True)
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def hashed(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:20]


def checkout_of(folder: Path) -> Path:
    """The top of the folder's Git checkout. Outside Git, the folder itself."""
    folder = folder.resolve()
    return next((top for top in (folder, *folder.parents) if (top / ".git").exists()), folder)


def repository_of(folder: Path) -> Path:
    """The top of its checkout, or of the main checkout for a worktree."""
    checkout = checkout_of(folder)
    marker = checkout / ".git"
    if not marker.is_file():
        return checkout
    own = (checkout / marker.read_text(encoding="utf-8").removeprefix("gitdir:").strip()).resolve()
    if own.parent.name != "worktrees":
        return checkout  # A submodule is a repository of its own.
    shared = own.parent.parent
    return shared.parent if shared.name == ".git" else shared
