"""The files that outlast one hook's process: what each session has been shown, and a log of faults."""

import hashlib
import os
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path

from extractor.agents.hooks.events import Event

KEPT_SECONDS = 30 * 24 * 3600
MAX_LOG_BYTES = 1_000_000


class Workspace:
    """A folder inside the db's, or in the user's cache for a db that is no folder. It holds no transcript."""

    def __init__(self, db: str, *, is_folder: bool) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        self.folder = Path(db, "hooks") if is_folder else cache / "episode-extractor/hooks" / _hashed(db)
        self.log = self.folder / "faults.log"
        self.waiting_lock = self.folder / "waiting.lock"

    def create(self) -> None:
        if not self.folder.parent.exists():
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # By default the db lies in the repository, where a `git add .` would take it.
            (self.folder.parent / ".gitignore").write_text("*\n", encoding="utf-8")
        self.folder.mkdir(exist_ok=True)

    def has_seen(self, event: Event, key: str) -> bool:
        return self._marker(event, key).exists()

    def mark_seen(self, event: Event, key: str) -> bool:
        """Return whether the key was new to the session. Of hooks that fire together, only one gets True."""
        marker = self._marker(event, key)
        marker.parent.mkdir(parents=True, exist_ok=True)
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def note_fault(self, text: str) -> None:
        self.create()
        is_full = self.log.exists() and self.log.stat().st_size > MAX_LOG_BYTES
        with self.log.open("w" if is_full else "a", encoding="utf-8") as log:
            log.write(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC  {text}\n")

    def drop_old_sessions(self) -> None:
        for session in self.folder.glob("session-*"):
            if time.time() - session.stat().st_mtime > KEPT_SECONDS:
                shutil.rmtree(session, ignore_errors=True)

    def _marker(self, event: Event, key: str) -> Path:
        # A subagent has a context of its own, which holds nothing that its parent was shown.
        return self.folder / f"session-{_hashed(event.session, event.subagent)}" / _hashed(key)


def _hashed(*texts: str) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:20]
