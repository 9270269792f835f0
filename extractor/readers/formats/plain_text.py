"""Transcripts of `Name: text` lines, with optional timestamps."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from typing import TextIO

from extractor.errors import InputError, TooLargeError
from extractor.readers.accounting import Item, Origin, UnknownFormatError
from extractor.readers.conversation import assemble
from extractor.readers.formats import JsonRecord
from extractor.readers.formats.text_calls import with_text_calls
from extractor.readers.formats.whatsapp import as_plain_lines
from extractor.readers.options import MAX_MESSAGES, MAX_RECORD_CHARACTERS, ReadOptions, check_count, too_large
from extractor.readers.speakers import cast_speakers, is_named_agent, role_named, role_within
from extractor.readers.times import Dates, is_time_alone
from extractor.readers.values import as_word, snake_case
from extractor.records import Message, Role

_NEW_CONVERSATION = re.compile(
    r"[\s=#*-]*(?:conversation|chat|call|ticket|session|dialog(?:ue)?|transcript)"
    r"(?: id)?[ :#]+[\w-]*\d[\w-]*[\s=#*:-]*",
    re.IGNORECASE,
)
_REACT_STEP = re.compile(r"^(Thought|Action|Observation)(?: \d+)?:")
_MAX_HEADING_LINES = 80
_RULE = re.compile(r"\s*[-=_*]{3,}\s*")

_TIME = r"\d{1,2}(?::\d\d){1,2}(?:[.,]\d{1,9})?(?:\s?[AaPp]\.?[Mm]\.?)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = rf"\d{{1,4}}[./-]\d\d?[./-]\d{{1,4}}|\d\d?[ -]{_MONTH}[ -]\d{{4}}|{_MONTH} \d\d?,? \d{{4}}"
_ZONE = r"(?:Z| ?[+-]\d\d:?\d\d| (?:UTC|GMT|[A-Z]{1,2}[SDE]S?T)\b)?"
STAMP = rf"(?:{_DAY})(?:(?:T|,? (?:at )?){_TIME}{_ZONE})?|{_TIME}"
_DATE_LINE = re.compile(
    rf"(?i:date|started|chat started|time)[^:\d]{{0,12}}:?\s*(?:[A-Z][a-z]+day,? )?({STAMP})"
)
_BOLD = r"(?:\*\*|__)"
_NAME = r"[^\W_][^:：,;\"{}\[\]()*\t!?]{0,39}?|\+[\d ()-]{6,20}"
_LABEL = re.compile(
    r"[\u200e\u200f]?(?P<indent>[ \t]*+(?:[-*•>] |\d{1,3}\. )?)(?P<heading>#{1,4} )?"
    rf"(?:[\[(]?(?P<before>{STAMP})[\])]?[ \t]*+[-–|]?[ \t]*+)?"
    rf"(?P<bold>{_BOLD})?\[?(?P<name>{_NAME})\]?{_BOLD}?"
    rf"(?: ?\((?P<aside>[^():]{{1,30}})\))??(?: ?[\[(](?P<after>{STAMP})[\])])?{_BOLD}?[ \t]?"
    # A colon, but not that of a URL or a time; a Markdown heading needs none.
    rf"(?:(?:(?<!\d)[:：]|[:：](?!\d))(?!//)(?(bold){_BOLD}?)|(?(heading)$|(?!)))"
)
# After a full date and time, a sender's name may hold anything, such as emoji and commas.
_STAMPED_LABEL = re.compile(rf"(?P<before>(?:{_DAY}) \d\d:\d\d:\d\d) - (?P<name>[^:\s][^:]{{0,59}}):(?= |$)")
# Words that start a field or a remark within a turn more often than they name a speaker.
_FIELD_WORDS = frozenset(
    """id name number no email phone address date time subject status total summary note notes step option
    example reason order ticket topic title duration rating tags type url price amount error warning tip ps
    details description result output input thought action model contact team member lead manager support
    answer question function observation""".split()
)
_INITIALS: dict[str, Role] = {"q": "user", "a": "assistant"}
_DOUBTFUL_ROLES = _FIELD_WORDS.union(_INITIALS) - {"manager", "support"}


def looks_like_transcript(head: str, agents: Sequence[str]) -> bool:
    lines = _with_react_turns(as_plain_lines(head.split("\n")))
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
        raise TooLargeError(too_large("the plain transcript"))
    lines = content.rstrip().split("\n")
    if lines[0].startswith("```") and lines[-1] == "```":  # copied with its code fence
        lines = ["", *lines[1:-1]]
    lines = as_plain_lines(lines)
    if not any(_candidate_labels(lines, options.agents)):
        raise UnknownFormatError("no line starts with a speaker; write turns like `Customer: text`")
    headings = (n for n, line in enumerate(lines) if len(line) < 120 and _NEW_CONVERSATION.fullmatch(line))
    chats = {start + 1: lines[start:end] for start, end in pairwise([0, *headings, len(lines)])}
    dates = Dates(options.date_order)
    dates.learn(label.stamp for chat in chats.values() for label in _candidate_labels(chat, options.agents))

    def conversation(record: JsonRecord) -> Iterator[Item]:
        if messages := read_turns(record.fields["lines"], options.agents, record):
            yield assemble(with_text_calls(messages), id=None)

    for line, chat in chats.items():
        yield from JsonRecord({"lines": chat}, Origin(name, line), dates).read_by(conversation)


def read_turns(lines: list[str], agents: Sequence[str], record: JsonRecord) -> list[Message]:
    """The turns of one conversation. Any doubt about their roles is noted on `record`."""
    lines = _with_react_turns(lines)
    if not (labels := speaker_labels(lines, agents)):
        return []
    roles, warning = cast_speakers({label.key: label.role for label in labels}, agents)
    record.doubt(warning)
    stamps = (found[1] for line in lines[: labels[0].line] if (found := _DATE_LINE.match(line.strip())))
    latest = next(filter(None, map(record.dates.parse, stamps)), None)
    messages = []
    for label, end in zip(labels, [*(label.line for label in labels[1:]), len(lines)], strict=True):
        try:
            latest = _time_of(label.stamp, latest, record.dates)
        except InputError as error:
            raise InputError(f"line {(record.origin.line or 1) + label.line}: {error}") from error
        body = [lines[label.line][label.text_start :], *lines[label.line + 1 : end]]
        while body and (not body[-1].strip() or _RULE.fullmatch(body[-1])):
            body.pop()
        text = "\n".join(line.rstrip() for line in body).strip()
        role = roles[label.key]
        # A printed log shows a turn that only called a tool as Python's None.
        text = "" if role == "assistant" and text == "None" else text
        name = None if role_named(label.name) else label.name
        messages.append(Message(role=role, content=text, name=name, at=latest))
    return messages


def _with_react_turns(lines: list[str]) -> list[str]:
    """A ReAct trace labels the agent's turns only by their kind."""
    kinds = {found[1] for line in lines if (found := _REACT_STEP.match(line))}
    if not {"Thought", "Action", "Observation"} <= kinds:
        return lines
    starts = ("Thought", "Final Answer:")
    return [f"Assistant: {one}" if one.startswith(starts) else _REACT_STEP.sub(r"\1:", one) for one in lines]


def _time_of(stamp: str | None, latest: datetime | None, dates: Dates) -> datetime | None:
    """A time of day takes its date from the turn or the heading before it."""
    if stamp is None or not is_time_alone(stamp):
        return dates.parse(stamp) or latest
    if latest is None or int(stamp.partition(":")[0]) > 23:
        return latest
    moment = dates.parse(f"{latest.date()} {stamp}")
    is_after_midnight = moment and latest - moment > timedelta(hours=12) and latest.year < 9999
    return moment + timedelta(days=1) if moment and is_after_midnight else moment


@dataclass(frozen=True)
class Label:
    """A `Name:` at the start of a line, which may start a turn."""

    line: int
    name: str
    key: str
    role: Role | None
    stamp: str | None
    text_start: int
    is_indented: bool


def speaker_labels(lines: Sequence[str], agents: Sequence[str]) -> list[Label]:
    """The labels that start a turn. `Total: 12` and `Order number: 7` are part of one."""
    labels = list(_candidate_labels(lines, agents))
    check_count(len(labels))
    labels = _after_cast_list(labels, lines)
    if sum(not label.is_indented for label in labels if label.role) > 1:
        labels = [label for label in labels if not label.is_indented]
    stamped = [label for label in labels if label.stamp]
    if len(stamped) > 1 and len(stamped) >= sum(1 for label in labels if label.role and not label.stamp):
        return [label for label in labels if label.stamp or (label.role and label.line > stamped[0].line)]
    labels = _without_field_roles(labels)
    roles = {label.role for label in labels}
    named = [label for label in labels if label.role or _is_name(label.name)]
    counts = Counter(label.key for label in named)
    # A name that stands between two turns of one other speaker is answering them.
    answers = Counter(
        label.key
        for before, label, after in zip(named, named[1:], named[2:], strict=False)
        if before.key == after.key != label.key
    )
    if {"user", "assistant"} <= roles:
        speakers = {key for key in counts if answers[key] > 1 and answers[key] * 2 >= counts[key]}
    else:
        speakers = {key for key in counts if counts[key] > 1 or answers[key] or len(counts) <= 2}
    return [label for label in named if label.role or label.key in speakers]


def _after_cast_list(labels: list[Label], lines: Sequence[str]) -> list[Label]:
    """`Agent: Sam Lee` in a heading introduces a speaker, and is not something that was said."""
    if not labels:
        return labels
    end = next((n for n in range(labels[0].line, len(lines)) if not lines[n].strip()), len(lines))
    heading = [label for label in labels if label.line < end]
    rest = [label for label in labels if label.line > end]
    cast = {lines[label.line][label.text_start :].strip(): label.role for label in heading if label.role}
    if len(rest) < 2 or not all(name.istitle() and name.replace(" ", "").isalpha() for name in cast):
        return labels
    roles = {as_word(alias): role for name, role in cast.items() for alias in (name, name.split()[0])}
    has_fields = any(not label.role and not _is_name(label.name) for label in heading)
    if cast and (has_fields or any(label.key in roles for label in rest)):
        return [replace(label, role=label.role or roles.get(label.key)) for label in rest]
    return labels


def _without_field_roles(labels: list[Label]) -> list[Label]:
    """`Answer:` or `Model:` names a speaker only where the transcript has no plainer word for that role."""
    keys = {label.key for label in labels}
    plain = {label.role for label in labels if label.key not in _DOUBTFUL_ROLES}
    doubtful = set(_DOUBTFUL_ROLES) - ({"a", "q"} if {"a", "q"} <= keys and "user" not in plain else set())

    def is_field(label: Label) -> bool:
        return label.key in doubtful and (label.role in (*plain, "system") or label.key in _INITIALS)

    return [replace(label, role=None) if is_field(label) else label for label in labels]


def _candidate_labels(lines: Sequence[str], agents: Sequence[str]) -> Iterator[Label]:
    fences = [number for number, line in enumerate(lines) if line.lstrip().startswith("```")]
    # A fence on the first line is around the whole transcript, not around code in a turn.
    blocks = zip(fences[::2], fences[1::2], strict=False)
    code = {number for opening, closing in blocks if opening > 0 for number in range(opening, closing)}
    count = 0
    for number, line in enumerate(lines):
        if count > MAX_MESSAGES:
            return
        start = line[:160].replace("\xa0", " ").replace("\u202f", " ")
        found = _LABEL.match(start)
        if not (found and found["before"]):
            found = _STAMPED_LABEL.match(start) or found
        if not found or number in code:
            continue
        parts = found.groupdict()
        name = parts["name"].strip()
        role = "assistant" if is_named_agent(agents, name) else _role_of(name, parts.get("aside"))
        if role or ":" in found[0] or "：" in found[0]:
            count += 1
            stamp = parts["before"] or parts.get("after")
            yield Label(number, name, as_word(name), role, stamp, found.end(), bool(parts.get("indent")))


def _role_of(name: str, aside: str | None) -> Role | None:
    if role := _INITIALS.get(name.lower()) or role_named(name.removesuffix(" said")):
        return role
    words = snake_case(name).split("_")
    is_title = len(words) <= 3 and not (_FIELD_WORDS - {"support", "manager"}) & set(words)
    is_title &= len(words) == 1 or _is_name(name) or role_named(words[-1]) is not None
    return (role_within(name) if is_title else None) or role_within(aside or "")


def _is_name(name: str) -> bool:
    words = name.split()
    is_capitalised = len(words) == 1 or not (words[0][0].islower() or words[-1][0].islower())
    is_field = name.isdigit() or not _FIELD_WORDS.isdisjoint(as_word(name).split())
    return len(words) <= 4 and is_capitalised and not is_field
