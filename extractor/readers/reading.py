"""One pass over the inputs: every file is read, skipped with a notice, or reported."""

import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, starmap
from pathlib import Path
from typing import Any

from extractor.errors import InputError, SetupError
from extractor.readers.accounting import Item, Origin, UnknownFormatError, with_warnings
from extractor.readers.detection import Readers
from extractor.readers.formats import JsonRecord, checkpointer
from extractor.readers.formats.sessions import SessionReader
from extractor.readers.messages import updated
from extractor.readers.options import MAX_RECORD_CHARACTERS, ReadOptions, ReadProblem
from extractor.readers.sources import Source, Unpacker, describe_damage, files_in
from extractor.readers.times import Dates
from extractor.readers.values import Fields, json_fields
from extractor.records import Transcript

STANDARD_INPUT = "-"
_PIPE_NAME = "standard input"
_MAX_UNKNOWN_LINES = 50
# A pipe or a server states no size; this gives it a share of the progress.
_NOMINAL_BYTES = 2**20


class Run:
    """One `read` call: its inputs, its readers, and how far it has come. Making it checks the arguments."""

    def __init__(
        self, paths: Iterable[str], options: ReadOptions, on_progress: Callable[[float], None] | None = None
    ) -> None:
        self._inputs = {name: _sizes_of(name) for name in paths}
        self._readers = Readers(options)
        self._on_progress = on_progress
        self._total_bytes = sum(sum(sizes.values()) for sizes in self._inputs.values()) or 1
        self._finished_bytes = 0
        self._reported_fraction = 0.0

    def read(self) -> Iterator[Transcript | ReadProblem]:
        item = None
        for item in with_warnings(chain(*map(self._read_input, self._inputs), self._readers.finish())):
            yield _with_composed_accents(item) if isinstance(item, Transcript) else item
        self._report(self._total_bytes, 1)
        if item is None and (inputs := list(self._inputs)):
            place = "the input" if len(inputs) > 1 or "://" in inputs[0] else inputs[0]
            yield ReadProblem(place, "it holds no conversations", is_warning=True)

    def _read_input(self, asked: str) -> Iterator[Item]:
        """An unknown file is a failure when it was asked for by name, and is skipped when only found."""
        skipped = []
        is_understood = False
        for name, items in chain.from_iterable(starmap(self._open, self._inputs[asked].items())):
            is_found = name not in (asked, _PIPE_NAME)
            try:
                yield from items
            except OSError as error:
                yield ReadProblem(name, describe_damage(error))
            except (InputError, SetupError) as error:
                if isinstance(error, UnknownFormatError) and is_found:
                    skipped.append(Path(name).name)
                    continue
                if isinstance(error, SetupError) and not is_found:
                    raise
                yield ReadProblem(name, str(error))
            is_understood = True
        if skipped:
            names = ", ".join(skipped[:5]) + (", …" if skipped[5:] else "")
            cause = f"skipped {len(skipped)} of its files as not in a known format ({names})"
            yield ReadProblem(asked, f"{cause}; read one by itself to see why", is_understood)

    def _open(self, name: str, size: int) -> Iterator[tuple[str, Iterable[Item]]]:
        """Each file that this one is or holds, with what reading it yields."""
        progress = partial(self._report, size)
        has_size = os.path.isfile(name)  # noqa: PTH113 - `Path` raises for a long URL
        unpacker = Unpacker(lambda consumed: progress(consumed / size if has_size else 0))
        try:
            if checkpointer.is_postgres_url(name):
                yield "the database", checkpointer.read_postgres(name, progress)  # The URL holds a password.
            elif name == STANDARD_INPUT:
                yield from map(self._read_source, unpacker.sources(_PIPE_NAME, sys.stdin.buffer))
            else:
                with Path(name).open("rb") as stream:
                    if stream.seekable() and stream.peek().startswith(checkpointer.SQLITE_SIGNATURE):
                        yield name, checkpointer.read_sqlite(Path(name), progress)
                    else:
                        yield from map(self._read_source, unpacker.sources(name, stream))
        except OSError as error:
            yield name, [ReadProblem(name, describe_damage(error))]
        progress(1)
        self._finished_bytes += size

    def _read_source(self, source: Source | ReadProblem) -> tuple[str, Iterable[Item]]:
        if isinstance(source, ReadProblem):
            return "", [source]
        return source.name, self._readers.read(source)

    def _report(self, size: int, fraction: float) -> None:
        """Report that this fraction of the current file has been read, at most 10,000 times in all."""
        step = min(round((self._finished_bytes + size * min(fraction, 1)) / self._total_bytes, 4), 1.0)
        if self._on_progress and step > self._reported_fraction:
            self._reported_fraction = step
            self._on_progress(step)


def _sizes_of(name: str) -> dict[str, int]:
    """The files that a path stands for, each with its share of the progress."""
    if checkpointer.is_postgres_url(name):
        checkpointer.require_postgres()
    elif "://" in name:  # The rest of a URL may hold a password.
        raise InputError(f"{name.split(':')[0]}:// cannot be read; give a file's path or a postgresql:// URL")
    elif name != STANDARD_INPUT:
        try:
            files = files_in(name) if name and Path(name).is_dir() else [name]  # "" is no folder
            return {file: os.stat(file).st_size or _NOMINAL_BYTES for file in files}  # noqa: PTH116
        except (FileNotFoundError, ValueError):
            raise InputError(f"{name}: no such file or folder") from None
        except OSError as error:
            raise InputError(f"{name}: {error.strerror}") from error
    return {name: _NOMINAL_BYTES}


def _with_composed_accents(transcript: Transcript) -> Transcript:
    """With accents composed, a file that passed through a Mac gives the same conversation and hash."""

    def composed(fields: Fields) -> Fields:
        texts = ((key, text) for key, text in fields.items() if isinstance(text, str) and not text.isascii())
        return {key: unicodedata.normalize("NFC", text) for key, text in texts}

    messages = [updated(m, **changes) if (changes := composed(vars(m))) else m for m in transcript.messages]
    metadata = {**transcript.metadata, **composed(transcript.metadata)}
    return updated(transcript, messages=messages, metadata=metadata)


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
                fields = json_fields(line.decode(errors="replace"))
                if not fields and not line.endswith(b"\n") and len(line) < MAX_RECORD_CHARACTERS:
                    break  # It is still being written.
                self._offset += len(line)
                self._last_bytes = line[-4096:]
                origin = Origin(str(self._path), self._line)
                self._line += line.endswith(b"\n")
                reader = self._reader or Readers(ReadOptions()).reader_of(fields)
                self._reader = reader if isinstance(reader, SessionReader) else None
                if self._reader and fields:
                    items = JsonRecord(fields, origin, Dates()).read_by(self._reader.add)
                    problems += [item for item in items if isinstance(item, ReadProblem)]
                elif self._reader and line.strip():
                    problems.append(origin.problem("the line is not a JSON object, and was left out"))
                elif not self._reader and self._line > _MAX_UNKNOWN_LINES:
                    break
        if self._reader is None:
            self._start_over()
            return list(Run([str(self._path)], ReadOptions()).read())
        return [*problems, *(_with_composed_accents(transcript) for _, transcript in self._reader.sessions())]
