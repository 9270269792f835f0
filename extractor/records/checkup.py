"""What a check of the set-up found."""

from extractor.records.base import Record
from extractor.records.episode import StoredEpisode
from extractor.records.report import Usage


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
