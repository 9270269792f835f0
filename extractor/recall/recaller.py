"""Choose the examples and warnings for a conversation from the index's matches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, exists, select

from extractor.errors import InputError
from extractor.records import Filters, Message, Outcome
from extractor.records.episode import Hit
from extractor.search import Match, RecallIndex
from extractor.storage.catalog import Catalog
from extractor.storage.learning_tables import lessons
from extractor.storage.store import EPISODES
from extractor.storage.tables import outbox, settings

APPROVED_ONLY = "approved_only"
MAX_K = 200
# The most that usefulness moves a score: enough to reorder similar hits, not to promote a poor one.
USEFULNESS_WEIGHT = 0.08
# An unconfirmed example goes behind a success unless it is a far better match.
UNCONFIRMED_PENALTY = 0.25

_STANDING = select(
    select(settings.c.value).where(settings.c.name == APPROVED_ONLY).scalar_subquery(),
    exists().where(lessons.c.scope == bindparam("scope")),
    exists(outbox.select()),
)


@dataclass(frozen=True)
class Standing:
    approved_only: bool
    has_lessons: bool


class Recaller:
    def __init__(self, catalog: Catalog, index: RecallIndex) -> None:
        self._catalog, self._index = catalog, index

    def begin(self, scope: str) -> Standing:
        """All that a recall needs to know first, in one query."""
        self._catalog.store.open()
        with self._catalog.database.read() as connection:
            approved_only, has_lessons, is_behind = connection.execute(_STANDING, {"scope": scope}).one()
        if is_behind:
            # Whoever committed may have died before publishing.
            self._catalog.outbox.publish(wait=False)
        return Standing(bool(approved_only), has_lessons)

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
        if any_outcome:
            everything: tuple[Outcome, ...] = ("success", "unknown", "partial", "failure")
            return self._best(messages, filters, everything, k, is_search=True), []
        examples = self._best(messages, filters, ("success",) if proven_only else ("success", "unknown"), k)
        if messages is not None:
            examples.sort(key=lambda hit: hit.outcome != "success")
        return examples, self._best(messages, filters, ("failure", "partial"), (k + 1) // 2)

    @property
    def approved_only(self) -> bool:
        with self._catalog.database.read() as connection:
            return bool(self._catalog.database.setting(connection, APPROVED_ONLY))

    def set_approved_only(self, is_on: bool) -> None:
        with self._catalog.database.write() as connection:
            self._catalog.database.put_setting(connection, APPROVED_ONLY, is_on)

    def _best(
        self,
        messages: Sequence[Message] | None,
        filters: Filters,
        outcomes: tuple[Outcome, ...],
        k: int,
        *,
        is_search: bool = False,
    ) -> list[Hit]:
        wanted = tuple(outcome for outcome in outcomes if not filters.outcomes or outcome in filters.outcomes)
        if not wanted or not k:
            return []
        filters, limit = filters.model_copy(update={"outcomes": wanted, "states": ("active",)}), 2 * k + 2
        while True:
            if messages is None:
                matches = [
                    Match(episode.id, 0.0, "It is recent.")
                    for episode in self._catalog.episodes.page(filters, limit)
                ]
            else:
                matches = self._index.search(messages, filters, limit)
            by_id = {match.episode_id: match for match in matches}
            values = self._catalog.store.values(EPISODES, filters.scope or "", list(by_id))
            if messages is not None:
                values = _ranked(values, by_id, is_search)
            hits = _first_admitted(
                values, by_id, filters, k, keeps_copies=is_search, is_scored=messages is not None
            )
            # Look further only when episodes were deleted from the store behind our back.
            if len(hits) == k or len(values) == len(matches) or len(matches) < limit or limit > MAX_K:
                return hits
            limit *= 4


def _ranked(values: list[dict[str, Any]], matches: dict[str, Match], is_search: bool) -> list[dict[str, Any]]:
    def merit(value: dict[str, Any]) -> float:
        penalty = UNCONFIRMED_PENALTY if value["outcome"] == "unknown" and not is_search else 0.0
        match = matches[value["id"]]
        # A near-copy competes for its original's place, which it takes by being more useful.
        score = (match if is_search else matches.get(match.copy_of or "", match)).score
        return score + USEFULNESS_WEIGHT * float(value["usefulness"]) - penalty

    return sorted(values, key=merit, reverse=True)


def _first_admitted(
    values: list[dict[str, Any]],
    matches: dict[str, Match],
    filters: Filters,
    k: int,
    *,
    keeps_copies: bool,
    is_scored: bool,
) -> list[Hit]:
    """The filters are checked again, since the store may be a moment behind the index."""
    hits: dict[str, Hit] = {}
    for value in values:
        match = matches[value["id"]]
        kind = match.episode_id if keeps_copies else match.copy_of or match.episode_id
        if kind not in hits and len(hits) < k:
            hit = Hit.model_validate(value | {"score": match.score if is_scored else None, "why": match.why})
            if filters.admit(hit):
                hits[kind] = hit
    return list(hits.values())
