"""A scope's know-how as one Markdown text.

It is made of the block's own parts, in the form that any user may see. It asks no model and reads no clock,
so the same memory gives the same text.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import IntEnum
from functools import cached_property

import numpy as np

from extractor.errors import InputError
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
from extractor.sharing import Sharer
from extractor.storage.catalog import Catalog
from extractor.storage.index_search import APPROVED_ONLY
from extractor.text.strings import count, shorten
from extractor.text.words import keywords

MAX_TOKENS = 4_500
"""The Agent Skills specification advises a body of under 5,000 tokens and 500 lines."""
MOST_NOTES = 400
EPISODES_READ = 2_000
SIMILAR = 0.35
"""Two notes that are this alike are mostly about one rule."""

GENERAL_HEADINGS = ALWAYS, ERRORS, _ = "Always", "After an error", OTHER

# What an agent cannot guess: numbers, codes, names, and whatever is quoted as code.
_EXACT = re.compile(r"\w*[\d_]\w*|(?<=[\w,] )[A-Z]\w+|`[^`]+`")


class _Rank(IntEnum):
    """The order in which notes get room."""

    PINNED = 0
    VERIFIED = 1
    LESSON = 2
    MISTAKE = 3
    FIX = 4
    TAKEAWAY = 5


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
    def line(self) -> str:
        cases = {"cases": count(len(self.people), "case")} if len(self.people) > 1 else {}
        return as_markdown(replace(self.block, attributes=cases | self.block.attributes))


def playbook(catalog: Catalog, sharer: Sharer, scope: str, max_tokens: int) -> str:
    return playbook_of(catalog, RecallIndex(catalog, None), sharer, scope, max_tokens)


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


def plain_name(scope: str) -> str:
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
    outdated = {
        e.id for one in changes if len({*map(person_of, one.newer)}) >= MIN_SUPPORT for e in one.older
    }
    episodes = [episode for episode in episodes if episode.id not in outdated]
    shown = sharer.show(
        None, episodes, [one for one in lessons if one.state == "verified" or not approved_only]
    )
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
    return _Note(
        _Rank.MISTAKE if is_mistake else _Rank.TAKEAWAY, block, copy.occurred_at, [copy.id], situation
    )


def _ranked(everything: Sequence[_Note], index: RecallIndex) -> list[_Note]:
    """The notes with their topics, the most useful first, and without those that add nothing."""
    fixes = [replace(note, topic=ERRORS) for note in everything if note.rank == _Rank.FIX]
    notes = [note for note in everything if note.rank != _Rank.FIX]
    notes.sort(key=lambda note: (-note.last_seen.toordinal(), note.rank))
    stored = index.vectors([name for note in notes for name in note.episode_ids])
    cases = [[stored[name] for name in note.episode_ids if name in stored] for note in notes]
    texts = [note.text for note in notes]
    likeness = likeness_of(texts, [np.mean(vectors, axis=0) if vectors else None for vectors in cases])
    topics = topics_of(texts, [note.situation for note in notes], likeness)
    for note, topic in zip(notes, topics, strict=True):
        note.topic = ALWAYS if note.rank == _Rank.PINNED else topic
    return sorted([*_distinct(notes, likeness), *fixes], key=lambda one: (one.overlap, one.rank, -one.demand))


def _distinct(notes: Sequence[_Note], likeness: Matrix) -> list[_Note]:
    """`notes` are newest first. One goes if similar newer ones cover it, and else is marked as their repeat.

    Code cannot tell a repeat from a neighbouring rule ("over 30 days", "under 30 days"), so a repeat still
    gets what room is left. What a person vouched for always stays.
    """
    kept: list[_Note] = []
    for note, row in zip(notes, likeness, strict=True):
        similar = {notes[other]: row[other] for other in np.flatnonzero(row >= SIMILAR)}
        note.demand = len(note.people.union(*(other.people for other in similar)))
        newer = [other for other in similar if other in kept and _Rank.VERIFIED < note.rank >= other.rank]
        note.overlap = max((similar[other] for other in newer if not other.overlap), default=0)
        if not any(_is_covered(note.text, other.text) for other in newer):
            kept.append(note)
    return kept


def _is_covered(text: str, other: str) -> bool:
    words = keywords(text)
    has_most_words = 3 * len(words & keywords(other)) >= 2 * len(words) > 0
    return has_most_words and {*_EXACT.findall(text)} <= {*_EXACT.findall(other)}


def _markdown(scope: str, notes: Sequence[_Note], total: int) -> str:
    """The topics that most cases were about come first."""
    sections: dict[str, list[_Note]] = {}
    for note in sorted(notes, key=lambda one: (min(one.rank, _Rank.MISTAKE), one.overlap, -one.demand)):
        sections.setdefault(note.topic, []).append(note)
    parts = [
        f"# Playbook: {plain_name(scope)}",
        prompt("playbook") if total else "Nothing has been learnt yet.",
    ]
    if any(note.block.has_slots for note in notes):
        parts[-1] += f" {prompt('frame_slots')}"

    def place(topic: str) -> tuple[bool, bool, bool, int, str]:
        return (
            topic != ALWAYS,
            topic == OTHER,
            topic == ERRORS,
            -sum(n.demand for n in sections[topic]),
            topic,
        )

    for topic in sorted(sections, key=place):
        parts += [f"## {topic}"] if list(sections) != [OTHER] else []
        parts.append("\n".join(note.line for note in sections[topic]))
    if left_out := total - len(notes):
        parts.append(f"Left out for length: {count(left_out, 'note')}.")
    return "\n\n".join(parts) + "\n"
