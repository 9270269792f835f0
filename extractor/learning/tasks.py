"""Record a task as it runs. Every call is durable when it returns."""

import logging
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

from sqlalchemy import Connection

from extractor.errors import ExtractorError, InputError, NotFoundError
from extractor.learning.lesson_store import LessonStore
from extractor.learning.task_episode import CHECKPOINT_EVERY, TASK, checkpoint_text, episode_id, task_episode
from extractor.learning.task_store import TaskStore
from extractor.privacy.redact import Redaction, Redactor
from extractor.records import Outcome, StoredEpisode, utc_now
from extractor.records.base import Link, digest, storable, validated
from extractor.records.conversation import Conversation
from extractor.records.knowledge import Lesson, TaskEntry
from extractor.storage import tombstones
from extractor.storage.catalog import Catalog
from extractor.text import elide, shorten

MAX_TEXT = 10_000
_UNFINISHED = "The task has not finished."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tasks:
    catalog: Catalog
    store: TaskStore
    lessons: LessonStore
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
        """An id that has entries already goes on where it stopped."""
        now, catalog = utc_now(), self.catalog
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
        catalog.store.check_owner()
        with catalog.database.write() as connection:
            known = catalog.conversations.lock(connection, conversation.key)
            if known and (known.recipe != TASK or known.user != conversation.user):
                raise InputError(
                    f"The id {conversation.id} belongs to a conversation or to another user's "
                    f"task in scope {scope}."
                )
            if not known and tombstones.forbids(connection, conversation.key, scope, user, None):
                raise InputError(f"The task {conversation.id} was forgotten. Give this one another id.")
            for lesson_id in derived_from:
                if self.lessons.get(connection, lesson_id).scope != scope:
                    raise NotFoundError(f"There is no lesson {lesson_id} in scope {scope}.")
            earlier = self.store.entries(connection, conversation.key)
            redactor = Redactor(self.redaction)
            redactor.continue_after(" ".join(f"{entry.text} {entry.result}" for entry in earlier))
            task = Task(self, known or conversation, conversation.id, redactor, earlier)
            if not known:
                catalog.conversations.save(connection, conversation, is_new=True)
            if not earlier:
                links = [
                    Link(source=f"{task.id}#plan", kind="derived_from", target=target)
                    for target in derived_from
                ]
                task._keep(connection, task._entry("plan", "plan", goal, plan, links=links))
        return task


class Task:
    """In a `with` block, an exception ends it as a failure, and no `finish` ends it as unknown."""

    def __init__(
        self,
        tasks: Tasks,
        conversation: Conversation,
        task_id: str,
        redactor: Redactor,
        earlier: Sequence[TaskEntry] = (),
    ) -> None:
        self.id = task_id
        self.episode: StoredEpisode | None = None
        """Set once it has finished."""
        self._tasks, self._conversation, self._redactor = tasks, conversation, redactor
        self._entries = [entry for entry in earlier if entry.task == task_id]
        self._lock = threading.RLock()

    def step(self, action: str, *, outcome: str | None = None, routine: bool = False) -> TaskEntry:
        """`outcome` is what came of it, in words. Routine steps are folded in the episode."""
        with self._lock:
            name = self._next("step")
            link = Link(source=f"{self.id}#{name}", kind="caused_by", target=f"{self.id}#plan")
            entry = self._record(self._entry(name, "step", action, outcome, routine=routine, links=[link]))
            marks = [at for at, other in enumerate(self._entries) if other.kind == "checkpoint"]
            recent = self._entries[marks[-1] + 1 if marks else 0 :]
            if sum(other.kind == "step" for other in recent) >= CHECKPOINT_EVERY:
                self.checkpoint(checkpoint_text(recent))
            return entry

    def mistake(self, step: TaskEntry, what: str, *, lesson: str | None = None) -> Lesson:
        """Mark a step as wrong. The lesson is a hypothesis, recalled for similar tasks."""
        with self._lock:
            if step not in self._entries or step.kind != "step":
                raise InputError(f"The first argument of mistake() must be a step of task {self.id}.")
            name, conversation = self._next("mistake"), self._conversation
            lesson_id = f"l-{digest(conversation.key, self.id, name)[:14]}"
            link = Link(source=lesson_id, kind="corrects", target=step.id)
            entry = self._entry(name, "mistake", what, lesson, links=[link])
            source = episode_id(conversation.key, self.id)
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
            with self._tasks.catalog.database.write() as connection:
                self._keep(connection, entry)
                self._tasks.lessons.add(connection, learnt, {source: ""}, conversation_key=conversation.key)
            self._tasks.catalog.outbox.publish()
            return learnt

    def checkpoint(self, summary: str) -> TaskEntry:
        """In a long task's episode, it stands for the steps before it. One is added every 20 steps."""
        with self._lock:
            return self._record(self._entry(self._next("checkpoint"), "checkpoint", summary))

    def subtask(self, goal: str, *, plan: str | None = None) -> "Task":
        """A step of this task that is a task, and an episode, of its own."""
        with self._lock:
            step = self.step(f"Subtask: {goal}")
            child = Task(
                self._tasks,
                self._conversation,
                step.id.replace(f"{self.id}#", f"{self.id}/", 1),
                self._redactor,
            )
            link = Link(source=f"{child.id}#plan", kind="part_of", target=step.id)
            child._record(child._entry("plan", "plan", goal, plan, links=[link]))
            return child

    def finish(self, result: str, *, outcome: Outcome = "success") -> StoredEpisode:
        with self._lock:
            catalog, conversation = self._tasks.catalog, self._conversation
            link = Link(source=f"{self.id}#result", kind="summarises", target=f"{self.id}#plan")
            # Durable first: embedding can fail, and the entry must not be lost with it.
            self._record(self._entry("result", "result", result, outcome=outcome, links=[link]))
            with catalog.database.read() as connection:
                episode = task_episode(
                    conversation, self.id, self._tasks.store.entries(connection, conversation.key)
                )
            entries = catalog.index.prepare([episode])
            with catalog.database.write() as connection:
                self._check_exists(connection)
                before = catalog.episodes.by_ids(connection, [episode.id], lock=True)
                if before and (before[0].edited or before[0].approved):
                    episode = before[0]
                else:
                    (catalog.episodes.change if before else catalog.episodes.add)(
                        connection, [episode], entries
                    )
                catalog.conversations.change(
                    connection, conversation.key, status="stored", reason=None, occurred_at=utc_now()
                )
            catalog.outbox.publish()
            self.episode = episode
            return episode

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

    def _next(self, kind: str) -> str:
        number = sum(entry.kind == kind for entry in self._entries) + 1
        return str(number) if kind == "step" else f"{kind}-{number}"

    def _entry(self, name: str, kind: str, text: str, result: str | None = None, **more: Any) -> TaskEntry:
        if self.episode:
            raise InputError(f"Task {self.id} has finished.")
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"The {kind} of task {self.id} needs text.")
        text, result = self._clean(text), None if result is None else self._clean(str(result))
        return validated(
            TaskEntry,
            id=f"{self.id}#{name}",
            task=self.id,
            kind=kind,
            text=text,
            result=result,
            at=utc_now(),
            **more,
        )

    def _clean(self, text: str) -> str:
        return elide(self._redactor.value(storable(text)), MAX_TEXT)

    def _record(self, entry: TaskEntry) -> TaskEntry:
        with self._tasks.catalog.database.write() as connection:
            self._keep(connection, entry)
        return entry

    def _keep(self, connection: Connection, entry: TaskEntry) -> None:
        self._check_exists(connection)
        self._tasks.store.append(connection, self._conversation.key, [entry])
        self._entries.append(entry)

    def _check_exists(self, connection: Connection) -> None:
        if not self._tasks.catalog.conversations.lock(connection, self._conversation.key):
            raise NotFoundError(f"Task {self._conversation.id} was forgotten while it ran.")
