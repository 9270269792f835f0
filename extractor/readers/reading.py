"""The entrance: from paths to conversations."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from extractor.errors import InputError
from extractor.readers.options import ReadOptions, ReadProblem
from extractor.readers.registry import added_readers, format_named
from extractor.records import Transcript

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
