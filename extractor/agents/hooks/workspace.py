"""The files that outlast one hook's process, and the repository that a folder belongs to."""

import hashlib
import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from extractor.agents.faults import logged
from extractor.agents.hooks.events import Event

MAX_LOG_BYTES = 1_000_000


class Setup(NamedTuple):
    """Which memory a hook uses. A helper serves one setup, and makes way for a hook that brings another."""

    db: str
    """A folder's absolute path or a URL. With `app`, the folder that the app is imported from."""
    app: str | None
    model: str | None
    schema: str | None
    embeddings: str | None
    after: str
    extracts: bool
    environment: str = ""
    """A hash of what a helper can take only from the hook that starts it: an installation, and keys."""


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
        self._private = cache.absolute() / "helpers"
        self.folder = Path(setup.db, "hooks") if self._is_in_db else cache / "hooks" / self._name
        self.socket = self._private / f"{self._name}.socket"
        self.helper_lock = self._private / f"{self._name}.lock"

    @property
    def lacks_db(self) -> bool:
        return self._is_in_db and not self.folder.parent.exists()

    def create(self) -> None:
        for folder in [self.folder.parent, self.folder] if self.lacks_db else [self.folder]:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # By default it lies in the repository, where a `git add .` would take it.
            with suppress(FileExistsError), (folder / ".gitignore").open("x") as ignored:
                ignored.write("*\n")

    def make_private(self) -> bool:
        """Make the account's own folder, and return whether it can be used."""
        try:
            self._private.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self._private.lstat()
        except OSError:
            return False
        return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)

    @contextmanager
    def faults_logged(self) -> Iterator[None]:
        """Send the block's warnings, and any error that ends it, to the log of faults."""
        logger, handler = logging.getLogger("extractor"), _FaultLog(self)
        logger.addHandler(handler)
        try:
            with logged("The memory hook"):
                yield
        finally:
            logger.removeHandler(handler)

    def hand_over(self, turn: Event) -> bool:
        """Keep a turn until it is stored, whichever process dies. False if it cannot be kept."""
        draft = self._private / f"{self._name}-{time.time_ns()}-{os.getpid()}.draft"
        with suppress(OSError):
            if self.make_private():
                draft.write_text(json.dumps(turn._asdict()), encoding="ascii")
                draft.replace(draft.with_suffix(".turn"))
                return True
        return False

    def handed_over(self) -> list[Path]:
        """Oldest first. Each file holds an `Event`."""
        return sorted(self._private.glob(f"{self._name}-*.turn")) if self.make_private() else []

    def off_marker(self, event: Event) -> Path:
        """Exists if memory was off in this session, whose log would bring those turns back on a resume."""
        return self._private / f"{hashed(event.session)}.off"

    def session(self, event: Event) -> "SessionFiles":
        # A subagent has a context of its own, which holds nothing that its parent was shown.
        return SessionFiles(self.folder / f"session-{hashed(event.session, event.subagent)}")


class SessionFiles(NamedTuple):
    """What one session has been shown, as an empty file for each thing."""

    folder: Path

    def has_seen(self, key: object) -> bool:
        return (self.folder / f"seen-{hashed(key)}").exists()

    def mark_seen(self, key: object) -> bool:
        """Return whether the key was new to the session. Of hooks that fire together, only one gets True."""
        return self.mark(f"seen-{hashed(key)}")

    def mark(self, name: str) -> bool:
        self.folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (self.folder / name).touch(exist_ok=False)
            return True
        return False

    def forget_seen(self) -> None:
        """The model no longer has what it was shown, so all of it may be shown again."""
        for marker in self.folder.glob("seen-*"):
            marker.unlink(missing_ok=True)

    def unread_lines(self, log: Path) -> Iterator[bytes]:
        """The lines that the session's log has gained since this was last asked."""
        self.mark("log-offset")
        offset = self.folder / "log-offset"
        with log.open("rb") as lines:
            lines.seek(int(offset.read_text() or 0))
            yield from lines
            offset.write_text(str(lines.tell()))


class _FaultLog(logging.Handler):
    """Prints a fault and copies it to a file, since nobody may see a hook's standard error."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(logging.WARNING)
        self._workspace = workspace

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # There is nowhere else to report that.
            print(record.getMessage(), file=sys.stderr)
            self._workspace.create()
            path = self._workspace.folder / "faults.log"
            is_full = path.exists() and path.stat().st_size > MAX_LOG_BYTES
            with path.open("w" if is_full else "a", encoding="utf-8", errors="replace") as log:
                log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime())} UTC  {record.getMessage()}\n")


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
