"""One pass over the inputs: every file is read, skipped with a notice, or reported."""

import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from extractor.errors import InputError, SetupError
from extractor.readers.accounting import Item, Origin, UnknownFormatError, reported, with_warnings
from extractor.readers.detection import Readers
from extractor.readers.formats import JsonRecord
from extractor.readers.formats.checkpointer import (
    SQLITE_SIGNATURE,
    is_postgres_url,
    read_postgres,
    read_sqlite,
    require_postgres,
)
from extractor.readers.formats.sessions import SessionReader
from extractor.readers.options import MAX_RECORD_CHARACTERS, ReadOptions, ReadProblem
from extractor.readers.sources import Sources, Unpacker, describe_damage, files_in
from extractor.readers.times import Dates
from extractor.readers.values import Fields, as_fields, unwrap_json, updated
from extractor.records import Transcript

STANDARD_INPUT = "-"
_PIPE_NAME = "standard input"
_MAX_UNKNOWN_LINES = 50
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


class Run:
    """One `read` call: its inputs, its readers, and how far it has come. Making it checks the arguments."""

    def __init__(
        self, paths: Iterable[str], options: ReadOptions, on_progress: Callable[[float], None] | None = None
    ) -> None:
        self._inputs = list(dict.fromkeys(paths))
        for name in self._inputs:
            _require(name)
        self._readers = Readers(options)
        self._on_progress = on_progress
        self._total_bytes = 0
        self._finished_bytes = 0
        self._reported_fraction = 0.0
        self._is_understood = False
        """Whether any file under the current input was in a known format."""
        self._skipped: list[str] = []

    def read(self) -> Iterator[Transcript | ReadProblem]:
        item = None
        for item in with_warnings(self._read_all()):
            yield _with_composed_accents(item) if isinstance(item, Transcript) else item
        if item is None and (inputs := self._inputs):
            place = "the input" if len(inputs) > 1 or is_postgres_url(inputs[0]) else inputs[0]
            yield ReadProblem(place, "it holds no conversations", is_warning=True)

    def _read_all(self) -> Iterator[Item]:
        listings = {
            name: list(files_in(name)) if _is_local(name) and Path(name).is_dir() else [name]
            for name in self._inputs
        }
        files = [entry for entry in chain(*listings.values()) if isinstance(entry, str)]
        self._total_bytes = sum(_file_size(file) or _NOMINAL_BYTES for file in files)
        for name, listing in listings.items():
            self._is_understood = False
            self._skipped = []
            for entry in listing:
                yield from self._read_file(entry, name) if isinstance(entry, str) else [entry]
            if skipped := self._skipped:
                names = ", ".join([*skipped[:_MAX_EXAMPLES], *["…"] * (len(skipped) > _MAX_EXAMPLES)])
                cause = f"skipped {len(skipped)} of its files as not in a known format ({names})"
                yield ReadProblem(name, f"{cause}; read one by itself to see why", self._is_understood)
        yield from self._readers.finish()
        self._report(self._total_bytes or 1)

    def _read_file(self, name: str, asked: str) -> Iterator[Item]:
        """`asked` is what the caller named: this file, or a folder that holds it."""
        size = _file_size(name)
        share = size or _NOMINAL_BYTES

        def at_fraction(fraction: float) -> None:
            self._report(self._finished_bytes + share * min(fraction, 1))

        unpacker = Unpacker(lambda consumed: at_fraction(size and consumed / size))
        try:
            if is_postgres_url(name):
                yield from read_postgres(name, at_fraction)
            elif name == STANDARD_INPUT:
                yield from self._read_sources(unpacker.sources(_PIPE_NAME, sys.stdin.buffer), _PIPE_NAME)
            else:
                with Path(name).open("rb") as stream:
                    if size and stream.peek().startswith(SQLITE_SIGNATURE):
                        yield from self._accounted(name, read_sqlite(Path(name), at_fraction), asked)
                    else:
                        yield from self._read_sources(unpacker.sources(name, stream), asked)
        except OSError as error:
            yield ReadProblem(name, describe_damage(error))
        at_fraction(1)
        self._finished_bytes += share

    def _read_sources(self, sources: Sources, asked: str) -> Iterator[Item]:
        with closing(sources):
            for source in sources:
                if isinstance(source, ReadProblem):
                    yield source
                else:
                    yield from self._accounted(source.name, self._readers.read(source), asked)

    def _accounted(self, name: str, items: Iterator[Item], asked: str) -> Iterator[Item]:
        """An unknown file is a failure when it was asked for by name, and is skipped when only found."""
        try:
            yield from items
        except (InputError, SetupError) as error:
            if isinstance(error, UnknownFormatError) and name != asked:
                self._skipped.append(Path(name).name)
                return
            if isinstance(error, SetupError) and name == asked:
                raise
            yield ReadProblem(name, str(error))
        self._is_understood = True

    def _report(self, consumed: float) -> None:
        step = min(int(consumed / (self._total_bytes or 1) * _PROGRESS_STEPS) / _PROGRESS_STEPS, 1.0)
        if self._on_progress and step > self._reported_fraction:
            self._reported_fraction = step
            self._on_progress(step)


def _is_local(name: str) -> bool:
    return name != STANDARD_INPUT and not is_postgres_url(name)


def _file_size(name: str) -> int:
    return Path(name).stat().st_size if _is_local(name) and Path(name).is_file() else 0


def _with_composed_accents(transcript: Transcript) -> Transcript:
    """With accents composed, a file that passed through a Mac gives the same conversation and hash."""

    def composed(fields: Fields) -> Fields:
        texts = ((key, text) for key, text in fields.items() if isinstance(text, str) and not text.isascii())
        return {key: unicodedata.normalize("NFC", text) for key, text in texts}

    messages = [updated(m, **changes) if (changes := composed(vars(m))) else m for m in transcript.messages]
    return updated(
        transcript, messages=messages, metadata={**transcript.metadata, **composed(transcript.metadata)}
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
                self._reader = self._reader or Readers(ReadOptions()).session_reader(fields)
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
