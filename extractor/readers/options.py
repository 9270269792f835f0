"""What a caller tells the readers, and what they report back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from extractor.readers.times import DateOrder
from extractor.text import printable


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Settles what cannot be detected. The defaults detect everything."""

    format: str | None = None
    """A reader's name, in place of detection."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """Which table column holds what, such as `{"text": "Body", "conversation": "Case"}`."""
    agents: Sequence[str] = ()
    """The speakers who are the agent. Other unrecognised speakers are then users."""
    date_order: DateOrder | None = None
    """How to read 03/04/2021: `dmy` or `mdy`."""


@dataclass(frozen=True)
class ReadProblem:
    """A part of the input that was not read, or a warning about a part that was."""

    place: str
    """`file:line`, or the file alone."""
    cause: str
    is_warning: bool = False

    def __str__(self) -> str:
        return printable(f"{self.place}: {'warning: ' if self.is_warning else ''}{self.cause}")
