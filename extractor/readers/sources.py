"""From a path to text: folders, gzip and zip archives within limits, and encodings."""

import gzip
import io
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, TextIO, cast
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from extractor.errors import InputError, TooLargeError
from extractor.readers.accounting import UnknownFormatError
from extractor.readers.options import MAX_GROUP_BYTES, ReadProblem, too_large

HEAD_BYTES = 256 * 2**10
MAX_EXPANSION = 250
"""How many times its own size an archive may unpack to, once it passes `FREE_EXPANSION_BYTES`."""
FREE_EXPANSION_BYTES = 64 * 2**20
_MAX_DEPTH = 3
_MAX_MEMBERS = 100_000
_DAMAGE = (OSError, EOFError, zlib.error, BadZipFile, ValueError, NotImplementedError)
_GZIP = b"\x1f\x8b"
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")


# These are rare, and would be found in logs with escape sequences or in Western text with few accents.
_NEVER_USED = ("hz", "utf-7", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "cp1257", "cp1258")


@dataclass(frozen=True)
class Source:
    """One unpacked file, positioned at its start."""

    name: str
    stream: IO[bytes]
    head: bytes
    count_expansion: Callable[[int], None]
    """Takes a size that the file stands for beyond its bytes. Raises `TooLargeError` past the limit."""
    is_workbook: bool = False


Sources = Generator[Source | ReadProblem, None, None]


def files_in(folder: str) -> list[str]:
    """The visible files below `folder`, in a fixed order, and any folder that cannot be listed."""
    found: list[str] = []
    for parent, folders, names in os.walk(folder, onerror=lambda error: found.append(error.filename)):
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        paths = (Path(parent, name) for name in sorted(names, key=_reading_order) if not _is_hidden(name))
        found.extend(str(path) for path in paths if path.is_file())
    return found


def _reading_order(name: str) -> tuple[bool, str]:
    """ChatGPT's ratings must be known before the conversations that they rate are handed over."""
    return not name.endswith("message_feedback.json"), name


def bounded_lines(path: str | os.PathLike[str]) -> Iterator[bytes]:
    """The lines of a plain or packed file. Raises `InputError` if it is damaged or passes a limit."""
    name = os.fspath(path)
    with Path(name).open("rb") as stream, closing(Unpacker().sources(name, stream)) as found:
        for source in found:
            if isinstance(source, ReadProblem):
                raise InputError(str(source))
            while line := source.stream.readline(MAX_GROUP_BYTES + 1):
                if len(line) > MAX_GROUP_BYTES:
                    raise TooLargeError(too_large("a line", MAX_GROUP_BYTES))
                yield line


def describe_damage(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"it cannot be read: {error.strerror}"
    return "the archive is damaged or cut short; download or export it again"


def _is_hidden(name: str) -> bool:
    """Dot files, the resource forks in a Mac's zip, and Office's lock files."""
    return name.startswith((".", "~$")) or name == "__MACOSX"


class _CountingStream(io.RawIOBase):
    """Reports the bytes that pass. Damage ends the stream, so that what came before it is still read."""

    def __init__(self, stream: IO[bytes], on_read: Callable[[int], None]) -> None:
        self._on_read = on_read
        self._read = getattr(stream, "read1", stream.read)
        self.damage: Exception | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """It fills the buffer, so that one `peek` gives a file's whole head."""
        size = 0
        try:
            while size < len(buffer) and not self.damage and (data := self._read(len(buffer) - size)):
                buffer[size : size + len(data)] = data
                size += len(data)
        except (OSError, EOFError, zlib.error, BadZipFile) as error:
            self.damage = error
        self._on_read(size)
        return size


class Unpacker:
    """Yields the files inside one input. All its layers share one allowance for expansion."""

    def __init__(self, on_progress: Callable[[float], None] = lambda consumed: None) -> None:
        self._on_progress = on_progress
        self._consumed = 0.0
        self._zip_size = 0
        self._unpacked = 0

    def sources(self, name: str, stream: IO[bytes]) -> Sources:
        return self._open(name, stream, self._count_consumed, depth=0)

    def _count_consumed(self, size: float) -> None:
        self._consumed += size
        self._on_progress(self._consumed)

    def _count_unpacked(self, size: int) -> None:
        self._unpacked += size
        if self._unpacked > max(FREE_EXPANSION_BYTES, (self._zip_size or self._consumed) * MAX_EXPANSION):
            raise TooLargeError(
                f"it unpacks to over {FREE_EXPANSION_BYTES >> 20} MB and more than {MAX_EXPANSION} times "
                "its size; if you trust it, unpack it yourself (or save a workbook as CSV)"
            )

    def _open(self, name: str, stream: IO[bytes], on_read: Callable[[int], None], depth: int) -> Sources:
        counted = _CountingStream(stream, on_read)
        buffered = io.BufferedReader(counted, HEAD_BYTES)
        try:
            head = buffered.peek()
            if head.startswith((_GZIP, *_ZIP)) and depth >= _MAX_DEPTH:
                raise TooLargeError(f"archives are nested more than {_MAX_DEPTH} deep; unpack it first")
            if head.startswith(_GZIP):
                with gzip.GzipFile(fileobj=buffered) as inner:
                    yield from self._open(name, cast(IO[bytes], inner), self._count_unpacked, depth + 1)
            elif head.startswith(_ZIP):
                with on_disk(buffered) if depth or not stream.seekable() else nullcontext(stream) as file:
                    yield from self._open_zip(name, file, depth)
            elif head or not counted.damage:
                yield Source(name, buffered, head, self._count_unpacked)
        except InputError as error:
            yield ReadProblem(name, str(error))
        except _DAMAGE as error:
            counted.damage = error
        if counted.damage:
            yield ReadProblem(name, describe_damage(counted.damage))

    def _open_zip(self, name: str, stream: IO[bytes], depth: int) -> Sources:
        if not depth:
            self._zip_size = stream.seek(0, io.SEEK_END)
        with ZipFile(stream) as archive:
            members = archive.infolist()
            if len(members) > _MAX_MEMBERS:
                raise TooLargeError(f"it holds over {_MAX_MEMBERS:,} files; unpack it first")
            # zipfile never returns more than a member declares, so this refuses before any work is done.
            self._count_unpacked(sum(member.file_size for member in members))
            if "xl/workbook.xml" in archive.namelist():
                yield Source(name, stream, b"", self._count_unpacked, is_workbook=True)
                return
            for member in sorted(members, key=lambda member: _reading_order(member.filename)):
                parts = PurePosixPath(member.filename).parts
                if parts and not member.is_dir() and not any(map(_is_hidden, parts)):
                    yield from self._open_member(f"{name}/{member.filename}", archive, member, depth + 1)

    def _open_member(self, name: str, archive: ZipFile, member: ZipInfo, depth: int) -> Sources:
        share = member.compress_size / max(member.file_size, 1) if depth == 1 else 0
        if member.flag_bits & 1:
            yield ReadProblem(name, "it is encrypted; unpack it with its password first")
        elif member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            # zipfile unpacks the other methods without a bound on memory.
            yield ReadProblem(name, "it is not packed with zip's usual method, deflate; unpack it first")
        else:
            try:
                with archive.open(member) as stream:
                    yield from self._open(name, stream, lambda n: self._count_consumed(n * share), depth)
            except _DAMAGE as error:
                yield ReadProblem(name, describe_damage(error))


@contextmanager
def on_disk(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """A temporary copy. Zip and Parquet are read from their end, which a stream cannot do."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        yield copy


def open_text(source: Source) -> tuple[TextIO, str]:
    """The text with line feeds, and a copy of its start for detecting its format."""
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(source.head, encoding_era=era, exclude_encodings=_NEVER_USED, max_bytes=HEAD_BYTES)
    if not found["encoding"] and found["mime_type"] != "application/octet-stream":
        raise UnknownFormatError(f"it is {found['mime_type']}; unpack it, or save it as text, CSV or xlsx")
    encoding = "utf-8" if found["encoding"] in (None, "ascii") else found["encoding"]
    head = io.TextIOWrapper(io.BytesIO(source.head), encoding, "replace").read()
    return io.TextIOWrapper(source.stream, encoding, "replace"), head
