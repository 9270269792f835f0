"""What the extract stage hands to the judge stage."""

from dataclasses import dataclass, field
from typing import Any

from extractor.records import Outcome
from extractor.records.episode import Conduct


@dataclass
class Draft:
    """An episode before code has attached its facts."""

    first: int
    last: int
    content: dict[str, Any]
    outcome: Outcome | None = None
    """The model's verdict, if it gave one."""
    avoid: str | None = None
    evidence: list[int] = field(default_factory=list)
    takeaway: str | None = None
    conduct: Conduct | None = None
    flaw: str | None = None
    """What the prose holds that the transcript does not."""


@dataclass(frozen=True)
class Drafts:
    """All the drafts of one conversation."""

    items: list[Draft] = field(default_factory=list)
    reason: str | None = None
    """Why there are none, or what was lost."""
