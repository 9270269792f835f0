"""What the readers of JSON formats have in common."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from extractor.readers.listed import decode_listed
from extractor.readers.options import ReadOptions
from extractor.readers.problems import Doubt, Item, Origin, Warnings
from extractor.readers.times import Dates
from extractor.readers.values import Fields
from extractor.records import Message


@dataclass(frozen=True, slots=True)
class JsonRecord:
    """One JSON object of a file, with the doubts that reading it has raised."""

    fields: Fields
    origin: Origin
    dates: Dates
    array: int = 0
    """Which of the file's arrays held it; 0 for none."""
    doubts: list[Doubt] = field(default_factory=list)

    def doubt(self, cause: str) -> None:
        self.doubts.append(Doubt(self.origin, cause))

    def decode(self, items: Sequence[object], agents: Sequence[str] = ()) -> list[Message]:
        """Decode messages from this record, noting what was guessed or left out."""
        messages, doubts = decode_listed(items, self.dates, self.origin, agents)
        self.doubts.extend(doubts)
        return messages


class JsonReader:
    """Receives the records that it recognises. One instance serves all the files of a `read` call."""

    name: ClassVar[str]
    takes_messages: ClassVar[bool] = False
    """True if its records may have a field named `messages`. It is then asked first about those."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.warnings = Warnings()

    def recognises(self, fields: Fields) -> bool:
        raise NotImplementedError

    def add(self, record: JsonRecord) -> Iterable[Item]:
        """Take a record, and return what it completes."""
        raise NotImplementedError

    def end_file(self, name: str) -> Iterable[Item]:
        """What is complete now that this file has ended."""
        return ()

    def finish(self) -> Iterable[Item]:
        """The conversations that had to wait for the last file, since any file could add to them."""
        return ()

    def close(self) -> None:
        """Release temporary storage."""
