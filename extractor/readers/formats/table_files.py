"""The files that hold a table: CSV and its relatives, xlsx, Parquet and flat JSON rows."""

import csv
import re
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from itertools import count, islice
from typing import TextIO

from extractor.errors import InputError, TooLargeError, needs_extra
from extractor.readers.accounting import Item, Origin, UnknownFormatError, reported
from extractor.readers.formats import JsonReader, JsonRecord
from extractor.readers.formats.columns import AmbiguousColumnsError, Cells, Columns, find_columns
from extractor.readers.formats.plain_text import ends_in_speech
from extractor.readers.formats.table import Table
from extractor.readers.json_stream import JsonValue
from extractor.readers.messages import CONTENT_KEYS, ROLE_KEYS
from extractor.readers.options import MAX_RECORD_CHARACTERS, ReadOptions, ReadProblem, too_large
from extractor.readers.sources import Source, on_disk
from extractor.readers.values import Fields

_HEADER_SEARCH_ROWS = 30
_SHORT_HEADING = re.compile(r"[\w .#/()-]{0,40}")
_ESSENTIAL_PARTS = ("conversation", "text", "speaker", "role", "prompt", "messages")

_DELIMITERS = ",;\t|"
_MAX_SHEET_ROWS = 1_048_576
_BATCH_ROWS = 100
_CARRIAGE_RETURN = re.compile("_x000D_|\r(?=\n)")

NumberedRow = tuple[Origin, Cells]


class NoHeaderError(InputError):
    """No row has the headings that --columns names."""


def _read_grid(rows: Iterator[NumberedRow | ReadProblem], options: ReadOptions) -> Iterator[Item]:
    widest: Cells = ()
    for header in (list(row[1]) for row in islice(rows, _HEADER_SEARCH_ROWS) if isinstance(row, tuple)):
        if _count_filled(header) > 1 and (columns := find_columns(header, options.columns)):
            break
        widest = max(widest, header, key=_count_filled)
    else:
        raise unknown_columns(widest, options)
    table = Table(options)
    for row in rows:
        if isinstance(row, ReadProblem):
            table.skip_row()
            yield row
        elif list(row[1]) != header:  # Files that were joined repeat their header.
            yield from reported(row[0], _add_row, table, row, header, columns)
    yield from table.conversations()


def _count_filled(cells: Cells) -> int:
    return sum(cell is not None and bool(str(cell).strip()) for cell in cells)


def _add_row(table: Table, row: NumberedRow, header: Cells, columns: Columns) -> Iterator[Item]:
    origin, cells = row
    needed = max(position for part, position in columns.items() if part in _ESSENTIAL_PARTS)
    if _count_filled(cells[len(header) :]) or len(cells) <= needed:
        table.skip_row()
        raise InputError(
            f"the row has {len(cells)} cells and the header has {len(header)}; "
            "put quotes around text that holds the separator or a line break"
        )
    padded = [*cells, *[None] * (len(header) - len(cells))]
    yield from table.add(origin, columns, header, padded)


def unknown_columns(headings: Cells | None, options: ReadOptions) -> InputError:
    names = [text for cell in headings or () if _SHORT_HEADING.fullmatch(text := str(cell or "").strip())]
    found = f" (its headings are {', '.join(filter(None, names[:20]))})" if any(names) else ""
    if options.columns:
        wanted = ", ".join(options.columns.values())
        return NoHeaderError(f"no header has a speaker, a text and --columns headings {wanted}{found}")
    return UnknownFormatError(
        f"the table has no usual heading for the speaker and the text{found}; "
        "name them, like --columns conversation=Case,speaker=From,text=Body"
    )


def read_delimited(name: str, text: TextIO, head: str, options: ReadOptions) -> Iterator[Item] | None:
    """The conversations of CSV or a relative, or None if its `head` has no header that we understand."""
    lines = _first_lines(head)
    for number, line in enumerate(lines, 1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            if _is_header(_split(line, delimiter), options):
                # "Agent: We have phone, chat, or mail" is a sentence.
                is_speech = options.format is None and ends_in_speech(lines[:number], options.agents)
                return None if is_speech else _read_grid(_delimited_rows(name, text, delimiter), options)
    return None


def _first_lines(head: str) -> list[str]:
    lines = (line[:20_000] for line in head.split("\n") if line.strip(f" {_DELIMITERS}"))
    return list(islice(lines, _HEADER_SEARCH_ROWS))


def _is_header(cells: list[str], options: ReadOptions) -> bool:
    try:
        return _count_filled(cells) > 1 and find_columns(cells, options.columns) is not None
    except AmbiguousColumnsError:
        return True


def table_headings(head: str) -> list[str] | None:
    """The headings of text that is a table, though not one that we understand."""
    lines = _first_lines(head)
    for number, line in enumerate(lines[:-1]):
        for delimiter in _DELIMITERS:
            cells = _split(line, delimiter)
            are_short = all(cell.count(" ") < 4 and _SHORT_HEADING.fullmatch(cell) for cell in cells)
            if are_short and len(_split(lines[number + 1], delimiter)) == len(cells) > 1:
                return cells
    return None


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _delimited_rows(name: str, text: TextIO, delimiter: str) -> Iterator[NumberedRow | ReadProblem]:
    taken: list[str] = []
    put_back: deque[str] = deque()  # the lines that a stray quote had swallowed

    def lines_of_row() -> Iterator[str]:
        size = 0
        while line := put_back.popleft() if put_back else text.readline(MAX_RECORD_CHARACTERS + 1):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise TooLargeError(too_large("a line"))
            taken.append(line)
            if (size := size + len(line)) > MAX_RECORD_CHARACTERS:
                raise csv.Error
            yield line

    # The csv module's limit is shared by the whole process, so never lower it.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    number = 1
    width = 0
    while True:
        parser = csv.reader(lines_of_row(), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            if (cells := next(parser, None)) is None:
                return
        except csv.Error:
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            # Many TSV writers never quote, so there a quote is just a character.
            readings = (taken[0].rstrip("\n").split(delimiter), _split(taken[0], delimiter))
            cells = next((reading for reading in readings if len(reading) == width), None)
        origin = Origin(name, number)
        number += len(taken)
        taken.clear()
        if cells is None:
            yield origin.problem("a quote is not closed, or not doubled inside its cell; correct the row")
        elif _count_filled(cells) and not (len(cells) == 1 and cells[0].startswith("```")):
            width = len(cells) if len(cells) > 1 else width
            yield origin, cells


def read_workbook(source: Source, options: ReadOptions) -> Iterator[Item]:
    """Every visible sheet that is a table of messages."""
    from openpyxl import load_workbook

    with _workbook_errors():
        workbook = load_workbook(source.stream, read_only=True, data_only=True, keep_links=False)
    sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    refusals: list[InputError] = []
    with closing(workbook):
        for sheet in sheets:
            sheet.reset_dimensions()  # Some writers state a wrong size.
            try:
                yield from _read_grid(_sheet_rows(source, sheet.title, sheet.values), options)
            except (NoHeaderError, UnknownFormatError) as error:
                refusals.append(error)
    if len(refusals) == len(sheets):
        raise refusals[0] if refusals else unknown_columns(None, options)


def _sheet_rows(source: Source, title: str, rows: Iterator[Cells]) -> Iterator[NumberedRow]:
    name = f"{source.name}[{title}]"
    width = 0
    for start in range(1, _MAX_SHEET_ROWS + 1, _BATCH_ROWS):
        with _workbook_errors():
            batch = list(islice(rows, _BATCH_ROWS))
        for number, cells in enumerate(batch, start):
            # A workbook stores each text once, so a small file can stand for any amount of it.
            text_size = sum(len(cell) for cell in cells if isinstance(cell, str))
            source.count_expansion(text_size + max(width, len(cells)) if cells else 0)
            if _count_filled(cells):
                width = max(width, len(cells))  # A row stops at its last filled cell.
                values = [_CARRIAGE_RETURN.sub("", cell) if isinstance(cell, str) else cell for cell in cells]
                yield Origin(name, number), [*values, *[None] * (width - len(cells))]
        if not batch:
            return


@contextmanager
def _workbook_errors() -> Iterator[None]:
    try:
        # openpyxl warns of styles and extensions, which do not affect the values.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            yield
    except Exception as error:  # openpyxl has no error type of its own for a damaged file.
        raise InputError(f"the workbook is damaged ({type(error).__name__}); save it again") from error


def _with_text(fields: Fields) -> Fields:
    """A message that only calls a tool may leave its content out."""
    is_bare_call = "tool_calls" in fields and fields.keys().isdisjoint(CONTENT_KEYS)
    return {**fields, "content": None} if is_bare_call else fields


class JsonRowReader(JsonReader):
    """Flat JSON objects that name their conversation, as a database or a data frame exports them."""

    name = "table"

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._table = Table(options, spreadsheet=False)
        self._columns = lru_cache(maxsize=256)(lambda headings: find_columns(headings, options.columns))

    def recognises(self, fields: Fields) -> bool:
        fields = _with_text(fields)
        try:
            columns = self._columns(tuple(fields))
        except AmbiguousColumnsError:
            return True
        if not columns:
            return False
        values = list(fields.values())
        if any(isinstance(values[columns[part]], dict) for part in ("text", "speaker") if part in columns):
            return False
        is_grouped = "conversation" in columns or {"id", "reply_to"} <= columns.keys()
        if "text" in columns:
            return is_grouped or bool(self.options.columns)
        texts = (values[columns[part]] for part in ("prompt", "reply", "messages") if part in columns)
        return all(isinstance(text, str) for text in texts)

    def add(self, record: JsonRecord) -> Iterator[Item]:
        fields = _with_text(record.fields)
        columns = self._columns(tuple(fields)) or {}
        return self._table.add(record.origin, columns, list(fields), list(fields.values()))

    def end_file(self, name: str) -> Iterator[Item]:
        yield from self._table.conversations()
        self._table = Table(self.options, spreadsheet=False)


def parquet_rows(source: Source) -> Iterator[JsonValue]:
    """Each row as a JSON record would hold it, so that any JSON format can come as Parquet."""
    with needs_extra("parquet", "Reading Parquet"):
        import pyarrow.parquet  # type: ignore[import-untyped]
    with on_disk(source.stream) as copy:
        numbers = count(1)
        try:
            for batch in pyarrow.parquet.ParquetFile(copy).iter_batches(_BATCH_ROWS, use_threads=False):
                source.count_expansion(batch.nbytes)
                for row in batch.to_pylist():
                    fields = {key: _as_json(value) for key, value in row.items()}
                    yield JsonValue(fields, Origin(source.name, item=next(numbers)))
        except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
            cause = f"the Parquet file is damaged ({type(error).__name__}); fetch it again"
            raise InputError(cause) from error


def _as_json(value: object) -> object:
    """Parquet gives each object every field of its kind, and data sets store a list of objects by column."""
    if isinstance(value, list):
        return [_as_json(member) for member in value]
    if not isinstance(value, dict):
        return None if isinstance(value, bytes) else value
    lengths = {len(member) if isinstance(member, list) else 0 for member in value.values()}
    if len(lengths) == 1 and lengths != {0} and not value.keys().isdisjoint(ROLE_KEYS):
        return [_as_json(dict(zip(value, row, strict=True))) for row in zip(*value.values(), strict=True)]
    return {key: _as_json(member) for key, member in value.items() if member is not None}
