"""Extraction that the caller waits for: one conversation, many, or stored ones again."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from sqlalchemy import ColumnElement, exists, or_

from extractor.errors import InputError, PausedError
from extractor.jobs.batch import Batch, OnReport, refused
from extractor.jobs.intake import Intake, Work, transcript_report
from extractor.jobs.process import Processor, conversation_report
from extractor.jobs.setup import Setup
from extractor.llm.direct import direct
from extractor.llm.meter import Meter
from extractor.pipeline.extract.drafter import draft_episodes, estimate_drafting
from extractor.pipeline.judge.episodes import judge_drafts
from extractor.records import Filters, Report, Transcript
from extractor.records.report import Preview, Summary
from extractor.storage.catalog import Catalog
from extractor.storage.episodes import conditions
from extractor.storage.tables import conversations, episodes, transcripts


@dataclass
class Runs:
    catalog: Catalog
    setup: Setup
    intake: Intake
    processor: Processor
    concurrency: int
    keeps_stale: bool = False
    """In `many`, a stored conversation counts as unchanged whatever recipe wrote it."""

    def one(self, transcript: Transcript, restore: bool) -> Report:
        taken, meter = self.intake.take(transcript, self.setup.check().id, restore), Meter()
        try:
            report = taken if isinstance(taken, Report) else self.processor.process(taken, meter)
        except PausedError as pause:
            assert isinstance(taken, Work)
            report = conversation_report(taken.conversation, "pending", str(pause), meter)
        self.catalog.outbox.publish()
        return report

    def many(
        self,
        items: Iterable[Transcript | Report],
        restore: bool,
        max_cost: float | None,
        on_report: OnReport | None,
    ) -> Summary:
        batch = Batch(self.processor, self.catalog.outbox, self.concurrency, max_cost, on_report)
        recipe = self.setup.check().id
        return batch.run(batch.accepting(items, self.intake, None if self.keeps_stale else recipe, restore))

    def estimate(self, items: Iterable[Transcript | Report], on_report: OnReport | None) -> Summary:
        """What `many` would send and cost; those it would extract count as pending."""
        pipeline, summary = self.setup.pipeline, Summary()
        for item in items:
            try:
                seen = item if isinstance(item, Report) else self.intake.peek(item, pipeline.id)
            except InputError as error:
                assert isinstance(item, Transcript)
                seen = refused(item, error)
            if isinstance(seen, Transcript):
                usage = estimate_drafting(pipeline, seen)
                seen = transcript_report(seen, "pending").model_copy(update={"usage": usage})
            summary = summary.including(seen)
            if on_report:
                on_report(seen, summary)
        return summary

    def reprocess(
        self, filters: Filters, force: bool, max_cost: float | None, on_report: OnReport | None
    ) -> Summary:
        """Nothing is marked beforehand: what a stopped run did not reach is still stale for the next."""
        self.catalog.store.check_owner()
        self.setup.model.check()
        self.setup.adopt_schema()
        batch = Batch(self.processor, self.catalog.outbox, self.concurrency, max_cost, on_report)
        return batch.run(self._stored(filters, force))

    def preview(self, filters: Filters, force: bool, limit: int) -> Iterator[Preview]:
        chosen = (work for work in self._stored(filters, force) if isinstance(work, Work))
        for work in itertools.islice(chosen, limit):
            conversation, meter = work.conversation, Meter()
            try:
                recipe = self.setup.pipeline
                drafts = draft_episodes(recipe, conversation, work.transcript, direct(recipe.model, meter))
                new = judge_drafts(recipe, conversation, work.transcript, drafts.items)
            finally:
                with self.catalog.database.write() as connection:
                    self.catalog.record_usage(
                        connection, conversation.scope, self.setup.model.name, meter.usage
                    )
                    old = self.catalog.episodes.of_conversation(connection, conversation.key)
            yield Preview(conversation_id=conversation.id, scope=conversation.scope, old=old, new=new)

    def count_stale(self, filters: Filters, force: bool) -> int:
        return self.catalog.conversations.count(*self._selection(filters, force))

    def _stored(self, filters: Filters, force: bool) -> Iterator[Work | Report]:
        for conversation in self.catalog.conversations.stream(*self._selection(filters, force)):
            with self.catalog.database.read() as connection:
                transcript = self.catalog.conversations.transcript(connection, conversation.key)
            if transcript:
                yield Work(conversation, transcript)

    def _selection(self, filters: Filters, force: bool) -> list[ColumnElement[bool]]:
        column = conversations.c
        where = [column.status != "pending", exists().where(transcripts.c.key == column.key)]
        equal = (
            (column.scope, filters.scope),
            (column.user, filters.user),
            (column.conversation_id, filters.conversation_id),
        )
        where += [name == value for name, value in equal if value]
        if not force:
            where.append(
                or_(column.status == "failed", column.recipe.is_distinct_from(self.setup.pipeline.id))
            )
        if filters.since:
            where.append(column.occurred_at >= filters.since)
        if filters.until:
            where.append(column.occurred_at < filters.until)
        # Only when an episode filter is given, or a conversation without episodes would never be chosen.
        own = filters.model_dump(include={"outcomes", "states", "approved", "tags", "metadata"})
        if wanted := conditions(Filters(scope=None, **own)):
            where.append(exists().where(episodes.c.conversation_key == column.key, *wanted))
        return where
