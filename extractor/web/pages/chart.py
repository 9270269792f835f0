"""The overview's chart of outcomes over time."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple, get_args

from extractor.records import Outcome
from extractor.storage.browsing import BrowsingRows

MIN_BARS = 14
MAX_BARS = 60
LONGEST_DAYS = 1790
"""As many days as always fit in `MAX_BARS` months."""


class Period(NamedTuple):
    """A length of time for one bar. Periods are numbered, so that neighbours differ by one."""

    name: str
    number_of: Callable[[date], int]
    first_day: Callable[[int], date]


# Day 1 of the calendar was a Monday.
_PERIODS = (
    Period("day", date.toordinal, date.fromordinal),
    Period("week", lambda day: (day.toordinal() + 6) // 7, lambda week: date.fromordinal(week * 7 - 6)),
    Period("month", lambda day: day.year * 12 + day.month - 1, lambda n: date(n // 12, n % 12 + 1, 1)),
)


class Bar(NamedTuple):
    first_day: date
    last_day: date
    counts: dict[Outcome, int]


@dataclass(frozen=True)
class Chart:
    period: str
    bars: list[Bar]

    @property
    def totals(self) -> dict[Outcome, int]:
        return {name: sum(bar.counts.get(name, 0) for bar in self.bars) for name in get_args(Outcome)}

    @property
    def top(self) -> int:
        """The count at the highest grid line: a round number whose half is whole, for the middle line."""
        tallest = max(sum(bar.counts.values()) for bar in self.bars)
        tops: Iterator[int] = (n * 10**power for power in itertools.count() for n in (2, 4, 6, 8, 10, 12, 16))
        return next(top for top in tops if top >= tallest)


def chart(browsing: BrowsingRows, scope: str) -> Chart | None:
    """Chart by the finest period that fits. The bars end at the latest episode, so an old import shows."""
    if not (span := browsing.latest_span(scope, LONGEST_DAYS)):
        return None
    first, last = span
    period = next(one for one in _PERIODS if one.number_of(last) - one.number_of(first) < MAX_BARS)
    end = period.number_of(last)
    start = max(min(period.number_of(first), end - MIN_BARS + 1), period.number_of(date.min))
    bars = []
    for number in range(start, end + 1):
        last_day = min(last, date.fromordinal(period.first_day(number + 1).toordinal() - 1))
        days = period.first_day(number), last_day
        bars.append(Bar(*days, browsing.outcomes_within(scope, *days)))
    return Chart(period.name, bars)
