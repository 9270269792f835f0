"""Account for every conversation of a run."""

from collections.abc import Callable

from extractor.errors import ExtractorError, SetupError
from extractor.records import Report, Usage
from extractor.records.report import Summary
from extractor.storage.catalog import Catalog

OnReport = Callable[[Report, Summary], None]

PUBLISH_EVERY = 25


class RunStoppedError(SetupError):
    """A set-up problem ended a run. `summary` accounts for every conversation all the same."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary.stopped)
        self.summary = summary


class Tally:
    """Counts reports, passes them on, and publishes what they stored now and then."""

    def __init__(
        self, catalog: Catalog, on_report: OnReport | None, publish_every: int = PUBLISH_EVERY
    ) -> None:
        self._catalog = catalog
        self._on_report = on_report
        self._publish_every = publish_every
        self._summary = Summary()
        self.halt: ExtractorError | None = None
        """Why the run has stopped calling the model."""

    @property
    def summary(self) -> Summary:
        return self._summary.model_copy(update={"stopped": self.halt and str(self.halt)})

    def count(self, report: Report) -> None:
        self._summary = self._summary.including(report)
        if self._summary.conversations % self._publish_every == 0:
            self._catalog.publish(wait=False)
        if self._on_report:
            self._on_report(report, self.summary)

    def count_usage(self, usage: Usage) -> None:
        """Add what a batch has used, which no single report holds."""
        self._summary += Summary(**usage.model_dump())

    def count_pending(self, number: int) -> None:
        """Add the conversations that are still on their way through batches."""
        self._summary += Summary(conversations=number, pending=number)

    def close(self) -> Summary:
        self._catalog.publish()
        if isinstance(self.halt, SetupError):
            raise RunStoppedError(self.summary)
        return self.summary
