"""Rows of cells under a header, which may have a title above it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice

from extractor.errors import InputError
from extractor.readers.formats.columns import Columns, find_columns
from extractor.readers.formats.table import Table
from extractor.readers.options import ReadOptions, ReadProblem
from extractor.readers.problems import Item, Origin, UnknownFormatError, reported

HEADER_SEARCH_ROWS = 30
SHORT_HEADING = re.compile(r"[\w .#/()-]{0,40}")
_ESSENTIAL_PARTS = ("conversation", "text", "speaker", "role", "prompt", "messages")

NumberedRow = tuple[Origin, Sequence[object]]


class NoHeaderError(UnknownFormatError):
    """No row names the columns. `headings` is the likeliest candidate, for the error message."""

    def __init__(self, headings: Sequence[object]) -> None:
        super().__init__("no header row was found; name the columns with --columns")
        self.headings = headings


def read_grid(rows: Iterable[NumberedRow | ReadProblem], options: ReadOptions) -> Iterator[Item]:
    remaining = iter(rows)
    header, columns = _find_header(remaining, options)
    with closing(Table(options)) as table:
        for row in remaining:
            if isinstance(row, ReadProblem):
                table.skip_row()
                yield row
            elif list(row[1]) != header:  # Files that were joined repeat their header.
                yield from reported(row[0], _add_row, table, row, header, columns)
        yield from table.conversations()


def _find_header(
    rows: Iterator[NumberedRow | ReadProblem], options: ReadOptions
) -> tuple[list[object], Columns]:
    widest: Sequence[object] = ()
    for row in islice(rows, HEADER_SEARCH_ROWS):
        if not isinstance(row, ReadProblem):
            if count_filled(row[1]) > 1 and (columns := find_columns(row[1], options.columns)):
                return list(row[1]), columns
            widest = max(widest, row[1], key=count_filled)
    raise NoHeaderError(widest)


def count_filled(cells: Sequence[object]) -> int:
    return sum(cell is not None and bool(str(cell).strip()) for cell in cells)


def _add_row(table: Table, row: NumberedRow, header: Sequence[object], columns: Columns) -> Iterator[Item]:
    origin, cells = row
    needed = max(position for part, position in columns.items() if part in _ESSENTIAL_PARTS)
    if count_filled(cells[len(header) :]) or len(cells) <= needed:
        table.skip_row()
        raise InputError(
            f"the row has {len(cells)} cells and the header has {len(header)}; "
            "put quotes around text that holds the separator or a line break"
        )
    padded = [*cells, *[None] * (len(header) - len(cells))]
    yield from table.add(
        origin, columns, header, padded, has_other_columns=count_filled(header) > len(columns)
    )


def unknown_columns(headings: Sequence[object] | None, options: ReadOptions) -> InputError:
    names = [
        text for heading in headings or () if SHORT_HEADING.fullmatch(text := str(heading or "").strip())
    ]
    found = f" (its headings are {', '.join(filter(None, names[:20]))})" if any(names) else ""
    if options.columns:
        wanted = ", ".join(options.columns.values())
        return InputError(f"no header row has a speaker, a text and the --columns headings {wanted}{found}")
    return UnknownFormatError(
        f"the table has no usual heading for the speaker and the text{found}; "
        "name them, like --columns conversation=Case,speaker=From,text=Body"
    )
