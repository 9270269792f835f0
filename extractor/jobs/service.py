"""Everything that a manager does to get conversations extracted: now, in the background or in batches."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from extractor.errors import DamagedError, InputError, SetupError
from extractor.jobs.attempt import Attempts, Job
from extractor.jobs.batches import Batches, collect_ended, has_any_in_batches
from extractor.jobs.budget import Budget, budget_of, spent_today
from extractor.jobs.queue import JobQueue
from extractor.jobs.run import OnReport, Run
from extractor.jobs.status import ask_to_try_now, current_trouble, is_showing, showing
from extractor.jobs.worker import Worker
from extractor.learning.lessons import Lessons
from extractor.llm.batch import BATCH_SHARE, has_batches
from extractor.llm.meter import Meter, most_it_could_cost
from extractor.pipeline.accept.acceptor import (
    Accepted,
    Acceptor,
    Terms,
    identified,
    key_of,
    transcript_report,
)
from extractor.pipeline.commit.eraser import Eraser
from extractor.pipeline.run import Pipeline
from extractor.records import Filters, Report, Transcript, utc_now
from extractor.records.conversation import Conversation, LiveHistory, SameId
from extractor.records.report import MemoryStatus, Preview, Summary
from extractor.sharing.sharer import DEFAULT_SHARING
from extractor.storage.batches import BatchRows, EnrolmentRows
from extractor.storage.catalog import Catalog
from extractor.storage.postgres import PostgresDatabase
from extractor.storage.queue import NEVER, QueueRows
from extractor.storage.term_owners import SHARING

Items = Iterable[Transcript | Report]
"""Conversations, among the reports of those that could not be read."""

LEASE = timedelta(minutes=15)
"""How long workers leave alone a conversation that its caller is extracting right now."""
LISTED_IN_STATUS = 20

log = logging.getLogger(__name__)


class RunOptions(NamedTuple):
    """How a run of many conversations goes, as `EpisodeManager.extract_many` describes."""

    max_cost: float | None
    batch: bool
    wait: bool
    on_report: OnReport | None


class RunStoppedError(SetupError):
    """A set-up problem ended a run. `summary` accounts for every conversation all the same."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary.stopped)
        self.summary = summary


class Jobs:
    """Chooses the jobs for a `Run`. The manager's methods of the same names say what each one promises."""

    def __init__(
        self, pipeline: Pipeline, acceptor: Acceptor, eraser: Eraser, lessons: Lessons, concurrency: int
    ) -> None:
        self.concurrency = concurrency
        self._pipeline = pipeline
        self._configuration = pipeline.configuration
        self._catalog = pipeline.configuration.catalog
        self._model = pipeline.configuration.model
        self._acceptor = acceptor
        self._eraser = eraser
        self._lessons = lessons
        self._attempts = Attempts(pipeline)
        self._queue = _queue_for(self._catalog)
        self.budget = self._model.ledger = Budget(self._catalog)

    # While the caller waits

    def extract(self, transcript: Transcript, restore_forgotten: bool, same_id: SameId | None) -> Report:
        self._configuration.checked_recipe()
        taken = self._acceptor.accept(transcript, self._terms(restore_forgotten, None, same_id))
        reports: list[Report] = []
        run = Run(self._attempts, 0, lambda report, _: reports.append(report))
        run.work([_as_job(taken)])
        if isinstance(run.halt, SetupError):
            raise run.halt
        self._catalog.publish(awaited={episode.id for episode in reports[0].episodes})
        return reports[0]

    def extract_many(
        self, items: Items, restore_forgotten: bool, same_id: SameId, options: RunOptions
    ) -> Summary:
        run = self._new_run(options)
        self._configuration.checked_recipe()
        terms = self._terms(restore_forgotten, options.max_cost, same_id)
        return self._work(run, self._accept_each(items, terms, run), options)

    def reprocess(self, filters: Filters, force: bool, options: RunOptions) -> Summary:
        """What a stopped run does not reach stays stale for the next."""
        run = self._new_run(options)
        self._catalog.store.check_owner()
        self._model.check()
        self._configuration.adopt_schema()
        jobs = (Job(each.key, each, is_redo=True) for each in self._stale(filters, force))
        return self._work(run, jobs, options)

    def collect(self, *, wait: bool, cancel: bool, on_report: OnReport | None) -> Summary:
        if not has_any_in_batches(self._catalog):
            return Summary()
        options = RunOptions(max_cost=None, batch=True, wait=wait, on_report=on_report)
        return self._work(self._new_run(options), (), options, cancel)

    def estimate(self, items: Items, batch: bool, on_report: OnReport | None, same_id: SameId) -> Summary:
        """What `extract_many` would send and cost. Those that it would extract count as pending."""
        run = self._new_run(RunOptions(max_cost=None, batch=batch, wait=True, on_report=on_report))
        run.work(item if isinstance(item, Report) else self._estimate(item, batch, same_id) for item in items)
        return run.summary

    def preview(self, filters: Filters, force: bool, limit: int) -> Iterator[Preview]:
        return itertools.islice(self._previews(self._stale(filters, force)), limit)

    def count_stale(self, filters: Filters, force: bool) -> int:
        recipe = None if force else self._configuration.recipe.id
        with self._catalog.read() as transaction:
            return transaction.conversations.count_stale(filters, recipe)

    # In the background

    def submit(
        self,
        transcript: Transcript,
        wait: timedelta,
        append: bool,
        restore_forgotten: bool = False,
        live: LiveHistory | None = None,
        same_id: SameId | None = None,
    ) -> Report:
        self._queue.prepare()
        terms = Terms(
            wait, append, restore_forgotten, enqueue=self._queue.enqueue, live=live, same_id=same_id
        )
        accepted = self._acceptor.accept(transcript, terms)
        return accepted if isinstance(accepted, Report) else transcript_report(accepted.transcript, "pending")

    def worker(
        self, *, consolidate: bool, keep_transcripts: timedelta | None, keep_episodes: timedelta | None
    ) -> Worker:
        chores: list[Callable[[], object]] = []
        if keep_transcripts is not None or keep_episodes is not None:
            chores.append(lambda: self._eraser.prune(_ago(keep_transcripts), _ago(keep_episodes)))
        if consolidate:
            chores.append(functools.partial(self._lessons.consolidate, scope=None))
        return Worker(self._attempts, self._queue, self._eraser, self.concurrency, chores)

    def drain(self, *, due_only: bool) -> Summary:
        """Work until the queue is empty, whichever worker empties it. Retries are made without their delay.

        Batches that have ended are collected, and the others are not waited for.
        """
        started = utc_now()
        self._eraser.finish_interrupted()
        batches = Run(self._attempts, self.concurrency)
        collect_ended(batches)
        run = Run(self._attempts, self.concurrency)
        while not run.halt and self._hurry(started, due_only):
            self._model.check()
            self._configuration.checked_recipe()
            with self._queue.consume(self.concurrency, run.stop) as jobs:
                run.work(itertools.takewhile(lambda job: job or self._hurry(started, due_only), jobs))
        self._catalog.publish()
        if run.halt:
            raise run.halt
        return (batches.summary + run.summary).finished()

    def retry(self, scope: str | None, conversation_id: str | None, capped: bool = False) -> int:
        with self._catalog.write() as transaction:
            count = transaction.rows(QueueRows).retry(scope, conversation_id, capped)
            ask_to_try_now(transaction)
        return count

    # Looking

    def workers(self) -> int:
        """How many workers serve the queue, in any process."""
        return self._queue.workers()

    def status(self, scope: str | None) -> MemoryStatus:
        extracting = is_showing(self._catalog, "extracting")
        workers = self.workers() + extracting + is_showing(self._catalog, "waiting")
        with self._catalog.read() as transaction:
            states = transaction.episodes.count_by_state(scope)
            statuses = transaction.conversations.count_by_status(scope)
            agreed, compared = transaction.episodes.count_agreement(scope)
            queue = transaction.rows(QueueRows)
            in_batches = transaction.rows(EnrolmentRows).count(scope=scope)
            trouble = current_trouble(transaction)
            is_paused = trouble and trouble.kind in ("daily_limit", "budget")
            return MemoryStatus(
                **statuses | transaction.usage.total(scope).model_dump(),
                episodes=sum(states.values()),
                flagged=states["flagged"],
                retired=states["retired"],
                oldest_pending=queue.oldest(scope),
                workers=workers,
                extracting=extracting,
                trouble=trouble if extracting or in_batches or statuses["pending"] else None,
                paused_until=trouble.next_try_at if trouble and is_paused else None,
                capped=queue.count_capped(scope),
                daily_budget=budget_of(transaction),
                spent_today=spent_today(transaction),
                unpublished=transaction.outbox.count(scope),
                improvable=transaction.conversations.count_written_by_older_prompts(scope),
                outcomes_compared=compared,
                outcomes_agreed=agreed,
                failures=transaction.conversations.latest_with_status("failed", scope, LISTED_IN_STATUS),
                delayed=queue.delayed(scope, LISTED_IN_STATUS),
                sharing=transaction.settings.get(SHARING) or DEFAULT_SHARING,
                in_batches=in_batches,
                batches=transaction.rows(BatchRows).all(),
            )

    def _new_run(self, options: RunOptions) -> Run:
        """Raises before anything is accepted, if these options cannot work."""
        if options.batch and not has_batches(self._model.name):
            raise SetupError(f"Batches are for models on Groq, unlike {self._model.name}. Leave out --batch.")
        if not (options.batch or options.wait):
            raise InputError("Only a batch can be left running: add --batch, or batch=True in code.")
        if options.max_cost is not None:
            most_it_could_cost(self._model.name, 0, 0)
        return Run(self._attempts, self.concurrency, options.on_report, options.max_cost)

    def _work(
        self, run: Run, jobs: Iterable[Job | Report], options: RunOptions, cancel: bool = False
    ) -> Summary:
        with showing(self._catalog, "extracting"):
            if options.batch:
                Batches(run, cancel).work(jobs, options.wait)
            else:
                run.work(jobs)
        self._catalog.publish()
        if isinstance(run.halt, SetupError):
            raise RunStoppedError(run.summary)
        return run.summary

    def _terms(self, restore_forgotten: bool, max_cost: float | None, same_id: SameId | None) -> Terms:
        is_done = self._configuration.recipe.is_content_with
        # Held from the start, so that nothing reaches a worker however a capped run ends.
        wait = LEASE if max_cost is None else NEVER - utc_now()
        return Terms(wait, restore_forgotten=restore_forgotten, is_done=is_done, attempts=1, same_id=same_id)

    def _accept_each(self, items: Items, terms: Terms, run: Run) -> Iterator[Job | Report]:
        for item in items:
            if isinstance(item, Report):
                yield item
                continue
            item = identified(item)
            # If a file holds a conversation twice, the second sees the result of the first.
            run.wait_for(key_of(item))
            try:
                yield _as_job(self._acceptor.accept(item, terms))
            except InputError as error:
                yield transcript_report(item, "failed", str(error))

    def _estimate(self, transcript: Transcript, batch: bool, same_id: SameId) -> Report:
        try:
            seen = self._acceptor.preview(transcript, self._configuration.recipe.is_content_with, same_id)
        except InputError as error:
            return transcript_report(transcript, "failed", str(error))
        if isinstance(seen, Report):
            return seen
        usage = (self._attempts.batch_pipeline if batch else self._pipeline).estimate(seen)
        if batch:
            usage = usage.model_copy(update={"cost": usage.cost * BATCH_SHARE})
        return transcript_report(seen, "pending").model_copy(update={"usage": usage})

    def _stale(self, filters: Filters, force: bool) -> Iterator[Conversation]:
        recipe = None if force else self._configuration.recipe.id
        return self._catalog.stream(lambda read, after: read.conversations.stale_page(filters, recipe, after))

    def _previews(self, conversations: Iterable[Conversation]) -> Iterator[Preview]:
        for conversation in conversations:
            try:
                with self._catalog.read() as transaction:
                    transcript = transaction.transcripts.get(conversation.key)
                    old = transaction.episodes.of_conversation(conversation.key)
            except DamagedError as error:
                log.warning("%s", error)
                continue
            if transcript:
                new = self._pipeline.preview(Accepted(conversation, transcript), Meter(conversation.scope))
                yield Preview(conversation_id=conversation.id, scope=conversation.scope, old=old, new=new)

    def _hurry(self, started: datetime, due_only: bool) -> bool:
        with self._catalog.write() as transaction:
            return transaction.rows(QueueRows).hurry(started, due_only)


def _as_job(taken: Accepted | Report) -> Job | Report:
    return Job(taken.conversation.key, taken.conversation, taken) if isinstance(taken, Accepted) else taken


def _ago(period: timedelta | None) -> datetime | None:
    return None if period is None else utc_now() - period


def _queue_for(catalog: Catalog) -> JobQueue:
    if not isinstance(catalog.database, PostgresDatabase):
        return JobQueue(catalog)
    from extractor.jobs.postgres_queue import PostgresQueue

    return PostgresQueue(catalog, catalog.database.conninfo)
