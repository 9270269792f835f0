"""The part of a live conversation that recall reads, so that a long one costs no more than a short one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from extractor.readers.messages import MessageDecoder
from extractor.readers.times import Dates
from extractor.records import Message
from extractor.text.injected import without_injected

LAST_MESSAGES = 60
USER_TURNS = 6
"""An agent may take hundreds of steps for one request, so this many user turns are read wherever they are."""


@dataclass(frozen=True)
class History:
    """Messages without what memory put into them."""

    messages: list[Message]
    numbers: list[int]
    """Their places in the whole conversation, from 1."""


def recent_history(given: str | Iterable[Any]) -> History:
    """Of a text, or of messages in any shape that the readers know."""
    if isinstance(given, str):
        numbered = [(1, Message(role="user", content=given))]
    elif isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        numbered = _decoded(given, 0)  # It raises the readers' own error.
    else:
        items = given if isinstance(given, list | tuple) else list(given)
        skipped = max(len(items) - LAST_MESSAGES, 0)
        numbered = _decoded(items[skipped:], skipped)
        missing = max(USER_TURNS - sum(message.role == "user" for _, message in numbered), 0)
        numbered[:0] = reversed(list(islice(_user_turns_before(skipped, items), missing)))
    kept = [(number, message) for number, raw in numbered if (message := without_injected(raw))]
    return History([message for _, message in kept], [number for number, _ in kept])


def _decoded(items: object, skipped: int) -> list[tuple[int, Message]]:
    decoder = MessageDecoder(Dates())
    decoder.number = skipped
    return list(enumerate(decoder.decode(items), skipped + 1))


def _user_turns_before(end: int, items: Sequence[Any]) -> Iterator[tuple[int, Message]]:
    """Newest first."""
    for at in range(end - 1, -1, -1):
        if _may_be_the_users(items[at]):
            yield from (pair for pair in _decoded([items[at]], at) if pair[1].role == "user")


def _may_be_the_users(item: Any) -> bool:
    """A glance that spares decoding what is plainly the agent's or a tool's."""
    if isinstance(item, dict):
        role = item.get("role") or item.get("type")
        content = item.get("content")
        if isinstance(content, list) and content and isinstance(content[-1], dict):
            role = "tool" if content[-1].get("type") == "tool_result" else role
    elif isinstance(item, tuple) and item:
        role = item[0]
    else:
        # In this order, because a missing attribute is slow on a LangChain message.
        role = item.role if isinstance(item, Message) else getattr(item, "type", None)
    return role not in ("assistant", "ai", "model", "tool", "system", "function_call", "function_call_output")
