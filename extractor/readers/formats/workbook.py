"""xlsx workbooks."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice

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
from extractor.readers.sources import Source

_MAX_SHEET_ROWS = 1_048_576
_BATCH_ROWS = 100


def read_workbook(source: Source, options: ReadOptions) -> Iterator[Item]:
    """Every visible sheet that is a table of messages."""
    refusals: list[InputError] = []
    has_table = False
    for rows in _sheets(source):
        try:
            yield from read_grid(rows, options)
            has_table = True
        except NoHeaderError as error:
            refusals.append(unknown_columns(error.headings, options))
    if not has_table:
        raise refusals[0] if refusals else unknown_columns(None, options)


def _sheets(source: Source) -> Iterator[Iterator[NumberedRow]]:
    from openpyxl import load_workbook

    with _workbook_errors():
        workbook = load_workbook(source.stream, read_only=True, data_only=True, keep_links=False)
    with closing(workbook):
        for sheet in workbook.worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # Some writers state a wrong size.
                yield _sheet_rows(source, sheet.title, sheet.iter_rows(values_only=True))


def _sheet_rows(source: Source, title: str, rows: Iterator[Sequence[object]]) -> Iterator[NumberedRow]:
    name = f"{source.name}[{title}]"
    width = 0
    for start in range(1, _MAX_SHEET_ROWS + 1, _BATCH_ROWS):
        with _workbook_errors():
            batch = list(islice(rows, _BATCH_ROWS))
        for number, cells in enumerate(batch, start):
            # A workbook stores each text once, so a small file can stand for any amount of it.
            text_size = sum(len(cell) for cell in cells if isinstance(cell, str))
            source.count_expansion(text_size + max(width, len(cells)) if cells else 0)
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
