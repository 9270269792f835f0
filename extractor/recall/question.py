"""What one call of `recall` asks for."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from extractor.errors import InputError
from extractor.recall.places import Places
from extractor.records import Filters

MAX_K = 200
VOTING_EXAMPLES = 40
VOTING_WARNINGS = 10


@dataclass(frozen=True)
class Question:
    """The arguments of `memory.recall`."""

    query: str | Iterable[object] | None
    """A text or messages. None asks for the most recent episodes."""
    filters: Filters
    k: int
    user: str | None
    proven_only: bool
    any_outcome: bool
    record: bool

    def __post_init__(self) -> None:
        if not 0 <= self.k <= MAX_K:
            raise InputError(f"k must be from 0 to {MAX_K}, not {self.k}.")

    @property
    def scope(self) -> str:
        return self.filters.scope or ""

    @property
    def is_an_inspection(self) -> bool:
        """Whether someone is looking through the memory, and no prompt is being made for a user."""
        return self.user is None and (self.any_outcome or self.filters.user is not None)

    def places(self, filters: Filters) -> list[Places]:
        """The room in the result's `episodes`, and then the room in its `warnings`."""
        if self.any_outcome:
            everything = Places(self.k, filters, ("example", "warning", "limit"), VOTING_EXAMPLES)
            return [replace(everything, is_search=True), Places(0, filters, ())]
        examples = Places(self.k, filters, ("example",), VOTING_EXAMPLES)
        if self.proven_only and "success" in (filters.outcomes or ["success"]):
            examples = replace(examples, filters=filters.model_copy(update={"outcomes": ("success",)}))
        elif self.proven_only:
            examples = Places(0, filters, ())
        return [examples, Places((self.k + 1) // 2, filters, ("warning", "limit"), VOTING_WARNINGS)]
