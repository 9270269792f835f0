"""Running the readers that other code has registered, so that a fault in one costs only the file at hand."""

import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TextIO

from extractor.errors import InputError
from extractor.readers.conversation import decode_record
from extractor.readers.options import ReadOptions, ReadProblem
from extractor.readers.owners import owner_warnings
from extractor.readers.problems import Doubt, Item, Origin, Warnings, reported
from extractor.readers.registry import added_readers
from extractor.readers.times import Dates
from extractor.records import Transcript


def choose_added_reader(file: str, head: str, options: ReadOptions) -> tuple[str | None, list[Doubt]]:
    """The name of the reader that takes the file. One whose `detect` raises is passed over with a warning."""
    doubts: list[Doubt] = []
    if options.format:
        return (options.format if options.format in added_readers() else None), doubts
    for name, reader in added_readers().items():
        try:
            if reader.detect and reader.detect(head):
                return name, doubts
        except Exception as error:  # noqa: BLE001 - it is the user's code, and is reported
            doubts.append(Doubt(Origin(file), f"the reader {name} was passed over: {_describe(error)}"))
    return None, doubts


def read_added(name: str, file: str, text: TextIO, options: ReadOptions) -> Iterator[Item]:
    dates = Dates(options.date_order)
    warnings = Warnings()

    def decoded(item: object) -> Iterator[Item]:
        if isinstance(item, Transcript | ReadProblem):
            yield item
        elif isinstance(item, Mapping):
            yield decode_record(item, dates)
            for warning in owner_warnings(item):
                yield from warnings.once(Origin(file), warning)
        else:
            raise InputError(f"the reader {name} gave a {type(item).__name__}; yield a dict with messages")

    for number, item in enumerate(_items_of(name, file, text), 1):
        yield from reported(Origin(file, item=number), decoded, item)


def _items_of(name: str, file: str, text: TextIO) -> Iterator[object]:
    try:
        yield from added_readers()[name].read(text, file)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"the reader {name} stopped, and the rest was not read: {_describe(error)}"
        ) from error


def _describe(error: Exception) -> str:
    """The error's own words are left out, because they may quote the transcript."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"it raised {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
