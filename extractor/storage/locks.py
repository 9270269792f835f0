"""Locks between processes. A crash frees one at once, and a frozen holder loses it with its lease."""

import threading
from typing import Protocol

LEASE_SECONDS = 10.0
RENEWALS_PER_LEASE = 5


class Claim(Protocol):
    """One attempt to hold a named lock, as a backend implements it."""

    def take(self) -> bool:
        """Try once, without waiting."""

    def renew(self) -> bool:
        """Show that the holder is alive. False once the lock has been lost."""

    def drop(self) -> None:
        """Give the lock up, if it is held, and free what the claim used."""


class Lease:
    """A held lock, which a thread of its own renews until `end`."""

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._has_ended = threading.Event()
        self._renewing = threading.Lock()
        threading.Thread(target=self._keep, name="episodes-lease", daemon=True).start()

    def is_held(self) -> bool:
        """False if this process was frozen or cut off for so long that another may have taken over."""
        with self._renewing:
            return not self._has_ended.is_set() and self._claim.renew()

    def end(self) -> None:
        with self._renewing:
            self._has_ended.set()

    def _keep(self) -> None:
        while not self._has_ended.wait(LEASE_SECONDS / RENEWALS_PER_LEASE) and self.is_held():
            pass
