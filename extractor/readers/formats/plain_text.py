"""Transcripts of `Name: text` lines, with optional timestamps and turns that span several lines."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import TextIO

from extractor.errors import InputError, TooLargeError
from extractor.readers.conversation import assemble
from extractor.readers.formats.labels import STAMP, speaker_labels
from extractor.readers.formats.whatsapp import as_plain_lines
from extractor.readers.limits import MAX_RECORD_CHARACTERS, megabytes
from extractor.readers.options import ReadOptions
from extractor.readers.problems import Item, Origin, UnknownFormatError, reported
from extractor.readers.roles import role_named
from extractor.readers.speakers import cast_speakers
from extractor.readers.times import Dates, is_time_alone
from extractor.records import Message

_NEW_CONVERSATION = re.compile(
    r"[\s=#*-]*(?:conversation|chat|call|ticket|session|dialog(?:ue)?|transcript)"
    r"(?: id)?[ :#]+[\w-]*\d[\w-]*[\s=#*:-]*",
    re.IGNORECASE,
)
_DATE_LINE = re.compile(
    rf"(?i:date|started|chat started|time)[^:\d]{{0,12}}:?\s*(?:[A-Z][a-z]+day,? )?({STAMP})"
)
_MAX_HEADING_LINES = 80
_RULE = re.compile(r"\s*[-=_*]{3,}\s*")


def looks_like_transcript(head: str, agents: Sequence[str]) -> bool:
    lines = as_plain_lines(head.split("\n"))
    labels = speaker_labels(lines, agents)
    lines = [line for line in lines if line.strip()]
    if not labels or labels[0].line > _MAX_HEADING_LINES or lines[0].lstrip().startswith("<"):
        return False
    sides = {label.role for label in labels} & {"user", "assistant"}
    if len(sides) == 2 or (sides and len(labels) == len(lines)):
        return True
    # With names alone, speakers must take turns through much of the text, unlike the keys of YAML or CSS.
    labels = [label for label in labels if label.stamp or not label.is_indented]
    turns = Counter(label.key for label in labels)
    takes_turns = len(turns) > 1 and (bool(sides) or len(labels) > len(turns) or len(lines) == 2)
    return takes_turns and len(labels) * 6 >= len(lines)


def ends_in_speech(lines: Sequence[str], agents: Sequence[str]) -> bool:
    """Whether the last of these lines is something a user or an agent says."""
    labels = speaker_labels(lines, agents)
    sides = {label.role for label in labels} & {"user", "assistant"}
    return len(sides) == 2 or (bool(sides) and labels[-1].line == len(lines) - 1)


def read_plain_text(name: str, text: TextIO, options: ReadOptions) -> Iterator[Item]:
    content = text.read(MAX_RECORD_CHARACTERS + 1)
    if len(content) > MAX_RECORD_CHARACTERS:
        raise TooLargeError(
            f"a plain transcript is limited to {megabytes(MAX_RECORD_CHARACTERS)}; split the file"
        )
    lines = content.rstrip().split("\n")
    if lines[0].startswith("```") and lines[-1] == "```":  # copied with its code fence
        lines = ["", *lines[1:-1]]
    lines = as_plain_lines(lines)
    labels = speaker_labels(lines, options.agents)
    if not labels:
        raise UnknownFormatError("no line starts with a speaker; write turns like `Customer: text`")
    dates = Dates(options.date_order)
    dates.learn(label.stamp for label in labels)
    starts = [
        0,
        *(n for n, line in enumerate(lines) if len(line) < 120 and _NEW_CONVERSATION.fullmatch(line)),
    ]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        origin = Origin(name, start + 1)
        yield from reported(origin, _conversation, origin, lines[start:end], options, dates)


def _conversation(origin: Origin, lines: list[str], options: ReadOptions, dates: Dates) -> Iterator[Item]:
    messages, warning = read_turns(lines, options.agents, dates, origin.line or 1)
    if warning:
        yield origin.warning(warning)
    if messages:
        yield assemble(messages, id=None)


def read_turns(
    lines: list[str], agents: Sequence[str], dates: Dates, first_line: int = 1
) -> tuple[list[Message], str | None]:
    """The turns of one conversation, and any doubt about their roles."""
    labels = speaker_labels(lines, agents)
    if not labels:
        return [], None
    casting = cast_speakers({label.key: label.role for label in labels}, agents)
    heading_dates = (
        found[1] for line in lines[: labels[0].line] if (found := _DATE_LINE.match(line.strip()))
    )
    latest = next(filter(None, map(dates.parse, heading_dates)), None)
    messages = []
    for label, end in zip(labels, [*(label.line for label in labels[1:]), len(lines)], strict=True):
        try:
            latest = _time_of(label.stamp, latest, dates)
        except InputError as error:
            raise InputError(f"line {first_line + label.line}: {error}") from error
        body = [lines[label.line][label.text_start :], *lines[label.line + 1 : end]]
        while body and (not body[-1].strip() or _RULE.fullmatch(body[-1])):
            body.pop()
        text = "\n".join(line.rstrip() for line in body).strip()
        role = casting.roles[label.key]
        # A printed log shows a turn that only called a tool as Python's None.
        text = "" if role == "assistant" and text == "None" else text
        messages.append(
            Message(role=role, content=text, name=None if role_named(label.name) else label.name, at=latest)
        )
    return messages, casting.warning


def _time_of(stamp: str | None, latest: datetime | None, dates: Dates) -> datetime | None:
    """A time of day takes its date from the turn or the heading before it."""
    if stamp is None or not is_time_alone(stamp):
        return dates.parse(stamp) or latest
    if latest is None or int(stamp.partition(":")[0]) > 23:
        return latest
    moment = dates.parse(f"{latest.date()} {stamp}")
    is_after_midnight = moment and latest - moment > timedelta(hours=12) and latest.year < 9999
    return moment + timedelta(days=1) if moment and is_after_midnight else moment
