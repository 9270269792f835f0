"""Give blocks a format. Their text is data: it cannot close a tag, begin a line or pose as a role."""

import re
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Literal

from extractor.errors import InputError
from extractor.prompt_files import prompt
from extractor.recall.blocks import Block
from extractor.records import Message

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

Format = Literal["text", "xml"]

_ENDS: dict[Format, tuple[str, str]] = {
    "text": ("=== Past episodes ===", "=== End of past episodes ==="),
    "xml": ("<past_episodes>", "</past_episodes>"),
}
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ufffe\uffff]")
_MARKER_START = re.compile(r"={3,}(?=\s*(?:end|past))", re.I)
_TAG_START = re.compile(r"<(?![\s=\d])")


def checked(format: Format) -> Format:
    if format not in _ENDS:
        raise InputError(f"format must be text or xml, not {format!r}.")
    return format


def as_prompt(blocks: Sequence[Block], format: Format) -> str:
    parts = (_part(block, block.situation + block.response, format) for block in blocks)
    return _wrapped(format, prompt("frame"), *parts)


def as_messages(blocks: Sequence[Block], format: Format) -> "list[BaseMessage]":
    """Only examples become turns: a warning in the agent's own voice would be copied."""
    from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

    examples = [block for block in blocks if block.kind == "example" and block.response]
    messages: list[BaseMessage] = [
        SystemMessage(as_prompt([block for block in blocks if block not in examples], format))
    ]
    for block in examples:
        messages.append(HumanMessage(_wrapped(format, _part(block, block.situation, format))))
        messages.append(AIMessage(_wrapped(format, _part(block, block.response, format))))
    return messages


def without_injected(message: Message) -> Message | None:
    """Remove what we put into a prompt, so that it is not learnt again. None if that was all of it."""
    text = message.content
    for opening, closing in _ENDS.values():
        kept, rest = [], text
        while (start := rest.find(opening)) >= 0 and (end := rest.find(closing, start)) >= 0:
            kept.append(rest[:start])
            rest = rest[end + len(closing) :]
        text = "".join([*kept, rest])
    if text == message.content:
        return message
    is_empty = not text.strip() and not message.tool_calls and message.role != "tool"
    return None if is_empty else message.model_copy(update={"content": text.strip()})


def _wrapped(format: Format, *parts: str) -> str:
    opening, closing = _ENDS[format]
    return "\n".join([opening, *parts, closing])


def _part(block: Block, fields: list[tuple[str, str]], format: Format) -> str:
    return _element(block, fields) if format == "xml" else _paragraph(block, fields)


def _paragraph(block: Block, fields: list[tuple[str, str]]) -> str:
    heading = f"{block.kind.capitalize()} ({plain_text(', '.join(block.attributes.values()))})"
    return "\n".join(["", heading, *(f"- {_tag(name)}: {plain_text(text)}" for name, text in fields)])


def _element(block: Block, fields: list[tuple[str, str]]) -> str:
    attributes = "".join(
        f' {name}="{escape(_CONTROL.sub(" ", value))}"' for name, value in block.attributes.items()
    )
    lines = [
        f"<{_tag(name)}>{escape(_CONTROL.sub(' ', text), quote=False)}</{_tag(name)}>"
        for name, text in fields
    ]
    return "\n".join([f"<{block.kind}{attributes}>", *lines, f"</{block.kind}>"])


def _tag(name: str) -> str:
    tag = re.sub(r"[^A-Za-z0-9_]", "_", name)
    is_taken = tag.lower() in ("system", "user", "assistant", "human", "example", "warning", "past_episodes")
    return f"field_{tag}" if is_taken or not tag[:1].isalpha() else tag


def plain_text(text: str) -> str:
    """Only what could pass for our markers, a tag or a control token changes, so `a < b === c` stays."""
    return _TAG_START.sub("‹", _MARKER_START.sub("=", _CONTROL.sub(" ", text)))
