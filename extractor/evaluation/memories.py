"""Fill an evaluation's throwaway memories, within its budget."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from extractor.errors import PausedError
from extractor.manager import EpisodeManager
from extractor.records import Transcript, Usage
from extractor.records.report import Summary

log = logging.getLogger(__name__)


@dataclass
class Budget:
    """One cost cap for all the stages of an evaluation."""

    dollars: float | None = None
    usage: Usage = field(default_factory=Usage)

    @property
    def left(self) -> float | None:
        return None if self.dollars is None else max(self.dollars - self.usage.cost, 0.0)


def estimate(memory: EpisodeManager, logs: Sequence[Transcript]) -> Usage:
    if not memory.components.model.profile.writes_prose:
        return Usage()
    return _usage(memory.extract_many(logs, dry_run=True))


def fill(
    memory: EpisodeManager,
    logs: Sequence[Transcript],
    budget: Budget,
    on_progress: Callable[[int, int], None],
) -> None:
    """Extract the logs. What an earlier run extracted is kept, unless the logs now give it another user."""
    users = {(transcript.scope, transcript.id): transcript.user for transcript in logs}
    for scope in {transcript.scope for transcript in logs if transcript.scope}:
        stored = {episode.conversation_id: episode.user for episode in memory.list(scope=scope)}
        for conversation_id, user in stored.items():
            if users.get((scope, conversation_id), user) != user:
                memory.forget(conversation_id=conversation_id, scope=scope)
    done = memory.extract_many(
        logs,
        restore_forgotten=True,
        max_cost=budget.left,
        on_report=lambda _, so_far: on_progress(so_far.conversations, len(logs)),
    )
    budget.usage += _usage(done)
    if done.stopped:
        raise PausedError(f"{done.stopped} Run the same command again to go on.")
    if done.failed:
        log.warning(
            "%d of %d conversations could not be extracted and count as missing.", done.failed, len(logs)
        )


def _usage(summary: Summary) -> Usage:
    return Usage(**summary.model_dump(include=set(Usage.model_fields)))
