"""What the model writes, and what is stored around it."""

from typing import Literal

from pydantic import BaseModel, Field

from extractor.records.base import JsonObject, Link, Moment, Name, Outcome, Record, Text
from extractor.records.transcript import Role

EpisodeState = Literal["active", "flagged", "retired"]
OutcomeSource = Literal["person", "supplied", "signal", "model", "none"]


class Episode(BaseModel):
    """One case that the agent handled, written so that it can learn from it."""

    observation: str = Field(description="The situation and what the user wanted")
    thoughts: str = Field(description="The agent's reasoning, in the first person")
    action: str = Field(description="What the agent did, in order")
    result: str = Field(description="How it really ended")


class Step(Record):
    """Something the agent did, copied from the transcript by code."""

    message: int
    kind: Literal["reply", "tool", "action"]
    text: Text = ""
    """The reply, or for an `action` of a recorded task, what was done."""
    tool: Text | None = None
    arguments: JsonObject = {}
    result: Text | None = None
    """What came of an `action`."""
    error: Text | None = None
    repeats: int = 1


class Quote(Record):
    message: int
    role: Role
    text: Text


class Account(Record):
    """How an episode was first said to have ended."""

    outcome: Outcome
    result: Text | None = None
    avoid: Text | None = None


class StoredEpisode(Record):
    """An episode with its origin. Message numbers count from 1 in the stored transcript."""

    id: Name
    conversation_id: Name
    scope: Name
    user: Name | None = None
    kind: Text = "Episode"
    """The name of the schema that `content` follows."""
    content: JsonObject
    outcome: Outcome = "unknown"
    outcome_source: OutcomeSource = "none"
    outcome_reason: Text | None = None
    avoid: Text | None = None
    overruled: Account | None = None
    """Set when better evidence changed the outcome. It never reaches a prompt."""
    thoughts_source: Literal["recorded", "inferred"] | None = None
    first_message: int = 1
    last_message: int = 1
    user_turns: list[Text] = []
    """The user's own words within the span, shortened."""
    steps: list[Step] = []
    evidence: list[Quote] = []
    state: EpisodeState = "active"
    """Only `active` episodes are recalled."""
    state_reason: Text | None = None
    approved: bool = False
    edited: bool = False
    usefulness: float = 0.0
    """From -1 to 1: how conversations went after this episode was shown."""
    links: list[Link] = []
    tags: list[Text] = []
    metadata: JsonObject = {}
    occurred_at: Moment
    recorded_at: Moment
    model: Text
    recipe: Text

    @property
    def situation(self) -> str:
        """`observation`, else the schema's first text field."""
        texts = (value for value in self.content.values() if isinstance(value, str) and value)
        return str(self.content.get("observation") or next(texts, ""))


class Hit(StoredEpisode):
    """A recalled episode."""

    score: float | None = None
    why: str = ""
