"""From bytes to text, whichever way the file was saved."""

import codecs
import io
import re
from dataclasses import dataclass
from typing import TextIO

from extractor.readers.problems import UnknownFormatError
from extractor.readers.sources import Source

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FILES = {
    b"\xd0\xcf\x11\xe0": "it is an old or password-protected Office file; save it as xlsx or CSV",
    b"%PDF": "it is a PDF; save its text as a plain file",
    b"PAR1": "it is a Parquet file; convert it to JSON Lines or CSV",
    b"\x28\xb5\x2f\xfd": "it is packed with zstd; unpack it first",
    b"\xfd7zXZ": "it is packed with xz; unpack it first",
    b"BZh91AY": "it is packed with bzip2; unpack it first",
}
_CONTROL_BYTES = re.compile(rb"[\x01-\x06\x0e-\x19]")
_WINDOWS_FALLBACK = "extractor.windows-1252"


@dataclass(frozen=True)
class Text:
    """A text stream in which every line ends with a line feed."""

    stream: TextIO
    head: str
    """The start of the text, for detecting its format. The stream has not moved past it."""
    guessed_encoding: str | None
    """None where the encoding was evident."""


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 may first appear far into a file, where Windows-1252 is the likely cause."""
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return error.object[error.start : error.end].decode("cp1252", errors="replace"), error.end


codecs.register_error(_WINDOWS_FALLBACK, _as_windows_1252)


def open_text(source: Source) -> Text:
    known = _evident_encoding(source.head)
    encoding = known or _guess_encoding(source.head)
    errors = _WINDOWS_FALLBACK if encoding.startswith("utf-8") else "replace"
    head = io.TextIOWrapper(io.BytesIO(source.head), encoding, errors).read()
    return Text(io.TextIOWrapper(source.stream, encoding, errors), head, None if known else encoding)


def _evident_encoding(head: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    for signature, cause in _OTHER_FILES.items():
        if head.startswith(signature):
            raise UnknownFormatError(cause)
    if head[257:262] == b"ustar":
        raise UnknownFormatError("it is a tar archive; unpack it first")
    start = head[:4096]
    # UTF-16 without a mark has a zero in every other byte of Latin text.
    even_zeros = start[0::2].count(0)
    odd_zeros = start[1::2].count(0)
    if max(even_zeros, odd_zeros) > max(len(start) / 20, min(even_zeros, odd_zeros) * 8):
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    if len(_CONTROL_BYTES.findall(start)) > 2 + len(start) / 50:
        raise UnknownFormatError("it is not text, gzip, zip, xlsx or a LangGraph SQLite file")
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    invalid = text.count("\ufffd") - head.count("\ufffd".encode())
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    if invalid * 10 <= non_ascii:
        return "utf-8"
    # Western text has an accent here and there; other scripts fill whole words with high bytes.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", head)]
    return "cp1252" if sum(run for run in runs if run > 3) * 3 < sum(runs) else None


def _guess_encoding(head: bytes) -> str:
    from charset_normalizer import from_bytes

    non_ascii_lines = b"\n".join(line for line in head.splitlines()[:-1] if not line.isascii())
    match = from_bytes(non_ascii_lines or head, cp_exclusion=["utf_16", "utf_32"]).best()
    return match.encoding if match else "cp1252"
