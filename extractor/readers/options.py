"""What a caller tells the readers, and what they report back."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from extractor.errors import InputError
from extractor.readers.times import DateOrder
from extractor.text.strings import printable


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


def typed_columns(texts: Iterable[str], field_name: str) -> dict[str, str]:
    """`ReadOptions.columns` from texts such as `text=Body, speaker=From`, typed into `field_name`."""
    columns = {}
    for text in texts:
        # A comma separates only where the next `part=` begins, so a heading may hold one.
        for entry in filter(None, re.split(r",(?=\s*\w+\s*=)", text.strip(", "))):
            part, _, heading = entry.partition("=")
            if not heading.strip():
                raise InputError(
                    f"{field_name} takes part=heading pairs, like text=Body,speaker=From; got {entry!r}"
                )
            columns[part.strip().lower()] = heading.strip()
    return columns


def typed_agents(texts: Iterable[str]) -> tuple[str, ...]:
    """`ReadOptions.agents` from lists of names. Each text also counts whole, for a name like "Lee, Sam"."""
    names = (name.strip() for text in texts for name in (text, *text.split(",")))
    return tuple(dict.fromkeys(filter(None, names)))


@dataclass(frozen=True)
class ReadProblem:
    """A part of the input that was not read, or a warning about a part that was."""

    place: str
    """`file:line`, or the file alone."""
    cause: str
    is_warning: bool = False

    def __str__(self) -> str:
        return printable(f"{self.place}: {'warning: ' if self.is_warning else ''}{self.cause}")
