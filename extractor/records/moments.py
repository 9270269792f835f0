"""What past episodes say about one moment of a conversation. Code derives these at each recall."""

from typing import Literal

from extractor.records.base import JsonObject, Moment, Name, Record, Text
from extractor.records.episode import Hit, Purpose, Step


class Takeaway(Record):
    """What decided one further case, without the rest of its episode."""

    text: Text
    purpose: Purpose
    """Whether the case is an example, a limit that the agent was right to keep, or a warning."""
    episode_id: Name
    conversation_id: Name
    occurred_at: Moment
    score: float | None = None

    @classmethod
    def of(cls, episode: Hit) -> "Takeaway | None":
        """The takeaway of an episode as its viewer may see it, or None if it has none."""
        if not episode.takeaway:
            return None
        return cls(
            text=episode.takeaway,
            purpose=episode.purpose,
            episode_id=episode.id,
            conversation_id=episode.conversation_id,
            occurred_at=episode.occurred_at,
            score=episode.score,
        )


class Precedent(Record):
    """Something that happened in several cases, told by one of them."""

    support: int
    """In how many cases it happened."""
    episode_id: Name
    conversation_id: Name
    message: int
    """The number of the source step in its transcript, from 1."""
    user: Name | None = None
    """Whose details it holds. None when it is depersonalised, or the episode has no owner."""


class NextStep(Precedent):
    """What agents did next at this point, in cases that went well."""

    kind: Literal["reply", "tool", "action"]
    text: Text = ""
    tool: Text | None = None
    arguments: JsonObject = {}
    out_of: int
    """How many cases had such a moment."""


class Fix(Precedent):
    """An error that was met before, and what was done about it."""

    error: Text
    failed: Step
    """The call that gave the error."""
    steps: list[Step]
    """The calls that got past it. If none ever did, those that were tried in vain."""
    worked: bool = True


class Caution(Precedent):
    """A call that is likely to come next, and that has often failed in one way."""

    failed: Step
    error: Text
    out_of: int
    """How many cases made such a call."""
