"""The overview and the queue: outcomes over time, impact, cost, and what holds work up."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from typing import Annotated, Literal, cast, get_args

from fastapi import APIRouter, Query, Response

from extractor.evaluation.impact import measure_impact
from extractor.records import Filters, Outcome
from extractor.records.conversation import Conversation
from extractor.records.report import MemoryStatus
from extractor.sharing import Sharing
from extractor.web.pages.frame import Fields, Framed, go, local
from extractor.web.rendering import link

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


RANKED = 5
SETBACKS_SHOWN = 5

_FIRST_POST = """{
  "scope": %s, "messages": [
    {"role": "user", "content": "My parcel is late."},
    {"role": "assistant", "content": "I traced it. It arrives today."}]}"""

router = APIRouter()


@router.get("/")
def overview(frame: Framed) -> Response:
    scope = frame.scope
    status = frame.caller.memory.status(scope=scope)
    with frame.caller.read() as db:
        outcomes = db.browsing.outcomes_by_day(scope)
        best, worst = (db.browsing.by_usefulness(scope, best=best, limit=RANKED) for best in (True, False))
    return frame.show(
        "overview.html",
        scope=scope,
        status=status,
        delayed=with_next_tries(status.delayed[:SETBACKS_SHOWN], status),
        failures=with_next_tries(status.failures[:SETBACKS_SHOWN], status),
        chart=chart(outcomes),
        best=best,
        worst=worst,
        impact=measure_impact(frame.caller.memory.components.catalog, Filters(scope=scope)),
        origin=str(frame.request.base_url).rstrip("/"),
        sample=_FIRST_POST % json.dumps(scope),
    )


@router.post("/sharing")
def set_sharing(frame: Framed, fields: Fields) -> Response:
    frame.require_every_scope()
    frame.caller.memory.sharing = cast("Sharing", fields.get("sharing", ""))
    return go(link(scope=frame.scope), "shared")


QUEUE_ROWS = 50

Tab = Literal["pending", "failed", "skipped"]


@router.get("/queue")
def queue(frame: Framed, tab: Tab | None = None, at: Annotated[int, Query(ge=0, le=10**9)] = 0) -> Response:
    status = frame.caller.memory.status(scope=frame.scope)
    counts: dict[Tab, int] = {"pending": status.pending, "failed": status.failed, "skipped": status.skipped}
    chosen: Tab = tab or next((name for name, count in counts.items() if count), "pending")
    with frame.caller.read() as db:
        conversations = db.browsing.conversations_with(chosen, frame.scope, at, QUEUE_ROWS)
    return frame.show(
        "queue.html",
        scope=frame.scope,
        status=status,
        counts=counts,
        tab=chosen,
        rows=with_next_tries(conversations, status),
        at=at,
        size=QUEUE_ROWS,
    )


@router.post("/retry")
def retry(frame: Framed, fields: Fields) -> Response:
    frame.caller.memory.retry(scope=frame.scope, conversation_id=fields.get("conversation") or None)
    return go(local(fields.get("then"), link(scope=frame.scope)), "retried")


def with_next_tries(
    conversations: list[Conversation], status: MemoryStatus
) -> list[tuple[Conversation, datetime | None]]:
    return [(conversation, _next_try(conversation, status)) for conversation in conversations]


def _next_try(conversation: Conversation, status: MemoryStatus) -> datetime | None:
    """When a worker will next try the conversation, or None if no time can be promised."""
    if conversation.status != "pending" or not status.workers:
        return None
    trouble = status.trouble
    # While `extract` runs, `due_at` is only the lease that keeps workers away from its conversations.
    if status.extracting:
        return trouble.next_try_at if trouble else None
    if trouble and trouble.kind != "retrying":
        return trouble.next_try_at and max(conversation.due_at, trouble.next_try_at)
    return None if status.in_batches and conversation not in status.delayed else conversation.due_at
