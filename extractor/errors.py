"""Every error that this package raises on purpose is one of these.

ExtractorError
├── InputError          a transcript, file or argument that cannot be used
│   ├── ConflictError   somebody else changed the record after it was read
│   └── TooLargeError   past a stated size limit
├── NotFoundError       no such episode, conversation or lesson
├── SetupError          wrong configuration or a refused key; what was accepted waits until it is mended
├── StorageError        the database or the store failed; nothing accepted was lost
└── ModelError          the model gave no usable answer
    └── PausedError     a daily limit, the budget or a cost cap was reached
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class ExtractorError(Exception):
    """The base of all our errors. Messages never hold transcript text."""


class InputError(ExtractorError, ValueError):
    """A transcript, file or argument that cannot be used."""


class TooLargeError(InputError):
    """Input past a stated size limit."""


class ConflictError(InputError):
    """Somebody else changed the record after it was read. Nothing was saved."""


class OtherUserError(InputError):
    """The conversation's id is another user's."""


class DamagedError(InputError):
    """A stored transcript can no longer be read."""


class NotFoundError(ExtractorError, LookupError):
    """No record has that id."""


class SetupError(ExtractorError):
    """A missing key or extra, a refused key, or a db that was set up another way."""


class StorageError(ExtractorError):
    """The database or the store failed."""


class ModelError(ExtractorError):
    """The model gave no usable answer."""


class PausedError(ModelError):
    """No more calls for now. `resume_at` is when to come back, if that is known."""

    def __init__(self, message: str, resume_at: datetime | None = None) -> None:
        super().__init__(message)
        self.resume_at = resume_at


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{feature} needs the '{extra}' extra ({error.name} is not installed). "
            f'In the project\'s folder, run: pip install ".[{extra}]"'
        ) from error


def describe_invalid(error: "ValidationError") -> str:
    """Name the fields and causes without their values, which may be transcript text."""
    problems = error.errors(include_input=False, include_url=False)[:3]
    return "; ".join(f"{'.'.join(map(str, p['loc'])) or 'value'}: {p['msg']}" for p in problems)
