"""The catalog's entry for a conversation."""

from typing import Literal

from extractor.records.base import Moment, Name, Outcome, Record, digest, storable


def conversation_key(scope: str, conversation_id: str) -> str:
    return digest(*storable([scope, conversation_id]))


class Conversation(Record):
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

    @property
    def key(self) -> str:
        return conversation_key(self.scope, self.id)


class Use(Record):
    """One time that an episode was shown, or given feedback."""

    conversation_id: str | None
    shown_at: Moment
    helped: bool | None
    explicit: bool
