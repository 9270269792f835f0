"""Decide what one model call is shown: a fixed first block, and then only what is new."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from extractor.agents.guidance import Additions, Passage, Source, episode_ids, lasting_part, sources_of
from extractor.agents.history import HEAD, History
from extractor.manager import EpisodeManager
from extractor.recall.render import Format
from extractor.recall.result import NOTE_TOKENS, Recall
from extractor.records import Message, StoredEpisode
from extractor.records.episode import Hit
from extractor.records.moments import Caution, NextStep, Takeaway
from extractor.text.phrases import DECLINING, topic_change
from extractor.text.words import keywords

OPENING_TURNS = 3
"""For this many user turns, a first block may still enter the system prompt: little is cached yet."""
NEW_TASK_TOKENS = 500
NEXT_STEPS_TOKENS = 110
LIKELY_SHARE = 0.25
"""Every note stays in the prompt, so a step that fewer of the cases took is not worth its room."""
LEADING_TAKEAWAYS = 3
"""Within a task, a takeaway is worth a note once something that the user said has put it among this many."""
SAME_TASK = 0.27
"""The share of words above which two episodes are nearly always about one kind of task."""

_SETTINGS: Source = ("settings", "")
_EPISODE_FIELDS = {"content", "takeaway", "avoid", "outcome", "conduct", "steps", "approved", "user"}
_CLAUSE = re.compile(r"[^.,;!?\n]+?(?=\s+(?:but|and|just|so)\b|[.,;!?\n]|$)", re.I)


class Originals:
    """The stored records behind what is shown, for one model call. Nothing read here enters a prompt."""

    def __init__(self, memory: EpisodeManager, scope: str, user: str | None) -> None:
        self._memory = memory
        self._scope = scope
        self._user = user
        self._known: dict[str, int | None] = {}

    def words(self, hits: Sequence[Hit]) -> tuple[frozenset[str], ...]:
        """What each case is about. A copy of another user's lacks their turns, which say that best."""
        whole: dict[str, StoredEpisode] = {}
        if copies := [hit.id for hit in hits if not hit.user_turns]:
            with self._memory.components.catalog.read() as transaction:
                whole = {episode.id: episode for episode in transaction.episodes.by_ids(copies)}
        episodes = (whole.get(hit.id, hit) for hit in hits)
        texts = (
            [e.situation, *e.user_turns, *(step.tool or step.text for step in e.steps)] for e in episodes
        )
        return tuple(frozenset(keywords(" ".join(some))) for some in texts)

    def versions(self, sources: Collection[Source]) -> dict[Source, int | None]:
        """For each, a number that changes when the record does, or None if it may no longer be shown."""
        missing = [source for source in sources if source[1] not in self._known]
        self._known |= {name: None for _, name in missing} | dict(self._read(missing))
        return {source: self._known[source[1]] for source in sources}

    def _read(self, sources: Sequence[Source]) -> Iterable[tuple[str, int]]:
        memory = self._memory
        if _SETTINGS in sources:
            yield "", hash((memory.approved_only, memory.sharing))
        if any(kind == "preference" for kind, _ in sources):
            current = memory.preferences.list(self._user or "", scope=self._scope)
            yield from ((preference.id, 1) for preference in current)
        names = episode_ids(sources)
        lesson_ids = [name for kind, name in sources if kind == "lesson"]
        if not (names or lesson_ids):
            return
        with memory.components.catalog.read() as transaction:
            episodes = transaction.episodes.by_ids(names)
            lessons = [transaction.lessons.find(name) for name in lesson_ids]
        for episode in episodes:
            if episode.state == "active":
                yield episode.id, hash(episode.model_dump_json(include=_EPISODE_FIELDS))
        for lesson in lessons:
            if lesson and lesson.is_current:
                yield (
                    lesson.id,
                    hash((lesson.state, lesson.pinned, lesson.applies_when, lesson.do, lesson.avoid)),
                )


@dataclass(frozen=True)
class Advice:
    """Works out what one call is shown. It changes nothing, so a late result can be thrown away."""

    recall: Callable[[Sequence[Message]], Recall]
    originals: Originals
    history: History
    max_tokens: int
    format: Format

    def after(self, added: Additions) -> Additions:
        """What the conversation's prompt holds once this call's block or notes have joined `added`."""
        history = self.history
        # Read before recalling, so that a change in between is noticed at the next turn.
        self.originals.versions([_SETTINGS])
        if history.awaits_answer:
            added = self._still_true(added)
        if added.upto == history.end:
            return added  # The model is being asked again.
        messages = history.ends()
        found = self.recall(messages)
        first = None if added.system else self._first_to_show(added, len(messages), found)
        if first and (block := self._passage(lasting_part(first), self.max_tokens)):
            added = replace(added.adding(block), task=self.originals.words(_hits(first)), task_passage=block)
        # After another agent has handed over, the model would take a note there for its own words.
        if history.last_speaker != "assistant":
            if first is not found:
                added, found = self._following_the_task(added, messages, found)
            added = self._with_moment(added, found)
        return replace(added, upto=history.end)

    def _still_true(self, added: Additions) -> Additions:
        """Without what has since been forgotten, corrected or withheld, even if that spoils the cache."""
        now = self.originals.versions(added.sources)
        kept = added.keeping(
            passage
            for passage in added.passages
            if all(then is not None and then == now[source] for source, then in passage.versions.items())
        )
        return Additions() if added.system and not kept.system else kept

    def _first_to_show(self, added: Additions, length: int, found: Recall) -> Recall | None:
        """What belongs in the system prompt. None once changing that would cost too much of the cache."""
        opening = self.history.opening()
        turn_ends = [at + 1 for at, message in enumerate(opening) if message.role == "user"]
        if added.upto is None:
            # Another process may have served the first turns. Recalling as it did gives the same block.
            earlier = (self.recall(opening[:end]) for end in turn_ends[:OPENING_TURNS] if end < length)
            return next(filter(lasting_part, earlier), found)
        return found if len(turn_ends) <= OPENING_TURNS and len(self.history) <= HEAD else None

    def _following_the_task(
        self, added: Additions, messages: list[Message], found: Recall
    ) -> tuple[Additions, Recall]:
        """Add the lasting records that are new. Also return the part of `found` that bears on the task."""
        if not added.task:
            return self._with_news(added, found, is_new_task=bool(_hits(found))), found
        best = self.originals.words(_hits(found)[:1])
        if not _is_on_task(best, added) and (plain := _without_refusals(messages)) != messages:
            found = replace(self.recall(plain), fixes=found.fixes)
            best = self.originals.words(_hits(found)[:1])
            messages = plain
        is_on_task = _is_on_task(best, added)
        if self.history.awaits_answer:
            latest = {message.role: message.content for message in messages}
            said, replied = latest.get("user", ""), latest.get("assistant", "")
            if is_on_task:
                # Words such as "one more thing" part even two very similar tasks.
                is_new_task = topic_change(said, replied) == "announced"
                return self._with_news(
                    replace(added, has_strayed=False), found, is_new_task=is_new_task
                ), found
            if _has_moved_on(said, replied, best[0], added):
                return self._with_news(added, found, is_new_task=True), found
            added = replace(added, has_strayed=True)
        return added, found if is_on_task else replace(found, next_steps=[], cautions=[])

    def _with_news(self, added: Additions, found: Recall, *, is_new_task: bool) -> Additions:
        """Add a note with what has not been shown. Only a new task brings worked examples."""
        tokens = min(self.max_tokens, NEW_TASK_TOKENS)
        if not is_new_task:
            takeaways = [*filter(None, map(Takeaway.of, _hits(found))), *found.takeaways]
            leading = sorted(takeaways, key=lambda takeaway: -(takeaway.score or 0))[:LEADING_TAKEAWAYS]
            news = replace(found, episodes=[], warnings=[], takeaways=leading)
        elif added.task or any(kind == "example" for kind, _ in added.sources):
            further = filter(None, map(Takeaway.of, [*found.episodes[1:], *found.warnings[1:]]))
            news = replace(found, episodes=found.episodes[:1], warnings=found.warnings[:1])
            news = replace(news, takeaways=[*further, *found.takeaways])
        else:
            # A pinned fact or a preference took the system prompt before the user had said what they want.
            news, tokens = found, self.max_tokens
        if note := self._passage(lasting_part(news, without=added.sources), tokens):
            note = replace(note, place=self.history.end)
            added = added.adding(note)
        if is_new_task and _hits(found):
            added = replace(
                added, task=self.originals.words(_hits(found)), task_passage=note, has_strayed=False
            )
        return added

    def _with_moment(self, added: Additions, found: Recall) -> Additions:
        """Add a note with fixes, cautions and next steps.

        A fix comes with each error. A caution comes once, and a step only if the last note lacked it.
        """
        cautioned = {subject for passage in added.passages for subject in passage.subjects}
        suggested = added.passages[-1].subjects if added.passages else frozenset()
        likely = [step for step in found.next_steps if step.support >= LIKELY_SHARE * step.out_of]
        moment = replace(
            replace(found, episodes=[], warnings=[], takeaways=[], lessons=[], preferences=[]),
            cautions=[caution for caution in found.cautions if _subject(caution) not in cautioned],
            next_steps=[] if set(map(_subject, likely)) <= suggested else likely,
        )
        tokens = NOTE_TOKENS if moment.fixes or moment.cautions else NEXT_STEPS_TOKENS
        text = moment.as_note(max_tokens=min(self.max_tokens, tokens), format=self.format)
        if not text or any(passage.text == text for passage in added.passages[-1:]):
            return added
        subjects = frozenset([*map(_subject, moment.cautions), *map(_subject, moment.next_steps)])
        versions = self.originals.versions([_SETTINGS, *sources_of(moment)])
        return added.adding(Passage(text, versions, self.history.end, subjects))

    def _passage(self, found: Recall, max_tokens: int) -> Passage | None:
        if not found or not (text := found.as_prompt(max_tokens=max_tokens, format=self.format)):
            return None
        shown = found.shown(max_tokens=max_tokens, format=self.format)
        return Passage(text, self.originals.versions([_SETTINGS, *sources_of(shown)]))


def _hits(found: Recall) -> list[Hit]:
    return [*found.episodes, *found.warnings]


def _is_on_task(cases: Sequence[frozenset[str]], added: Additions) -> bool:
    """Whether the cases with these words are of the task in hand. With no cases, the task still holds."""
    return all(
        any(len(words & held) >= SAME_TASK * math.sqrt(len(words) * len(held)) for held in added.task)
        for words in cases
    )


def _has_moved_on(said: str, replied: str, case: frozenset[str], added: Additions) -> bool:
    """Whether the user has left the task in hand for that of the case with these words.

    A request does that at once. An answer to the agent's question does only if the turn before strayed too.
    """
    if topic_change(said, replied) != "none":
        words = keywords(said)
    elif added.has_strayed:
        words = keywords(f"{replied} {said}")
    else:
        return False
    return len(words & case) > max(len(words & held) for held in added.task)


def _without_refusals(messages: Sequence[Message]) -> list[Message]:
    """The messages without clauses such as "I don't need insurance", which name what the task is not."""

    def kept(clause: re.Match[str]) -> str:
        return "" if DECLINING.search(clause[0].replace("’", "'")) else clause[0]

    turns = [at for at, message in enumerate(messages) if message.role == "user"]
    cleaned = list(messages)
    for at in turns[1:][-3:]:
        text = messages[at].content
        if len(text) < 2000:  # A longer turn was pasted, not typed.
            cleaned[at] = messages[at].model_copy(update={"content": _CLAUSE.sub(kept, text)})
    return cleaned


def _subject(record: Caution | NextStep) -> str:
    """Names a caution or a step without its counts, so that it is recognised when it comes again."""
    if isinstance(record, Caution):
        return f"caution {record.failed.tool} {record.failed.arguments.get('command', '')}"
    return f"step {record.tool} {record.arguments.get('command', '')} {record.text}"
