"""Decide what one model call is shown: a fixed first block, and then only what is new."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from extractor.agents.history import HEAD, History
from extractor.agents.recording import Address
from extractor.agents.shown import Passage, Shown, Versions, fitted_part, lasting_part, momentary_part
from extractor.agents.topic import Task, announces_another_task, without_refusals
from extractor.manager import EpisodeManager
from extractor.recall.render import Format
from extractor.recall.result import NOTE_TOKENS, Recall
from extractor.records import Message
from extractor.records.episode import Hit
from extractor.records.moments import Caution, NextStep

OPENING_TURNS = 3
"""For this many user turns, a first block may still enter the system prompt: little is cached yet."""
NEW_TASK_TOKENS = 500
NEXT_STEPS_TOKENS = 110
LIKELY_SHARE = 0.25
"""Every note stays in the prompt, so a step that fewer of the cases took is not worth its room."""


@dataclass(frozen=True)
class Budget:
    """How much is recalled, and how it is written."""

    k: int
    max_tokens: int
    format: Format


class Advice:
    """Works out what one call is shown. It changes nothing, so a late result can be thrown away."""

    def __init__(self, memory: EpisodeManager, budget: Budget, address: Address, history: History) -> None:
        self._memory = memory
        self._budget = budget
        self._address = address
        self._history = history
        self._versions = Versions(memory, address.scope, address.user)

    def after(self, shown: Shown) -> Shown:
        """What the conversation has been shown once this call's block or notes are added to `shown`."""
        history = self._history
        if history.awaits_answer:
            shown = shown.still_true(self._versions)
        if shown.upto == history.end:
            return shown  # The model is being asked again.
        messages = history.ends()
        found = self._recall(messages)
        first = None if shown.system else self._first_to_show(shown, len(messages), found)
        if first and (block := self._passage(lasting_part(first), self._budget.max_tokens)):
            shown = replace(shown.adding(block), task=Task.of(_hits(first)), task_passage=block)
        if history.last_speaker == "assistant":
            # Another agent has just handed over. The model would take a note there for its own words.
            return replace(shown, upto=history.end)
        if first is not found:
            shown, found = self._following_the_task(shown, messages, found)
        return replace(self._with_moment(shown, found), upto=history.end)

    def _recall(self, messages: Sequence[Message]) -> Recall:
        address = self._address
        return self._memory.recall(
            messages,
            scope=address.scope,
            user=address.user,
            k=self._budget.k,
            conversation_id=address.conversation_id,
            record=False,
        )

    def _first_to_show(self, shown: Shown, length: int, found: Recall) -> Recall | None:
        """What belongs in the system prompt. None once changing that would cost too much of the cache."""
        opening = self._history.opening()
        turn_ends = [at + 1 for at, message in enumerate(opening) if message.role == "user"]
        if shown.upto is None:
            # Another process may have served the first turns. Recalling as it did gives the same block.
            earlier = (self._recall(opening[:end]) for end in turn_ends[:OPENING_TURNS] if end < length)
            return next(filter(lasting_part, earlier), found)
        return found if len(turn_ends) <= OPENING_TURNS and len(self._history) <= HEAD else None

    def _following_the_task(
        self, shown: Shown, messages: list[Message], found: Recall
    ) -> tuple[Shown, Recall]:
        """Add the lasting records that are new. Also return the part of `found` that bears on the task."""
        task = shown.task
        is_new_turn = self._history.awaits_answer
        if not task.vocabularies:
            return self._with_news(shown, found, is_new_task=bool(_hits(found))), found
        if not task.covers(_hits(found)) and (plain := without_refusals(messages)) != messages:
            found = replace(self._recall(plain), fixes=found.fixes)
            messages = plain
        if task.covers(_hits(found)):
            if is_new_turn:
                shown = replace(shown, task=replace(task, is_in_doubt=False))
                shown = self._with_news(shown, found, is_new_task=announces_another_task(messages))
            return shown, found
        if is_new_turn and task.gives_way_to(_hits(found)[0], messages):
            return self._with_news(shown, found, is_new_task=True), found
        if is_new_turn:
            shown = replace(shown, task=replace(task, is_in_doubt=True))
        return shown, replace(found, next_steps=[], cautions=[])

    def _with_news(self, shown: Shown, found: Recall, *, is_new_task: bool) -> Shown:
        """Add a note with unseen lessons and preferences and, for a new task, one example and one warning."""
        examples = found.episodes[:1] if is_new_task else []
        warnings = found.warnings[:1] if is_new_task else []
        news = lasting_part(replace(found, episodes=examples, warnings=warnings), without=shown.record_ids)
        note = self._passage(news, min(self._budget.max_tokens, NEW_TASK_TOKENS))
        if note:
            note = replace(note, place=self._history.end)
            shown = shown.adding(note)
        if is_new_task and _hits(found):
            shown = replace(shown, task=Task.of(_hits(found)), task_passage=note)
        return shown

    def _with_moment(self, shown: Shown, found: Recall) -> Shown:
        """Add a note with fixes, cautions and next steps.

        A fix comes with each error. A caution comes once, and a step only if the last note lacked it.
        """
        cautioned = {subject for passage in shown.passages for subject in passage.subjects}
        suggested = shown.passages[-1].subjects if shown.passages else frozenset()
        likely = [step for step in found.next_steps if step.support >= LIKELY_SHARE * step.out_of]
        moment = replace(
            momentary_part(found),
            cautions=[caution for caution in found.cautions if _subject(caution) not in cautioned],
            next_steps=[] if set(map(_subject, likely)) <= suggested else likely,
        )
        tokens = NOTE_TOKENS if moment.fixes or moment.cautions else NEXT_STEPS_TOKENS
        text = moment.as_note(max_tokens=min(self._budget.max_tokens, tokens), format=self._budget.format)
        if not text or any(passage.text == text for passage in shown.passages[-1:]):
            return shown
        subjects = frozenset([*map(_subject, moment.cautions), *map(_subject, moment.next_steps)])
        versions = self._versions.behind(moment)
        return shown.adding(Passage(text, versions, self._history.end, is_lasting=False, subjects=subjects))

    def _passage(self, found: Recall, max_tokens: int) -> Passage | None:
        format = self._budget.format
        if not (text := found.as_prompt(max_tokens=max_tokens, format=format)):
            return None
        return Passage(text, self._versions.behind(fitted_part(found, max_tokens, format)))


def _subject(record: Caution | NextStep) -> str:
    """Names a caution or a step without its counts, so that it is recognised when it comes again."""
    if isinstance(record, Caution):
        return f"caution {record.failed.tool} {record.failed.arguments.get('command', '')}"
    return f"step {record.tool} {record.arguments.get('command', '')} {record.text}"


def _hits(found: Recall) -> list[Hit]:
    return [*found.episodes, *found.warnings]
