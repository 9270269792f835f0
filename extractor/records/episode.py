"""What the model writes, and what is stored around it."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from extractor.records.base import JsonObject, Link, Moment, Name, Outcome, Record, Text
from extractor.records.transcript import Role

EpisodeState = Literal["active", "flagged", "retired"]
Hold = Literal["person", "ungrounded", "disputed", "planted", "kept_failing"]
"""Why an episode is flagged or retired: a person said so, its prose has ids that the transcript lacks, tool
results speak against its outcome, it repeats a planted order, or it was often rated as unhelpful."""
OutcomeSource = Literal["person", "supplied", "signal", "model", "none"]
Conduct = Literal["sound", "mistaken"]
Purpose = Literal["example", "limit", "warning"]

QUOTING_WRITERS = ("verbatim", "task")
"""The values of an episode's `model` for which code copied what was said or recorded, and no model wrote."""

_ACTION_LENGTH = 799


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
    detour: bool = False
    """The model said that the next agent should not copy it."""
    edited: bool = False
    """A person corrected it."""


def joined_steps(steps: Sequence[Step]) -> str:
    """The steps as one text, for an `action` that no model writes."""
    text = " ".join(" ".join(step.text or f"Called {step.tool}." for step in steps)[:4000].split())
    return text if len(text) <= _ACTION_LENGTH else f"{text[:_ACTION_LENGTH].rsplit(' ', 1)[0]}…"


class Quote(Record):
    """The exact beginning of a message that shows the request or the outcome."""

    message: int
    role: Role
    text: Text


class Account(Record):
    """How an episode was first said to have ended."""

    outcome: Outcome
    result: Text | None = None
    avoid: Text | None = None
    takeaway: Text | None = None
    conduct: Conduct | None = None

    def is_contradicted_by(self, outcome: Outcome) -> bool:
        """A sound refusal that is reported as a success was still told truly."""
        if outcome == "success":
            return self.outcome in ("failure", "partial") and self.conduct != "sound"
        return outcome != "unknown" and self.outcome in ("success", "unknown")


# Stretches as "start end slot term", joined by semicolons. A damaged one is refused on import.
_Stretches = Annotated[str, Field(pattern=r"^(?:[0-9]+ [0-9]+ [a-z]+(?: [^ ;]+)?(?:;|$))*$")]


class Masks(Record):
    """Where an episode's texts hold its owner's details. Only `extractor.sharing` reads it."""

    is_cleared: bool = False
    """A capable model wrote the prose, and was told to leave personal details out."""
    is_suspect: bool = False
    """It repeats a planted order, so other users do not see it until it is approved."""
    known: dict[str, _Stretches] = {}
    """Where the phrases stand that are known to be the owner's, by a hash of each text."""
    texts: dict[str, _Stretches] | None = None
    """What other users do not see of each text. None while the episode has no owner."""
    terms: str = ""
    """The masked words that are shown once enough users have them."""


def _distinct_tags(tags: list[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(str.strip, tags))))


class StoredEpisode(Record):
    """An episode with its origin. Message numbers count from 1 in the stored transcript."""

    id: Name
    conversation_id: Name
    scope: Name
    user: Name | None = None
    kind: Text = "Episode"
    """The name of the schema that `content` follows."""
    content: JsonObject
    takeaway: Text | None = None
    """The step or rule that decided the case, in one or two sentences that fit the next such case."""
    outcome: Outcome = "unknown"
    """What the user got."""
    outcome_source: OutcomeSource = "none"
    outcome_reason: Text | None = None
    conduct: Conduct | None = None
    """Whether the agent acted rightly, whatever the user got. None when nobody judged it."""
    unaided_outcome: Outcome | None = None
    """The model's own verdict, given without knowing a supplied outcome."""
    told_outcome: Outcome | None = None
    """The supplied outcome that the model knew when it wrote this episode."""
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
    hold: Hold | None = None
    """Why it is not active."""
    state_reason: Text | None = None
    """The same in words, for people."""
    lifted_hold: Hold | None = None
    """A flag that an approval or a retirement set aside. It returns if that is undone."""
    lifted_flag: Text | None = None
    """The same in words."""
    retirement: Name | None = None
    """The id that the episodes and lessons of one `retire` share, by which they are restored together."""
    approved: bool = False
    edited: bool = False
    edited_fields: list[Text] = []
    """What a person wrote: fields of `content`, `avoid`, `takeaway`, `steps`, `tags` or `metadata`."""
    written_in_review: list[Text] = []
    """The passages that a person added when editing. Other users are shown them as written."""
    usefulness: float = 0.0
    """From -1 to 1: how conversations went after this episode was shown. It moves no score."""
    rating: float = 0.0
    """From -1 to 1: what `feedback` has said of it. Recall prefers the better rated."""
    links: list[Link] = []
    tags: Annotated[list[Text], AfterValidator(_distinct_tags)] = []
    metadata: JsonObject = {}
    occurred_at: Moment
    recorded_at: Moment
    model: Text
    recipe: Text
    messages_read: int = 0
    span_digest: Text | None = None
    """The transcript's length and a hash of the span, which tell later that the case is finished."""
    shared: Masks | None = Field(default=None, repr=False)

    @property
    def situation(self) -> str:
        """`observation`, else the schema's first text field. Another user's quoted one is empty."""
        if self.model in QUOTING_WRITERS:
            return str(self.content.get("observation", ""))
        texts = (value for value in self.content.values() if isinstance(value, str) and value)
        return str(self.content.get("observation") or next(texts, ""))

    @property
    def purpose(self) -> Purpose:
        """An example to follow, a limit that the agent was right to keep, or a warning."""
        if self.outcome in ("failure", "partial"):
            return "limit" if self.conduct == "sound" and not self.avoid else "warning"
        return "warning" if self.conduct == "mistaken" else "example"

    @property
    def is_vouched_for(self) -> bool:
        """Whether a person approved it or changed its words. Tags and metadata say nothing of those."""
        only_labels = self.edited_fields and set(self.edited_fields) <= {"tags", "metadata"}
        return self.approved or (self.edited and not only_labels)

    @property
    def is_contradicted(self) -> bool:
        """Whether the prose was written for another outcome, so that only the steps can be believed."""
        return self.overruled is not None and self.overruled.is_contradicted_by(self.outcome)


class Hit(StoredEpisode):
    """A recalled episode."""

    score: float | None = None
    why: str = ""
