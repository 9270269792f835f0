"""From paths to conversations."""

import gzip
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from extractor.errors import InputError
from extractor.readers.chat import decode_conversation
from extractor.readers.options import ReadOptions, ReadProblem
from extractor.readers.values import loads
from extractor.records import Transcript


def read(
    paths: Iterable[str | os.PathLike[str]],
    options: ReadOptions = ReadOptions(),  # noqa: B008
    on_progress: Callable[[float], None] | None = None,
) -> Iterator[Transcript | ReadProblem]:
    files = [Path(path) for path in paths]
    for path in files:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
    return _read([f for p in files for f in (sorted(p.glob("*.json*")) if p.is_dir() else [p])])


def _read(files: list[Path]) -> Iterator[Transcript | ReadProblem]:
    for path in files:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        yield decode_conversation(loads(line))
                except ValueError as error:
                    yield ReadProblem(f"{path}:{number}", str(error))
