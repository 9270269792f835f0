"""Choose the examples and warnings for a conversation from the index's matches."""

from collections.abc import Sequence

from extractor.errors import InputError
from extractor.recall.render import without_injected
from extractor.records import Filters, Message, Outcome, StoredEpisode
from extractor.records.episode import Hit
from extractor.search import RecallIndex
from extractor.storage.catalog import Catalog

APPROVED_ONLY = "approved_only"
MAX_K = 200
# The most that usefulness moves a score: enough to reorder similar hits, not to promote a poor one.
USEFULNESS_WEIGHT = 0.08
# An unconfirmed example goes behind a success unless it is a far better match.
UNCONFIRMED_PENALTY = 0.25


class Recaller:
    def __init__(self, catalog: Catalog, index: RecallIndex) -> None:
        self._catalog, self._index = catalog, index

    def recall(
        self,
        messages: Sequence[Message] | None,
        filters: Filters,
        k: int,
        proven_only: bool,
        any_outcome: bool,
    ) -> tuple[list[Hit], list[Hit]]:
        """Examples and warnings. Without `messages`, the most recent."""
        if not 0 <= k <= MAX_K:
            raise InputError(f"k must be from 0 to {MAX_K}, not {k}.")
        self._catalog.store.open()
        # Whoever committed may have died before publishing.
        self._catalog.outbox.publish(wait=False)
        filters = filters.model_copy(update={"states": ("active",), "approved": self.approved_only or None})
        if messages is not None:
            messages = [kept for message in messages if (kept := without_injected(message))]
        if any_outcome:
            return self._hits(messages, filters, ("success", "unknown", "partial", "failure"), k)[:k], []
        examples = self._hits(messages, filters, ("success",) if proven_only else ("success", "unknown"), k)
        chosen = sorted(examples, key=_as_example, reverse=True)[:k] if messages is not None else examples[:k]
        warnings = self._hits(messages, filters, ("failure", "partial"), k)[: (k + 1) // 2]
        return sorted(
            chosen, key=lambda hit: hit.outcome != "success"
        ) if messages is not None else chosen, warnings

    @property
    def approved_only(self) -> bool:
        with self._catalog.database.read() as connection:
            return bool(self._catalog.database.setting(connection, APPROVED_ONLY))

    def set_approved_only(self, is_on: bool) -> None:
        with self._catalog.database.write() as connection:
            self._catalog.database.put_setting(connection, APPROVED_ONLY, is_on)

    def _hits(
        self, messages: Sequence[Message] | None, filters: Filters, outcomes: tuple[Outcome, ...], k: int
    ) -> list[Hit]:
        wanted = tuple(outcome for outcome in outcomes if not filters.outcomes or outcome in filters.outcomes)
        if not wanted or not k:
            return []
        filters, limit = filters.model_copy(update={"outcomes": wanted}), 2 * k + 3
        while True:
            found = self._candidates(messages, filters, limit)
            stored = self._catalog.store.read(filters.scope or "", list(found))
            hits = [_hit(episode, *found[episode.id]) for episode in stored if filters.admit(episode)]
            # Look further when episodes were deleted from the store behind our back.
            if len(hits) >= k or len(found) < limit or limit > MAX_K:
                return hits if messages is None else sorted(hits, key=_rank, reverse=True)
            limit *= 4

    def _candidates(
        self, messages: Sequence[Message] | None, filters: Filters, limit: int
    ) -> dict[str, tuple[float | None, str]]:
        if messages is None:
            return {
                episode.id: (None, "It is recent.") for episode in self._catalog.episodes.page(filters, limit)
            }
        return {
            match.episode_id: (match.score, match.why)
            for match in self._index.search(messages, filters, limit)
        }


def _hit(episode: StoredEpisode, score: float | None, why: str) -> Hit:
    return Hit.model_construct(**vars(episode), score=score, why=why)


def _rank(hit: Hit) -> float:
    return (hit.score or 0.0) + USEFULNESS_WEIGHT * hit.usefulness


def _as_example(hit: Hit) -> float:
    return _rank(hit) - (UNCONFIRMED_PENALTY if hit.outcome == "unknown" else 0.0)
