"""Outcomes over time as stacked bars: the numbers that the template draws."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from typing import get_args

from extractor.records import Outcome

MIN_BARS = 14
MAX_BARS = 60


@dataclass(frozen=True)
class Period:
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


@dataclass(frozen=True)
class Bar:
    """The outcomes of one period."""

    first_day: date
    last_day: date
    """The last day that has an episode, for the link to the period's episodes."""
    counts: dict[Outcome, int]


@dataclass(frozen=True)
class Chart:
    """The bars and their totals. `top` is the count at the highest grid line."""

    period: str
    bars: list[Bar]
    top: int
    totals: dict[Outcome, int]
    earlier: int
    later: int
    """Episodes from before the first bar, and from after the last."""


def chart(counts: Mapping[tuple[date, Outcome], int]) -> Chart | None:
    """Chart by the finest period that fits. The bars end at the latest episode, so an old import shows."""
    if not counts:
        return None
    first, last = _busiest_span(counts)
    period = next((p for p in _PERIODS if p.number_of(last) - p.number_of(first) < MAX_BARS), _PERIODS[-1])
    end = period.number_of(last)
    start = max(
        min(period.number_of(first), end - MIN_BARS + 1), end - MAX_BARS + 1, period.number_of(date.min)
    )
    tally: Counter[tuple[int, Outcome]] = Counter()
    last_days = {}
    for (day, outcome), count in sorted(counts.items()):
        tally[period.number_of(day), outcome] += count
        last_days[period.number_of(day)] = day
    outcomes: tuple[Outcome, ...] = get_args(Outcome)
    bars = [
        Bar(
            period.first_day(number),
            last_days.get(number, period.first_day(number)),
            {outcome: tally[number, outcome] for outcome in outcomes if tally[number, outcome]},
        )
        for number in range(start, end + 1)
    ]
    totals = {outcome: sum(bar.counts.get(outcome, 0) for bar in bars) for outcome in outcomes}
    tallest = max(sum(bar.counts.values()) for bar in bars)
    later = sum(count for (number, _), count in tally.items() if number > end)
    earlier = sum(count for (number, _), count in tally.items() if number < start)
    return Chart(period.name, bars, _round_up(tallest), totals, earlier, later)


def _busiest_span(counts: Mapping[tuple[date, Outcome], int]) -> tuple[date, date]:
    """The first and last day of the five years with the most episodes, so a stray date flattens nothing."""
    month_of = _PERIODS[-1].number_of
    months: Counter[int] = Counter()
    for (day, _), count in counts.items():
        months[month_of(day)] += count
    end = max(months, key=lambda last: (sum(months[last - back] for back in range(MAX_BARS)), last))
    days = [day for day, _ in counts if end - MAX_BARS < month_of(day) <= end]
    return min(days), max(days)


def _round_up(count: int) -> int:
    """The next round number whose half is whole, for the middle grid line."""
    tops: Iterator[int] = (
        step * 10**power for power in itertools.count() for step in (2, 4, 6, 8, 10, 12, 16)
    )
    return next(top for top in tops if top >= count)
