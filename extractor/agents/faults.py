"""Memory never takes the agent down: its faults are logged, and without transcript text."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from extractor.errors import ExtractorError

log = logging.getLogger(__name__)


@contextmanager
def logged(what: str) -> Iterator[None]:
    """Log an error in the block instead of raising it."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        log.error("%s failed, and the agent goes on: %s", what, cause_of(error))


def cause_of(error: Exception) -> str:
    """Only our own messages, and the system's, are known to hold no transcript text."""
    is_safe = isinstance(error, ExtractorError) or (isinstance(error, OSError) and error.errno)
    return str(error) if is_safe else type(error).__name__
