"""Give blocks a format. Their text is data: it cannot close a tag, begin a line or pose as a role."""

import re
from collections.abc import Sequence
from html import escape
from itertools import groupby
from typing import TYPE_CHECKING

from extractor.errors import InputError
from extractor.prompt_files import prompt_text
from extractor.recall.blocks import FULL_LENGTH, WHOLE, Block, episode_shaper
from extractor.recall.steps import Line
from extractor.records import StoredEpisode
from extractor.records.episode import QUOTING_WRITERS
from extractor.text.injected import MARKERS
from extractor.text.injected import Format as Format
from extractor.text.strings import shorten, unquoted

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

CONTINUATION = "\n  | "
"""It begins every line of a command but the first."""

# The records of these kinds are a line each, under one heading.
_LIST_HEADINGS = {
    "takeaway": "Takeaways of similar cases",
    "caution": "Caution: this call has often failed in this way (last on {latest})",
    "next_step": "What came next at this point, in well-handled cases up to {latest}",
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
_MARKUP = re.compile(r"[\\`*<~]|\](?=[(\[:])|(?<!\w)_|_(?!\w)|^[#>+-]")
_MENTION = re.compile(r"(?<!\w)@[^\s`]+")
_STARTS_PLAINLY = re.compile(r"(?:An?|The) ")
_LESSON_PARTS = (("do", ""), ("avoid", "Avoid: "))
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


def example_texts(episode: StoredEpisode) -> dict[str, str]:
    """An example for a few-shot template: `input`, `output`, the schema's fields, and what heads a block.

    A field that is empty or withheld is there too, since a template needs each by its name.
    """
    block = episode_shaper(episode)(WHOLE)
    texts = dict.fromkeys(["thoughts", "takeaway"], "")
    texts |= {name: unquoted(value) if value else "" for name, value in episode.content.items()}
    texts = {
        name: shorten(text, FULL_LENGTH) for name, text in (texts | {"input": episode.situation}).items()
    }
    texts |= {line.name: line.text for line in block.lines if line.name in texts}
    example = {name: plain_text(Line(name, text)) for name, text in texts.items()}
    told = (
        "action" in episode.content
        and episode.model not in QUOTING_WRITERS
        and "steps" not in episode.edited_fields
    )
    steps = [plain_text(line) for line in block.lines if line.name in ("call", "reply", "step")]
    output = [example["action"], *steps] if told else steps or [example.get("action", "")]
    return example | {"output": "\n".join(output)} | block.attributes


def as_markdown(block: Block) -> str:
    """A list item of one line, which holds no markup and nothing that a coding agent would import or run."""
    texts = [(line.name, _markdown(line)) for line in block.lines]
    if block.kind == "lesson":
        fields = dict(texts)
        when = re.sub(r"(?i)^(?:when|if)\s+", "", fields["when"]).rstrip(".:")
        advice = [_sentence(fields[name], lead) for name, lead in _LESSON_PARTS if name in fields]
        text = (
            f"When {when[0].lower() + when[1:] if _STARTS_PLAINLY.match(when) else when}: {' '.join(advice)}"
        )
    elif block.kind == "fix":
        (_, failed), *calls = texts
        text = f"{failed}. Got past it with {', then '.join(call for _, call in calls)}."
    else:
        text = " ".join(_sentence(one, "Avoid: " if name == "avoid" else "") for name, one in texts)
    notes = _markdown(Line("", ", ".join(block.attributes.values())))
    return f"- {text} ({notes})" if notes else f"- {text}"


def _sentence(text: str, lead: str) -> str:
    return f"{lead}{text}{'.' * text[-1:].isalnum()}"


def _markdown(line: Line) -> str:
    text = plain_text(line).replace(CONTINUATION, " ; ")
    if line.is_code:
        return _code_span(text)
    # The odd parts are the text's own code spans.
    parts = re.split(r"(?<![`\\])`([^`]+)`(?!`)", text)
    parts[::2] = [_MARKUP.sub(r"\\\g<0>", part) for part in parts[::2]]
    parts[::2] = [_MENTION.sub(lambda found: _code_span(found[0]), part) for part in parts[::2]]
    parts[1::2] = map(_code_span, parts[1::2])
    return "".join(parts).replace("!`", "! `")


def _code_span(code: str) -> str:
    # "!`" runs a command in a skill, and "<!--" could pass for the mark that ends our section of a file.
    code = code.replace("!`", "! `").replace("<!--", "‹!--")
    fence = "`" * (max(map(len, re.findall("`+", code)), default=0) + 1)
    return f"{fence} {code} {fence}" if "`" in code or code.endswith("!") else f"`{code}`"


def _frame(name: str, blocks: Sequence[Block]) -> str:
    dates = {block.attributes.get("date") for block in blocks if block.kind != "preference"} - {None}
    needed = {
        name: True,
        "frame_dates": len(dates) > 1,
        "frame_limits": any("limit" in (block.kind, block.attributes.get("purpose")) for block in blocks),
        "frame_slots": any(block.has_slots for block in blocks),
    }
    return " ".join(prompt_text(sentence) for sentence in needed if needed[sentence])


def _framed(blocks: Sequence[Block], format: Format, frame: str) -> str:
    parts = [frame]
    for kind, group in groupby(blocks, key=lambda block: block.kind):
        some = list(group)
        if format == "text" and kind in _LIST_HEADINGS:
            latest = max(block.attributes.get("last", "") for block in some)
            parts.append(f"\n{_LIST_HEADINGS[kind].format(latest=latest)}")
            parts += [f"- {_label(block, latest)}: {_written(block, format)}" for block in some]
        else:
            parts += [_written(block, format) for block in some]
    return _wrapped(format, *parts)


def _label(block: Block, latest: str) -> str:
    if block.kind == "takeaway":
        return ", ".join(block.attributes.values())
    last = block.attributes["last"]
    return f"{block.lines[0].name} ({block.attributes['cases']}{f', last on {last}' * (last != latest)})"


def _written(block: Block, format: Format) -> str:
    if format not in block.written:
        if format == "xml":
            block.written[format] = _element(block, block.lines)
        elif block.kind in _LIST_HEADINGS:
            block.written[format] = plain_text(block.lines[0])
        else:
            block.written[format] = _paragraph(block, block.lines)
    return block.written[format]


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
    if block.kind == "takeaway":
        return f"<takeaway{attributes}>{escape(_without_controls(lines[0]), quote=False)}</takeaway>"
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
