"""Conversations that have given no episodes: pending, failed and skipped, each with its reason."""

from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from extractor.records.conversation import Conversation
from extractor.records.report import MemoryStatus
from extractor.web.pages.forms import Fields, go, local
from extractor.web.pages.frame import Framed
from extractor.web.rendering import link

PAGE_SIZE = 50

Tab = Literal["pending", "failed", "skipped"]

router = APIRouter()


@router.get("/queue")
def queue(frame: Framed, tab: Tab | None = None, at: Annotated[int, Query(ge=0, le=10**9)] = 0) -> Response:
    status = frame.caller.memory.status(scope=frame.scope)
    counts: dict[Tab, int] = {"pending": status.pending, "failed": status.failed, "skipped": status.skipped}
    chosen: Tab = tab or next((name for name, count in counts.items() if count), "pending")
    conversations = frame.caller.browse.conversations_with(chosen, frame.scope, at, PAGE_SIZE)
    return frame.show(
        "queue.html",
        scope=frame.scope,
        status=status,
        counts=counts,
        tab=chosen,
        rows=with_next_tries(conversations, status),
        at=at,
        size=PAGE_SIZE,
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
