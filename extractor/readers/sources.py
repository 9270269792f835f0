"""From a path to text: folders, gzip and zip archives within limits, and encodings."""

import codecs
import gzip
import io
import lzma
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, TextIO, cast

from extractor.errors import InputError, TooLargeError
from extractor.readers.accounting import UnknownFormatError
from extractor.readers.options import (
    FREE_EXPANSION_BYTES,
    MAX_ARCHIVE_DEPTH,
    MAX_ARCHIVE_MEMBERS,
    MAX_EXPANSION,
    MAX_GROUP_BYTES,
    ReadProblem,
    megabytes,
)

HEAD_BYTES = 256 * 2**10
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)

# Ratings must be known before the conversations that they rate are handed over.
_READ_FIRST = ("message_feedback.json",)

# These are rare, and would be found in logs with escape sequences or in Western text with few accents.
_NEVER_USED = ("hz", "utf-7", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "cp1257", "cp1258")
_FOREIGN_WORD = re.compile(rb"[\x80-\xff]{4}")
_WINDOWS_FALLBACK = "extractor.windows-1252"


@dataclass(frozen=True)
class Source:
    """One unpacked file, positioned at its start."""

    name: str
    stream: IO[bytes]
    head: bytes
    count_expansion: Callable[[int], None]
    """Takes a size that the file stands for beyond its bytes. Raises `TooLargeError` past the limit."""
    is_workbook: bool = False
    is_member: bool = False
    """True if it was found in a zip archive, and not asked for by name."""


def files_in(folder: str) -> Iterator[str | ReadProblem]:
    """The visible files below `folder`, in a fixed order."""
    errors: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=errors.append):
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        paths = (Path(parent, name) for name in sorted(names, key=_reading_order) if not _is_hidden(name))
        yield from (str(path) for path in paths if path.is_file())
    for error in errors:
        yield ReadProblem(str(error.filename), describe_damage(error))


def bounded_lines(path: str | os.PathLike[str]) -> Iterator[bytes]:
    """The lines of a plain or packed file. Raises `InputError` if it is damaged or passes a limit."""
    name = os.fspath(path)
    with Path(name).open("rb") as stream, closing(Unpacker(lambda size: None).sources(name, stream)) as found:
        for source in found:
            if isinstance(source, ReadProblem):
                raise InputError(str(source))
            while line := source.stream.readline(MAX_GROUP_BYTES + 1):
                if len(line) > MAX_GROUP_BYTES:
                    raise TooLargeError(f"a line is over the limit of {megabytes(MAX_GROUP_BYTES)}")
                yield line


def describe_damage(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"it cannot be read: {error.strerror}"
    return "the archive is damaged or cut short; download or export it again"


def _is_hidden(name: str) -> bool:
    """Dot files, the resource forks in a Mac's zip, and Office's lock files."""
    return name.startswith((".", "~$")) or name == "__MACOSX"


def _reading_order(name: str) -> tuple[bool, str]:
    return not name.endswith(_READ_FIRST), name


class _CountingStream(io.RawIOBase):
    """Reports the bytes that pass. Damage ends the stream, so that what came before it is still read."""

    def __init__(self, stream: IO[bytes], on_read: Callable[[int], None]) -> None:
        self._on_read = on_read
        self._read = getattr(stream, "read1", stream.read)
        self._replay = memoryview(b"")
        self.damage: Exception | None = None

    def take_head(self) -> bytes:
        """The stream's first bytes, which later reads then give again."""
        head = bytearray()
        while len(head) < HEAD_BYTES and (more := self.read(HEAD_BYTES - len(head))):
            head += more
        self._replay = memoryview(bytes(head))
        return bytes(head)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data: bytes | memoryview = self._replay[: len(buffer)]
        self._replay = self._replay[len(data) :]
        if not data and not self.damage:
            try:
                data = self._read(len(buffer))
            except DAMAGE as error:
                self.damage = error
            self._on_read(len(data))
        buffer[: len(data)] = data
        return len(data)


class Unpacker:
    """Yields the files inside one input. All its layers share one allowance for expansion."""

    def __init__(self, on_read: Callable[[int], None]) -> None:
        self._on_read = on_read
        self._packed = 0
        self._unpacked = 0

    def sources(self, name: str, stream: IO[bytes]) -> Generator[Source | ReadProblem, None, None]:
        yield from self._open(name, stream, self._count_packed, depth=0, is_member=False)

    def _count_packed(self, size: int) -> None:
        self._packed += size
        self._on_read(size)

    def _count_unpacked(self, size: int) -> None:
        self._unpacked += size
        if self._unpacked > max(FREE_EXPANSION_BYTES, self._packed * MAX_EXPANSION):
            raise TooLargeError(
                f"it unpacks to over {megabytes(FREE_EXPANSION_BYTES)} and more than {MAX_EXPANSION} times "
                "its size; if you trust it, unpack it yourself (or save a workbook as CSV)"
            )

    def _open(
        self, name: str, stream: IO[bytes], on_read: Callable[[int], None], *, depth: int, is_member: bool
    ) -> Iterator[Source | ReadProblem]:
        counted = _CountingStream(stream, on_read)
        try:
            head = counted.take_head()
            buffered = io.BufferedReader(counted, 64 * 2**10)
            is_gzip = head.startswith(b"\x1f\x8b")
            is_zip = head.startswith((b"PK\x03\x04", b"PK\x05\x06"))
            if (is_gzip or is_zip) and depth >= MAX_ARCHIVE_DEPTH:
                raise TooLargeError(
                    f"archives are nested more than {MAX_ARCHIVE_DEPTH} deep; unpack it first"
                )
            if is_gzip:
                with gzip.GzipFile(fileobj=buffered) as inner:
                    unpacked = cast(IO[bytes], inner)
                    yield from self._open(
                        name, unpacked, self._count_unpacked, depth=depth + 1, is_member=is_member
                    )
            elif is_zip:
                with ExitStack() as stack:
                    if depth or not stream.seekable():
                        stream = stack.enter_context(tempfile.TemporaryFile())
                        shutil.copyfileobj(buffered, stream)
                    yield from self._open_zip(name, stream, head, depth, is_member)
            elif head or not counted.damage:
                yield Source(name, buffered, head, self._count_unpacked, is_member=is_member)
        except InputError as error:
            yield ReadProblem(name, str(error))
        except (*DAMAGE, ValueError, NotImplementedError) as error:
            counted.damage = error
        if counted.damage:
            yield ReadProblem(name, describe_damage(counted.damage))

    def _open_zip(
        self, name: str, stream: IO[bytes], head: bytes, depth: int, is_member: bool
    ) -> Iterator[Source | ReadProblem]:
        if not depth:
            self._packed = stream.seek(0, io.SEEK_END)
        with zipfile.ZipFile(stream) as archive:
            members = archive.infolist()
            if len(members) > MAX_ARCHIVE_MEMBERS:
                raise TooLargeError(f"it holds over {MAX_ARCHIVE_MEMBERS:,} files; unpack it first")
            # zipfile never returns more than a member declares, so this refuses before any work is done.
            self._count_unpacked(sum(member.file_size for member in members))
            if "xl/workbook.xml" in archive.namelist():
                yield Source(name, stream, head, self._count_unpacked, is_workbook=True, is_member=is_member)
                return
            for member in sorted(members, key=lambda member: _reading_order(member.filename)):
                parts = PurePosixPath(member.filename).parts
                if parts and not member.is_dir() and not any(map(_is_hidden, parts)):
                    yield from self._open_member(f"{name}/{member.filename}", archive, member, depth)

    def _open_member(
        self, name: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo, depth: int
    ) -> Iterator[Source | ReadProblem]:
        if member.flag_bits & 1:
            yield ReadProblem(name, "it is encrypted; unpack it with its password first")
            return
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # zipfile unpacks the other methods without a bound on memory.
            yield ReadProblem(name, "it is not packed with zip's usual method, deflate; unpack it first")
            return
        try:
            stream = archive.open(member)
        except (*DAMAGE, ValueError, NotImplementedError) as error:
            yield ReadProblem(name, describe_damage(error))
            return
        packed_share = 0 if depth else member.compress_size / max(member.file_size, 1)
        with stream:
            yield from self._open(
                name,
                stream,
                lambda size: self._on_read(int(size * packed_share)),
                depth=depth + 1,
                is_member=True,
            )


class Text(NamedTuple):
    """A text stream in which every line ends with a line feed."""

    stream: TextIO
    head: str
    """The start of the text, for detecting its format. The stream has not moved past it."""
    guessed_encoding: str | None
    """None where the encoding was evident."""


def open_text(source: Source) -> Text:
    import chardet

    found = chardet.detect(
        source.head,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        exclude_encodings=_NEVER_USED,
        prefer_superset=True,
        max_bytes=HEAD_BYTES,
    )
    if not found["encoding"] and found["mime_type"] != "application/octet-stream":
        raise UnknownFormatError(f"it is {found['mime_type']}; unpack it, or save it as text, CSV or xlsx")
    encoding = "utf-8" if found["encoding"] in (None, "Windows-1252") else str(found["encoding"]).lower()
    errors = _WINDOWS_FALLBACK if encoding.startswith("utf-8") else "replace"
    head = io.TextIOWrapper(io.BytesIO(source.head), encoding, errors).read()
    # Western text has an accent here and there, so whole words of high bytes put Windows-1252 in doubt.
    is_guess = "utf" not in encoding or (
        found["encoding"] == "Windows-1252" and _FOREIGN_WORD.search(source.head)
    )
    return Text(
        io.TextIOWrapper(source.stream, encoding, errors), head, found["encoding"] if is_guess else None
    )


def _as_windows_1252(error: Any) -> tuple[str, int]:
    """An English file's first letter outside ASCII may come long after its head, in either encoding."""
    return error.object[error.start : error.end].decode("cp1252", errors="replace"), error.end


codecs.register_error(_WINDOWS_FALLBACK, _as_windows_1252)
