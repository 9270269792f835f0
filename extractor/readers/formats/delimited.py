"""CSV, TSV and their relatives."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from extractor.errors import TooLargeError
from extractor.readers.formats.columns import AmbiguousColumnsError, find_columns
from extractor.readers.formats.grid import (
    HEADER_SEARCH_ROWS,
    SHORT_HEADING,
    NumberedRow,
    count_filled,
    read_grid,
)
from extractor.readers.formats.plain_text import ends_in_speech
from extractor.readers.limits import MAX_RECORD_CHARACTERS, megabytes
from extractor.readers.options import ReadOptions, ReadProblem
from extractor.readers.problems import Item, Origin

_DELIMITERS = ",;\t|"


def find_delimiter(head: str, options: ReadOptions) -> str | None:
    """The delimiter that makes one of the first lines a header that we understand."""
    lines = _first_lines(head)
    for number, line in enumerate(lines, 1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            if _is_header(_split(line, delimiter), options):
                # "Agent: We have phone, chat, or mail" is a sentence.
                is_speech = options.format is None and ends_in_speech(lines[:number], options.agents)
                return None if is_speech else delimiter
    return None


def _first_lines(head: str) -> list[str]:
    lines = (line[:20_000] for line in head.split("\n") if line.strip(f" {_DELIMITERS}"))
    return list(islice(lines, HEADER_SEARCH_ROWS))


def _is_header(cells: list[str], options: ReadOptions) -> bool:
    try:
        return count_filled(cells) > 1 and find_columns(cells, options.columns) is not None
    except AmbiguousColumnsError:
        return True


def table_headings(head: str) -> list[str] | None:
    """The headings of text that is a table, though not one that we understand."""
    lines = _first_lines(head)
    for number, line in enumerate(lines[:-1]):
        for delimiter in _DELIMITERS:
            cells = _split(line, delimiter)
            is_header = len(cells) > 1 and all(
                cell.count(" ") < 4 and SHORT_HEADING.fullmatch(cell) for cell in cells
            )
            if is_header and len(_split(lines[number + 1], delimiter)) == len(cells):
                return cells
    return None


def read_delimited(name: str, text: TextIO, delimiter: str, options: ReadOptions) -> Iterator[Item]:
    # The csv module's limit is shared by the whole process, so never lower it.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    return read_grid(_delimited_rows(name, text, delimiter), options)


def _split(line: str, delimiter: str, *, quoted: bool = True) -> list[str]:
    if not quoted:
        return line.rstrip("\n").split(delimiter)
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


class _Lines:
    """Lines for the CSV parser, which can be put back when a stray quote has swallowed them."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._put_back: deque[str] = deque()
        self._size = 0
        self.taken: list[str] = []

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._put_back.popleft() if self._put_back else self._text.readline(MAX_RECORD_CHARACTERS + 1)
        if not line:
            raise StopIteration
        if len(line) > MAX_RECORD_CHARACTERS:
            raise TooLargeError(f"a line is over the limit of {megabytes(MAX_RECORD_CHARACTERS)}; split it")
        self.taken.append(line)
        self._size += len(line)
        if self._size > MAX_RECORD_CHARACTERS:
            raise csv.Error
        return line

    def start_row(self) -> None:
        self.taken = []
        self._size = 0

    def keep_only_first(self) -> None:
        self._put_back.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def _delimited_rows(name: str, text: TextIO, delimiter: str) -> Iterator[NumberedRow | ReadProblem]:
    lines = _Lines(text)
    parser = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    width = 0
    while True:
        lines.start_row()
        cells: list[str] | None
        try:
            if (cells := next(parser, None)) is None:
                return
        except csv.Error:
            lines.keep_only_first()
            # Many TSV writers never quote, so there a quote is just a character.
            readings = (_split(lines.taken[0], delimiter, quoted=quoted) for quoted in (False, True))
            cells = next((reading for reading in readings if len(reading) == width), None)
        origin = Origin(name, number)
        number += len(lines.taken)
        if cells is None:
            yield origin.problem("a quote is not closed, or not doubled inside its cell; correct the row")
        elif count_filled(cells) and not (len(cells) == 1 and cells[0].startswith("```")):
            width = len(cells) if len(cells) > 1 else width
            yield origin, cells
