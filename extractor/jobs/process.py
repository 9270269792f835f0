"""Extract one conversation and commit the result. Inline calls, batches and workers all come here."""

import logging
import random
import traceback
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Connection

from extractor.errors import ExtractorError, InputError, PausedError, SetupError, StorageError
from extractor.jobs.intake import Work
from extractor.jobs.replacement import Plan, plan_replacement
from extractor.jobs.setup import Setup
from extractor.learning.preference_reader import PreferenceReader
from extractor.llm.direct import direct
from extractor.llm.failures import UnusableReplyError
from extractor.llm.meter import Meter
from extractor.pipeline.extract.drafter import draft_episodes
from extractor.pipeline.judge.episodes import judge_drafts
from extractor.pipeline.judge.outcome import with_outcome
from extractor.recall.usefulness import Usefulness
from extractor.records import Report, Status, StoredEpisode, utc_now
from extractor.records.conversation import Conversation
from extractor.records.knowledge import Preference
from extractor.storage.catalog import Catalog
from extractor.storage.database import Database

MAX_ATTEMPTS = 5
FIRST_RETRY = timedelta(seconds=10)

log = logging.getLogger(__name__)


class Processor:
    def __init__(
        self, catalog: Catalog, setup: Setup, usefulness: Usefulness, preferences: PreferenceReader | None
    ) -> None:
        self._catalog, self._setup = catalog, setup
        self._usefulness, self._preferences = usefulness, preferences

    def process(self, work: Work, meter: Meter, *, retry_later: bool = False) -> Report:
        """Raises only what is not this conversation's fault, and then leaves it pending."""
        conversation = work.conversation
        try:
            recipe = self._setup.checked_pipeline()
            drafts = draft_episodes(recipe, conversation, work.transcript, direct(recipe.model, meter))
            episodes = judge_drafts(recipe, conversation, work.transcript, drafts.items)
            stated = self._preferences.read(conversation, work.transcript, meter) if self._preferences else []
            return self._commit(conversation, episodes, drafts.reason, stated, meter)
        except StorageError:
            raise
        except (SetupError, PausedError, KeyboardInterrupt) as error:
            resume_at = error.resume_at if isinstance(error, PausedError) else None
            self.put_back(conversation, str(error) or "The run was stopped.", meter, resume_at)
            raise
        except Exception as error:  # noqa: BLE001 - one conversation must not stop the others
            is_final = not retry_later or isinstance(error, UnusableReplyError | InputError)
            return self.fail(conversation, _cause(error), meter, is_final=is_final)

    def put_back(self, seen: Conversation, reason: str, meter: Meter, due_at: datetime | None = None) -> None:
        with self._catalog.database.write() as connection:
            if due_at:
                pause = {"model": self._setup.model.name, "until": due_at.isoformat()}
                self._catalog.database.put_setting(connection, "pause", pause)
            current = self._settle(connection, seen, meter)
            if current and current.status == "pending":
                self._catalog.conversations.change(
                    connection, seen.key, reason=reason, due_at=due_at or utc_now(), crashes=seen.crashes
                )

    def fail(self, seen: Conversation, cause: str, meter: Meter, *, is_final: bool) -> Report:
        """Its old episodes, if it has any, go on serving."""
        attempts = seen.attempts + 1
        status: Status = "failed" if is_final or attempts >= MAX_ATTEMPTS else "pending"
        wait = (
            FIRST_RETRY * 4 ** (attempts - 1) * random.uniform(0.5, 1.5)
            if status == "pending"
            else timedelta()
        )
        with self._catalog.database.write() as connection:
            if not self._settle(connection, seen, meter):
                return conversation_report(seen, "skipped", _OVERTAKEN, meter)
            self._catalog.conversations.change(
                connection,
                seen.key,
                status=status,
                reason=cause,
                attempts=attempts,
                crashes=0,
                due_at=utc_now() + wait,
            )
        return conversation_report(seen, status, cause, meter)

    def _commit(
        self,
        seen: Conversation,
        new: list[StoredEpisode],
        reason: str | None,
        stated: list[Preference],
        meter: Meter,
    ) -> Report:
        """Embedding is too slow for a transaction, so plan outside one and check inside that it holds."""
        catalog = self._catalog
        old: list[StoredEpisode] = []
        if seen.recipe:
            with catalog.database.read() as connection:
                old = catalog.episodes.of_conversation(connection, seen.key)
        while True:
            plan = plan_replacement(old, new)
            entries = (
                catalog.index.prepare([*plan.changed, *plan.added]) if plan.changed or plan.added else []
            )
            with catalog.database.write() as connection:
                current = catalog.conversations.lock_if_current(connection, seen)
                if current is None:
                    self._settle(connection, seen, meter)
                    return conversation_report(seen, "skipped", _OVERTAKEN, meter)
                found = catalog.episodes.of_conversation(connection, seen.key)
                if found == old and (current.outcome, current.outcome_reason) == (
                    seen.outcome,
                    seen.outcome_reason,
                ):
                    if self._preferences:
                        self._preferences.store.replace(connection, seen.key, stated)
                    return self._swap(connection, current, plan, entries, reason, meter)
            seen, old = current, found
            if current.outcome:
                new = [
                    with_outcome(episode, current.outcome, "supplied", current.outcome_reason)
                    for episode in new
                ]

    def _swap(
        self,
        connection: Connection,
        conversation: Conversation,
        plan: Plan,
        entries: Sequence[Any],
        reason: str | None,
        meter: Meter,
    ) -> Report:
        catalog, episodes = self._catalog, plan.episodes
        catalog.episodes.remove(connection, plan.removed)
        catalog.episodes.change(connection, plan.changed, entries[: len(plan.changed)])
        catalog.episodes.add(connection, plan.added, entries[len(plan.changed) :])
        status: Status = "stored" if episodes else "skipped"
        done = {
            "status": status,
            "reason": reason,
            "recipe": self._setup.pipeline.id,
            "attempts": 0,
            "crashes": 0,
        }
        catalog.conversations.change(connection, conversation.key, **done)
        catalog.record_usage(connection, conversation.scope, self._setup.model.name, meter.usage)
        self._usefulness.learn_from(connection, conversation, episodes)
        return conversation_report(conversation, status, reason, meter).model_copy(
            update={"episodes": episodes}
        )

    def _settle(self, connection: Connection, seen: Conversation, meter: Meter) -> Conversation | None:
        """Book what the calls cost, whatever became of the conversation."""
        self._catalog.record_usage(connection, seen.scope, self._setup.model.name, meter.usage)
        return self._catalog.conversations.lock_if_current(connection, seen)


def paused_until(database: Database, model: str | None = None) -> datetime | None:
    """When a daily limit that some process ran into ends, if it has not yet."""
    with database.read() as connection:
        pause = database.setting(connection, "pause")
    until = datetime.fromisoformat(pause["until"]) if pause and model in (None, pause["model"]) else None
    return until if until and until > utc_now() else None


_OVERTAKEN = "It was replaced or forgotten while it was being extracted."


def conversation_report(
    conversation: Conversation, status: Status, reason: str | None, meter: Meter
) -> Report:
    return Report(
        conversation_id=conversation.id,
        scope=conversation.scope,
        status=status,
        reason=reason,
        usage=meter.usage,
    )


def _cause(error: Exception) -> str:
    if isinstance(error, ExtractorError):
        return str(error)
    # The message of an unknown error may quote the transcript; its place in the code cannot.
    frames = traceback.extract_tb(error.__traceback__)
    log.error("Unexpected %s:\n%s", type(error).__name__, "".join(frames.format()))
    return f"Unexpected {type(error).__name__} in {frames[-1].name}; the log has the traceback."
