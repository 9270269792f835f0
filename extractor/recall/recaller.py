"""Choose the examples and warnings for a conversation from the index's matches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from extractor.errors import InputError
from extractor.privacy.redact import Redaction, Redactor
from extractor.recall.knowledge import relevant_lessons, relevant_preferences
from extractor.recall.result import Recall
from extractor.records import Filters, Message, Outcome
from extractor.records.episode import Hit
from extractor.records.knowledge import Lesson, Preference
from extractor.search import Match, RecallIndex
from extractor.search.relevance import Relevance
from extractor.storage.catalog import Catalog
from extractor.storage.episodes import EPISODES
from extractor.storage.standing import APPROVED_ONLY, Standing, StandingRows
from extractor.text import elide
from extractor.transcripts.injected import without_injected

MAX_K = 200
TURNS_READ = 40
# The most that usefulness moves a score: enough to reorder similar hits, not to promote a poor one.
USEFULNESS_WEIGHT = 0.08
# An unconfirmed example goes behind a success unless it is a far better match.
UNCONFIRMED_PENALTY = 0.25

OnShown = Callable[[Sequence[str], str, str, str | None], None]
"""Takes the ids of episodes, and the scope, conversation and user in which they were shown."""


@dataclass(frozen=True)
class Question:
    """One call of `recall`."""

    messages: Sequence[Message] | None
    """None asks for the most recent episodes."""
    filters: Filters
    k: int
    user: str | None
    proven_only: bool
    any_outcome: bool
    record: bool


class Recaller:
    """Behind `memory.recall`."""

    def __init__(
        self,
        catalog: Catalog,
        index: RecallIndex,
        relevance: Relevance,
        redaction: Redaction,
        on_shown: OnShown,
    ) -> None:
        self._catalog = catalog
        self._index = index
        self._relevance = relevance
        self._redaction = redaction
        self._on_shown = on_shown

    def recall(self, question: Question) -> Recall:
        filters = question.filters
        scope = filters.scope or ""
        standing = self._standing(scope)
        if standing.approved_only:
            filters = filters.model_copy(update={"approved": True})
        messages = None if question.messages is None else self._as_query(question.messages)
        episodes, warnings = self._episodes(
            messages, filters, question.k, question.proven_only, question.any_outcome
        )
        hits = [*episodes, *warnings]
        if question.record and filters.exclude_conversation:
            self._on_shown([hit.id for hit in hits], scope, filters.exclude_conversation, question.user)
        if messages is None:
            return Recall(episodes, warnings, user=question.user)
        lessons = relevant_lessons(
            self._lessons(scope, question.user, standing), messages, hits, self._relevance
        )
        preferences = relevant_preferences(self._preferences(scope, question.user), messages, self._relevance)
        return Recall(episodes, warnings, lessons, preferences, question.user)

    def _standing(self, scope: str) -> Standing:
        self._catalog.store.open()
        with self._catalog.read() as transaction:
            standing = transaction.rows(StandingRows).of(scope)
        if standing.has_unpublished:
            # Whoever committed may have died before publishing.
            self._catalog.publish(wait=False)
        return standing

    def _as_query(self, given: Sequence[Message]) -> list[Message]:
        """The user's turns are embedded, perhaps by a remote service, so they are redacted first."""
        messages = [kept for message in given if (kept := without_injected(message))]
        redactor = Redactor(self._redaction)
        spoken = [at for at, message in enumerate(messages) if message.role == "user"] or range(len(messages))
        for age, at in enumerate(reversed(spoken)):
            text = redactor.text(elide(messages[at].content, 4000)) if age < TURNS_READ else ""
            messages[at] = messages[at].model_copy(update={"content": text})
        return messages

    def _lessons(self, scope: str, user: str | None, standing: Standing) -> list[Lesson]:
        if not standing.has_lessons:
            return []
        with self._catalog.read() as transaction:
            current = transaction.lessons.in_scope(scope, include_past=False)
        visible = [lesson for lesson in current if lesson.user in (None, user)]
        return [lesson for lesson in visible if lesson.state == "verified" or not standing.approved_only]

    def _preferences(self, scope: str, user: str | None) -> list[Preference]:
        if not user:
            return []
        with self._catalog.read() as transaction:
            return [p for p in transaction.preferences.of_owner(scope, user) if p.state == "current"]

    def _episodes(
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
        with self._catalog.read() as transaction:
            return bool(transaction.settings.get(APPROVED_ONLY))

    def set_approved_only(self, is_on: bool) -> None:
        with self._catalog.write() as transaction:
            transaction.settings.put(APPROVED_ONLY, is_on)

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
                with self._catalog.read() as transaction:
                    recent = transaction.episodes.listing(filters, limit)
                matches = [Match(episode.id, 0.0, "It is recent.") for episode in recent]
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
