"""Putting together what a log wrote in pieces, and counting once what it wrote twice."""

from collections import Counter
from collections.abc import Sequence

from extractor.readers.conversation import is_blank
from extractor.readers.messages import decode_messages
from extractor.records import Message, ToolCall
from extractor.records.base import digest


def join_steps(messages: Sequence[Message]) -> list[Message]:
    """Rejoin an assistant turn that a log wrote in pieces: its reasoning, then its text, then its calls."""
    joined: list[Message] = []
    for message in without_repeated_calls(messages):
        if is_blank(message):
            continue
        if not joined or not _continues(joined[-1], message):
            joined.append(message)
            continue
        before = joined[-1]
        joined[-1] = before.model_copy(
            update={
                "content": before.content or message.content,
                "reasoning": "\n".join(filter(None, (before.reasoning, message.reasoning))) or None,
                "tool_calls": [*before.tool_calls, *message.tool_calls],
                "at": message.at or before.at,
            }
        )
    return decode_messages(joined)  # Decoding names each result after its call.


def _continues(before: Message, message: Message) -> bool:
    starts_anew = message.content and (before.content or before.tool_calls)
    return before.role == message.role == "assistant" and not starts_anew


def without_repeated_calls(messages: Sequence[Message]) -> list[Message]:
    """Drop the calls that were logged twice.

    Some models give every call the same id, so a repeat is dropped only if it has no result of its own.
    """
    calls = Counter(call.id for message in messages for call in message.tool_calls if call.id)
    results = Counter(message.tool_call_id for message in messages if message.role == "tool")
    suspects = {call_id for call_id, count in calls.items() if count > max(results[call_id], 1)}
    if not suspects or results[None]:
        return list(messages)
    seen: Counter[str] = Counter()

    def is_repeat(call: ToolCall) -> bool:
        if call.id not in suspects:
            return False
        key = digest(call.id, call.name, call.arguments)
        seen[key] += 1
        return seen[key] > max(results[call.id], 1)

    kept = []
    for message in messages:
        own = [call for call in message.tool_calls if not is_repeat(call)]
        if len(own) == len(message.tool_calls):
            kept.append(message)
        elif not is_blank(rest := message.model_copy(update={"tool_calls": own})):
            kept.append(rest)
    return kept
