"""Extraction that the caller waits for: one conversation, many, or stored ones again."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta

from extractor.errors import InputError, PausedError
from extractor.jobs.attempts import Attempts, conversation_report
from extractor.jobs.batching import BatchExtraction
from extractor.jobs.bulk import BulkRun, accepting
from extractor.jobs.tally import OnReport
from extractor.llm.batch_api import check_batches
from extractor.llm.meter import Meter
from extractor.llm.prices import BATCH_SHARE
from extractor.pipeline.accept.acceptor import Accepted, Acceptor, Terms, transcript_report
from extractor.pipeline.configuration import Configuration
from extractor.pipeline.run import Pipeline
from extractor.records import Filters, Report, StoredEpisode, Transcript
from extractor.records.conversation import Conversation
from extractor.records.report import Preview, Summary
from extractor.storage.catalog import Catalog
from extractor.storage.episodes import EPISODES
from extractor.storage.transaction import Transaction

LEASE = timedelta(minutes=15)
"""How long workers leave alone a conversation that its caller is extracting right now."""


@dataclass
class ForegroundExtraction:
    """Implements the manager's `extract`, `extract_many`, `reprocess`, `collect` and `preview`."""

    catalog: Catalog
    configuration: Configuration
    acceptor: Acceptor
    pipeline: Pipeline
    attempts: Attempts
    concurrency: int
    keeps_stale: bool = False
    """If set, a stored conversation counts as unchanged, whatever recipe wrote it."""

    def one(self, transcript: Transcript, restore_forgotten: bool) -> Report:
        self.configuration.checked_recipe()
        taken = self._take(transcript, restore_forgotten)
        meter = Meter()
        try:
            report = taken if isinstance(taken, Report) else self.attempts.make(taken, meter)
        except PausedError as pause:
            assert isinstance(taken, Accepted)
            report = conversation_report(taken.conversation, "pending", str(pause), meter)
        self.catalog.publish(awaited={episode.id for episode in report.episodes})
        return report

    def many(
        self,
        items: Iterable[Transcript | Report],
        restore_forgotten: bool,
        max_cost: float | None,
        on_report: OnReport | None,
        batch: bool,
        wait: bool,
    ) -> Summary:
        batches = self._checked_batches(batch, wait, max_cost)
        self.configuration.checked_recipe()
        take = functools.partial(self._take, restore_forgotten=restore_forgotten)
        if batches:
            return batches.run(accepting(items, take), max_cost, on_report, wait=wait)
        run = self._bulk_run(max_cost, on_report)
        return run.run(accepting(items, take, run.wait_for))

    def estimate(
        self, items: Iterable[Transcript | Report], on_report: OnReport | None, batch: bool
    ) -> Summary:
        """What `many` would send and cost; those it would extract count as pending."""
        if batch:
            check_batches(self.configuration.model.name)
        summary = Summary()
        for item in items:
            report = item if isinstance(item, Report) else self._estimate(item, batch)
            summary = summary.including(report)
            if on_report:
                on_report(report, summary)
        return summary

    def reprocess(
        self,
        filters: Filters,
        force: bool,
        max_cost: float | None,
        on_report: OnReport | None,
        batch: bool,
        wait: bool,
    ) -> Summary:
        """Extract stale conversations again. What a stopped run does not reach stays stale for the next."""
        batches = self._checked_batches(batch, wait, max_cost)
        self.catalog.store.check_owner()
        self.configuration.model.check()
        self.configuration.adopt_schema()
        stale = self._stale(filters, force)
        if batches:
            return batches.run(stale, max_cost, on_report, wait=wait)
        return self._bulk_run(max_cost, on_report).run(stale)

    def collect(self, on_report: OnReport | None, wait: bool, cancel: bool) -> Summary:
        return BatchExtraction(self.attempts, self.concurrency).collect(on_report, wait=wait, cancel=cancel)

    def preview(self, filters: Filters, force: bool, limit: int) -> Iterator[Preview]:
        for accepted in itertools.islice(self._stale(filters, force), limit):
            conversation = accepted.conversation
            meter = Meter()
            try:
                new = self.pipeline.preview(accepted, meter)
            finally:
                self.attempts.book_usage(conversation, meter)
            with self.catalog.read() as transaction:
                old = transaction.episodes.of_conversation(conversation.key)
            yield Preview(conversation_id=conversation.id, scope=conversation.scope, old=old, new=new)

    def count_stale(self, filters: Filters, force: bool) -> int:
        recipe = None if force else self.configuration.recipe.id
        with self.catalog.read() as transaction:
            return transaction.conversations.count_stale(filters, recipe)

    @property
    def _sufficient_recipes(self) -> set[str] | None:
        """The recipes whose work need not be done again. None stands for any recipe."""
        recipe = self.configuration.recipe
        return None if self.keeps_stale else {recipe.id, *recipe.earlier_ids}

    def _checked_batches(self, batch: bool, wait: bool, max_cost: float | None) -> BatchExtraction | None:
        if not batch:
            if not wait:
                raise InputError("Only a batch can be left running: add --batch, or batch=True in code.")
            return None
        batches = BatchExtraction(self.attempts, self.concurrency)
        batches.check(max_cost)
        return batches

    def _bulk_run(self, max_cost: float | None, on_report: OnReport | None) -> BulkRun:
        return BulkRun(self.attempts, self.catalog, self.concurrency, max_cost, on_report)

    def _take(self, transcript: Transcript, restore_forgotten: bool) -> Accepted | Report:
        terms = Terms(
            LEASE, restore_forgotten=restore_forgotten, recipes=self._sufficient_recipes, attempts=1
        )
        taken = self.acceptor.accept(transcript, terms)
        if isinstance(taken, Report) and taken.episodes:
            self._republish_lost(taken.scope, taken.episodes)
        return taken

    def _republish_lost(self, scope: str, episodes: list[StoredEpisode]) -> None:
        """Put back what the store has lost, as an `InMemoryStore` does at every restart."""
        active = [episode.id for episode in episodes if episode.state == "active"]
        held = {value["id"] for value in self.catalog.store.values(EPISODES, scope, active)}
        if lost := [episode_id for episode_id in active if episode_id not in held]:
            with self.catalog.write(publish=False) as transaction:
                transaction.episodes.republish(scope, lost)

    def _estimate(self, transcript: Transcript, batch: bool) -> Report:
        try:
            seen = self.acceptor.preview(transcript, self._sufficient_recipes)
        except InputError as error:
            return transcript_report(transcript, "failed", str(error))
        if isinstance(seen, Report):
            return seen
        usage = (self.pipeline.for_batches if batch else self.pipeline).estimate(seen)
        if batch:
            usage = usage.model_copy(update={"cost": usage.cost * BATCH_SHARE})
        return transcript_report(seen, "pending").model_copy(update={"usage": usage})

    def _stale(self, filters: Filters, force: bool) -> Iterator[Accepted]:
        recipe = None if force else self.configuration.recipe.id

        def page(transaction: Transaction, after: Conversation | None) -> list[Conversation]:
            return transaction.conversations.stale_page(filters, recipe, after)

        for conversation in self.catalog.stream(page):
            with self.catalog.read() as transaction:
                transcript = transaction.transcripts.get(conversation.key)
            if transcript:
                yield Accepted(conversation, transcript)
