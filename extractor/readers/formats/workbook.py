"""xlsx workbooks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import IO

from extractor.errors import InputError
from extractor.readers.formats.grid import (
    NoHeaderError,
    NumberedRow,
    count_filled,
    read_grid,
    unknown_columns,
)
from extractor.readers.options import ReadOptions
from extractor.readers.problems import Item, Origin

_MAX_SHEET_ROWS = 1_048_576


def read_workbook(name: str, stream: IO[bytes], options: ReadOptions) -> Iterator[Item]:
    """Every visible sheet that is a table of messages."""
    refusals: list[InputError] = []
    has_table = False
    for rows in _sheets(name, stream):
        try:
            yield from read_grid(rows, options)
            has_table = True
        except NoHeaderError as error:
            refusals.append(unknown_columns(error.headings, options))
    if not has_table:
        raise refusals[0] if refusals else unknown_columns(None, options)


def _sheets(name: str, stream: IO[bytes]) -> Iterator[Iterator[NumberedRow]]:
    from openpyxl import load_workbook

    with _workbook_errors():
        workbook = load_workbook(stream, read_only=True, data_only=True, keep_links=False)
    with closing(workbook):
        for sheet in workbook.worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # Some writers state a wrong size.
                yield _sheet_rows(f"{name}[{sheet.title}]", sheet.iter_rows(values_only=True))


def _sheet_rows(name: str, rows: Iterator[Sequence[object]]) -> Iterator[NumberedRow]:
    width = 0
    for start in range(1, _MAX_SHEET_ROWS + 1, 1000):
        with _workbook_errors():
            batch = list(islice(rows, 1000))
        for number, cells in enumerate(batch, start):
            if count_filled(cells):
                width = max(width, len(cells))  # A row stops at its last filled cell.
                yield Origin(name, number), [*map(_cell_value, cells), *[None] * (width - len(cells))]
        if not batch:
            return


def _cell_value(cell: object) -> object:
    return cell.replace("_x000D_", "").replace("\r\n", "\n") if isinstance(cell, str) else cell


@contextmanager
def _workbook_errors() -> Iterator[None]:
    try:
        # openpyxl warns of styles and extensions, which do not affect the values.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    except Exception as error:  # openpyxl has no error type of its own for a damaged file.
        raise InputError(f"the workbook is damaged ({type(error).__name__}); save it again") from error
