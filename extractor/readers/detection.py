"""Choosing the reader for a file, and for each of its JSON records, by content."""

import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from extractor.errors import InputError
from extractor.readers.accounting import (
    Doubt,
    Item,
    Origin,
    UnknownFormatError,
    holds_speech,
    reported,
    unknown_kind,
)
from extractor.readers.conversation import USER_FIELDS, decode_record, owner_warnings, unread_owners
from extractor.readers.formats import JsonReader, JsonRecord
from extractor.readers.formats.chat import ChatReader, MessageListReader
from extractor.readers.formats.chatgpt import ChatGptReader
from extractor.readers.formats.checkpointer import SQLITE_SIGNATURE
from extractor.readers.formats.claude_ai import ClaudeAiReader
from extractor.readers.formats.claude_code import ClaudeCodeReader
from extractor.readers.formats.codex import CodexReader
from extractor.readers.formats.copilot_cli import CopilotCliReader
from extractor.readers.formats.cursor import CursorReader
from extractor.readers.formats.dialects import AdkReader, AtifReader, OpenCodeReader, VapiReader
from extractor.readers.formats.gemini_cli import GeminiCliReader
from extractor.readers.formats.intercom import IntercomReader
from extractor.readers.formats.langfuse import LangfuseReader
from extractor.readers.formats.langsmith import LangSmithReader
from extractor.readers.formats.openclaw import OpenClawReader
from extractor.readers.formats.otel import OtelReader
from extractor.readers.formats.plain_text import looks_like_transcript, read_plain_text
from extractor.readers.formats.sessions import SessionReader
from extractor.readers.formats.slack import SlackReader
from extractor.readers.formats.table_files import (
    JsonRowReader,
    find_delimiter,
    parquet_rows,
    read_delimited,
    read_workbook,
    table_headings,
    unknown_columns,
)
from extractor.readers.formats.zendesk import ZendeskReader
from extractor.readers.json_stream import JsonStream, JsonValue
from extractor.readers.messages import is_message
from extractor.readers.options import MAX_MESSAGES, ReadOptions, ReadProblem, added_readers
from extractor.readers.sources import Source, Text, open_text
from extractor.readers.times import Dates
from extractor.readers.values import Fields, as_fields, dig, snake_case
from extractor.records import Transcript

_JSON_START = re.compile(r"(?:[\s\ufeff]+|(?://|```)[^\n]*)*+(?:\{|\[\s*(?:[\[{\]\"]|$))")

# The readers are asked in this order, from the most distinctive shape to the most general.
_READERS: tuple[type[JsonReader], ...] = (
    *(ChatGptReader, ClaudeAiReader, ClaudeCodeReader, CodexReader, GeminiCliReader, CopilotCliReader),
    *(CursorReader, OpenClawReader, OpenCodeReader),
    *(AtifReader, AdkReader, VapiReader, LangSmithReader, LangfuseReader, OtelReader),
    *(IntercomReader, ZendeskReader, SlackReader, ChatReader, JsonRowReader, MessageListReader),
)
JSON_FORMATS = frozenset(reader.name for reader in _READERS)
_NATIVE_FIELDS = ("id", "scope", "ended_at", "outcome", "metadata", *USER_FIELDS)
_MORE_PAGES = "this is one page of a longer list; save the other pages too, and read them together"
_MAIL = re.compile(
    r"\s*(?:From \S+ .*\d{4}.*\n[\w-]+:"
    r"|(?:[\w-]+:.*\n|[ \t].*\n)*?(?i:MIME-Version|Received: from|Message-ID: <))"
)
_GIVE_UP_AFTER = 1000
_UNKNOWN_RECORD = "the record is not a conversation in a known format; give it a list named messages"


@dataclass(frozen=True)
class _UnknownRecord:
    """The little that is kept of a record until it is known whether its file has a format at all."""

    origin: Origin
    keys: list[str]
    kind: str
    holds_speech: bool

    @classmethod
    def of(cls, fields: Fields, origin: Origin) -> "_UnknownRecord":
        keys = [key for key in fields if key.isidentifier() and len(key) < 40][:12]
        kind = fields.get("type")
        return cls(origin, keys, kind[:100] if isinstance(kind, str) else "", holds_speech(fields))

    def reported_beside(self, reader: JsonReader) -> Iterator[Item]:
        if not isinstance(reader, SessionReader):
            yield self.origin.problem(_UNKNOWN_RECORD)
        elif self.holds_speech and not reader.is_bookkeeping(self.kind):
            yield Doubt(self.origin, unknown_kind("log entry", self.kind))


class JsonRecords:
    """Reads the JSON files of one `read` call."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._readers = [reader(options) for reader in _READERS if options.format in (None, reader.name)]

    def read_file(self, name: str, text: TextIO) -> Iterator[Item]:
        return self.read_values(name, JsonStream(name, text, self._is_record))

    def read_values(self, name: str, values: Iterable[JsonValue | ReadProblem]) -> Iterator[Item]:
        used: list[JsonReader] = []
        try:
            yield from self._read_records(values, used)
        except InputError:
            # What a reader holds of this file must not run into the next one.
            yield from (item for reader in used for item in reader.end_file(name))
            raise
        yield from (item for reader in used for item in reader.end_file(name))

    def _read_records(
        self, values: Iterable[JsonValue | ReadProblem], used: list[JsonReader]
    ) -> Iterator[Item]:
        dates = Dates(self._options.date_order)
        unknown: list[_UnknownRecord] = []
        for found in values:
            if isinstance(found, ReadProblem):
                yield found
                continue
            fields = _as_record(found.value)
            matches = list(self._matches(fields, used))
            for reader, held in matches:
                if reader not in used:
                    used.append(reader)
                record = JsonRecord(held, found.origin, dates, found.array)
                yield from reported(found.origin, reader.add, record)
                yield from record.doubts
                if reader.held > MAX_MESSAGES:
                    yield found.origin.warning("the rest of the file was not read")
                    return
            if not (matches or found.is_wrapper):
                unknown.append(_UnknownRecord.of(fields, found.origin))
            elif _has_more_pages(fields):
                yield found.origin.warning(_MORE_PAGES)
            if found.is_wrapper and any(isinstance(reader, ChatReader) for reader in used):
                yield from _owners_beside(fields, found.origin)
            if used:
                yield from (item for unread in unknown for item in unread.reported_beside(used[0]))
                unknown = []
            if len(unknown) >= _GIVE_UP_AFTER:
                break
        if unknown:
            raise UnknownFormatError(self._describe_unknown(next((u.keys for u in unknown if u.keys), [])))

    def session_reader(self, line: Fields) -> SessionReader[Any] | None:
        """The reader of the coding agent whose log has this line."""
        reader = self._reader_of(line, [])
        return reader if isinstance(reader, SessionReader) else None

    def finish(self) -> Iterator[Item]:
        for reader in self._readers:
            yield from reader.finish()

    def _matches(self, fields: Fields, used: list[JsonReader]) -> Iterator[tuple[JsonReader, Fields]]:
        """The record with its reader, or else each record inside it, as in `{"a": [...], "b": [...]}`."""
        is_in_log = bool(fields and used) and isinstance(used[0], SessionReader)
        reader = used[0] if is_in_log else self._reader_of(fields, used)
        if reader:
            yield reader, fields
            return
        held = {key: record for key, value in fields.items() if self._is_record(record := _as_record(value))}
        # The scope and user beside the messages still apply to them.
        beside = {key: fields[key] for key in fields if key not in held and snake_case(key) in _NATIVE_FIELDS}
        for key, record in held.items():
            reader = self._reader_of(record, used)
            if isinstance(reader, ChatReader):
                own_id = {"id": None, "uuid": key} if len(held) > 1 else {}
                yield reader, {**beside, **own_id, **record}
            elif reader:
                yield reader, record

    def _reader_of(self, fields: Fields, used: list[JsonReader]) -> JsonReader | None:
        readers = (*used, *self._readers)
        if "messages" in fields:  # It is a conversation even if it also has the fields of a span.
            readers = (*(reader for reader in self._readers if reader.takes_messages), *readers)
        try:
            return next((reader for reader in readers if fields and reader.recognises(fields)), None)
        except (RecursionError, ValueError):
            return None  # Nested past the limit; it is reported as a record that no reader knows.

    def _is_record(self, value: object) -> bool:
        fields = as_fields(value)
        if {"action", "observation"} <= fields.keys():  # A step of SWE-agent repeats the run's messages.
            return False
        reader = self._reader_of(fields, [])
        return reader is not None and not isinstance(reader, MessageListReader)

    def _describe_unknown(self, keys: list[str]) -> str:
        fields = f" (its first record has the fields {', '.join(keys)})" if keys else ""
        if self._options.format:
            return f"it is JSON, but not in the format {self._options.format}{fields}; leave out --format"
        return (
            f"it is JSON in no known format{fields}; see docs/formats.md, or name its fields with --columns"
        )


def _owners_beside(wrapper: Fields, origin: Origin) -> Iterator[ReadProblem]:
    """The wrapper's own fields come too late to apply to the conversations that were streamed out of it."""
    remedy = "put it in each conversation, as {part}"
    return map(origin.warning, unread_owners(wrapper, has_user=False, has_scope=False, remedy=remedy))


def _as_record(value: object) -> Fields:
    if not isinstance(value, list):
        return as_fields(value)
    if len(value) == 2 and isinstance(value[0], str):
        return {"role": value[0], "content": value[1]} if is_message(value) else {}
    return {"messages": value} if value and is_message(value[0]) else {}


def read_source(source: Source, options: ReadOptions, json_records: JsonRecords) -> Iterator[Item]:
    """Raises `InputError` when the file as a whole cannot be read."""
    if source.is_workbook:
        yield from read_workbook(source, options)
        return
    if source.head.startswith(b"PAR1"):
        yield from json_records.read_values(source.name, parquet_rows(source))
        return
    if source.head.startswith(SQLITE_SIGNATURE):
        raise UnknownFormatError("a SQLite file cannot be read from a pipe or an archive; give its own path")
    text = open_text(source)
    if not text.head.strip():
        raise UnknownFormatError("the file is empty; export it again")
    added = options.format if options.format in added_readers() else None
    for name, (_, detect) in added_readers().items():
        try:
            if not (added or options.format) and detect and detect(text.head):
                added = name
        except Exception as error:  # noqa: BLE001 - it is the user's code, and is reported
            yield Doubt(Origin(source.name), f"the reader {name} was passed over: {_describe(error)}")
    if added:
        items = _read_added(added, source.name, text.stream, options)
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
    if _MAIL.match(head[:20_000]):
        raise UnknownFormatError(
            "it is e-mail, which is not read; export a table with a row for each message"
        )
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
        "unpack it, save it as xlsx or CSV, or see docs/formats.md"
    )


def _read_added(name: str, file: str, text: TextIO, options: ReadOptions) -> Iterator[Item]:
    dates = Dates(options.date_order)

    def decoded(item: object) -> Iterator[Item]:
        if isinstance(item, Transcript | ReadProblem):
            yield item
        elif isinstance(item, Mapping):
            yield decode_record(item, dates)
            yield from (Doubt(Origin(file), cause, is_urgent=True) for cause in owner_warnings(item))
        else:
            raise InputError(f"the reader {name} gave a {type(item).__name__}; yield a dict with messages")

    read, _ = added_readers()[name]
    try:
        for number, item in enumerate(read(text, file), 1):
            yield from reported(Origin(file, item=number), decoded, item)
    except InputError:
        raise
    except Exception as error:
        cause = f"the reader {name} stopped, and the rest was not read: {_describe(error)}"
        raise InputError(cause) from error


def _describe(error: Exception) -> str:
    """The error's own words are left out, because they may quote the transcript."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"it raised {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"


def _has_more_pages(response: Fields) -> bool:
    if (stated := response.get("has_more", dig(response, "meta", "has_more"))) is not None:
        return stated is True
    if "end_of_stream" in response:
        return response["end_of_stream"] is False
    page = dig(response, "meta", "page")
    pages = dig(response, "meta", "totalPages")
    if isinstance(page, int) and isinstance(pages, int):
        return page < pages
    links = (("next_page",), ("pages", "next"), ("cursors", "next"), ("meta", "cursor"), ("links", "next"))
    return any(dig(response, *path) for path in links)
