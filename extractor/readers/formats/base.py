"""What the readers of JSON formats have in common."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from extractor.readers.options import ReadOptions
from extractor.readers.problems import Item, Origin, Warnings
from extractor.readers.times import Dates
from extractor.readers.values import Fields


@dataclass(frozen=True, slots=True)
class JsonRecord:
    fields: Fields
    origin: Origin
    dates: Dates
    array: int = 0
    """Which of the file's arrays held it; 0 for none."""


class JsonReader:
    """Receives the records that it recognises. One instance serves all the files of a `read` call."""

    name: ClassVar[str]
    owns_file: ClassVar[bool] = False
    """True for a log: once it has recognised a line, it is given every later line too."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.warnings = Warnings()

    def recognises(self, fields: Fields) -> bool:
        raise NotImplementedError

    def add(self, record: JsonRecord) -> Iterable[Item]:
        """Take a record, and return what it completes."""
        raise NotImplementedError

    def end_file(self) -> Iterable[Item]:
        return ()

    def finish(self) -> Iterable[Item]:
        """The conversations that any of the files could have added to."""
        return ()

    def close(self) -> None:
        """Release temporary storage."""
