"""One pass over the inputs: every file is read, skipped with a notice, or reported."""

import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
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


def read_paths(
    paths: Iterable[str | os.PathLike[str]],
    options: ReadOptions,
    on_progress: Callable[[float], None] | None,
) -> Iterator[Transcript | ReadProblem]:
    inputs = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    for name in inputs:
        if is_postgres_url(name):
            require_postgres()
        elif name != STANDARD_INPUT:
            _require_path(name)
    added_readers()  # A plug-in that cannot be imported raises now, before any reading.
    return Run(_checked(options), on_progress).read(list(dict.fromkeys(inputs)))


def _require_path(name: str) -> None:
    scheme, is_url, _ = name.partition("://")
    if is_url:  # The rest of a URL may hold a password.
        raise InputError(f"{scheme}:// cannot be read; give a file's path or a postgresql:// URL")
    try:
        Path(name or "\0").stat()  # An empty name would otherwise mean the current folder.
    except (FileNotFoundError, ValueError):
        raise InputError(f"{name}: no such file or folder") from None
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from error


def _checked(options: ReadOptions) -> ReadOptions:

    if options.date_order not in (None, "dmy", "mdy"):
        raise InputError(f"--date-order must be dmy or mdy, not {options.date_order!r}")
    if unknown := [part for part in options.columns if part not in PARTS]:
        raise InputError(f"--columns has no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    return replace(
        options,
        format=format_named(options.format) if options.format else None,
        agents=(options.agents,) if isinstance(options.agents, str) else options.agents,
    )


@dataclass
class _Tally:
    """What became of the files under one path."""

    understood: int = 0
    skipped: int = 0
    examples: list[str] = field(default_factory=list)


class Run:
    """The state of one `read` call: its readers, and how far it has come."""

    def __init__(self, options: ReadOptions, on_progress: Callable[[float], None] | None) -> None:
        self._options = options
        self._on_progress = on_progress
        self._json_records = JsonRecords(options)
        self._total_bytes = 0
        self._finished_bytes = 0
        self._reported_fraction = 0.0

    def read(self, inputs: Sequence[str]) -> Iterator[Transcript | ReadProblem]:
        ledger = Ledger()
        is_silent = True
        for item in self._read_all(inputs):
            is_silent &= isinstance(item, Doubt)
            if isinstance(item, Doubt):
                yield from ledger.note(item)
            elif isinstance(item, Found):
                yield from ledger.inspect(item)
                yield _with_composed_accents(item.transcript)
            else:
                yield item
        yield from ledger.warnings()
        if is_silent and inputs:
            place = "the input" if len(inputs) > 1 or is_postgres_url(inputs[0]) else inputs[0]
            yield ReadProblem(place, "it holds no conversations", is_warning=True)

    def _read_all(self, inputs: Sequence[str]) -> Iterator[Item]:
        listings = [
            list(files_in(Path(name))) if _is_local(name) and Path(name).is_dir() else None for name in inputs
        ]
        for name, listing in zip(inputs, listings, strict=True):
            self._total_bytes += sum(map(_size, [name] if listing is None else listing))
        for name, listing in zip(inputs, listings, strict=True):
            tally = _Tally()
            for entry in [name] if listing is None else listing:
                if isinstance(entry, ReadProblem):
                    yield entry
                else:
                    yield from self._read_input(str(entry), tally, is_found=listing is not None)
            if tally.skipped:
                yield _skipped_files(name, tally)
        yield from self._json_records.finish()
        self._report(1.0)

    def _read_input(self, name: str, tally: _Tally, *, is_found: bool) -> Iterator[Item]:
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
                yield from self._read_stream("standard input", sys.stdin.buffer, on_read, tally, is_found)
            elif _is_sqlite(Path(name)):
                yield from _accounted(name, read_sqlite(Path(name), at_fraction), tally, is_found)
            else:
                with Path(name).open("rb") as stream:
                    yield from self._read_stream(name, stream, on_read, tally, is_found)
        except OSError as error:
            yield ReadProblem(name, describe_damage(error))
        at_fraction(1)
        self._finished_bytes += size

    def _read_stream(
        self, name: str, stream: IO[bytes], on_read: Callable[[int], None], tally: _Tally, is_found: bool
    ) -> Iterator[Item]:
        with closing(Unpacker(on_read).sources(name, stream)) as sources:
            for source in sources:
                if isinstance(source, ReadProblem):
                    yield source
                else:
                    items = read_source(source, self._options, self._json_records)
                    yield from _accounted(source.name, items, tally, is_found or source.is_member)

    def _report(self, fraction: float) -> None:
        step = min(int(fraction * _PROGRESS_STEPS) / _PROGRESS_STEPS, 1.0)
        if self._on_progress and step > self._reported_fraction:
            self._reported_fraction = step
            self._on_progress(step)


def _accounted(name: str, items: Iterator[Item], tally: _Tally, is_found: bool) -> Iterator[Item]:
    """An unknown file is a failure when it was asked for by name, and is skipped when it was only found."""
    try:
        yield from items
    except UnknownFormatError as error:
        if is_found:
            tally.skipped += 1
            if len(tally.examples) < _MAX_EXAMPLES:
                tally.examples.append(name)
            return
        yield ReadProblem(name, str(error))
    except (InputError, SetupError) as error:
        if isinstance(error, SetupError) and not is_found:
            raise
        yield ReadProblem(name, str(error))
    tally.understood += 1


def _skipped_files(name: str, tally: _Tally) -> ReadProblem:
    names = ", ".join(Path(example).name for example in tally.examples)
    more = ", …" if tally.skipped > len(tally.examples) else ""
    return ReadProblem(
        name,
        f"skipped {tally.skipped} of its files as not in a known format ({names}{more}); "
        "read one by itself to see why",
        is_warning=tally.understood > 0,
    )


def _is_local(name: str) -> bool:
    return name != STANDARD_INPUT and not is_postgres_url(name)


def _is_sqlite(path: Path) -> bool:
    if not path.is_file():  # Looking into a pipe would use up its start.
        return False
    with path.open("rb") as stream:
        return stream.read(len(SQLITE_SIGNATURE)) == SQLITE_SIGNATURE


def _size(entry: str | Path | ReadProblem) -> int:
    if isinstance(entry, ReadProblem):
        return 0
    return Path(entry).stat().st_size if _is_local(str(entry)) and Path(entry).is_file() else _NOMINAL_BYTES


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
            return list(read_paths([self._path], ReadOptions(), None))
        return [*problems, *(_with_composed_accents(one.transcript) for one in self._reader.sessions())]
