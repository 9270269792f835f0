"""A span, in the one shape that the readers of LangSmith, Langfuse and OpenTelemetry produce."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Literal

from extractor.readers.problems import Origin

SpanKind = Literal["model", "tool", "root", "other"]
"""A `root` span is the application's own run, whose input and output are what the user said and saw."""
Score = tuple[str, object]
"""A score's name and its value."""

LONG_AGO = datetime.min.replace(tzinfo=UTC)


@dataclass
class Span:
    """What is known of a span. Records with the same id fill each other's gaps."""

    origin: Origin
    id: str
    kind: SpanKind | None = None
    parent: str | None = None
    name: str | None = None
    started: datetime | None = None
    ended: datetime | None = None
    thread: str | None = None
    user: str | None = None
    inputs: object = None
    outputs: object = None
    error: str | None = None
    call_id: str | None = None
    events: list[tuple[bool, object]] = field(default_factory=list)
    """Messages that were logged one by one, each with whether it is an output."""
    scores: list[Score] = field(default_factory=list)


def merge_spans(records: Iterable[Span]) -> dict[str, Span]:
    spans: dict[str, Span] = {}
    for record in records:
        span = spans.setdefault(record.id, record)
        if span is record:
            continue
        for name in (attribute.name for attribute in fields(Span) if attribute.name != "origin"):
            if value := getattr(record, name):
                setattr(span, name, getattr(span, name) + value if name in ("events", "scores") else value)
    return spans


def ancestors(span: Span, spans: dict[str, Span]) -> Iterator[Span]:
    seen = {span.id}
    while span.parent in spans and span.parent not in seen:
        span = spans[span.parent]
        seen.add(span.id)
        yield span
