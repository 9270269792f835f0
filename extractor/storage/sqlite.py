"""Using SQLite files safely: their settings, rewriting them after an erasure, and forks."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from extractor.errors import StorageError
from extractor.storage.database import BUSY_SECONDS, Database

VACUUM_SECONDS = 60
FORK_WAIT_SECONDS = 35


def tune(connection: sqlite3.Connection) -> None:
    connection.isolation_level = None
    connection.execute(f"PRAGMA busy_timeout={BUSY_SECONDS * 1000}")
    # secure_delete overwrites deleted text, which `forget` relies on.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")


def rewrite(path: Path) -> None:
    """Moving rows between pages leaves copies that secure_delete never sees; so does the log."""
    # Short waits, many times: a checkpoint that waits for a reader holds up every writer meanwhile.
    with closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as connection:
        for statement in ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"):
            deadline = time.monotonic() + VACUUM_SECONDS
            while _is_busy(connection, statement):
                if time.monotonic() > deadline:
                    raise StorageError(
                        f"The records are deleted, but a long transaction keeps their bytes in {path}. "
                        "A worker, or the next process that opens the db, will remove them."
                    )
                time.sleep(0.02)


def _is_busy(connection: sqlite3.Connection, statement: str) -> bool:
    try:
        row = connection.execute(statement).fetchone()
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith("SQLITE_BUSY"):
            raise
        return True
    # A checkpoint gives up at once while another process makes one, and says so in its first column.
    return bool(row and row[0])


class _Depth(threading.local):
    value = 0


class ForkGate:
    """Closes every SQLite connection before a fork.

    SQLite remembers inside the process which files it has locked, and a child inherits that memory but not
    the locks. The child would write unprotected, and the parent, believing itself alone, would delete the
    write-ahead log as it closes. So a fork waits until no connection is in use, and both sides open new ones.
    """

    def __init__(self) -> None:
        self._owners: weakref.WeakSet[Database] = weakref.WeakSet()
        self._changed = threading.Condition()
        self._depth = _Depth()
        self._users = 0
        self._forks = 0
        self._was_quiet = True
        self._is_safe = True

    def watch(self, owner: Database) -> None:
        with self._changed:
            self._owners.add(owner)

    @contextmanager
    def passing(self) -> Iterator[None]:
        if not self._is_safe:
            raise StorageError(
                "This process was forked in the middle of a long use of a db folder, so it cannot use one "
                "safely. Restart it, or start processes with the spawn method."
            )
        with self._changed:
            # A thread that is inside already must be able to finish.
            self._changed.wait_for(lambda: not self._forks or self._depth.value)
            self._users += 1
        self._depth.value += 1
        try:
            yield
        finally:
            self._depth.value -= 1
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._was_quiet = self._changed.wait_for(lambda: not self._users, FORK_WAIT_SECONDS)
            for owner in list(self._owners) if self._was_quiet else ():
                owner.disconnect()

    def after_fork_in_parent(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def after_fork_in_child(self) -> None:
        self._changed = threading.Condition()
        self._forks = 0
        self._is_safe = self._is_safe and self._was_quiet


# One for the process: SQLite shares what it knows of a file among all connections to it.
gate = ForkGate()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=gate.before_fork,
        after_in_parent=gate.after_fork_in_parent,
        after_in_child=gate.after_fork_in_child,
    )
