"""What became of a conversation, and what it cost."""

from typing import Literal, Self

from extractor.records.base import Moment, Record
from extractor.records.batches import ProviderBatch
from extractor.records.conversation import Conversation
from extractor.records.episode import StoredEpisode

Status = Literal["stored", "skipped", "unchanged", "failed", "pending"]


class _Counts(Record):
    def __add__(self, other: Self) -> Self:
        return self.model_copy(update={name: count + getattr(other, name) for name, count in self})


class Usage(_Counts):
    """What calls to a model have used."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    """US dollars at list price; 0 for a model without a known price."""


class Report(Record):
    """What became of one conversation."""

    conversation_id: str
    scope: str
    status: Status
    reason: str | None = None
    """Why it was skipped, failed or is still pending."""
    episodes: list[StoredEpisode] = []
    usage: Usage = Usage()


class Summary(Record):
    """A run of many conversations. The five statuses add up to `conversations`."""

    conversations: int = 0
    stored: int = 0
    skipped: int = 0
    unchanged: int = 0
    failed: int = 0
    pending: int = 0
    episodes: int = 0
    flagged: int = 0
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    stopped: str | None = None
    """Why the run stopped calling the model, if it did."""

    def __add__(self, other: "Summary") -> "Summary":
        counts = self.model_dump(exclude={"stopped"})
        added = {name: count + getattr(other, name) for name, count in counts.items()}
        return Summary(**added, stopped=self.stopped or other.stopped)

    def finished(self) -> "Summary":
        """Without the pending. A worker meets a conversation again after each attempt that leaves it so."""
        counts = {"conversations": self.conversations - self.pending, "pending": 0, "stopped": None}
        return self.model_copy(update=counts)

    def including(self, report: Report) -> "Summary":
        written = report.episodes if report.status == "stored" else []
        flagged = sum(episode.state == "flagged" for episode in written)
        counts = {report.status: 1, **report.usage.model_dump()}
        return self + Summary(conversations=1, episodes=len(written), flagged=flagged, **counts)


class Removed(_Counts):
    """What a `forget` or a `prune` took away."""

    conversations: int = 0
    transcripts: int = 0
    episodes: int = 0


class Trouble(Record):
    """The latest setback of any process. It is gone once an extraction that began after it has worked."""

    kind: Literal["retrying", "daily_limit", "budget", "halted"]
    """`daily_limit` is the provider's, and `budget` the db's own. Only `halted` does not pass by itself:
    someone has to mend the key, the account or the set-up."""
    model: str
    cause: str
    since: Moment
    next_try_at: Moment | None = None
    """None when no worker is going to try by itself."""


class MemoryStatus(Record):
    """Conversations by status, episodes, the queue, and what all calls so far have cost."""

    pending: int = 0
    stored: int = 0
    skipped: int = 0
    failed: int = 0
    episodes: int = 0
    flagged: int = 0
    retired: int = 0
    oldest_pending: Moment | None = None
    workers: int = 0
    """In any process. A running `extract` or `reprocess` counts as one, as does a halted worker."""
    extracting: bool = False
    """An `extract` or `reprocess` of many conversations is running."""
    trouble: Trouble | None = None
    paused_until: Moment | None = None
    """When the provider's daily limit ends, or the daily budget starts afresh, if either is used up."""
    daily_budget: float | None = None
    spent_today: float = 0.0
    """Dollars since midnight UTC in every scope, with what is set aside for calls and batches under way."""
    capped: int = 0
    """Pending conversations that a run with `max_cost` left. Workers leave them alone."""
    in_batches: int = 0
    """Conversations on their way through the provider's batches."""
    batches: list[ProviderBatch] = []
    """What the provider has now, in any scope."""
    sharing: str = "depersonalised"
    """What one user's episodes show to another."""
    unpublished: int = 0
    """Changes that have not reached the LangGraph store yet."""
    improvable: int = 0
    """Conversations written with an earlier release's prompt, which `reprocess` would improve."""
    outcomes_compared: int = 0
    """Episodes that the model judged before their outcome was supplied."""
    outcomes_agreed: int = 0
    """Those of them where it had judged rightly."""
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    failures: list[Conversation] = []
    """The most recent failed conversations, with their causes."""
    delayed: list[Conversation] = []
    """Pending conversations that met a setback: `reason` is its cause, and `due_at` the next try."""


class Preview(Record):
    """A conversation's stored episodes beside those that a reprocess would write."""

    conversation_id: str
    scope: str
    old: list[StoredEpisode]
    new: list[StoredEpisode]


class Imported(Record):
    """What an import or an adoption added, passed over, and could not read."""

    added: int = 0
    skipped: int = 0
    """Records that the db has already, or has forgotten."""
    problems: list[str] = []


class CheckedPart(Record):
    """The db, the store, the embedder, the schema or the model."""

    name: str
    works: bool
    detail: str
    """What was tried, or else what went wrong and what to do."""


class Checkup(Record):
    """The parts in the order tried, and what the model made of a built-in conversation."""

    works: bool
    parts: list[CheckedPart]
    episodes: list[StoredEpisode] = []
    """They were not stored."""
    form: str | None = None
    """The form of request that worked."""
    tokens_per_minute: int | None = None
    largest_request: int | None = None
    """In tokens. A longer conversation is split."""
    output_limit: int | None = None
    usage: Usage = Usage()
