"""Results go to stdout, and progress and notices to stderr. Stored text is data, never terminal codes."""

import errno
import io
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from extractor.errors import StorageError
from extractor.text.strings import printable

if TYPE_CHECKING:
    from pydantic import BaseModel


@contextmanager
def guarded_output() -> Iterator[None]:
    """Make a standard output that is closed, full or short of characters end in a message at worst."""
    if sys.stdout is None:
        raise StorageError("Standard output is closed, so nothing was done. Send it to /dev/null instead.")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="replace")  # A legacy code page has no emoji.
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.filename or error.errno not in (
            errno.EPIPE,
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EFBIG,
            errno.EBADF,
        ):
            raise
        # The interpreter would try to flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno != errno.EPIPE:  # After `| head`, the reader has all that it wants.
            raise StorageError(f"The output could not be written: {error.strerror}.") from error


def say(text: str = "") -> None:
    print(_printable_lines(text))


def notice(text: str) -> None:
    print(_printable_lines(text), file=sys.stderr, flush=True)


def print_json(value: "BaseModel | dict[str, Any]") -> None:
    import orjson

    data = value if isinstance(value, dict) else value.model_dump(mode="json")
    sys.stdout.buffer.write(orjson.dumps(data) + b"\n")


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, wrap_from: int | None = None
) -> None:
    """Columns from `wrap_from` on (the last, unless given) wrap; those before stay whole, as ids must."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headings))
    for position, heading in enumerate(headings):
        table.add_column(heading, no_wrap=position < (wrap_from or len(headings) - 1), overflow="fold")
    for row in rows:
        table.add_row(*(Text(_printable_lines(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 130).print(table)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


def show_log() -> None:
    logger = logging.getLogger("extractor")
    if not any(isinstance(handler, _Notices) for handler in logger.handlers):
        logger.addHandler(_Notices())
        logger.setLevel(logging.INFO)
        logger.propagate = False
