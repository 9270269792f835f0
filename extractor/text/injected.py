"""The markers around what memory puts into a prompt, and how to take that out of a message again."""

import re
from typing import Literal

from extractor.records import Message

Format = Literal["text", "xml"]

MARKERS: dict[Format, tuple[str, str]] = {
    "text": ("=== Past episodes ===", "=== End of past episodes ==="),
    "xml": ("<past_episodes>", "</past_episodes>"),
}


def without_injected(message: Message) -> Message | None:
    """Remove what we put into a prompt, so that it is not learnt again. None if that was all of it."""
    text = message.content
    for opening, closing in MARKERS.values():
        kept, at = [], 0
        while (start := text.find(opening, at)) >= 0 and (end := text.find(closing, start)) >= 0:
            kept.append(text[at:start])
            at = end + len(closing)
        text = "".join([*kept, text[at:]])
    if text == message.content:
        return message
    # Gemini CLI wraps what a hook adds.
    text = re.sub(r"<hook_context>\s*</hook_context>", "", text)
    is_empty = not text.strip() and not message.tool_calls and message.role != "tool"
    return None if is_empty else message.model_copy(update={"content": text.strip()})
