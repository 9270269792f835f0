"""Keep objects usable in a forked child, where the parent's threads are gone but their locks may be held."""

import os
import threading
import weakref
from typing import Protocol


class Renewable(Protocol):
    """An object that must be set up again in a forked child."""

    def after_fork(self) -> None:
        """Replace locks, threads and connections. It runs in the child, before anything else does."""


# By id, so that an object need not be hashable.
_renewables: weakref.WeakValueDictionary[int, Renewable] = weakref.WeakValueDictionary()
_inherited: list[object] = []


def renew_after_fork(owner: Renewable) -> None:
    _renewables[id(owner)] = owner


def leave_to_parent(resource: object) -> None:
    """Keep an inherited connection from being collected, which would close it for the parent too."""
    _inherited.append(resource)


class ForkSafeLock:
    """A `threading.Lock` that is free in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        renew_after_fork(self)

    def acquire(self, seconds: float) -> bool:
        return self._lock.acquire(timeout=seconds)

    def release(self) -> None:
        # The thread that forked may release in the child what it took in the parent.
        if self._lock.locked():
            self._lock.release()

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *raised: object) -> None:
        self.release()


def _renew_all() -> None:
    for owner in list(_renewables.values()):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
