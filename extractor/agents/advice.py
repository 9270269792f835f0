"""Decide what one model call is shown: a fixed first block, and then only what is new."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile

from extractor.agents.guidance import Passage, PromptState, Source, lasting_part, shown_ids, sources_of
from extractor.agents.history import HEAD, History
from extractor.agents.recording import Participant
from extractor.manager import EpisodeManager
from extractor.recall.render import Format
from extractor.recall.result import NOTE_TOKENS, Recall
from extractor.records import Message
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

_EPISODE_FIELDS = {"content", "takeaway", "avoid", "outcome", "conduct", "steps", "approved", "user"}
_LESSON_FIELDS = {"state", "pinned", "applies_when", "do", "avoid"}
_CLAUSE = re.compile(r"[^.,;!?\n]+?(?=\s+(?:but|and|just|so)\b|[.,;!?\n]|$)", re.I)


@dataclass(frozen=True)
class Advisor:
    """Works out what one call is shown. It changes nothing, so a late result can be thrown away."""

    memory: EpisodeManager
    who: Participant
    recall: Callable[[Sequence[Message]], Recall]
    history: History
    tools: Collection[str]
    max_tokens: int
    format: Format

    def after(self, state: PromptState) -> PromptState:
        """What the conversation's prompt holds once this call's block or notes have joined `state`."""
        history = self.history
        # Read before recalling, so that a change in between is noticed at the next call.
        conditions = frozenset([(self.memory.sharing, self.memory.approved_only), *self.tools])
        if not state.conditions <= conditions:
            state = PromptState()
        elif history.awaits_answer:
            state = self._still_true(state)
        state = replace(state, conditions=conditions)
        if state.upto == history.end:
            return state  # The model is being asked again.
        messages = history.ends()
        found = self.recall(messages)
        first = None if state.system else self._first_to_show(state, len(messages), found)
        if first and (block := self._passage(lasting_part(first), self.max_tokens)):
            state = replace(state.adding(block), task=self._words(_hits(first)), task_passage=block)
        # After another agent has handed over, the model would take a note there for its own words.
        if history.last_speaker != "assistant":
            if first is not found:
                state, found = self._following_the_task(state, messages, found)
            state = self._with_moment(state, found)
        return replace(state, upto=history.end)

    def _still_true(self, state: PromptState) -> PromptState:
        """Without what has since been forgotten, corrected or withheld, even if that spoils the cache."""
        now = self._versions(state.sources)
        kept = state.keeping(
            passage
            for passage in state.passages
            if all(then is not None and then == now[source] for source, then in passage.versions.items())
        )
        return PromptState() if state.system and not kept.system else kept

    def _first_to_show(self, state: PromptState, length: int, found: Recall) -> Recall | None:
        """What belongs in the system prompt. None once changing that would cost too much of the cache."""
        opening = self.history.between(0, HEAD)
        turn_ends = [at + 1 for at, message in enumerate(opening) if message.role == "user"]
        if state.upto is None:
            # Another process may have served the first turns. Recalling as it did gives the same block.
            earlier = (self.recall(opening[:end]) for end in turn_ends[:OPENING_TURNS] if end < length)
            return next(filter(lasting_part, earlier), found)
        return found if len(turn_ends) <= OPENING_TURNS and len(self.history) <= HEAD else None

    def _following_the_task(
        self, state: PromptState, messages: list[Message], found: Recall
    ) -> tuple[PromptState, Recall]:
        """Add the lasting records that are new. Also return the part of `found` that bears on the task."""
        if not state.task:
            return self._with_news(state, found, is_new_task=bool(_hits(found))), found
        best = self._words(_hits(found)[:1])
        if not _is_on_task(best, state) and (plain := _without_refusals(messages)) != messages:
            found = replace(self.recall(plain), fixes=found.fixes)
            best = self._words(_hits(found)[:1])
            messages = plain
        is_on_task = _is_on_task(best, state)
        if self.history.awaits_answer:
            latest = {message.role: message.content for message in messages}
            said, replied = latest.get("user", ""), latest.get("assistant", "")
            if is_on_task:
                # Words such as "one more thing" part even two very similar tasks.
                is_new_task = topic_change(said, replied) == "announced"
                state = replace(state, has_strayed=False)
                return self._with_news(state, found, is_new_task=is_new_task), found
            if _has_moved_on(said, replied, best[0], state):
                return self._with_news(state, found, is_new_task=True), found
            state = replace(state, has_strayed=True)
        return state, found if is_on_task else replace(found, next_steps=[], cautions=[])

    def _with_news(self, state: PromptState, found: Recall, *, is_new_task: bool) -> PromptState:
        """Add a note with what has not been shown. Only a new task brings worked examples."""
        tokens = min(self.max_tokens, NEW_TASK_TOKENS)
        if not is_new_task:
            takeaways = [*filter(None, map(Takeaway.of, _hits(found))), *found.takeaways]
            leading = sorted(takeaways, key=lambda takeaway: -(takeaway.score or 0))[:LEADING_TAKEAWAYS]
            news = replace(found, episodes=[], warnings=[], takeaways=leading)
        elif state.task or any(kind == "example" for kind, _ in state.sources):
            further = filter(None, map(Takeaway.of, [*found.episodes[1:], *found.warnings[1:]]))
            news = replace(found, episodes=found.episodes[:1], warnings=found.warnings[:1])
            news = replace(news, takeaways=[*further, *found.takeaways])
        else:
            # A pinned fact or a preference took the system prompt before the user had said what they want.
            news, tokens = found, self.max_tokens
        if note := self._passage(lasting_part(news, without=state.sources), tokens):
            note = replace(note, position=self.history.end)
            state = state.adding(note)
        if is_new_task and _hits(found):
            state = replace(state, task=self._words(_hits(found)), task_passage=note, has_strayed=False)
        return state

    def _with_moment(self, state: PromptState, found: Recall) -> PromptState:
        """Add a note with fixes, cautions and next steps.

        A fix comes with each error. A caution comes once, and a step only if the last note lacked it.
        """
        cautioned = {subject for passage in state.passages for subject in passage.subjects}
        suggested = state.passages[-1].subjects if state.passages else frozenset()
        # A step that few took still leads if they are the latest, so only the end of the list is cut.
        likely = [*dropwhile(lambda step: step.support < LIKELY_SHARE * step.out_of, found.next_steps[::-1])]
        likely.reverse()
        cautions = [caution for caution in found.cautions if _subject(caution) not in cautioned]
        steps = [] if set(map(_subject, likely)) <= suggested else likely
        moment = replace(found, episodes=[], warnings=[], takeaways=[], lessons=[], preferences=[])
        moment = replace(moment, cautions=cautions, next_steps=steps)
        tokens = NOTE_TOKENS if moment.fixes or moment.cautions else NEXT_STEPS_TOKENS
        text = moment.as_note(max_tokens=min(self.max_tokens, tokens), format=self.format)
        if not text or any(passage.text == text for passage in state.passages[-1:]):
            return state
        subjects = frozenset([*map(_subject, moment.cautions), *map(_subject, moment.next_steps)])
        return state.adding(Passage(text, self._versions(sources_of(moment)), self.history.end, subjects))

    def _passage(self, found: Recall, max_tokens: int) -> Passage | None:
        if not found or not (text := found.as_prompt(max_tokens=max_tokens, format=self.format)):
            return None
        shown = found.shown(max_tokens=max_tokens, format=self.format)
        return Passage(text, self._versions(sources_of(shown)))

    def _words(self, hits: Sequence[Hit]) -> tuple[frozenset[str], ...]:
        """What each case is about. A copy lacks its user's turns, so those are read, and never shown."""
        with self.memory.components.catalog.read() as transaction:
            whole = transaction.episodes.by_ids([hit.id for hit in hits if not hit.user_turns])
        by_id = {episode.id: episode for episode in [*hits, *whole]}
        texts = ([e.situation, *e.user_turns, *(s.tool or s.text for s in e.steps)] for e in by_id.values())
        return tuple(frozenset(keywords(" ".join(some))) for some in texts)

    def _versions(self, sources: Collection[Source]) -> dict[Source, int | None]:
        """For each, a number that changes when the record does, or None if it may no longer be shown."""
        with self.memory.components.catalog.read() as transaction:
            episodes = transaction.episodes.by_ids(shown_ids(sources))
            lessons = [transaction.lessons.find(name) for kind, name in sources if kind == "lesson"]
        now = {
            e.id: hash(e.model_dump_json(include=_EPISODE_FIELDS)) for e in episodes if e.state == "active"
        }
        for lesson in lessons:
            if lesson and lesson.is_current:
                now[lesson.id] = hash(lesson.model_dump_json(include=_LESSON_FIELDS))
        if self.who.user and any(kind == "preference" for kind, _ in sources):
            now |= {
                liked.id: 1 for liked in self.memory.preferences.list(self.who.user, scope=self.who.scope)
            }
        return {source: now.get(source[1]) for source in sources}


def _hits(found: Recall) -> list[Hit]:
    return [*found.episodes, *found.warnings]


def _is_on_task(cases: Sequence[frozenset[str]], state: PromptState) -> bool:
    """Whether the cases with these words are of the task in hand. With no cases, the task still holds."""
    return all(
        any(len(words & held) >= SAME_TASK * math.sqrt(len(words) * len(held)) for held in state.task)
        for words in cases
    )


def _has_moved_on(said: str, replied: str, case: frozenset[str], state: PromptState) -> bool:
    """Whether the user has left the task in hand for that of the case with these words.

    A request does that at once. An answer to the agent's question does only if the turn before strayed too.
    """
    if topic_change(said, replied) != "none":
        words = keywords(said)
    elif state.has_strayed:
        words = keywords(f"{replied} {said}")
    else:
        return False
    return len(words & case) > max(len(words & held) for held in state.task)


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
