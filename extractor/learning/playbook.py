"""A scope's know-how as one Markdown text, and the files that coding agents read it from.

It is made of the block's own parts, in the form that any user may see. It asks no model and reads no clock,
so the same memory gives the same text.
"""

import json
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path

from extractor.errors import InputError
from extractor.learning.consolidate import MIN_SUPPORT, open_contradictions
from extractor.learning.lifecycle import person_of
from extractor.learning.topics import OTHER, topics_of
from extractor.llm.meter import estimate_tokens
from extractor.prompt_files import prompt
from extractor.recall.blocks import Block, fix_block, lesson_block
from extractor.recall.fixes import scope_fixes
from extractor.recall.render import as_markdown
from extractor.recall.steps import Line
from extractor.records import Filters, StoredEpisode
from extractor.records.episode import QUOTING_WRITERS
from extractor.records.knowledge import Lesson
from extractor.sharing import Sharer
from extractor.storage.catalog import Catalog
from extractor.storage.index_search import APPROVED_ONLY
from extractor.text.strings import count, shorten
from extractor.text.words import keywords

MAX_TOKENS = 4_500
"""The Agent Skills specification advises a body of under 5,000 tokens and 500 lines."""
MOST_NOTES = 400
EPISODES_READ = 2_000
SAME_ADVICE = 0.5
SIMILAR_ADVICE = 0.3
"""Shares of two notes' words. The older of two that say the same goes, and of two similar ones waits."""

ALWAYS = "Always"

_EXACT = re.compile(r"\w*[\d_]\w*")
_SKILL_NAME = re.compile(r"[a-z0-9]+(?:-[a-z0-9]+)*")
_GENERATED = "<!-- Written by `episodes playbook`, which replaces this file. -->"


class _Rank(IntEnum):
    """The order in which notes get room, and in which they stand within a topic."""

    PINNED = 0
    VERIFIED = 1
    LESSON = 2
    MISTAKE = 3
    FIX = 4
    TAKEAWAY = 5


@dataclass
class _Note:
    rank: _Rank
    block: Block
    people: set[str] = field(default_factory=set)
    """Those whose cases gave a takeaway in just these words."""
    is_similar: bool = False
    topic: str = OTHER

    @cached_property
    def text(self) -> str:
        return ", ".join(line.text for line in self.block.lines)

    @cached_property
    def words(self) -> set[str]:
        return keywords(self.text)

    @cached_property
    def exact(self) -> set[str]:
        """Its numbers, codes and tools. A note that lacks one of them cannot stand in for it."""
        return set(_EXACT.findall(self.text.lower()))

    @property
    def line(self) -> str:
        cases = {"cases": count(len(self.people), "case")} if len(self.people) > 1 else {}
        return as_markdown(replace(self.block, attributes=cases | self.block.attributes))


def playbook(catalog: Catalog, sharer: Sharer, scope: str, max_tokens: int) -> str:
    """Implements the manager's `playbook`."""
    notes = _notes(catalog, sharer, scope)
    notes.sort(key=lambda note: (note.is_similar, note.rank, -len(note.people)))
    ranked = _by_turns(notes[:MOST_NOTES])
    kept: list[_Note] = []
    room = max_tokens - estimate_tokens(_markdown(scope, [], len(notes)))
    for note in ranked:
        if (cost := estimate_tokens(note.line + "\n")) <= room:
            kept.append(note)
            room -= cost
    # Headings depend on what is kept, so only now is it known what they cost.
    while (excess := estimate_tokens(text := _markdown(scope, kept, len(notes))) - max_tokens) > 0:
        if not kept:
            raise InputError(f"A playbook needs at least {max_tokens + excess} tokens, not {max_tokens}.")
        while kept and excess > 0:
            excess -= estimate_tokens(kept.pop().line)
    return text


def _by_turns(notes: Sequence[_Note]) -> list[_Note]:
    """Gives each note its topic. Within a rank the topics take turns, so a short playbook has them all."""
    turns: Counter[str] = Counter()
    places = []
    for note, topic in zip(notes, topics_of([note.text for note in notes]), strict=True):
        note.topic = ALWAYS if note.rank == _Rank.PINNED else topic
        turns[note.topic] += 1
        places.append((note.is_similar, note.rank, turns[note.topic]))
    return [notes[at] for at in sorted(range(len(notes)), key=places.__getitem__)]


def _notes(catalog: Catalog, sharer: Sharer, scope: str) -> list[_Note]:
    """Everything that the playbook could say, newest first within each kind."""
    with catalog.read() as transaction:
        approved_only = bool(transaction.settings.get(APPROVED_ONLY))
        recalled = Filters(scope=scope, states=("active",), approved=approved_only or None)
        episodes = transaction.episodes.listing(recalled, EPISODES_READ)
        lessons = transaction.lessons.in_scope(scope, include_past=False)
        # One customer's exception must not strike out a rule, so the newer side needs a lesson's support.
        changes = [
            c
            for c in open_contradictions(transaction, scope)
            if len({*map(person_of, c.newer)}) >= MIN_SUPPORT
        ]
    outdated = {episode.id for change in changes for episode in change.older}
    episodes = [episode for episode in episodes if episode.id not in outdated]
    lessons = [lesson for lesson in lessons if lesson.state == "verified" or not approved_only]
    lessons.sort(key=lambda lesson: (lesson.until or lesson.recorded_at, lesson.id), reverse=True)
    shown = sharer.show(None, episodes, lessons)
    copies = {copy.id: copy for copy in shown.episodes if copy}

    notes = []
    citing = defaultdict(list)
    for lesson in filter(None, shown.lessons):
        notes.append(note := _lesson_note(lesson))
        for episode_id in (*lesson.supporting, *lesson.contradicting):
            citing[episode_id].append(note)
    notes += [_Note(_Rank.FIX, fix_block(fix)) for fix in scope_fixes(episodes, copies.get)]
    for episode in episodes:
        found = _episode_note(copies[episode.id], person_of(episode)) if episode.id in copies else None
        if found and not any(_is_covered(found, by) for by in citing[episode.id]):
            notes.append(found)
    return _distinct(notes)


def _lesson_note(lesson: Lesson) -> _Note:
    rank = _Rank.PINNED if lesson.pinned else _Rank.VERIFIED if lesson.state == "verified" else _Rank.LESSON
    block = lesson_block(lesson)
    if lesson.until is None:
        block = replace(block, attributes=block.attributes | {"date": f"{lesson.recorded_at:%Y-%m-%d}"})
    return _Note(rank, block)


def _episode_note(copy: StoredEpisode, person: str) -> _Note | None:
    is_mistake = copy.purpose == "warning"
    # Where nobody explained a failure, its `avoid` is code's general advice, which is no know-how.
    is_explained = "avoid" in copy.edited_fields or not (
        copy.model in QUOTING_WRITERS or copy.is_contradicted
    )
    if copy.takeaway:
        lines = [Line("takeaway", copy.takeaway)]
    elif is_mistake and copy.avoid and is_explained:
        lines = [Line("situation", shorten(copy.situation, 200)), Line("advice", copy.avoid)]
    else:
        return None
    remark = {"remark": "learnt from a mistake"} if is_mistake else {}
    remark |= {"outcome": "unconfirmed"} if copy.outcome == "unknown" else {}
    lines = [Line(name, " ".join(text.split())) for name, text, *_ in lines if text]
    block = Block("takeaway", remark | {"date": f"{copy.occurred_at:%Y-%m-%d}"}, lines)
    return _Note(_Rank.MISTAKE if is_mistake else _Rank.TAKEAWAY, block, {person})


def _is_covered(note: _Note, lesson: _Note) -> bool:
    """A lesson is short, and its cases may each teach more than it says."""
    return note.exact <= lesson.exact and len(note.words & lesson.words) >= SAME_ADVICE * len(note.words)


def _distinct(notes: Iterable[_Note]) -> list[_Note]:
    """Without those that an earlier note repeats. What a person vouched for always stays, as do fixes."""
    kept: list[_Note] = []
    for note in sorted(notes, key=lambda note: min(note.rank, _Rank.MISTAKE)):
        if note.rank > _Rank.VERIFIED and note.rank != _Rank.FIX:
            alike = [(share, one) for one in kept if (share := _share(note, one)) >= SIMILAR_ADVICE]
            if twin := next((one for _, one in alike if one.text == note.text and one.people), None):
                twin.people |= note.people
                continue
            if any(share >= SAME_ADVICE and note.exact <= one.exact for share, one in alike) and note.people:
                continue
            if any(one.text == note.text for _, one in alike):
                continue
            note.is_similar = bool(alike and note.people)
        kept.append(note)
    return kept


def _share(note: _Note, other: _Note) -> float:
    shared = len(note.words & other.words)
    return (
        shared / (len(note.words) + len(other.words) - shared) if shared else float(note.text == other.text)
    )


def _markdown(scope: str, notes: Sequence[_Note], total: int) -> str:
    sections: dict[str, list[str]] = defaultdict(list)
    for note in sorted(notes, key=lambda note: note.rank):
        sections[note.topic].append(note.line)
    parts = [f"# Playbook: {_plain(scope)}", prompt("playbook") if total else "Nothing has been learnt yet."]
    if any(note.block.has_slots for note in notes):
        parts[-1] += f" {prompt('frame_slots')}"
    for topic in sorted(sections, key=lambda topic: (topic != ALWAYS, topic == OTHER, topic)):
        heading = "Notes" if topic == OTHER and sections.keys() <= {ALWAYS, OTHER} else topic
        parts += [f"## {heading}", "\n".join(sections[topic])]
    if left_out := total - len(notes):
        parts.append(f"Left out for length: {count(left_out, 'note')}.")
    return "\n\n".join(parts) + "\n"


def _plain(scope: str) -> str:
    """A scope's name can be any text, and here it stands in a heading or a comment."""
    return re.sub(r"[^\w./:-]+|-{2,}", " ", scope).strip()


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
        raise InputError(
            f"{path} must have the line `{opening}` once, and later `{closing}` once. Mend it first."
        )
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
        raise InputError(
            f"{path} was not written by `episodes playbook`, so it was left. Name another folder."
        )
    topics = [topic for topic in re.findall(r"(?m)^## (.+)", text) if topic not in (ALWAYS, "Notes", OTHER)]
    description = (
        f"Rules, fixes and mistakes learnt from past cases in {shorten(_plain(scope), 100)}. Use it before "
        "handling a request there, or after an error."
    ) + (f" Topics: {'; '.join(topics)}." if topics else "")
    # A JSON string is also a YAML one.
    header = (
        f"name: {json.dumps(name)}\ndescription: {json.dumps(shorten(description, 1024), ensure_ascii=False)}"
    )
    return _write(path, old, f"---\n{header}\n---\n\n{_GENERATED}\n\n{text}".encode())


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _write(path: Path, old: bytes, new: bytes) -> bool:
    """Whole or not at all, and through a link, since CLAUDE.md is often one to AGENTS.md."""
    if new == old:
        return False
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(new)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    return True
