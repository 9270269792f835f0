"""A window that slides over JSON text and knows its line.

The standard decoder does the parsing. Event parsers such as ijson give no line numbers and cannot go on
after an error, and both are needed to report one broken record and read the rest.
"""

import json
import re
from typing import Any, TextIO

from extractor.errors import InputError
from extractor.readers.limits import MAX_RECORD_CHARACTERS, megabytes
from extractor.readers.problems import TOO_DEEP

_CHUNK = 256 * 2**10
_LOOKAHEAD = 4096
_DECODER = json.JSONDecoder(strict=False)
# Joined files hold byte-order marks, half-written ones NULs, and copied ones comments and code fences.
_BLANK = re.compile(r"(?:[\s\ufeff\x00\x1a]+|(?://|```)[^\n]*)*+")
_STRUCTURE = re.compile(r'\\.|["{}\[\]\n]')
_NEXT_ITEM = re.compile(r"\s*(?:,\s*[{\[]|\])")
_LINE_START = re.compile(r"([ \t]*)(\S)")


class BrokenJsonError(InputError):
    """One value cannot be parsed. The caller may skip it and go on."""

    def __init__(self, cause: str, *, is_cut_short: bool = False) -> None:
        super().__init__(cause)
        self.is_cut_short = is_cut_short


class OversizedJsonError(BrokenJsonError):
    """One value is larger than a record may be."""

    def __init__(self) -> None:
        super().__init__(f"the record is over the limit of {megabytes(MAX_RECORD_CHARACTERS)}; split it")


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
        self.indent = None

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

    def peek(self, *, offset: int = 0, limit: int = MAX_RECORD_CHARACTERS) -> tuple[Any, int]:
        """The value `offset` characters ahead and the distance to its end, without moving."""
        wanted = 16 * _LOOKAHEAD
        while True:
            self._fill(wanted)
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position + offset)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                if self._is_exhausted or not (is_open or error.pos >= len(self._buffer) - 16):
                    raise self._describe(error, is_open) from None
            except RecursionError:
                raise BrokenJsonError(TOO_DEEP) from None
            except ValueError:
                raise BrokenJsonError("it holds a number with thousands of digits; quote it") from None
            else:
                return value, end - self._position
            available = len(self._buffer) - self._position
            if available > limit:
                raise OversizedJsonError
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
            elif not in_string and token in "{[":
                depth += 1
            elif not in_string and token in "}]":
                depth -= 1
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
            return BrokenJsonError("the JSON stops before its end; export it again", is_cut_short=True)
        line = self.line + self._buffer.count("\n", self._position, error.pos)
        what = error.msg.removesuffix(" at")
        what = "a comma too many" if what.startswith("Expecting") and self._follows_comma(error.pos) else what
        return BrokenJsonError(
            f"not valid JSON ({what[0].lower()}{what[1:]}, line {line}); correct or remove it"
        )

    def _follows_comma(self, position: int) -> bool:
        before = self._buffer[max(0, position - 200) : position].rstrip()
        return before.endswith(",") and self._buffer[position : position + 1] in ("}", "]", ",")
