"""Give blocks a format. Their text is data: it cannot close a tag, begin a line or pose as a role."""

import re
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Literal

from extractor.prompt_files import prompt
from extractor.recall.blocks import Block
from extractor.records import Message

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

Format = Literal["xml", "text"]

_XML = ("<past_episodes>", "</past_episodes>")
_TEXT = ("=== Past episodes ===", "=== End of past episodes ===")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ufffe\uffff]")


def as_xml(blocks: Sequence[Block]) -> str:
    return _wrapped(
        _XML, prompt("frame"), *(_element(block, block.situation + block.response) for block in blocks)
    )


def as_text(blocks: Sequence[Block]) -> str:
    paragraphs = []
    for block in blocks:
        lines = [f"- {_tag(name)}: {plain_text(text)}" for name, text in block.situation + block.response]
        paragraphs.append(
            "\n".join(
                [f"\n{block.kind.capitalize()} ({plain_text(', '.join(block.attributes.values()))})", *lines]
            )
        )
    return _wrapped(_TEXT, prompt("frame"), *paragraphs)


def as_messages(blocks: Sequence[Block]) -> "list[BaseMessage]":
    """Only examples become turns: a warning in the agent's own voice would be copied."""
    from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

    examples = [block for block in blocks if block.kind == "example" and block.response]
    messages: list[BaseMessage] = [
        SystemMessage(as_xml([block for block in blocks if block not in examples]))
    ]
    for block in examples:
        messages.append(HumanMessage(_wrapped(_XML, _element(block, block.situation))))
        messages.append(AIMessage(_wrapped(_XML, _element(block, block.response))))
    return messages


def without_injected(message: Message) -> Message | None:
    """Remove what we put into a prompt, so that it is not learnt again. None if that was all of it."""
    text = message.content
    for opening, closing in (_XML, _TEXT):
        kept, rest = [], text
        while (start := rest.find(opening)) >= 0 and (end := rest.find(closing, start)) >= 0:
            kept.append(rest[:start])
            rest = rest[end + len(closing) :]
        text = "".join([*kept, rest])
    if text == message.content:
        return message
    is_empty = not text.strip() and not message.tool_calls and message.role != "tool"
    return None if is_empty else message.model_copy(update={"content": text.strip()})


def _wrapped(ends: tuple[str, str], *parts: str) -> str:
    return "\n".join([ends[0], *parts, ends[1]])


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
    return re.sub("={3,}", "=", _CONTROL.sub(" ", text)).replace("<", "‹")
