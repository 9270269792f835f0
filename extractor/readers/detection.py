"""Choosing the reader for one file by its content."""

import re
from collections.abc import Iterator

from extractor.readers.added import choose_added_reader, read_added
from extractor.readers.encoding import Text, open_text
from extractor.readers.formats.checkpointer import SQLITE_SIGNATURE
from extractor.readers.formats.delimited import find_delimiter, read_delimited, table_headings
from extractor.readers.formats.grid import unknown_columns
from extractor.readers.formats.plain_text import looks_like_transcript, read_plain_text
from extractor.readers.formats.workbook import read_workbook
from extractor.readers.json_records import JSON_FORMATS, JsonRecords
from extractor.readers.options import ReadOptions
from extractor.readers.problems import Item, Origin, UnknownFormatError
from extractor.readers.sources import Source

_JSON_START = re.compile(r"(?:[\s\ufeff]+|(?://|```)[^\n]*)*+(?:\{|\[\s*(?:[\[{\]\"]|$))")


def read_source(source: Source, options: ReadOptions, json_records: JsonRecords) -> Iterator[Item]:
    """Raises `InputError` when the file as a whole cannot be read."""
    if source.is_workbook:
        yield from read_workbook(source, options)
        return
    if source.head.startswith(SQLITE_SIGNATURE):
        raise UnknownFormatError("a SQLite file cannot be read from a pipe or an archive; give its own path")
    text = open_text(source)
    if not text.head.strip():
        raise UnknownFormatError("the file is empty; export it again")
    added, problems = choose_added_reader(source.name, text.head, options)
    yield from problems
    if added:
        items = read_added(added, source.name, text.stream, options)
    else:
        items = _read_text(source.name, text, options, json_records)
    if text.guessed_encoding:
        yield Origin(source.name).warning(
            f"it was read as {text.guessed_encoding}; if its letters are wrong, save it as UTF-8"
        )
    yield from items


def _read_text(name: str, text: Text, options: ReadOptions, json_records: JsonRecords) -> Iterator[Item]:
    wanted = options.format
    head = text.head
    if wanted == "text":
        return read_plain_text(name, text.stream, options)
    if wanted == "langgraph":
        raise UnknownFormatError("it is not a SQLite file; leave out --format")
    if _JSON_START.match(head) or (wanted in JSON_FORMATS and wanted != "table"):
        return json_records.read_file(name, text.stream)
    if delimiter := find_delimiter(head, options):
        return read_delimited(name, text.stream, delimiter, options)
    if wanted is None and looks_like_transcript(head, options.agents):
        return read_plain_text(name, text.stream, options)
    lines = [line for line in head.split("\n", 20)[:20] if line.strip()]
    is_mostly_json = sum(line.startswith('{"') for line in lines) * 2 >= max(len(lines), 1)
    if is_mostly_json:  # JSON Lines whose first line is broken
        return json_records.read_file(name, text.stream)
    if (headings := table_headings(head)) or wanted or options.columns:
        raise unknown_columns(headings, options)
    raise UnknownFormatError(
        "the format is unknown: it is not JSON, a table with a header, or lines like `Name: text`; "
        "see docs/formats.md, or name it with --format"
    )
