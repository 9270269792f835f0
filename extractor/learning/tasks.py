"""Record a task as it runs. Every call is durable when it returns."""

import logging
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from extractor.errors import ExtractorError, InputError, NotFoundError
from extractor.learning.succession import held_if_withdrawn
from extractor.learning.task_episode import (
    CHECKPOINT_EVERY,
    checkpoint_text,
    episode_id,
    task_digest,
    task_episode,
)
from extractor.pipeline.commit.committer import Committer, Stored
from extractor.pipeline.commit.replacement import successor
from extractor.privacy.redact import Redaction, Redactor
from extractor.records import Outcome, StoredEpisode, utc_now
from extractor.records.base import Link, storable, validated
from extractor.records.conversation import TASK, Conversation
from extractor.records.knowledge import Lesson, TaskEntry
from extractor.storage.catalog import Catalog
from extractor.storage.lessons import FiledLesson
from extractor.storage.transaction import Transaction
from extractor.text.strings import elide, shorten

MAX_TEXT = 10_000
_UNFINISHED = "The task has not finished."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskRecorder:
    """Implements the manager's `task`."""

    catalog: Catalog
    committer: Committer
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
        times = {"occurred_at": now, "submitted_at": now, "due_at": now}
        task_id = task_id or f"task-{uuid.uuid4().hex[:12]}"
        conversation = validated(
            Conversation,
            id=task_id,
            scope=scope,
            user=user,
            status="skipped",
            reason=_UNFINISHED,
            recipe=TASK,
            **times,
        )
        self.catalog.store.check_owner()
        with self.catalog.read() as transaction:
            earlier = transaction.tasks.entries(conversation.key)
        redactor = Redactor(self.redaction)
        redactor.continue_after(" ".join(f"{entry.text} {entry.result}" for entry in earlier))
        links = [
            Link(source=f"{task_id}#plan", kind="derived_from", target=target) for target in derived_from
        ]
        opening = _entry(task_id, "plan", "plan", goal, plan, redactor, links=links) if not earlier else None
        with self.catalog.write() as transaction:
            conversation = _claimed(transaction, conversation)
            for lesson_id in derived_from:
                if transaction.lessons.get(lesson_id).scope != scope:
                    raise NotFoundError(f"There is no lesson {lesson_id} in scope {scope}.")
            entries = transaction.tasks.entries(conversation.key)
            if opening and not entries:
                entries = [opening]
                transaction.tasks.append(conversation.key, entries)
        return Task(self, conversation, conversation.id, redactor, entries)


def _claimed(transaction: Transaction, new: Conversation) -> Conversation:
    """The task's entry in the catalog, which is `new` unless it has one already."""
    known = transaction.conversations.lock(new.key)
    if known is None:
        if transaction.tombstones.forbid(new.key, new.scope, new.user, None):
            raise InputError(f"The task {new.id} was forgotten. Give this one another id.")
        transaction.conversations.save(new, is_new=True)
        return new
    if known.recipe != TASK or known.user != new.user:
        raise InputError(
            f"The id {new.id} belongs to a conversation or to another user's task in scope {new.scope}."
        )
    if not transaction.tasks.entries(new.key):
        # Its log was pruned, and it now counts as a new run of the task.
        known = known.model_copy(update={"version": known.version + 1, "occurred_at": new.occurred_at})
        transaction.conversations.save(known, is_new=False)
    return known


def _entry(
    task_id: str, name: str, kind: str, text: str, result: str | None, redactor: Redactor, **more: Any
) -> TaskEntry:
    def clean(raw: str) -> str:
        return elide(redactor.value(storable(raw)), MAX_TEXT)

    if not isinstance(text, str) or not text.strip():
        raise InputError(f"The {kind} of task {task_id} needs text.")
    return validated(
        TaskEntry,
        id=f"{task_id}#{name}",
        task=task_id,
        kind=kind,
        text=clean(text),
        result=None if result is None else clean(str(result)),
        at=utc_now(),
        **more,
    )


class Task:
    """A task that is being recorded. It becomes an episode when it finishes.

    In a `with` block, an exception ends it as a failure, and leaving without `finish` ends it as unknown.
    """

    def __init__(
        self,
        recorder: TaskRecorder,
        conversation: Conversation,
        task_id: str,
        redactor: Redactor,
        earlier: Sequence[TaskEntry] = (),
    ) -> None:
        self.id = task_id
        self.episode: StoredEpisode | None = None
        """Set once it has finished."""
        self._recorder = recorder
        self._conversation = conversation
        self._redactor = redactor
        self._entries = [entry for entry in earlier if entry.task == task_id]
        self._lock = threading.RLock()

    def step(self, action: str, *, outcome: str | None = None, routine: bool = False) -> TaskEntry:
        """Record a step. `outcome` is what came of it, in words. Routine steps are folded in the episode."""
        with self._lock:
            name = self._next_name("step")
            link = Link(source=f"{self.id}#{name}", kind="caused_by", target=f"{self.id}#plan")
            entry = self._record(self._entry(name, "step", action, outcome, routine=routine, links=[link]))
            checkpoints = [at for at, other in enumerate(self._entries) if other.kind == "checkpoint"]
            recent = self._entries[max(checkpoints, default=-1) + 1 :]
            if sum(other.kind == "step" for other in recent) >= CHECKPOINT_EVERY:
                self.checkpoint(checkpoint_text(recent))
            return entry

    def mistake(self, step: TaskEntry, what: str, *, lesson: str | None = None) -> Lesson:
        """Mark a step as wrong. The lesson is a hypothesis, recalled for similar tasks."""
        with self._lock:
            if step not in self._entries or step.kind != "step":
                raise InputError(f"The first argument of mistake() must be a step of task {self.id}.")
            name = self._next_name("mistake")
            conversation = self._conversation
            lesson_id = f"l-{task_digest(conversation, self.id, name)[:14]}"
            link = Link(source=lesson_id, kind="corrects", target=step.id)
            entry = self._entry(name, "mistake", what, lesson, links=[link])
            source = episode_id(conversation, self.id)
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
            with self._recorder.catalog.read() as transaction:
                learnt = held_if_withdrawn(transaction, learnt)
            self._record(
                entry, FiledLesson(lesson=learnt, evidence={source: ""}, conversation_key=conversation.key)
            )
            self._recorder.catalog.publish(awaited={learnt.id})
            return learnt

    def checkpoint(self, summary: str) -> TaskEntry:
        """Record a summary that a long task's episode shows for the steps so far. Every 20 steps get one."""
        with self._lock:
            return self._record(self._entry(self._next_name("checkpoint"), "checkpoint", summary))

    def subtask(self, goal: str, *, plan: str | None = None) -> "Task":
        """Start a task that counts as one step of this one, and gets an episode of its own."""
        with self._lock:
            step = self.step(f"Subtask: {goal}")
            child = Task(
                self._recorder,
                self._conversation,
                step.id.replace(f"{self.id}#", f"{self.id}/", 1),
                self._redactor,
            )
            link = Link(source=f"{child.id}#plan", kind="part_of", target=step.id)
            child._record(child._entry("plan", "plan", goal, plan, links=[link]))
            return child

    def finish(self, result: str, *, outcome: Outcome = "success") -> StoredEpisode:
        """End the task, and store its episode."""
        with self._lock:
            link = Link(source=f"{self.id}#result", kind="summarises", target=f"{self.id}#plan")
            # The entry is saved first, so that it is not lost if embedding the episode fails.
            self._record(self._entry("result", "result", result, outcome=outcome, links=[link]))
            with self._recorder.catalog.read() as transaction:
                entries = transaction.tasks.entries(self._conversation.key)
            written = task_episode(self._conversation, self.id, entries or self._entries)
            stored = self._recorder.committer.commit(
                self._conversation.key, lambda now: _finished(now, written)
            )
            if stored is None:
                raise self._forgotten()
            self.episode = next(episode for episode in stored.episodes if episode.id == written.id)
            return self.episode

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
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

    def _next_name(self, kind: str) -> str:
        number = sum(entry.kind == kind for entry in self._entries) + 1
        return str(number) if kind == "step" else f"{kind}-{number}"

    def _entry(self, name: str, kind: str, text: str, result: str | None = None, **more: Any) -> TaskEntry:
        if self.episode:
            raise InputError(f"Task {self.id} has finished.")
        return _entry(self.id, name, kind, text, result, self._redactor, **more)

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


def _finished(stored: Stored, written: StoredEpisode) -> Stored | None:
    """A task may be finished more than once, and its subtasks have episodes beside its own."""
    if stored.conversation is None:
        return None
    before = next((episode for episode in stored.episodes if episode.id == written.id), None)
    others = [episode for episode in stored.episodes if episode is not before]
    done = {"status": "stored", "reason": None, "occurred_at": utc_now()}
    return Stored(
        stored.conversation.model_copy(update=done),
        [*others, successor(before, written) if before else written],
    )
