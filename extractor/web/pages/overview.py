"""The overview and the queue: outcomes over time, impact, cost, and what holds work up."""

import json
import time
from datetime import datetime
from typing import Annotated, Literal, cast

from fastapi import APIRouter, Query, Response

from extractor.evaluation.impact import Impact, measure_impact
from extractor.records import Filters
from extractor.records.conversation import Conversation
from extractor.records.report import MemoryStatus
from extractor.sharing import Sharing
from extractor.web.pages.chart import chart
from extractor.web.pages.frame import Fields, Frame, Framed, go, local
from extractor.web.rendering import link

RANKED = 5
SETBACKS_SHOWN = 5
SLOW_IMPACT_SECONDS = 0.5
KEEP_IMPACT_SECONDS = 300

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
        outcomes = chart(db.browsing, scope)
        best, worst = (db.browsing.by_usefulness(scope, best=best, limit=RANKED) for best in (True, False))
    return frame.show(
        "overview.html",
        status=status,
        delayed=with_next_tries(status.delayed[:SETBACKS_SHOWN], status),
        failures=with_next_tries(status.failures[:SETBACKS_SHOWN], status),
        chart=outcomes,
        best=best,
        worst=worst,
        impact=_impact(frame),
        origin=str(frame.request.base_url).rstrip("/"),
        sample=_FIRST_POST % json.dumps(scope),
    )


def _impact(frame: Frame) -> Impact:
    """A comparison that is slow to make has so many conversations that a few minutes do not change it."""
    kept: dict[str, tuple[float, Impact]] = frame.request.app.state.impacts
    started = time.monotonic()
    if (known := kept.get(frame.scope)) and started < known[0]:
        return known[1]
    impact = measure_impact(frame.caller.memory.components.catalog, Filters(scope=frame.scope))
    if time.monotonic() - started > SLOW_IMPACT_SECONDS and impact.interval:
        kept[frame.scope] = (started + KEEP_IMPACT_SECONDS, impact)
    return impact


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
