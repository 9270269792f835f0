"""Choosing the reader for a file, and for each of its JSON records, by content."""

import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from extractor.errors import InputError
from extractor.readers.accounting import Doubt, Item, Origin, UnknownFormatError, holds_speech, unread_fields
from extractor.readers.conversation import decode_record, owner_warnings, unread_owners
from extractor.readers.formats import JsonReader, JsonRecord, table_files
from extractor.readers.formats.chat import ID_KEYS, ChatReader, MessageListReader
from extractor.readers.formats.chatgpt import ChatGptReader
from extractor.readers.formats.checkpointer import SQLITE_SIGNATURE
from extractor.readers.formats.claude_code import ClaudeCodeReader
from extractor.readers.formats.codex import CodexReader
from extractor.readers.formats.columns import PARTS
from extractor.readers.formats.copilot_cli import CopilotCliReader
from extractor.readers.formats.cursor import CursorReader
from extractor.readers.formats.dialects import DIALECTS
from extractor.readers.formats.gemini_cli import GeminiCliReader
from extractor.readers.formats.intercom import IntercomReader
from extractor.readers.formats.langfuse import LangfuseReader
from extractor.readers.formats.langsmith import LangSmithReader
from extractor.readers.formats.openclaw import OpenClawReader
from extractor.readers.formats.otel import OtelReader
from extractor.readers.formats.plain_text import looks_like_transcript, read_plain_text
from extractor.readers.formats.sessions import SessionReader
from extractor.readers.formats.slack import SlackReader
from extractor.readers.formats.zendesk import ZendeskReader
from extractor.readers.json_stream import JsonStream, JsonValue
from extractor.readers.messages import is_message, message_fields
from extractor.readers.options import MAX_MESSAGES, ReadOptions, ReadProblem, added_readers, format_named
from extractor.readers.sources import Source, open_text
from extractor.readers.times import Dates
from extractor.readers.values import Fields, as_fields, pick, snake_keys
from extractor.records import Transcript

_JSON_START = re.compile(r"(?:[\s\ufeff]+|(?://|```)[^\n]*)*+(?:\{|\[\s*(?:[\[{\]\"]|$))")

# The readers are asked in this order, from the most distinctive shape to the most general.
_READERS: tuple[type[JsonReader], ...] = (
    *(ChatGptReader, ClaudeCodeReader, CodexReader, GeminiCliReader, CopilotCliReader, CursorReader),
    *(OpenClawReader, *DIALECTS, LangSmithReader, LangfuseReader, OtelReader, IntercomReader, ZendeskReader),
    *(SlackReader, ChatReader, table_files.JsonRowReader, MessageListReader),
)
_MORE_PAGES = "this is one page of a longer list; save the other pages too, and read them together"
_MAIL = re.compile(
    r"\s*(?:From \S+ .*\d{4}.*\n[\w-]+:"
    r"|(?:[\w-]+:.*\n|[ \t].*\n)*?(?i:MIME-Version|Received: from|Message-ID: <))"
)
_GIVE_UP_AFTER = 1000


class Readers:
    """The readers of one `read` call. Making them checks the options."""

    def __init__(self, options: ReadOptions) -> None:
        self._added = added_readers()
        if options.date_order not in (None, "dmy", "mdy"):
            raise InputError(f"--date-order must be dmy or mdy, not {options.date_order!r}")
        if unknown := [part for part in options.columns if part not in PARTS]:
            raise InputError(f"--columns has no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
        wanted = format_named(options.format) if options.format else None
        agents = (options.agents,) if isinstance(options.agents, str) else options.agents
        self._options = replace(options, format=wanted, agents=agents)
        self._readers = [reader(self._options) for reader in _READERS if wanted in (None, reader.name)]

    def read(self, source: Source) -> Iterator[Item]:
        """Raises `InputError` when the file as a whole cannot be read."""
        if source.head.startswith(SQLITE_SIGNATURE):
            raise UnknownFormatError("SQLite cannot be read from a pipe or an archive; give its own path")
        if source.is_workbook:
            yield from table_files.read_workbook(source, self._options)
        elif source.head.startswith(b"PAR1"):
            yield from self._read_values(source.name, table_files.parquet_rows(source))
        else:
            yield from self._read_text(source.name, *open_text(source))

    def _read_text(self, name: str, text: TextIO, head: str) -> Iterator[Item]:
        if not head.strip():
            raise UnknownFormatError("the file is empty; export it again")
        if not text.encoding.lower().startswith(("utf", "windows-1252")):
            yield Origin(name).warning(f"it was read as {text.encoding}; if that is wrong, save it as UTF-8")
        wanted = self._options.format
        for added, (_, detect) in self._added.items():
            try:
                wanted = wanted or (added if detect and detect(head) else None)
            except Exception as error:  # noqa: BLE001 - it is the user's code, and is reported
                yield Doubt(Origin(name), f"the reader {added} was passed over: {_describe(error)}")
        is_added = wanted in self._added
        yield from self._read_added(str(wanted), name, text) if is_added else self._read_own(name, text, head)

    def _read_own(self, name: str, text: TextIO, head: str) -> Iterator[Item]:
        options = self._options
        wanted = options.format
        json_items = self._read_values(name, JsonStream(name, text, self._is_record))
        if wanted == "text":
            return read_plain_text(name, text, options)
        if wanted == "langgraph":
            raise UnknownFormatError("it is not a SQLite file; leave out --format")
        if _JSON_START.match(head) or wanted not in (None, "table"):
            return json_items
        if _MAIL.match(head[:20_000]):
            raise UnknownFormatError("e-mail is not read; export a table with a row for each message")
        if table := table_files.read_delimited(name, text, head, options):
            return table
        if wanted is None and looks_like_transcript(head, options.agents):
            return read_plain_text(name, text, options)
        lines = [line for line in head.split("\n", 20)[:20] if line.strip()]
        if sum(line.startswith('{"') for line in lines) * 2 >= max(len(lines), 1):
            return json_items  # JSON Lines whose first line is broken
        if (headings := table_files.table_headings(head)) or wanted or options.columns:
            raise table_files.unknown_columns(headings, options)
        raise UnknownFormatError(
            "the format is unknown: it is not JSON, a table with a header, or lines like `Name: text`; "
            "unpack it, save it as xlsx or CSV, or see docs/formats.md"
        )

    def _read_added(self, name: str, file: str, text: TextIO) -> Iterator[Item]:
        read, _ = self._added[name]
        dates = Dates(self._options.date_order)

        def decoded(record: JsonRecord) -> Iterator[Item]:
            yield decode_record(record.fields, dates)
            yield from (Doubt(Origin(file), cause, is_urgent=True) for cause in owner_warnings(record.fields))

        try:
            for number, item in enumerate(read(text, file), 1):
                if isinstance(item, Transcript | ReadProblem):
                    yield item
                else:
                    yield from JsonRecord(item, Origin(file, item=number), dates).read_by(decoded)
        except InputError:
            raise
        except Exception as error:
            cause = f"the reader {name} stopped, and the rest was not read: {_describe(error)}"
            raise InputError(cause) from error

    def _read_values(self, name: str, values: Iterable[JsonValue | ReadProblem]) -> Iterator[Item]:
        used: list[JsonReader] = []
        endings = (item for reader in used for item in reader.end_file(name))
        try:
            yield from self._read_records(values, used)
        except InputError:
            yield from endings  # What a reader holds of this file must not run into the next one.
            raise
        yield from endings

    def _read_records(
        self, values: Iterable[JsonValue | ReadProblem], used: list[JsonReader]
    ) -> Iterator[Item]:
        dates = Dates(self._options.date_order)
        # Until it is known whether the file has a format at all, little is kept of a record in none.
        unknown: list[tuple[Origin, str, bool]] = []
        keys: list[str] = []
        for found in values:
            if isinstance(found, ReadProblem):
                yield found
                continue
            fields = _as_record(found.value)
            matches = list(self._matches(fields, used))
            for reader, held in matches:
                if reader not in used:
                    used.append(reader)
                yield from JsonRecord(held, found.origin, dates, found.array).read_by(reader.add)
                if reader.held > MAX_MESSAGES:
                    yield found.origin.warning("the rest of the file was not read")
                    return
            if not (matches or found.is_wrapper):
                kind = fields["type"][:100] if isinstance(fields.get("type"), str) else ""
                unknown.append((found.origin, kind, holds_speech(fields)))
                keys = keys or [key for key in fields if key.isidentifier() and len(key) < 40][:12]
            elif _has_more_pages(fields):
                yield found.origin.warning(_MORE_PAGES)
            if found.is_wrapper and any(isinstance(reader, ChatReader) for reader in used):
                # The wrapper's own fields come too late for the conversations that were streamed out of it.
                causes = unread_owners(fields, "put it in each conversation, as {part}")
                yield from map(found.origin.warning, [*causes, *unread_fields({} if matches else fields, ())])
            if used:
                yield from (item for unread in unknown for item in used[0].report_unknown(*unread))
                unknown = []
            if len(unknown) >= _GIVE_UP_AFTER:
                break
        if unknown:
            listed = f" (its first record has the fields {', '.join(keys)})" if keys else ""
            if wanted := self._options.format:
                raise UnknownFormatError(f"it is JSON, but not in the format {wanted}{listed}; drop --format")
            remedy = "see docs/formats.md, or name its fields with --columns"
            raise UnknownFormatError(f"it is JSON in no known format{listed}; {remedy}")

    def finish(self) -> Iterator[Item]:
        return (item for reader in self._readers for item in reader.finish())

    def _matches(self, fields: Fields, used: list[JsonReader]) -> Iterator[tuple[JsonReader, Fields]]:
        """The record with its reader, or else each record inside it, as in `{"a": [...], "b": [...]}`."""
        is_in_log = bool(fields and used) and isinstance(used[0], SessionReader)
        if reader := used[0] if is_in_log else self.reader_of(fields, used):
            yield reader, fields
            return
        held = {key: record for key, value in fields.items() if self._is_record(record := _as_record(value))}
        # What stands beside the messages, such as a scope or a user, still applies to them.
        beside = snake_keys({key: value for key, value in fields.items() if key not in held})
        for key, record in held.items():
            if isinstance(reader := self.reader_of(record, used), ChatReader):
                own_id = {**dict.fromkeys(ID_KEYS), "uuid": key} if len(held) > 1 else {}
                yield reader, {**beside, **own_id, **record}
            elif reader:
                yield reader, record

    def reader_of(self, fields: Fields, used: Sequence[JsonReader] = ()) -> JsonReader | None:
        """The reader that recognises a record. Those that its file has `used` so far are asked first."""
        readers = (*used, *self._readers)
        if "messages" in fields:  # It is a conversation even if it also has the fields of a span.
            readers = (*(reader for reader in self._readers if reader.takes_messages), *readers)
        try:
            return next((reader for reader in readers if fields and reader.recognises(fields)), None)
        except (RecursionError, ValueError):
            return None  # Nested past the limit; it is reported as a record that no reader knows.

    def _is_record(self, value: object) -> bool:
        fields = as_fields(value)
        is_step = {"action", "observation"} <= fields.keys()  # SWE-agent's steps repeat the run's messages.
        return not is_step and not isinstance(self.reader_of(fields), MessageListReader | None)


def _as_record(value: object) -> Fields:
    if not isinstance(value, list):
        return as_fields(value)
    if is_message(value):  # a (role, text) pair
        return message_fields(value)
    return {"messages": value} if value and is_message(value[0]) else {}


def _describe(error: Exception) -> str:
    """The error's own words are left out, because they may quote the transcript."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"it raised {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"


def _has_more_pages(response: Fields) -> bool:
    if (stated := pick(response, "has_more", "meta.has_more")) is not None:
        return stated is True
    if "end_of_stream" in response:
        return response["end_of_stream"] is False
    page, pages = pick(response, "meta.page"), pick(response, "meta.totalPages")
    if isinstance(page, int) and isinstance(pages, int):
        return page < pages
    return bool(pick(response, "next_page", "pages.next", "cursors.next", "meta.cursor", "links.next"))
