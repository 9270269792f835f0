"""From files, exports and message objects to `Transcript` records."""

import os
from collections.abc import Callable, Iterable, Iterator

from extractor.readers.options import ReadOptions, ReadProblem, register_reader
from extractor.records import Transcript

__all__ = ["ReadOptions", "ReadProblem", "read", "register_reader"]

_DETECT_EVERYTHING = ReadOptions()


def read(
    paths: Iterable[str | os.PathLike[str]],
    options: ReadOptions = _DETECT_EVERYTHING,
    on_progress: Callable[[float], None] | None = None,
) -> Iterator[Transcript | ReadProblem]:
    """Stream the conversations in files, folders, archives, `-` (standard input) and LangGraph checkpointers.

    Yields a `Transcript` for each conversation. What cannot be read is yielded as a `ReadProblem`, and the
    rest goes on. `options` settles what cannot be detected, and `on_progress` gets the fraction consumed.

    Raises `InputError` for a missing path or a bad option, before any reading, and `SetupError` when a
    Parquet file or a Postgres URL is named and its extra is not installed.
    """
    # The formats load here, so that decoding messages does not pay for them.
    from extractor.readers.reading import Run

    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return Run([os.fspath(path) for path in listed], options, on_progress).read()
