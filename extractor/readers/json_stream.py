"""The records of a JSON file, one at a time: JSON Lines, joined values, an array, or arrays in a wrapper.

The standard decoder does the parsing. Event parsers such as ijson give no line numbers and cannot go on
after an error, and both are needed to report one broken record and read the rest.
"""

import json
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TextIO

from extractor.errors import InputError
from extractor.readers.accounting import TOO_DEEP, Origin
from extractor.readers.messages import is_message
from extractor.readers.options import MAX_MESSAGES, MAX_RECORD_CHARACTERS, TOO_MANY, ReadProblem, too_large

_CHUNK = 256 * 2**10
_LOOKAHEAD = 4096
_DECODER = json.JSONDecoder(strict=False)
# Joined files hold byte-order marks, half-written ones NULs, and copied ones comments and code fences.
_BLANK = re.compile(r"(?:[\s\ufeff\x00\x1a]+|(?://|```)[^\n]*)*+")
_STRUCTURE = re.compile(r'\\.|["{}\[\]\n]')
_NEXT_ITEM = re.compile(r"\s*(?:,\s*[{\[]|\])")
_LINE_START = re.compile(r"([ \t]*)(\S)")

_WHOLE_OBJECT_CHARACTERS = 4 * 2**20
_WRAPPER_DEPTH = 3
# One OTLP resource may hold all the spans of a file.
_WRAPPERS_OF_WRAPPERS = frozenset({"resourceSpans", "scopeSpans", "batches", "instrumentationLibrarySpans"})
_USUAL_WRAPPERS = frozenset({"conversations", "data", "runs", "spans", "traces", "tickets", "results"})
# A ticket's comments and a conversation's turns do not say whose they are, so they stay with their record.
_NEVER_WRAPPERS = frozenset({"comments", "conversation"})
_FIRST_ITEM = re.compile(r"\[\s*(?=[{\[])")
_CUT_SHORT = "the JSON stops before its end; export it again"


class BrokenJsonError(InputError):
    """One value cannot be parsed. The caller may skip it and go on."""


class CutShortError(BrokenJsonError):
    """The text ends inside a value."""


class OversizedJsonError(BrokenJsonError):
    """One value is larger than a record may be."""


class JsonCursor:
    """A position in JSON text, of which only a window is in memory."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._buffer = ""
        self._position = 0
        self._is_exhausted = False
        self.line = 1
        self.indent: int | None = 0
        """How far the next value is indented, or None when it does not start a line."""

    def ahead(self, size: int = _LOOKAHEAD) -> str:
        self._fill(size)
        return self._buffer[self._position : self._position + size]

    def advance(self, size: int) -> None:
        end = self._position + size
        self.line += self._buffer.count("\n", self._position, end)
        self._position = end
        self.indent = None if size else self.indent

    def next_character(self) -> str:
        """Skip what is blank and return the next character, or "" at the end."""
        while True:
            self._fill(_LOOKAHEAD)
            found = _BLANK.match(self._buffer, self._position)
            if not found or not (blank := found[0]):
                return self._buffer[self._position : self._position + 1]
            _, newline, last = blank.rpartition("\n")
            before = 0 if newline else self.indent
            self.advance(len(blank))
            self.indent = None if before is None else before + len(last)

    def members(self, brackets: str) -> Iterator[str]:
        """Stop at each member between these brackets, with its first character, or "" if the text ends."""
        self.advance(len(brackets[:1]))
        while (character := self.next_character()) != brackets[1:]:
            if character == ",":
                self.advance(1)
            else:
                yield character
        self.advance(len(brackets[1:]))

    def peek(self, *, offset: int = 0, limit: int = MAX_RECORD_CHARACTERS) -> tuple[Any, int]:
        """The value `offset` characters ahead and the distance to its end, without moving."""
        wanted = 16 * _LOOKAHEAD
        while True:
            self._fill(wanted)
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position + offset)
                return value, end - self._position
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                if self._is_exhausted or not (is_open or error.pos >= len(self._buffer) - 16):
                    raise self._describe(error, is_open) from None
            except RecursionError:
                raise BrokenJsonError(TOO_DEEP) from None
            except ValueError:
                raise BrokenJsonError("it holds a number with thousands of digits; quote it") from None
            if (available := len(self._buffer) - self._position) > limit:
                raise OversizedJsonError(too_large("the record"))
            wanted = min(available * 4, limit + 1)

    def take(self) -> Any:
        value, size = self.peek()
        self.advance(size)
        return value

    def skip_lines(self, indent: int) -> bool:
        """Move to the next line that can start a record. False when there is none."""
        boundary = re.compile(rf"\n(?=[ \t]{{0,{indent}}}[^\s}}\]])")
        if found := self._search(boundary):
            self.advance(found.start() - self._position)
        return found is not None

    def skip_item(self) -> bool:
        """Move past a broken array item, by its brackets or else by indentation. False at the end."""
        indent = self.indent
        depth = 0
        in_string = False
        while found := self._search(_STRUCTURE):
            self.advance(found.end() - self._position)
            token = found[0]
            if token == "\n":
                in_string = False
                start = _LINE_START.match(self.ahead(256))
                if start and start[2] == "{" and len(start[1]) == indent:
                    self.indent = 0
                    return True
            elif token == '"':
                in_string = not in_string
            elif not in_string and token in ("{", "[", "}", "]"):
                depth += 1 if token in "{[" else -1
                if depth <= 0 and _NEXT_ITEM.match(self.ahead(256)):
                    return True
        return False

    def _search(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        while not (found := pattern.search(self._buffer, self._position)):
            available = len(self._buffer) - self._position
            if self._is_exhausted:
                self.advance(available)
                break
            self.advance(max(0, available - _LOOKAHEAD))
            self._fill(_CHUNK)
        return found

    def _fill(self, size: int) -> None:
        missing = size - (len(self._buffer) - self._position)
        if missing > 0 and not self._is_exhausted:
            wanted = max(missing, _CHUNK)
            more = self._text.read(wanted)
            self._is_exhausted = len(more) < wanted
            self._buffer = self._buffer[self._position :] + more
            self._position = 0

    def _describe(self, error: json.JSONDecodeError, is_open: bool) -> BrokenJsonError:
        rest = self._buffer[error.pos : error.pos + 17]
        if is_open or (len(rest) <= 16 and "}" not in rest and self.ahead(1) in '{["'):
            return CutShortError(_CUT_SHORT)
        line = self.line + self._buffer.count("\n", self._position, error.pos)
        what = error.msg.removesuffix(" at")
        before = self._buffer[max(0, error.pos - 200) : error.pos].rstrip()
        if what.startswith("Expecting") and before.endswith(",") and rest.startswith(("}", "]", ",")):
            what = "a comma too many"
        return BrokenJsonError(f"not valid JSON ({what.lower()}, line {line}); correct or remove it")


class JsonValue(NamedTuple):
    """A value from the file, with where it was."""

    value: Any
    origin: Origin
    array: int = 0
    """Which of the file's arrays held it; 0 for none."""
    is_wrapper: bool = False
    """True for what is left of an object whose records were yielded before it."""


class JsonStream:
    """Iterates over one file's records. `is_record` tells a record from an object that wraps records."""

    def __init__(self, name: str, text: TextIO, is_record: Callable[[Any], bool]) -> None:
        self._name = name
        self._cursor = JsonCursor(text)
        self._is_record = is_record
        self._arrays = 0
        self._held_characters = 0
        self._has_lost_place = False
        """Set once an array has run into the file's end, so that its wrappers do not report that again."""

    def __iter__(self) -> Iterator[JsonValue | ReadProblem]:
        cursor = self._cursor
        for number, opener in enumerate(cursor.members("")):
            origin = Origin(self._name, cursor.line)
            indent = cursor.indent or 0
            try:
                if opener == "{":
                    yield from self._object(origin)
                elif opener == "[":
                    if number or self._is_one_value_a_line():
                        # Checked whole, a broken array costs only its line. A large one goes item by item.
                        with suppress(OversizedJsonError):
                            cursor.peek(limit=_WHOLE_OBJECT_CHARACTERS)
                    yield from self._array()
                else:
                    yield JsonValue(cursor.take(), origin)
            except BrokenJsonError as error:
                is_last = not cursor.skip_lines(indent) and cursor.line == origin.line
                if isinstance(error, CutShortError) and number and is_last:
                    yield origin.warning("the last line is unfinished, as in a log still being written")
                elif not self._has_lost_place:
                    yield origin.problem(str(error))

    def _is_one_value_a_line(self) -> bool:
        """Whether the file looks like JSON Lines here: this line ends a value, and the next starts one."""
        line, _, rest = self._cursor.ahead(2**18).partition("\n")
        line = line.rstrip()
        goes_on = len(line) == 1 or (line[0] == "[" and line[-1] in ",[")
        return rest.lstrip("\n")[:1] in ("{", "[") and not goes_on

    def _object(self, origin: Origin) -> Iterator[JsonValue | ReadProblem]:
        try:
            value, size = self._cursor.peek(limit=_WHOLE_OBJECT_CHARACTERS)
        except OversizedJsonError:
            pass  # Walked below, in case it wraps many records.
        except BrokenJsonError:
            start = self._cursor.ahead(2**18)
            if self._is_one_value_a_line() or not any(f'"{key}"' in start for key in _USUAL_WRAPPERS):
                raise
        else:
            if not self._wraps_records(value, _WRAPPER_DEPTH) or self._is_record(value):
                self._cursor.advance(size)
                yield JsonValue(value, origin)
                return
        arrays_before = self._arrays
        self._held_characters = 0
        rest = yield from self._members(_WRAPPER_DEPTH)
        yield JsonValue(rest, origin, is_wrapper=self._arrays > arrays_before)

    def _wraps_records(self, value: Any, depth: int) -> bool:
        if isinstance(value, list):
            return bool(value) and isinstance(value[0], dict) and self._is_record(value[0])
        members = value.values() if depth and isinstance(value, dict) else ()
        return any(self._wraps_records(member, depth - 1) for member in members)

    def _members(self, depth: int) -> Generator[JsonValue | ReadProblem, None, dict[str, Any]]:
        """Yield the records in this object's arrays, and return its other members."""
        cursor = self._cursor
        rest: dict[str, Any] = {}
        for character in cursor.members("{}"):
            key = cursor.take() if character == '"' else None
            if key is None or cursor.next_character() != ":":
                if not cursor.next_character():
                    raise CutShortError(_CUT_SHORT)
                raise BrokenJsonError(f"not valid JSON (line {cursor.line}); correct or remove it")
            cursor.advance(1)
            opener = cursor.next_character()
            found = key not in _WRAPPERS_OF_WRAPPERS and _FIRST_ITEM.match(cursor.ahead())
            try:
                item = cursor.peek(offset=found.end())[0] if found else None
                holds_records = key not in _NEVER_WRAPPERS and self._is_record(item)
            except BrokenJsonError:
                item, holds_records = None, key in _USUAL_WRAPPERS  # Reading the array reports the item.
            if holds_records or (opener == "[" and key in _WRAPPERS_OF_WRAPPERS):
                yield from self._array(holds_wrappers=not holds_records)
            elif opener == "{" and depth > 1:
                rest[key] = yield from self._members(depth - 1)
            elif is_message(item):  # Counted as they are read, so that refusing a huge list costs little.
                rest[key] = [self._held(1) for _ in islice(cursor.members("[]"), MAX_MESSAGES + 1)]
                if len(rest[key]) > MAX_MESSAGES:
                    raise BrokenJsonError(TOO_MANY)
            else:
                rest[key] = self._held(len(key))
        return rest

    def _held(self, overhead: int) -> Any:
        value, size = self._cursor.peek()
        self._held_characters += size + overhead
        if self._held_characters > MAX_RECORD_CHARACTERS:
            raise OversizedJsonError(too_large("the record"))
        self._cursor.advance(size)
        return value

    def _array(self, *, holds_wrappers: bool = False) -> Iterator[JsonValue | ReadProblem]:
        cursor = self._cursor
        self._arrays += 1
        array = self._arrays
        for item, character in enumerate(cursor.members("[]"), 1):
            origin = Origin(self._name, cursor.line, item)
            try:
                if holds_wrappers and character == "{":
                    yield from self._object(origin)
                else:
                    yield JsonValue(cursor.take(), origin, array)
            except BrokenJsonError as error:
                self._has_lost_place = not cursor.skip_item()
                yield origin.problem(f"{error}{' (nothing after it was read)' * self._has_lost_place}")
                if self._has_lost_place:
                    return
