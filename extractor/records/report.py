"""What became of a conversation, and what it cost."""

from typing import Literal

from extractor.records.base import Record
from extractor.records.episode import StoredEpisode

Status = Literal["stored", "skipped", "unchanged", "failed", "pending"]


class Usage(Record):
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    """US dollars at list price; 0 for a model without a known price."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            calls=self.calls + other.calls,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost=self.cost + other.cost,
        )


class Report(Record):
    conversation_id: str
    scope: str
    status: Status
    reason: str | None = None
    """Why it was skipped, failed or is still pending."""
    episodes: list[StoredEpisode] = []
    usage: Usage = Usage()
