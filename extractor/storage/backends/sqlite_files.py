"""Open and rewrite the SQLite files of a db folder."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from extractor.errors import SetupError, StorageError
from extractor.storage.database import BUSY_SECONDS

OLDEST_SQLITE = (3, 35)
SCRUB_SECONDS = 60


def check_sqlite_version() -> None:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise SetupError(
            f"A db folder needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}. "
            "Use a Python with a newer one, such as those of uv or conda-forge, or a Postgres db."
        )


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
            deadline = time.monotonic() + SCRUB_SECONDS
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
