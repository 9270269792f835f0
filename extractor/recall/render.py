"""Give blocks a format. Their text is data: it cannot close a tag, begin a line or pose as a role."""

import re
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from extractor.errors import InputError
from extractor.prompt_files import prompt
from extractor.recall.blocks import Block
from extractor.transcripts.injected import MARKERS
from extractor.transcripts.injected import Format as Format

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ufffe\uffff]")
_MARKER_START = re.compile(r"={3,}(?=\s*(?:end|past))", re.I)
_TAG_START = re.compile(r"<(?![\s=\d])")


def checked(format: Format) -> Format:
    if format not in MARKERS:
        raise InputError(f"format must be text or xml, not {format!r}.")
    return format


def as_prompt(blocks: Sequence[Block], format: Format, frame: str = "frame") -> str:
    parts = (_part(block, block.situation + block.response, format) for block in blocks)
    return _wrapped(format, prompt(frame), *parts)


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


def _wrapped(format: Format, *parts: str) -> str:
    opening, closing = MARKERS[format]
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
