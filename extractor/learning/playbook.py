"""A scope's know-how as one Markdown text.

It is made of the block's own parts, in the form that any user may see. It asks no model and reads no clock,
so the same memory gives the same text.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import IntEnum
from functools import cached_property
from pathlib import Path

import numpy as np

from extractor.errors import InputError
from extractor.files import replace_file
from extractor.learning.consolidate import MIN_SUPPORT, open_contradictions
from extractor.learning.lifecycle import person_of
from extractor.learning.topics import OTHER, Matrix, likeness_of, topics_of
from extractor.llm.meter import estimate_tokens
from extractor.prompt_files import prompt
from extractor.recall.blocks import Block, fix_block, lesson_block
from extractor.recall.fixes import scope_fixes
from extractor.recall.index import RecallIndex
from extractor.recall.render import as_markdown
from extractor.recall.steps import Line
from extractor.records import Filters, StoredEpisode
from extractor.records.episode import QUOTING_WRITERS
from extractor.records.knowledge import Lesson
from extractor.sharing import WITHHELD, Sharer
from extractor.storage.catalog import Catalog
from extractor.storage.index_search import APPROVED_ONLY
from extractor.text.strings import count, shorten
from extractor.text.words import keywords

MAX_TOKENS = 4_500
"""The Agent Skills specification advises a body of under 5,000 tokens and 500 lines."""
MOST_NOTES = 400
EPISODES_READ = 2_000
SIMILAR = 0.3
"""Two notes that are this alike are mostly about one rule."""

# What an agent cannot guess: numbers, codes, names, and whatever is quoted as code.
_EXACT = re.compile(r"\w*[\d_]\w*|(?<=[\w,] )[A-Z]\w+|`[^`]+`")
_SKILL_NAME = re.compile(r"[a-z0-9]+(?:-[a-z0-9]+)*")
_EMPTY = "No lessons, fixes or shared takeaways yet. A model writes takeaways: see `episodes reprocess`."
_GENERATED = "<!-- Written by `episodes playbook`, which replaces this file. -->"


class _Rank(IntEnum):
    """The order in which notes get room."""

    PINNED = 0
    VERIFIED = 1
    LESSON = 2
    MISTAKE = 3
    FIX = 4
    TAKEAWAY = 5


_HEADINGS = {_Rank.PINNED: "Always", _Rank.FIX: "After an error"}
_PLACES = {"Always": -1, "After an error": 1, OTHER: 2}


@dataclass(eq=False)
class _Note:
    rank: _Rank
    block: Block
    last_seen: datetime
    episode_ids: Sequence[str] = ()
    situation: str = ""
    people: set[str] = field(default_factory=set)
    """Those whose cases gave a takeaway in just these words."""
    demand: int = 0
    """How many people had a case that gave this note or a similar one."""
    overlap: float = 0
    """Its likeness to a newer note that it nearly repeats."""
    topic: str = OTHER

    @cached_property
    def text(self) -> str:
        return ", ".join(line.text for line in self.block.lines)

    @cached_property
    def words(self) -> set[str]:
        return keywords(self.text)

    def is_covered_by(self, other: "_Note") -> bool:
        has_most_words = 3 * len(self.words & other.words) >= 2 * len(self.words) > 0
        return has_most_words and {*_EXACT.findall(self.text)} <= {*_EXACT.findall(other.text)}

    @cached_property
    def line(self) -> str:
        cases = {"cases": count(len(self.people), "case")} if len(self.people) > 1 else {}
        return as_markdown(replace(self.block, attributes=cases | self.block.attributes))


def playbook_of(catalog: Catalog, index: RecallIndex, sharer: Sharer, scope: str, max_tokens: int) -> str:
    """Implements the manager's `playbook`."""
    notes = _ranked(_notes(catalog, sharer, scope), index)
    kept: list[_Note] = []
    if (least := estimate_tokens(text := _markdown(scope, kept, len(notes)))) > max_tokens:
        raise InputError(f"A playbook needs at least {least} tokens, not {max_tokens}.")
    for note in notes[:MOST_NOTES]:
        if estimate_tokens(longer := _markdown(scope, [*kept, note], len(notes))) <= max_tokens:
            kept.append(note)
            text = longer
    return text


def _plain(scope: str) -> str:
    """A scope's name can be any text, and here it stands in a heading or a comment."""
    return re.sub(r"[^\w./:-]+|-{2,}", " ", scope).strip()


def _notes(catalog: Catalog, sharer: Sharer, scope: str) -> list[_Note]:
    """Everything that the playbook could say."""
    with catalog.read() as transaction:
        approved_only = bool(transaction.settings.get(APPROVED_ONLY))
        recalled = Filters(scope=scope, states=("active",), approved=approved_only or None)
        episodes = transaction.episodes.listing(recalled, EPISODES_READ)
        lessons = transaction.lessons.in_scope(scope, include_past=False)
        changes = open_contradictions(transaction, scope)
    # One customer's exception must not strike out a rule, so the newer side needs a lesson's support.
    changes = [one for one in changes if len({*map(person_of, one.newer)}) >= MIN_SUPPORT]
    outdated = {episode.id for one in changes for episode in one.older}
    episodes = [episode for episode in episodes if episode.id not in outdated]
    lessons = [lesson for lesson in lessons if lesson.state == "verified" or not approved_only]
    shown = sharer.show(None, episodes, lessons)
    copies = {copy.id: copy for copy in shown.episodes if copy}

    takeaways: dict[str, _Note] = {}
    for episode in episodes:
        if episode.id in copies and (note := _episode_note(copies[episode.id])):
            takeaways.setdefault(note.text, note).people.add(person_of(episode))
    fixes = [_Note(_Rank.FIX, fix_block(fix), fix.last_seen) for fix in scope_fixes(episodes, copies.get)]
    return [*map(_lesson_note, filter(None, shown.lessons)), *fixes, *takeaways.values()]


def _lesson_note(lesson: Lesson) -> _Note:
    rank = _Rank.PINNED if lesson.pinned else _Rank.VERIFIED if lesson.state == "verified" else _Rank.LESSON
    block = lesson_block(lesson)
    if lesson.applies_when == WITHHELD:
        block = replace(block, kind="takeaway", lines=block.lines[1:])
    if lesson.until is None:
        block = replace(block, attributes=block.attributes | {"date": f"{lesson.recorded_at:%Y-%m-%d}"})
    return _Note(rank, block, lesson.until or lesson.recorded_at, lesson.supporting)


def _episode_note(copy: StoredEpisode) -> _Note | None:
    is_mistake = copy.purpose == "warning"
    # Where nobody explained a failure, its `avoid` is code's general advice, which is no know-how.
    is_general = (copy.model in QUOTING_WRITERS or copy.is_contradicted) and "avoid" not in copy.edited_fields
    situation = shorten(copy.situation, 200)
    if copy.takeaway:
        texts = {"takeaway": copy.takeaway}
    elif is_mistake and copy.avoid and not is_general:
        texts = {"situation": situation, "advice": copy.avoid}
    else:
        return None
    remark = {"remark": "learnt from a mistake"} if is_mistake else {}
    remark |= {"outcome": "unconfirmed"} if copy.outcome == "unknown" else {}
    lines = [Line(name, " ".join(text.split())) for name, text in texts.items() if text]
    block = Block("takeaway", remark | {"date": f"{copy.occurred_at:%Y-%m-%d}"}, lines)
    rank = _Rank.MISTAKE if is_mistake else _Rank.TAKEAWAY
    return _Note(rank, block, copy.occurred_at, [copy.id], situation)


def _ranked(notes: list[_Note], index: RecallIndex) -> list[_Note]:
    """The notes with their topics, the most useful first, and without those that add nothing."""
    notes.sort(key=lambda note: (-note.last_seen.toordinal(), note.rank))
    stored = index.vectors([name for note in notes for name in note.episode_ids])
    cases = [[stored[name] for name in note.episode_ids if name in stored] for note in notes]
    likeness = likeness_of([note.text for note in notes], [np.mean(v, axis=0) if v else None for v in cases])
    distinct = _distinct(notes, likeness)
    ranked = sorted(distinct, key=lambda note: (note.overlap, note.rank, note.block.has_slots, -note.demand))
    advice = [note for note in ranked[:MOST_NOTES] if note.rank not in _HEADINGS]
    rows = [distinct[note] for note in advice]
    topics = topics_of([(note.text, note.situation) for note in advice], likeness[np.ix_(rows, rows)])
    for note, topic in zip(advice, topics, strict=True):
        note.topic = topic
    return ranked


def _distinct(notes: Sequence[_Note], likeness: Matrix) -> dict[_Note, int]:
    """The notes that no newer one covers, with their places in `notes`, which are newest first.

    Code cannot tell a repeat from a neighbouring rule ("over 30 days", "under 30 days"), so a similar note
    still gets what room is left. Fixes, and what a person vouched for, never give way.
    """
    kept: dict[_Note, int] = {}
    for at, note in enumerate(notes):
        similar = {notes[int(one)]: likeness[at, one] for one in np.flatnonzero(likeness[at] >= SIMILAR)}
        note.demand = len(note.people.union(*(other.people for other in similar)))
        gives_way = note.rank not in (_Rank.PINNED, _Rank.VERIFIED, _Rank.FIX)
        newer = [other for other in similar if gives_way and other in kept and other.rank <= note.rank]
        note.overlap = max((similar[other] for other in newer if not other.overlap), default=0)
        if not any(map(note.is_covered_by, newer)):
            kept[note] = at
    return kept


def _markdown(scope: str, notes: Sequence[_Note], total: int) -> str:
    """Topics, and the notes within each, are ordered by how many people's cases were about them."""
    sections: dict[str, list[_Note]] = {}
    for note in sorted(notes, key=lambda one: (min(one.rank, _Rank.MISTAKE), one.overlap, -one.demand)):
        sections.setdefault(_HEADINGS.get(note.rank, note.topic), []).append(note)
    opening = prompt("playbook") if total else _EMPTY
    opening += f" {prompt('frame_slots')}" if any(note.block.has_slots for note in notes) else ""
    parts = [f"# Playbook: {_plain(scope)}", opening]
    demand = {topic: sum(note.demand for note in some) for topic, some in sections.items()}
    for topic in sorted(sections, key=lambda topic: (_PLACES.get(topic, 0), -demand[topic], topic)):
        parts += [f"## {topic}"] if list(sections) != [OTHER] else []
        parts.append("\n".join(note.line for note in sections[topic]))
    if left_out := total - len(notes):
        parts.append(f"Left out for length: {count(left_out, 'note')}.")
    return "\n\n".join(parts) + "\n"


# Files


def write_section(path: Path, scope: str, text: str) -> bool:
    """Put a playbook between its marks in a Markdown file, or at the end. Returns whether the file changed.

    Every other byte stays as it is.
    """
    old = _read(path)
    if b"\0" in old:
        raise InputError(f"{path} is not UTF-8 text, so it was left as it is.")
    opening, closing = (f"<!-- {end} episodes playbook: {_plain(scope)} -->" for end in ("begin", "end"))
    newline = b"\r\n" if b"\r\n" in old else b"\n"
    body = re.sub(r"(?m)^#", "##", text)
    section = f"{opening}\n{body}{closing}".encode().replace(b"\n", newline)
    starts, ends = (
        list(re.finditer(rb"(?m)(?:^|(?<=\A\xef\xbb\xbf))%b(?=[ \t]*\r?$)" % re.escape(mark.encode()), old))
        for mark in (opening, closing)
    )
    if not (starts or ends):
        gap = newline * (2 - old.endswith(newline)) if old else b""
        return _write(path, old, old + gap + section + newline)
    if len(starts) != 1 or len(ends) != 1 or ends[0].start() < starts[0].start():
        raise InputError(f"{path} needs one line `{opening}`, and later one `{closing}`. Mend it first.")
    return _write(path, old, old[: starts[0].start()] + section + old[ends[0].end() :])


def write_skill(folder: Path, scope: str, text: str) -> bool:
    """Write a playbook as an Agent Skill, which is named after its folder. Returns whether it changed."""
    name = folder.resolve().name
    if len(name) > 64 or not _SKILL_NAME.fullmatch(name):
        raise InputError(
            f"A skill is named after its folder, and {name!r} is no valid name. Use up to 64 lower-case "
            "letters, digits and single hyphens, as in .claude/skills/support-playbook."
        )
    path = folder / "SKILL.md"
    old = _read(path)
    if old and _GENERATED.encode() not in old:
        raise InputError(f"{path} was not written by `episodes playbook`. Name another folder.")
    topics = [topic for topic in re.findall(r"(?m)^## (.+)", text) if topic not in _PLACES]
    description = (
        f"Rules, fixes and mistakes learnt from past cases in {shorten(_plain(scope), 100)}. Use it "
        "before handling a request there, or after an error."
    ) + (f" Topics: {'; '.join(topics)}." if topics else "")
    # A JSON string is also a YAML one.
    header = f'name: "{name}"\ndescription: {json.dumps(shorten(description, 1024), ensure_ascii=False)}'
    return _write(path, old, f"---\n{header}\n---\n\n{_GENERATED}\n\n{text}".encode())


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _write(path: Path, old: bytes, new: bytes) -> bool:
    if new != old:
        replace_file(path, new)
    return new != old
