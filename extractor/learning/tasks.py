"""Record a task as it runs. Every call is durable when it returns."""

import logging
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from extractor.errors import ExtractorError, InputError, NotFoundError
from extractor.learning.lifecycle import like_rejected
from extractor.pipeline.commit.committer import Committer, Stored
from extractor.pipeline.replacement import successor
from extractor.privacy.redact import Redaction, Redactor
from extractor.recall.index import RecallIndex
from extractor.records import Message, Outcome, Step, StoredEpisode, utc_now
from extractor.records.base import Link, digest, storable, validated
from extractor.records.conversation import TASK, Conversation
from extractor.records.knowledge import Lesson, TaskEntry
from extractor.sharing.orders import PLANTED, PlantedOrders
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.learning import FiledLesson
from extractor.text.strings import elide, shorten
from extractor.validation import checked

MAX_TEXT = 10_000
CHECKPOINT_EVERY = 20

Links = Sequence[tuple[str, str]]
"""The kind and the target of each link from an entry."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskRecorder:
    """Implements the manager's `task`."""

    catalog: Catalog
    committer: Committer
    index: RecallIndex
    redaction: Redaction

    def begin(
        self,
        goal: str,
        task_id: str | None,
        scope: str,
        user: str | None,
        plan: str | None,
        derived_from: Sequence[str],
    ) -> "Task":
        """Start a task. If this id has entries already, that task goes on where it stopped."""
        now = utc_now()
        fields = {"status": "skipped", "reason": "The task has not finished.", "recipe": TASK}
        times = {"occurred_at": now, "submitted_at": now, "due_at": now}
        task_id = task_id or f"task-{uuid.uuid4().hex[:12]}"
        conversation = validated(Conversation, id=task_id, scope=scope, user=user, **fields, **times)
        self.catalog.store.check_owner()
        with self.catalog.read() as transaction:
            earlier = transaction.tasks.entries(conversation.key)
            for lesson_id in derived_from:
                if transaction.lessons.get(lesson_id).scope != scope:
                    raise NotFoundError(f"There is no lesson {lesson_id} in scope {scope}.")
        redactor = Redactor(self.redaction)
        redactor.continue_after(" ".join(f"{entry.text} {entry.result}" for entry in earlier))
        links = [("derived_from", lesson_id) for lesson_id in derived_from]
        return Task(self, conversation.id, conversation, redactor, (goal, plan, links))


def _claimed(transaction: Transaction, new: Conversation) -> Conversation:
    """The task's entry in the catalog, which is `new` unless it has one already."""
    known = transaction.conversations.lock(new.key)
    if known is None:
        if transaction.tombstones.forbid(new.key, new.scope, new.user, None):
            raise InputError(f"The task {new.id} was forgotten. Give this one another id.")
        transaction.conversations.save(new, is_new=True)
        return new
    if known.recipe != TASK or known.user != new.user:
        raise InputError(f"In {new.scope}, the id {new.id} belongs to a conversation or another user's task.")
    if not transaction.tasks.entries(new.key):
        # Its log was pruned, and it now counts as a new run of the task.
        known = known.model_copy(update={"version": known.version + 1, "occurred_at": new.occurred_at})
        transaction.conversations.save(known, is_new=False)
    return known


@checked
class Task:
    """A task that is being recorded, from `memory.task`. It becomes an episode when it finishes.

    In a `with` block, an exception ends it as a failure, and leaving without `finish` ends it as unknown.
    Each method redacts its texts and is durable when it returns. It raises `InputError` for a blank text or
    a task that has finished, and `NotFoundError` if the task was forgotten while it ran.
    """

    def __init__(
        self,
        recorder: TaskRecorder,
        task_id: str,
        conversation: Conversation,
        redactor: Redactor,
        opening: tuple[str, str | None, Links],
    ) -> None:
        self.id = task_id
        self.episode: StoredEpisode | None = None
        """Set once it has finished."""
        self._recorder = recorder
        self._redactor = redactor
        self._lock = threading.RLock()
        self._entries: list[TaskEntry] = []
        plan = self._entry("plan", *opening)
        with recorder.catalog.write() as transaction:
            self._conversation = _claimed(transaction, conversation)
            earlier = [one for one in transaction.tasks.entries(conversation.key) if one.task == task_id]
            if not earlier:
                transaction.tasks.append(conversation.key, [plan])
        self._entries = earlier or [plan]

    def step(self, action: str, *, outcome: str | None = None, routine: bool = False) -> TaskEntry:
        """Record a step, and return its entry, which `mistake` takes.

        `action` is what was done, and `outcome` what came of it. The episode folds a run of `routine` steps.
        """
        with self._lock:
            links = [("caused_by", f"{self.id}#plan")]
            entry = self._record(self._entry("step", action, outcome, links, routine=routine))
            checkpoints = [at for at, other in enumerate(self._entries) if other.kind == "checkpoint"]
            recent = self._entries[max(checkpoints, default=-1) + 1 :]
            if sum(other.kind == "step" for other in recent) >= CHECKPOINT_EVERY:
                self.checkpoint(_checkpoint_text(recent))
            return entry

    def mistake(self, step: TaskEntry, what: str, *, lesson: str | None = None) -> Lesson:
        """Mark a step as wrong.

        Args:
            step: What this task's `step` returned.
            what: What was wrong with it.
            lesson: What to do instead.

        Returns:
            A hypothesis, which is recalled for similar tasks. It is only proposed if a person has withdrawn
            advice like it, or if it repeats an order that was planted in a step's outcome.
        """
        with self._lock:
            if step not in self._entries or step.kind != "step":
                raise InputError(f"The first argument of mistake() must be a step of task {self.id}.")
            conversation = self._conversation
            entry = self._entry("mistake", what, lesson)
            lesson_id = f"l-{_record_id(conversation, self.id, entry.id.rpartition('#')[2])[:14]}"
            link = Link(source=lesson_id, kind="corrects", target=step.id)
            entry = entry.model_copy(update={"links": [link]})
            source = _record_id(conversation, self.id)
            learnt = Lesson(
                id=lesson_id,
                scope=conversation.scope,
                user=conversation.user,
                applies_when=self._entries[0].text,
                do=entry.result or "",
                avoid=entry.text,
                origin="task",
                supporting=[source],
                cases_for=1,
                cases=1,
                since=entry.at,
                until=entry.at,
                links=[link],
                recorded_at=entry.at,
            )
            if rejected := like_rejected(self._recorder.catalog, self._recorder.index, learnt):
                learnt = learnt.model_copy(update={"state": "proposed", "rejected_before": rejected})
            if _orders_in(self._entries).are_in([learnt.do, learnt.avoid]):
                learnt = learnt.model_copy(update={"state": "proposed", "state_reason": PLANTED})
            filed = FiledLesson(lesson=learnt, evidence={source: ""}, conversation_key=conversation.key)
            self._record(entry, filed)
            self._recorder.catalog.publish(awaited={learnt.id})
            return learnt

    def checkpoint(self, summary: str) -> TaskEntry:
        """Record a summary, and return its entry. A long task's episode shows it for the steps so far.

        One is also added by itself after every 20 steps.
        """
        with self._lock:
            return self._record(self._entry("checkpoint", summary))

    def subtask(self, goal: str, *, plan: str | None = None) -> "Task":
        """Start and return a task that counts as one step of this one, and gets an episode of its own.

        `goal` is what it is to achieve, and `plan`, which becomes the episode's `thoughts`, is how.
        """
        with self._lock:
            step = self.step(f"Subtask: {goal}")
            child_id = step.id.replace(f"{self.id}#", f"{self.id}/", 1)
            opening = (goal, plan, [("part_of", step.id)])
            return Task(self._recorder, child_id, self._conversation, self._redactor, opening)

    def finish(self, result: str, *, outcome: Outcome = "success") -> StoredEpisode:
        """End the task, and return its episode. `result` says in words how it ended."""
        with self._lock:
            links = [("summarises", f"{self.id}#plan")]
            # The entry is saved first, so that it is not lost if embedding the episode fails.
            self._record(self._entry("result", result, None, links, outcome=outcome))
            key = self._conversation.key
            with self._recorder.catalog.read() as transaction:
                entries = transaction.tasks.entries(key)
            written = _task_episode(self._conversation, self.id, entries or self._entries)
            if _orders_in(entries).are_repeated_by(written):
                written = written.model_copy(
                    update={"state": "flagged", "hold": "planted", "state_reason": PLANTED}
                )
            stored = self._recorder.committer.commit(key, lambda now: _finished(now, written))
            if stored is None:
                raise self._forgotten()
            self.episode = next(episode for episode in stored.episodes if episode.id == written.id)
            return self.episode

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if self.episode:
            return
        if kind is None:
            self.finish("It ended without a result.", outcome="unknown")
            return
        try:
            self.finish(shorten(f"{kind.__name__}: {error}", 500).rstrip(": "), outcome="failure")
        except ExtractorError as failure:
            # The caller's own exception is the one to raise.
            log.error("Task %s failed and that could not be recorded: %s", self.id, failure)

    def _entry(
        self, kind: str, text: str, result: str | None = None, links: Links = (), **more: Any
    ) -> TaskEntry:
        """The next entry of this kind."""
        if self.episode:
            raise InputError(f"Task {self.id} has finished.")
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"The {kind} of task {self.id} needs text.")
        number = sum(entry.kind == kind for entry in self._entries) + 1
        part = {"step": number, "plan": kind, "result": kind}.get(kind, f"{kind}-{number}")
        name = f"{self.id}#{part}"
        for field, raw in (("text", text), ("result", result)):
            more[field] = None if raw is None else elide(self._redactor.value(storable(str(raw))), MAX_TEXT)
        more["links"] = [{"source": name, "kind": link, "target": target} for link, target in links]
        return validated(TaskEntry, id=name, task=self.id, kind=kind, at=utc_now(), **more)

    def _record(self, entry: TaskEntry, lesson: FiledLesson | None = None) -> TaskEntry:
        with self._recorder.catalog.write(publish=False) as transaction:
            if not transaction.conversations.lock(self._conversation.key):
                raise self._forgotten()
            transaction.tasks.append(self._conversation.key, [entry])
            if lesson:
                transaction.lessons.add(lesson)
        self._entries.append(entry)
        return entry

    def _forgotten(self) -> NotFoundError:
        return NotFoundError(f"Task {self._conversation.id} was forgotten while it ran.")


def _orders_in(entries: Sequence[TaskEntry]) -> PlantedOrders:
    results = [Message(role="tool", content=one.result or "") for one in entries if one.kind == "step"]
    return PlantedOrders(results, has_owner=False)


def _finished(stored: Stored, written: StoredEpisode) -> Stored | None:
    """A task may be finished more than once, and its subtasks have episodes beside its own."""
    if stored.conversation is None:
        return None
    before = next((episode for episode in stored.episodes if episode.id == written.id), None)
    others = [episode for episode in stored.episodes if episode is not before]
    done = {"status": "stored", "reason": None, "occurred_at": utc_now()}
    episode = successor(before, written) if before else written
    return Stored(stored.conversation.model_copy(update=done), [*others, episode])


# The episode, which code writes from the entries


def _record_id(conversation: Conversation, *names: str) -> str:
    """A task that goes on after its log was pruned has a new version, so it overwrites nothing."""
    version = [conversation.version] if conversation.version > 1 else []
    return digest(conversation.key, *names, *version)[:16]


def _checkpoint_text(entries: Sequence[TaskEntry]) -> str:
    """Sum up the entries since the last checkpoint."""
    steps = [entry for entry in entries if entry.kind == "step"]
    notable = [shorten(step.text, 50) for step in steps if not step.routine]
    named = notable if len(notable) <= 4 else [*notable[:2], "…", *notable[-2:]]
    mistakes = sum(entry.kind == "mistake" for entry in entries)
    counts = f"{len(steps)} steps, {len(steps) - len(notable)} routine, {mistakes} with a mistake"
    return f"{counts}: {'; '.join(named)}" if named else counts


def _task_episode(conversation: Conversation, task: str, everything: Sequence[TaskEntry]) -> StoredEpisode:
    numbered = [(number, entry) for number, entry in enumerate(everything, 1) if entry.task == task]
    entries = [entry for _, entry in numbered]
    plan, result = entries[0], entries[-1]
    steps = _steps(numbered)
    mistakes = [entry for entry in entries if entry.kind == "mistake"]
    outcome = result.outcome or "unknown"
    content = {
        "observation": plan.text,
        **({"thoughts": plan.result} if plan.result else {}),
        "action": shorten("; ".join(step.text for step in steps), 1200) or "(no step was recorded)",
        "result": result.text,
    }
    lessons = " ".join(f"{m.text.rstrip('.')}. {m.result or ''}".strip() for m in mistakes[-3:])
    avoid = lessons or f"It ended with: {result.text}"
    shown = {everything[step.message - 1].id for step in steps}
    links: list[Link] = [link for e in entries if e.kind != "step" or e.id in shown for link in e.links]
    return StoredEpisode(
        id=_record_id(conversation, task),
        conversation_id=conversation.id,
        scope=conversation.scope,
        user=conversation.user,
        content=content,
        outcome=outcome,
        outcome_source="supplied",
        avoid=avoid if outcome in ("failure", "partial") else None,
        thoughts_source="recorded" if plan.result else None,
        first_message=numbered[0][0],
        last_message=numbered[-1][0],
        user_turns=[shorten(plan.text, 500)],
        steps=steps,
        links=links,
        occurred_at=result.at,
        recorded_at=utc_now(),
        model=TASK,
        recipe=TASK,
    )


def _steps(numbered: Sequence[tuple[int, TaskEntry]]) -> list[Step]:
    """A checkpoint stands for the steps before it, except those that went wrong; routine runs are folded."""
    errors = {entry.links[0].target: entry.text for _, entry in numbered if entry.kind == "mistake"}
    is_long = sum(entry.kind == "step" for _, entry in numbered) > CHECKPOINT_EVERY
    covered_until = max((at for at, entry in numbered if is_long and entry.kind == "checkpoint"), default=0)
    shown = [
        (at, entry)
        for at, entry in numbered
        if entry.kind == "checkpoint" or (entry.kind == "step" and (at > covered_until or entry.id in errors))
    ]
    steps = []
    routine = {at for at, entry in shown if entry.routine and entry.id not in errors}
    for _, run in groupby(shown, lambda pair: "routine" if pair[0] in routine else pair[0]):
        (at, entry), *more = run
        text = shorten(f"Checkpoint: {entry.text}" if entry.kind == "checkpoint" else entry.text, 400)
        text += " and other routine steps" if any(other.text != entry.text for _, other in more) else ""
        result = shorten(entry.result, 300) if entry.result and not more else None
        step = Step(message=at, kind="action", text=text, result=result, error=errors.get(entry.id))
        steps.append(step.model_copy(update={"repeats": 1 + len(more)}))
    return steps
