"""What the catalog knows of work that travels in a provider's batches."""

from typing import Literal

from extractor.records.base import Moment, Record


class ProviderBatch(Record):
    """One file of requests, from before it is uploaded until its files are deleted at the provider."""

    tag: str
    """Our own name for it, which is noted before the provider hears of it."""
    model: str
    recipe: str
    state: Literal["sending", "sent", "collected"] = "sending"
    requests: int
    answered: int = 0
    most_cost: float
    """In dollars, if every reply used its whole output allowance."""
    provider_id: str | None = None
    files: list[str] = []
    """The ids of its files at the provider."""
    sent_at: Moment


class Exchange(Record):
    """One request of a conversation, and what came back."""

    question: str
    """A hash of the request."""
    form: str
    reply: str | None = None
    failure: str | None = None
    """The name of an error class."""
    cause: str | None = None


class Enrolment(Record):
    """A conversation's place in the batches, until its episodes are committed."""

    key: str
    content_hash: str
    recipe: str
    enrolled_at: Moment
    is_redo: bool = False
    """`reprocess` enrolled it."""
    batch: str | None = None
    """The tag of the batch that holds its last request. None while the next step is ours."""
    rounds: int = 0
    is_cancelled: bool = False
    """Its last batch was cancelled, so it is not to be sent again."""
    allowance: float | None = None
    """Its share of what its run's cap had left, in dollars: all that a worker or `collect` may spend."""
    is_capped: bool = False
    """The cap does not cover its next request. Its replies are kept for a run that takes it up again."""
    exchanges: list[Exchange] = []

    @property
    def is_paid_for(self) -> bool:
        return self.batch is not None or any(exchange.reply for exchange in self.exchanges)
