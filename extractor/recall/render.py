"""Give blocks a format. Their text is data: it cannot close a tag, begin a line or pose as a role."""

import re
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from extractor.errors import InputError
from extractor.prompt_files import prompt
from extractor.recall.blocks import Block
from extractor.recall.steps import Line
from extractor.text.injected import MARKERS
from extractor.text.injected import Format as Format

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

CONTINUATION = "\n  | "
"""It begins every line of a command but the first."""

# The records of these kinds are a line each, under one heading.
_LIST_HEADINGS = {
    "takeaway": "Takeaways",
    "caution": "Caution: this call has often failed in this way",
    "next_step": "What came next at this point, in cases that went well",
}
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
_MARKER_START = re.compile(r"={3,}(?=\s*(?:end|past))", re.I)
_TAG_START = re.compile(r"<(?![\s=\d])")
_CLOSING_TAG = re.compile(r"</([\w:.-]*)")
_SPEAKER_TAG = re.compile(
    r"<(?=[|｜]|/?s>|/?[\w:-]{0,40}?(?:sys|user|assistant|human|developer|instr|tool|function|invoke|think"
    r"|_turn|past_episodes)[\w:-]{0,40}(?:[>/]|\s+[\w-]+=|\s*>))",
    re.I,
)
_SLOT = re.compile(r"(?<![^\W_])\[[a-z]{2,}(?: [a-z]+)?\]")
_TAKEN_TAGS = ("system", "user", "assistant", "human", "example", "warning", "limit", "past_episodes")


def checked(format: Format) -> Format:
    if format not in MARKERS:
        raise InputError(f"format must be text or xml, not {format!r}.")
    return format


def as_prompt(blocks: Sequence[Block], format: Format, frame: str = "frame") -> str:
    return _framed(blocks, format, _frame(frame, blocks))


def as_messages(blocks: Sequence[Block], format: Format) -> "list[BaseMessage]":
    """Only examples become turns: a warning in the agent's own voice would be copied."""
    from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

    system, *turns = message_texts(blocks, format)
    messages: list[BaseMessage] = [SystemMessage(system)]
    for asked, answered in zip(turns[::2], turns[1::2], strict=True):
        messages += [HumanMessage(asked), AIMessage(answered)]
    return messages


def message_texts(blocks: Sequence[Block], format: Format) -> list[str]:
    examples = [block for block in blocks if block.kind == "example" and block.situation and block.lines[1:]]
    texts = [_framed([block for block in blocks if block not in examples], format, _frame("frame", blocks))]
    part = _element if format == "xml" else _paragraph
    for block in examples:
        asked = [line for line in block.lines if line is block.situation]
        answered = [line for line in block.lines if line is not block.situation]
        texts += [_wrapped(format, part(block, lines)) for lines in (asked, answered)]
    return texts


def plain_text(line: Line) -> str:
    """Only what could pass for our markers, a tag or a control token changes, so `a < b === c` stays."""
    text = _without_controls(line)
    if line.is_code:
        # Code keeps `<<EOF` and `List<int>`, but cannot speak as a role or close a tag that it did not open.
        code = _SPEAKER_TAG.sub("‹", text)
        text = _CLOSING_TAG.sub(
            lambda tag: tag[0] if f"<{tag[1]}" in code[: tag.start()] else f"‹/{tag[1]}", code
        )
    else:
        text = _TAG_START.sub("‹", text)
    return _MARKER_START.sub("=", text)


def _frame(name: str, blocks: Sequence[Block]) -> str:
    sentences = [prompt(name)]
    if any(block.kind == "limit" for block in blocks):
        sentences.append(prompt("frame_limits"))
    if any(_SLOT.search(line.text) for block in blocks for line in block.lines):
        sentences.append(prompt("frame_slots"))
    return " ".join(sentences)


def _framed(blocks: Sequence[Block], format: Format, frame: str) -> str:
    if format == "xml":
        return _wrapped(format, frame, *(_element(block, block.lines) for block in blocks))
    parts = []
    for at, block in enumerate(blocks):
        if block.kind not in _LIST_HEADINGS:
            parts.append(_paragraph(block, block.lines))
            continue
        if not at or blocks[at - 1].kind != block.kind:
            parts.append(f"\n{_LIST_HEADINGS[block.kind]}")
        parts += [
            f"- {line.name} ({', '.join(block.attributes.values())}): {plain_text(line)}"
            for line in block.lines
        ]
    return _wrapped(format, frame, *parts)


def _wrapped(format: Format, *parts: str) -> str:
    opening, closing = MARKERS[format]
    return "\n".join([opening, *parts, closing])


def _paragraph(block: Block, lines: list[Line]) -> str:
    attributes = plain_text(Line("", ", ".join(block.attributes.values())))
    heading = f"{block.kind.capitalize()} ({attributes})"
    return "\n".join(["", heading, *(f"- {_tag(line.name)}: {plain_text(line)}" for line in lines)])


def _element(block: Block, lines: list[Line]) -> str:
    attributes = "".join(
        f' {name}="{escape(_CONTROL.sub(" ", value))}"' for name, value in block.attributes.items()
    )
    children = [
        f"<{_tag(line.name)}>{escape(_without_controls(line), quote=False)}</{_tag(line.name)}>"
        for line in lines
    ]
    return "\n".join([f"<{block.kind}{attributes}>", *children, f"</{block.kind}>"])


def _without_controls(line: Line) -> str:
    parts = line.text.split("\n") if line.is_code else [line.text]
    return CONTINUATION.join(_CONTROL.sub(" ", part) for part in parts)


def _tag(name: str) -> str:
    tag = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return f"field_{tag}" if tag.lower() in _TAKEN_TAGS or not tag[:1].isalpha() else tag
