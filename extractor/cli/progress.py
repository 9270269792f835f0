"""Progress of long work on stderr: a bar on a terminal, a line now and then in a log."""

import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Self

from extractor.cli.output import notice
from extractor.text.strings import dollars

if TYPE_CHECKING:
    from extractor.records.report import Report, Summary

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
