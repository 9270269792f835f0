"""Everything behind one `EpisodeManager`, wired together. Nothing is opened or loaded here."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta

from extractor.arguments import to_period
from extractor.errors import InputError
from extractor.jobs.corrections import Corrections
from extractor.jobs.intake import Intake
from extractor.jobs.process import Processor
from extractor.jobs.queue import open_queue
from extractor.jobs.runs import Runs
from extractor.jobs.setup import Setup
from extractor.jobs.worker import Jobs
from extractor.learning.consolidate import Consolidator
from extractor.learning.lesson_store import LessonStore
from extractor.learning.lessons import Lessons, relevant_lessons
from extractor.learning.preference_reader import PreferenceReader
from extractor.learning.preference_store import PreferenceStore
from extractor.learning.preferences import Preferences, relevant_preferences
from extractor.learning.task_store import TaskStore
from extractor.learning.tasks import Tasks
from extractor.learning.words import Relevance
from extractor.privacy.redact import Redaction, Redactor
from extractor.recall.recaller import Recaller
from extractor.recall.render import without_injected
from extractor.recall.result import Recall
from extractor.recall.usefulness import Usefulness
from extractor.records import Filters, Message, Transcript, utc_now
from extractor.records.conversation import Conversation
from extractor.records.knowledge import TaskLog
from extractor.records.report import Removed
from extractor.search import RecallIndex
from extractor.storage import forgetting
from extractor.text import elide


class Parts:
    def __init__(self, setup: Setup, index: RecallIndex, redaction: Redaction, concurrency: int) -> None:
        catalog, model = setup.catalog, setup.model
        self.catalog, self.setup, self.index, self._redaction = catalog, setup, index, redaction
        self.lesson_store, self.task_store = LessonStore(catalog), TaskStore(catalog)
        preference_store, self._relevance = PreferenceStore(catalog), Relevance(index)
        catalog.derived += [self.task_store, self.lesson_store, preference_store]
        self.consolidator = Consolidator(catalog, index, self.lesson_store, model, redaction)
        self.lessons = Lessons(catalog, self.lesson_store, self.consolidator, self._relevance, redaction)
        self.preferences = Preferences(catalog, preference_store, redaction)
        self.tasks = Tasks(catalog, self.task_store, self.lesson_store, redaction)
        self.usefulness, self.recaller = Usefulness(catalog), Recaller(catalog, index)
        self.queue = open_queue(catalog.database)
        self.intake = Intake(catalog, self.queue, redaction)
        reader = (
            PreferenceReader(catalog.database, preference_store, model) if setup.reads_preferences else None
        )
        processor = Processor(catalog, setup, self.usefulness, reader)
        self.runs = Runs(catalog, setup, self.intake, processor, concurrency)
        self.jobs = Jobs(catalog, setup, processor, self.queue, concurrency)
        self.corrections = Corrections(catalog, setup, self.usefulness, redaction)

    def recall(
        self,
        messages: Sequence[Message] | None,
        filters: Filters,
        k: int,
        user: str | None,
        *,
        proven_only: bool,
        any_outcome: bool,
        record: bool,
    ) -> Recall:
        scope = filters.scope or ""
        standing = self.recaller.begin(scope)
        if standing.approved_only:
            filters = filters.model_copy(update={"approved": True})
        if messages is None:
            return Recall(*self.recaller.recall(None, filters, k, proven_only, any_outcome), user=user)
        messages = self._as_query([kept for message in messages if (kept := without_injected(message))])
        episodes, warnings = self.recaller.recall(messages, filters, k, proven_only, any_outcome)
        hits = [*episodes, *warnings]
        if record and filters.exclude_conversation:
            self.usefulness.record_shown(hits, scope, filters.exclude_conversation, user)
        visible = (
            self.lesson_store.visible(scope, user, standing.approved_only) if standing.has_lessons else []
        )
        own = self.preferences.list(user, scope=scope) if user else []
        return Recall(
            episodes,
            warnings,
            relevant_lessons(visible, messages, hits, self._relevance) if visible else [],
            relevant_preferences(own, messages, self._relevance) if own else [],
            user,
        )

    def _as_query(self, messages: Sequence[Message]) -> list[Message]:
        """The user's turns are embedded, perhaps by a remote service, so they are redacted first."""
        redactor, has_user = Redactor(self._redaction), any(m.role == "user" for m in messages)
        return [
            m.model_copy(update={"content": redactor.text(elide(m.content, 4000))})
            if m.role == "user" or not has_user
            else m
            for m in messages
        ]

    def prune(self, keep_transcripts: timedelta | None, keep_episodes: timedelta | None) -> Removed:
        periods = [to_period(keep_transcripts, "keep_transcripts"), to_period(keep_episodes, "keep_episodes")]
        if periods == [None, None]:
            raise InputError("Say how long to keep transcripts, episodes or both.")
        return forgetting.prune(
            self.catalog, *(None if period is None else utc_now() - period for period in periods)
        )

    def source(self, conversation: Conversation) -> Transcript | TaskLog | None:
        with self.catalog.database.read() as connection:
            transcript = self.catalog.conversations.transcript(connection, conversation.key)
        return transcript or self.task_store.log(conversation.scope, conversation.id)

    def chores(
        self, consolidate: bool, keep_transcripts: timedelta | None, keep_episodes: timedelta | None
    ) -> list[Callable[[], object]]:
        chores: list[Callable[[], object]] = []
        if keep_transcripts is not None or keep_episodes is not None:
            chores.append(functools.partial(self.prune, keep_transcripts, keep_episodes))
        if consolidate:
            chores.append(functools.partial(self.lessons.consolidate, scope=None))
        return chores
