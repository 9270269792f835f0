"""The catalog's entry for a conversation."""

import functools
from dataclasses import dataclass
from typing import Literal

from extractor.records.base import Moment, Name, Outcome, Record, digest, storable

TASK = "task"
"""The recipe, and the model, of what was recorded with `memory.task`."""
PROMPT_VERSION = 3
"""Counts up with a release whose episodes are better, so that `reprocess` knows what it would improve."""
REDACTION_VERSION = 3
"""Counts up with a release that redacts differently, so that this is not taken for a new transcript."""
DELEGATED_BY = "delegated_by"
"""The metadata key that marks a sub-agent's conversation, whose user turns another agent wrote."""
PART = "~part-"

SameId = Literal["refuse", "replace", "keep_both"]
"""What becomes of a conversation whose id an unrelated one has. To keep both, its id gets `~2` after it."""


def part_id(conversation_id: str, name: str) -> str:
    """The id for a part that is stored apart: a sub-agent's task, or a further user's turns."""
    return f"{conversation_id}{PART}{digest(name)[:12]}"


@functools.lru_cache(maxsize=1024)
def conversation_key(scope: str, conversation_id: str) -> str:
    return digest(*storable([scope, conversation_id]))


def thread_key(scope: str, conversation_id: str) -> str:
    """What a conversation has in common with its parts."""
    return conversation_key(scope, conversation_id.partition(PART)[0])


class Conversation(Record):
    """A conversation or a recorded task: whose it is, and what has become of it."""

    id: Name
    scope: Name
    user: Name | None = None
    status: Literal["pending", "stored", "skipped", "failed"] = "pending"
    reason: str | None = None
    outcome: Outcome | None = None
    """Supplied with the transcript, or afterwards."""
    outcome_reason: str | None = None
    occurred_at: Moment
    submitted_at: Moment
    due_at: Moment
    version: int = 1
    content_hash: str = ""
    recipe: str | None = None
    attempts: int = 0
    crashes: int = 0
    prompt_version: int = 1
    redaction_version: int = 1
    sealed: list[str] = []
    """Episodes and preferences from turns that were pruned before more came. Extraction leaves them alone."""
    deleted_spans: list[tuple[int, int]] = []
    """The first and last message of each episode that a person deleted. Those cases are not written again."""
    is_rewrite: bool = False
    """It was queued because its outcome came late, and not because its transcript is new."""

    @property
    def key(self) -> str:
        return conversation_key(self.scope, self.id)

    @property
    def has_unread_transcript(self) -> bool:
        return self.status == "pending" and not self.is_rewrite

    def has_transcript_of(self, other: "Conversation") -> bool:
        return (self.version, self.content_hash) == (other.version, other.content_hash)


@dataclass(frozen=True)
class LiveHistory:
    """What a running agent knows of the history that it appends."""

    saw_turn_begin: bool = True
    """If False, the last turn may be somebody else's, as when a reviewer resumes a customer's run."""
    is_current: bool = True
    """Whether these messages outrank the stored ones, so that an edit or a regeneration is followed."""
    starts_over: bool = False
    """The user has edited their first message, so nothing stored still holds."""


class Use(Record):
    """One time that an episode was shown, or given feedback."""

    episode_id: str
    conversation_id: str | None
    shown_at: Moment
    helped: bool | None
    explicit: bool
