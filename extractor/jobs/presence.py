"""Let other processes see what this one is doing. It holds a lock to show that, since a crash frees locks."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from extractor.errors import StorageError
from extractor.storage.catalog import Catalog

EXTRACTING = "extracting"
"""A bulk run that its caller waits for."""
WAITING = "waiting"
"""A worker that has left the queue until its next try."""

_RETRY_SECONDS = 0.5
_SECOND_LOOK_SECONDS = 0.02

log = logging.getLogger(__name__)


@contextmanager
def showing(catalog: Catalog, activity: str) -> Iterator[None]:
    """If another process shows the same activity, this one takes over when that one ends."""
    has_tried = threading.Event()
    is_over = threading.Event()

    def hold() -> None:
        while not is_over.is_set():
            try:
                with catalog.database.lock(activity, 0) as lease:
                    has_tried.set()
                    is_over.wait(None if lease else _RETRY_SECONDS)
            except (StorageError, OSError) as error:
                # The work itself meets the same failure, and reports it.
                log.debug("Other processes cannot see this one: %s", error)
                has_tried.set()
                is_over.wait(_RETRY_SECONDS)

    holder = threading.Thread(target=hold, name="episodes-presence", daemon=True)
    holder.start()
    try:
        has_tried.wait()
        yield
    finally:
        is_over.set()
        holder.join()


def is_showing(catalog: Catalog, activity: str) -> bool:
    if _is_free(catalog, activity):
        return False
    # Someone else may have held the lock only to ask this same question.
    time.sleep(_SECOND_LOOK_SECONDS)
    return not _is_free(catalog, activity)


def _is_free(catalog: Catalog, activity: str) -> bool:
    with catalog.database.lock(activity, 0) as lease:
        return lease is not None
