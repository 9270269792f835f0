"""Results go to stdout, and progress and notices to stderr. Stored text is data, never terminal codes."""

import errno
import io
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from extractor.errors import StorageError
from extractor.text.strings import dollars, printable

if TYPE_CHECKING:
    from pydantic import BaseModel

    from extractor.records.report import Report, Summary

_OUTPUT_ERRORS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF)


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
        if error.filename or error.errno not in _OUTPUT_ERRORS:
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


LOG_EVERY_SECONDS = 15


class Progress:
    """Shows how far the work in a `with` block has come. `total` may be set later, once it is known."""

    def __init__(self, label: str, total: int | None = None) -> None:
        from rich import progress
        from rich.console import Console

        self.total = total
        self.summary: Summary | None = None
        self._label = label
        self._done = 0
        self._started = self._updated = self._logged = time.monotonic()
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.description}"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task(label, total=total)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *raised: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self) -> None:
        self.update(self._done + 1, self.total)

    def update_stage(self, label: str, done: int, total: int) -> None:
        if label != self._label:
            self._label = label
            self._started = self._updated
        self.update(done, total)

    def update(self, done: int, total: int | None) -> None:
        now = time.monotonic()
        self._updated = now
        self._done = done
        rate = done / max(now - self._started, 1e-6)
        parts = [f"{self._label} {done:,}" + (f" of {total:,}" if total else "")]
        parts.append(f"{rate:.1f}/s" if rate >= 1 or not rate else f"{1 / rate:.0f} s each")
        if self.summary and self.summary.cost:
            parts.append(dollars(self.summary.cost))
        if total and rate:
            parts.append(f"{timedelta(seconds=round(max(total - done, 0) / rate))} left")
        self._bar.update(self._task, description=", ".join(parts), completed=done, total=total)
        if self._bar.disable and now - self._logged > LOG_EVERY_SECONDS:
            self._logged = now
            notice(", ".join(parts))

    def on_report(self, report: "Report", summary: "Summary") -> None:
        if report.status == "failed" or (report.status == "stored" and report.reason):
            notice(f"{report.conversation_id}: {report.reason}")
        self.summary = summary
        self.update(summary.conversations, self.total)
