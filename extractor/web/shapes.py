"""What the HTTP API takes and gives. Fields can be added here, but never renamed or removed."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from extractor.recall.recaller import MAX_K
from extractor.recall.render import Format
from extractor.recall.result import MAX_TOKENS
from extractor.records import EpisodeState, Outcome, StoredEpisode
from extractor.records.base import JsonObject, Moment, Name, Text
from extractor.records.episode import Hit
from extractor.records.knowledge import Lesson, Preference
from extractor.records.moments import Caution, Fix, NextStep, Takeaway

Scope = Annotated[Name | None, Field(description="Omitted, it is the token's scope, else `default`.")]


class Strict(BaseModel):
    """Refuses unknown fields, so that a misspelt `scope` or `user` does not pass for an omitted one."""

    model_config = ConfigDict(extra="forbid")


class ChatMessage(BaseModel):
    """An OpenAI-style message. Anthropic and serialised LangChain messages are read too."""

    model_config = ConfigDict(extra="allow")

    role: Literal["user", "assistant", "tool", "system"]
    content: str | list[dict[str, Any]] | None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


class NativeRecord(BaseModel):
    """One conversation: a line of the native JSON Lines format."""

    model_config = ConfigDict(extra="allow")

    # The native reader checks the values, so that files and the API accept the same records.
    messages: SkipValidation[list[ChatMessage]] = Field(
        examples=[
            [
                {"role": "user", "content": "My parcel is late."},
                {"role": "assistant", "content": "It comes today."},
            ]
        ]
    )
    id: SkipValidation[str | None] = Field(None, description="Omitted, it is a hash of the content.")
    scope: SkipValidation[Scope] = None
    user: SkipValidation[str | None] = None
    ended_at: SkipValidation[datetime | None] = None
    outcome: SkipValidation[Outcome | None] = None
    metadata: SkipValidation[dict[str, Any] | None] = None


class Submission(Strict):
    """How a posted conversation is queued."""

    after: float = Field(
        0, ge=0, le=31_536_000, description="Extract it once it has been quiet this many seconds."
    )
    append: bool = Field(
        False, description="Add the new messages to the stored ones. A resent history is not doubled."
    )


class Accepted(BaseModel):
    """The conversation is durable, or there was nothing to do."""

    id: str
    scope: str
    status: Literal["pending", "unchanged", "skipped"]
    reason: str | None
    warnings: list[str] = Field(
        [], description="About fields that look like a user or a scope, and were not read."
    )


class InScope(Strict):
    """Names the scope that is meant."""

    scope: Scope = None


class ConversationStatus(BaseModel):
    """What became of a conversation."""

    id: str
    scope: str
    user: str | None
    status: Literal["pending", "stored", "skipped", "failed"]
    reason: str | None = Field(description="Why it was skipped, failed or is still pending.")
    outcome: Outcome | None = Field(description="The outcome that was supplied, if any.")
    occurred_at: datetime
    submitted_at: datetime
    episodes: list[StoredEpisode]


class OutcomeReport(InScope):
    """How a conversation really went."""

    outcome: Outcome
    reason: Text | None = Field(None, max_length=2000, examples=["The ticket was reopened."])


class Feedback(Strict):
    """Whether a recalled episode helped."""

    helpful: bool
    conversation_id: Name | None = Field(None, description="Where it was shown. With it, repeats count once.")


class Narrowing(InScope):
    """The filters that a recall and a listing share."""

    outcome: list[Outcome] = Field([], description="Any of these.")
    tags: list[Text] = Field([], max_length=50, description="All of these.")
    since: Moment | None = Field(None, description="Inclusive, by when it happened.")
    until: Moment | None = Field(None, description="Exclusive.")


class RecallRequest(Narrowing):
    """What to recall for, and how to render it."""

    query: SkipValidation[str | list[ChatMessage] | None] = Field(
        None, description="A text, or the messages so far. Omitted, the most recent episodes."
    )
    user: Name | None = Field(None, description="Who the prompt is for.")
    conversation_id: Name | None = Field(
        None,
        description="The current conversation. Its own episodes are left out, and hits count as shown in it.",
    )
    k: int = Field(2, ge=0, le=MAX_K, description="How many examples.")
    proven_only: bool = Field(False, description="Leave out examples whose outcome is unknown.")
    any_outcome: bool = Field(False, description="Rank all outcomes together in `episodes`.")
    metadata: JsonObject = Field({}, description="All of these entries.")
    from_user: Name | None = Field(None, description="Only that user's episodes.")
    tools: list[Name] | None = Field(None, description="Those that the agent has. No other is suggested.")
    max_tokens: int = Field(MAX_TOKENS, ge=0, le=100_000, description="The budget for `prompt`.")
    format: Format = Field("text", description="The form of `prompt`.")


class Recalled(BaseModel):
    """Each list is best first."""

    prompt: str = Field(description="Append it to the system prompt. It follows the db's sharing.")
    episodes: list[Hit]
    warnings: list[Hit]
    takeaways: list[Takeaway] = Field(description="Further cases, a line each.")
    lessons: list[Lesson]
    preferences: list[Preference]
    next_steps: list[NextStep] = Field(description="What agents did next at this point. Empty when unsure.")
    fixes: list[Fix] = Field(description="For the error that the messages end on, or that the query is.")
    cautions: list[Caution] = Field(description="Calls that may come next and have often failed.")


class EpisodeQuery(Narrowing):
    """Which episodes to list."""

    search: Text = Field("", max_length=500, description='Words and "quoted phrases" that must all occur.')
    user: Name | None = None
    conversation_id: Name | None = None
    state: list[EpisodeState] = Field([], description="Any of these.")
    approved: bool | None = None
    limit: int = Field(50, ge=1, le=500)
    cursor: Text | None = Field(None, max_length=600, description="The last page's `next_cursor`.")


class EpisodeList(BaseModel):
    """One page of episodes."""

    episodes: list[StoredEpisode]
    next_cursor: str | None = Field(description="Null on the last page.")


class LessonQuery(InScope):
    """Which lessons to list."""

    search: Text = Field("", max_length=500, description="Only those that share a word or its meaning.")


class LessonList(BaseModel):
    """The lessons that can be recalled."""

    lessons: list[Lesson]


class Forgetting(Strict):
    """A conversation, a user or a whole scope. `scope` also narrows the other two."""

    conversation_id: Name | None = None
    user: Name | None = Field(None, description="Without `scope`, in every scope that the token opens.")
    scope: Name | None = None
    whole_scope: bool = Field(False, description="Must be true to erase `scope` itself.")


class Health(BaseModel):
    """Whether this process can serve and extract."""

    database: Literal["ok", "failing"]
    worker: Literal["running", "halted", "off"] = Field(description="This process's own worker.")


class Failure(BaseModel):
    """Why a request was refused."""

    detail: str = Field(description="What is wrong, beginning with the field where there is one.")
