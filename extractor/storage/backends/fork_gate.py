"""Close every SQLite connection before a fork.

SQLite remembers inside the process which files it has locked, and a child inherits that memory but not the
locks. The child would write unprotected, and the parent, believing itself alone, would delete the
write-ahead log as it closes. So a fork waits until no connection is in use, and both sides open new ones.
"""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from extractor.errors import StorageError

WAIT_SECONDS = 35


class Connected(Protocol):
    """An object that holds SQLite connections."""

    def disconnect(self) -> None:
        """Close the connections. The next use opens new ones."""


class _Depth(threading.local):
    value = 0


class ForkGate:
    """Counts the threads that are using SQLite, and holds new ones back during a fork."""

    def __init__(self) -> None:
        self._owners: weakref.WeakSet[Connected] = weakref.WeakSet()
        self._changed = threading.Condition()
        self._depth = _Depth()
        self._users = 0
        self._forks = 0
        self._was_quiet = True
        self._is_safe = True

    def watch(self, owner: Connected) -> None:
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
            self._was_quiet = self._changed.wait_for(lambda: not self._users, WAIT_SECONDS)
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
