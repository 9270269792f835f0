"""One pass over the inputs: every file is read, skipped with a notice, or reported."""

import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

from extractor.errors import InputError, SetupError
from extractor.readers.accounting import Doubt, Found, Item, Ledger, Origin, UnknownFormatError, reported
from extractor.readers.detection import JsonRecords, read_source
from extractor.readers.formats import JsonRecord
from extractor.readers.formats.checkpointer import (
    SQLITE_SIGNATURE,
    is_postgres_url,
    read_postgres,
    read_sqlite,
    require_postgres,
)
from extractor.readers.formats.columns import PARTS
from extractor.readers.formats.sessions import SessionReader
from extractor.readers.options import (
    MAX_RECORD_CHARACTERS,
    ReadOptions,
    ReadProblem,
    added_readers,
    format_named,
)
from extractor.readers.sources import Unpacker, describe_damage, files_in
from extractor.readers.times import Dates
from extractor.readers.values import as_fields, unwrap_json
from extractor.records import Message, Transcript

_MAX_UNKNOWN_LINES = 50

STANDARD_INPUT = "-"

# A pipe or a server states no size; this gives it a share of the progress.
_NOMINAL_BYTES = 2**20
_PROGRESS_STEPS = 10_000
_MAX_EXAMPLES = 5


def _require(name: str) -> None:
    if is_postgres_url(name):
        return require_postgres()
    scheme, is_url, _ = name.partition("://")
    if is_url:  # The rest of a URL may hold a password.
        raise InputError(f"{scheme}:// cannot be read; give a file's path or a postgresql:// URL")
    try:
        if name != STANDARD_INPUT:
            os.stat(name)  # noqa: PTH116 - `Path("")` would mean the current folder
    except (FileNotFoundError, ValueError):
        raise InputError(f"{name}: no such file or folder") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from error


def _checked(options: ReadOptions) -> ReadOptions:
    added_readers()  # A plug-in that cannot be imported raises now, before any reading.
    if options.date_order not in (None, "dmy", "mdy"):
        raise InputError(f"--date-order must be dmy or mdy, not {options.date_order!r}")
    if unknown := [part for part in options.columns if part not in PARTS]:
        raise InputError(f"--columns has no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    return replace(
        options,
        format=format_named(options.format) if options.format else None,
        agents=(options.agents,) if isinstance(options.agents, str) else options.agents,
    )


class Run:
    """One `read` call: its inputs, its readers, and how far it has come. Making it checks the arguments."""

    def __init__(
        self, paths: Iterable[str], options: ReadOptions, on_progress: Callable[[float], None] | None = None
    ) -> None:
        self._inputs = list(dict.fromkeys(paths))
        for name in self._inputs:
            _require(name)
        self._options = _checked(options)
        self._on_progress = on_progress
        self._json_records = JsonRecords(self._options)
        self._total_bytes = 0
        self._finished_bytes = 0
        self._reported_fraction = 0.0
        self._is_understood = False
        """Whether any file under the current input was in a known format."""
        self._skipped: list[str] = []

    def read(self) -> Iterator[Transcript | ReadProblem]:
        ledger = Ledger()
        is_silent = True
        for item in self._read_all():
            is_silent &= isinstance(item, Doubt)
            if isinstance(item, Doubt):
                yield from ledger.note(item)
            elif isinstance(item, Found):
                yield from ledger.inspect(item)
                yield _with_composed_accents(item.transcript)
            else:
                yield item
        yield from ledger.warnings()
        if is_silent and (inputs := self._inputs):
            place = "the input" if len(inputs) > 1 or is_postgres_url(inputs[0]) else inputs[0]
            yield ReadProblem(place, "it holds no conversations", is_warning=True)

    def _read_all(self) -> Iterator[Item]:
        listings = {
            name: list(files_in(name)) if _is_local(name) and Path(name).is_dir() else [name]
            for name in self._inputs
        }
        self._total_bytes = sum(_size(one) for one in chain(*listings.values()) if isinstance(one, str))
        for name, listing in listings.items():
            self._is_understood = False
            self._skipped = []
            for entry in listing:
                yield from self._read_input(entry, entry != name) if isinstance(entry, str) else [entry]
            if skipped := self._skipped:
                names = ", ".join([*skipped[:_MAX_EXAMPLES], *["…"] * (len(skipped) > _MAX_EXAMPLES)])
                cause = f"skipped {len(skipped)} of its files as not in a known format ({names})"
                yield ReadProblem(name, f"{cause}; read one by itself to see why", self._is_understood)
        yield from self._json_records.finish()
        self._report(1.0)

    def _read_input(self, name: str, is_found: bool) -> Iterator[Item]:
        """`is_found` is true for a file that was found in a folder, and not asked for by name."""
        size = _size(name)
        has_size = _is_local(name) and Path(name).is_file()
        consumed = 0

        def at_fraction(fraction: float) -> None:
            self._report((self._finished_bytes + size * min(fraction, 1)) / (self._total_bytes or 1))

        def on_read(count: int) -> None:
            nonlocal consumed
            consumed += count
            if has_size:
                at_fraction(consumed / (size or 1))

        try:
            if is_postgres_url(name):
                yield from read_postgres(name, at_fraction)
            elif name == STANDARD_INPUT:
                yield from self._read_stream("standard input", sys.stdin.buffer, on_read, is_found)
            else:
                with Path(name).open("rb") as stream:
                    if has_size and stream.peek().startswith(SQLITE_SIGNATURE):
                        yield from self._accounted(name, read_sqlite(Path(name), at_fraction), is_found)
                    else:
                        yield from self._read_stream(name, stream, on_read, is_found)
        except OSError as error:
            yield ReadProblem(name, describe_damage(error))
        at_fraction(1)
        self._finished_bytes += size

    def _read_stream(
        self, name: str, stream: IO[bytes], on_read: Callable[[int], None], is_found: bool
    ) -> Iterator[Item]:
        with closing(Unpacker(on_read).sources(name, stream)) as sources:
            for source in sources:
                if isinstance(source, ReadProblem):
                    yield source
                else:
                    items = read_source(source, self._options, self._json_records)
                    yield from self._accounted(source.name, items, is_found or source.is_member)

    def _accounted(self, name: str, items: Iterator[Item], is_found: bool) -> Iterator[Item]:
        """An unknown file is a failure when it was asked for by name, and is skipped when only found."""
        try:
            yield from items
        except (InputError, SetupError) as error:
            if isinstance(error, UnknownFormatError) and is_found:
                self._skipped.append(Path(name).name)
                return
            if isinstance(error, SetupError) and not is_found:
                raise
            yield ReadProblem(name, str(error))
        self._is_understood = True

    def _report(self, fraction: float) -> None:
        step = min(int(fraction * _PROGRESS_STEPS) / _PROGRESS_STEPS, 1.0)
        if self._on_progress and step > self._reported_fraction:
            self._reported_fraction = step
            self._on_progress(step)


def _is_local(name: str) -> bool:
    return name != STANDARD_INPUT and not is_postgres_url(name)


def _size(name: str) -> int:
    return Path(name).stat().st_size if _is_local(name) and Path(name).is_file() else _NOMINAL_BYTES


def _with_composed_accents(transcript: Transcript) -> Transcript:
    """With accents composed, a file that passed through a Mac gives the same conversation and hash."""

    def compose(record: Message | dict[str, object]) -> dict[str, object]:
        return {
            key: unicodedata.normalize("NFC", value)
            for key, value in (record if isinstance(record, dict) else vars(record)).items()
            if isinstance(value, str) and not unicodedata.is_normalized("NFC", value)
        }

    messages = [m.model_copy(update=changes) if (changes := compose(m)) else m for m in transcript.messages]
    return transcript.model_copy(
        update={"messages": messages, "metadata": transcript.metadata | compose(transcript.metadata)}
    )


class GrowingLog:
    """A coding agent's log that is read again at each turn. Only the lines added since then are parsed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._start_over()

    def _start_over(self) -> None:
        self._reader: SessionReader[Any] | None = None
        self._offset = 0
        self._line = 1
        self._last_bytes = b""

    def read(self) -> list[Transcript | ReadProblem]:
        """All the sessions so far, after the problems of the new lines. Raises `OSError` if the file is gone.

        A file that was rewritten is read from its start, and one that is no such log is read whole.
        """
        problems: list[ReadProblem] = []
        with self._path.open("rb") as stream:
            stream.seek(self._offset - len(self._last_bytes))
            if stream.read(len(self._last_bytes)) != self._last_bytes:
                self._start_over()
                stream.seek(0)
            while line := stream.readline(MAX_RECORD_CHARACTERS):
                fields = as_fields(unwrap_json(line.decode(errors="replace")))
                if not fields and not line.endswith(b"\n") and len(line) < MAX_RECORD_CHARACTERS:
                    break  # It is still being written.
                self._offset += len(line)
                self._last_bytes = line[-4096:]
                origin = Origin(str(self._path), self._line)
                self._line += line.endswith(b"\n")
                self._reader = self._reader or JsonRecords(ReadOptions()).session_reader(fields)
                if self._reader and fields:
                    items = reported(origin, self._reader.add, JsonRecord(fields, origin, Dates()))
                    problems += [item for item in items if isinstance(item, ReadProblem)]
                elif self._reader and line.strip():
                    problems.append(origin.problem("the line is not a JSON object, and was left out"))
                elif not self._reader and self._line > _MAX_UNKNOWN_LINES:
                    break
        if self._reader is None:
            self._start_over()
            return list(Run([str(self._path)], ReadOptions()).read())
        return [*problems, *(_with_composed_accents(one.transcript) for one in self._reader.sessions())]
