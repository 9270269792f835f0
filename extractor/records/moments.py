"""What a recall derives from past episodes, beside the episodes themselves. None of it is stored."""

from typing import Literal

from extractor.records.base import JsonObject, Moment, Name, Outcome, Record, Text
from extractor.records.episode import Hit, Purpose, Step


class Takeaway(Record):
    """What decided one further case, without the rest of its episode."""

    text: Text
    purpose: Purpose
    """Whether the case is an example, a limit that the agent was right to keep, or a warning."""
    episode_id: Name
    conversation_id: Name
    occurred_at: Moment
    outcome: Outcome = "success"
    score: float | None = None

    @classmethod
    def of(cls, episode: Hit) -> "Takeaway | None":
        """The takeaway of an episode as its viewer may see it, or None if it has none."""
        if not episode.takeaway:
            return None
        copied = {name: getattr(episode, name) for name in cls.model_fields.keys() - {"text", "episode_id"}}
        return cls(text=episode.takeaway, episode_id=episode.id, **copied)


class Precedent(Record):
    """Something that happened in several cases, told by one of them."""

    support: int
    """In how many cases it happened lately. All the cases of one user count as one."""
    out_of: int
    """In how many it could have: those that had such a moment, or that made these calls."""
    last_seen: Moment
    """When it last happened."""
    episode_id: Name
    conversation_id: Name
    message: int
    """The number of the source step in its transcript, from 1."""
    user: Name | None = None
    """Whose details it holds. None when it is depersonalised, or the episode has no owner."""


class NextStep(Precedent):
    """What agents did next at this point, in cases that went well or were rightly refused."""

    kind: Literal["reply", "tool", "action"]
    text: Text = ""
    tool: Text | None = None
    arguments: JsonObject = {}


class Fix(Precedent):
    """An error that was met before, and what was done about it."""

    error: Text
    failed: Step
    """The call that gave the error."""
    steps: list[Step]
    """The calls that got past it. If none did lately, those that were tried in vain."""
    worked: bool = True
    failed_since: bool = False
    """The calls have been tried in vain since they last worked."""


class Caution(Precedent):
    """A call that is likely to come next, and that has often failed in one way."""

    failed: Step
    error: Text


class Miss(Record):
    """An episode that came close and was left out, as `recall(explain=True)` reports it."""

    episode_id: Name
    score: float | None
    reason: Literal["cut_off", "filter", "sharing", "duplicate", "budget"]
    detail: Text
    """One sentence for a person. It holds none of the episode's text."""
