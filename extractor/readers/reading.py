"""The entrance: from paths to conversations."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from extractor.errors import InputError
from extractor.readers.limits import MAX_RECORD_CHARACTERS
from extractor.readers.options import ReadOptions, ReadProblem
from extractor.readers.problems import Origin, reported
from extractor.readers.registry import added_readers, format_named
from extractor.readers.times import Dates
from extractor.readers.values import as_fields, unwrap_json
from extractor.records import Transcript

if TYPE_CHECKING:
    from extractor.readers.formats.sessions import SessionReader

_MAX_UNKNOWN_LINES = 50
_DETECT_EVERYTHING = ReadOptions()


def read(
    paths: Iterable[str | os.PathLike[str]],
    options: ReadOptions = _DETECT_EVERYTHING,
    on_progress: Callable[[float], None] | None = None,
) -> Iterator[Transcript | ReadProblem]:
    """Stream the conversations in files, folders, archives, `-` (standard input) and LangGraph checkpointers.

    What cannot be read is yielded as a `ReadProblem`, and the rest goes on. `on_progress` gets the fraction
    of the input consumed. A missing path or a bad option raises `InputError` here, before any reading.
    """
    # The formats load here, so that decoding messages does not pay for them.
    from extractor.readers.formats.checkpointer import is_postgres_url, require_postgres
    from extractor.readers.run import STANDARD_INPUT, Run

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
    from extractor.readers.formats.columns import PARTS

    if options.date_order not in (None, "dmy", "mdy"):
        raise InputError(f"--date-order must be dmy or mdy, not {options.date_order!r}")
    if unknown := [part for part in options.columns if part not in PARTS]:
        raise InputError(f"--columns has no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    return replace(
        options,
        format=format_named(options.format) if options.format else None,
        agents=(options.agents,) if isinstance(options.agents, str) else options.agents,
    )


class GrowingLog:
    """A coding agent's log that is read again at each turn. Only the lines added since then are parsed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._start_over()

    def read(self) -> list[Transcript | ReadProblem]:
        """All the sessions so far, after the problems of the new lines. Raises `OSError` if the file is gone.

        A file that was rewritten is read from its start, and one that is no such log is read whole.
        """
        from extractor.readers.formats.base import JsonRecord
        from extractor.readers.json_records import JsonRecords
        from extractor.readers.run import _with_composed_accents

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
                self._reader = self._reader or JsonRecords(_DETECT_EVERYTHING).session_reader(fields)
                if self._reader and fields:
                    items = reported(origin, self._reader.add, JsonRecord(fields, origin, Dates()))
                    problems += [item for item in items if isinstance(item, ReadProblem)]
                elif self._reader and line.strip():
                    problems.append(origin.problem("the line is not a JSON object, and was left out"))
                elif not self._reader and self._line > _MAX_UNKNOWN_LINES:
                    break
        if self._reader is None:
            self._start_over()
            return list(read([self._path]))
        return [*problems, *(_with_composed_accents(one.transcript) for one in self._reader.sessions())]

    def _start_over(self) -> None:
        self._reader: SessionReader[Any] | None = None
        self._offset = 0
        self._line = 1
        self._last_bytes = b""
