"""Handing each JSON record to the reader that knows its shape."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from extractor.errors import InputError
from extractor.readers.accounting import holds_speech, unknown_kind
from extractor.readers.envelopes import is_message
from extractor.readers.formats.base import JsonReader, JsonRecord
from extractor.readers.formats.chat import ChatReader, MessageListReader
from extractor.readers.formats.chatgpt import ChatGptReader
from extractor.readers.formats.claude_ai import ClaudeAiReader
from extractor.readers.formats.claude_code import ClaudeCodeReader
from extractor.readers.formats.codex import CodexReader
from extractor.readers.formats.copilot_cli import CopilotCliReader
from extractor.readers.formats.dialects import AdkReader, AtifReader, VapiReader
from extractor.readers.formats.gemini_cli import GeminiCliReader
from extractor.readers.formats.intercom import IntercomReader
from extractor.readers.formats.json_rows import JsonRowReader
from extractor.readers.formats.langfuse import LangfuseReader
from extractor.readers.formats.langsmith import LangSmithReader
from extractor.readers.formats.otel import OtelReader
from extractor.readers.formats.sessions import SessionReader
from extractor.readers.formats.slack import SlackReader
from extractor.readers.formats.zendesk import ZendeskReader
from extractor.readers.json_stream import JsonStream
from extractor.readers.options import ReadOptions, ReadProblem
from extractor.readers.owners import USER_FIELDS, unread_owners
from extractor.readers.paging import MORE_PAGES, has_more_pages
from extractor.readers.problems import Doubt, Item, Origin, UnknownFormatError, reported
from extractor.readers.times import Dates
from extractor.readers.values import Fields, as_fields, snake_case

# The readers are asked in this order, from the most distinctive shape to the most general.
_READERS: tuple[type[JsonReader], ...] = (
    *(ChatGptReader, ClaudeAiReader, ClaudeCodeReader, CodexReader, GeminiCliReader, CopilotCliReader),
    *(AtifReader, AdkReader, VapiReader, LangSmithReader, LangfuseReader, OtelReader),
    *(IntercomReader, ZendeskReader, SlackReader, ChatReader, JsonRowReader, MessageListReader),
)
JSON_FORMATS = frozenset(reader.name for reader in _READERS)
_NATIVE_FIELDS = ("id", "scope", "ended_at", "outcome", "metadata", *USER_FIELDS)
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
        used: list[JsonReader] = []
        try:
            yield from self._read_records(name, text, used)
        except InputError:
            # What a reader holds of this file must not run into the next one.
            yield from (item for reader in used for item in reader.end_file(name))
            raise
        yield from (item for reader in used for item in reader.end_file(name))

    def _read_records(self, name: str, text: TextIO, used: list[JsonReader]) -> Iterator[Item]:
        dates = Dates(self._options.date_order)
        unknown: list[_UnknownRecord] = []
        for found in JsonStream(name, text, self._is_record):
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
            if not (matches or found.is_wrapper):
                unknown.append(_UnknownRecord.of(fields, found.origin))
            elif has_more_pages(fields):
                yield found.origin.warning(MORE_PAGES)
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

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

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
