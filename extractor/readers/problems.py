"""Where a record came from, and turning its errors into reports so that reading goes on."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ParamSpec

from pydantic import ValidationError

from extractor.errors import InputError, describe_invalid
from extractor.readers.options import ReadProblem
from extractor.records import Transcript
from extractor.records.base import MAX_NESTING

TOO_DEEP = f"it is nested too deeply; the limit is {MAX_NESTING} levels"
UNEXPECTED_SHAPE = "it does not have the shape that its format documents"

_Arguments = ParamSpec("_Arguments")


class UnknownFormatError(InputError):
    """The file holds nothing that a reader knows. Inside a folder or an archive, that is only a warning."""


@dataclass(frozen=True, slots=True)
class Origin:
    """A place in the input."""

    file: str
    line: int | None = None
    item: int | None = None
    """The position in a JSON array, which may be all on one line."""
    message: int | None = None
    """The position in the record's list of messages."""

    def __str__(self) -> str:
        return " ".join([self._place, *self._positions])

    def problem(self, cause: str, *, is_warning: bool = False) -> ReadProblem:
        return ReadProblem(self._place, ": ".join([*self._positions, cause]), is_warning)

    def warning(self, cause: str) -> ReadProblem:
        return self.problem(cause, is_warning=True)

    @property
    def _place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    @property
    def _positions(self) -> list[str]:
        positions = {"item": self.item, "message": self.message}
        return [f"{noun} {number}" for noun, number in positions.items() if number]


@dataclass(frozen=True, slots=True)
class Doubt:
    """Something that a reader guessed or left out. Those with one cause become one warning."""

    origin: Origin
    cause: str


@dataclass(frozen=True, slots=True)
class Found:
    """A conversation, with where it starts."""

    origin: Origin
    transcript: Transcript


Item = Transcript | Found | ReadProblem | Doubt
"""What readers yield. `reported` turns each `Transcript` into a `Found`."""


class Warnings:
    """Gives each warning once, however many records would repeat it."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def once(self, origin: Origin, cause: str) -> Iterator[ReadProblem]:
        if cause not in self._given:
            self._given.add(cause)
            yield origin.warning(cause)


def reported(
    origin: Origin,
    produce: Callable[_Arguments, Iterable[Item]],
    *args: _Arguments.args,
    **kwargs: _Arguments.kwargs,
) -> Iterator[Item]:
    """What `produce` yields, and then a problem if the input made it fail."""
    try:
        for item in produce(*args, **kwargs):
            yield Found(origin, item) if isinstance(item, Transcript) else item
    except ValidationError as error:
        yield origin.problem(describe_invalid(error))
    except ValueError as error:
        yield origin.problem(str(error))
    except RecursionError:
        yield origin.problem(TOO_DEEP)
    except (TypeError, AttributeError, LookupError) as error:
        # One odd record must not end a run over a million.
        yield origin.problem(f"{UNEXPECTED_SHAPE} ({type(error).__name__}); check it against the source")
