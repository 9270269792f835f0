"""Take an accepted conversation through the other stages: extract, judge, commit."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from extractor.errors import ModelError
from extractor.forking import ForkSafeLock
from extractor.llm.ask import ask
from extractor.llm.failures import MendableError
from extractor.llm.meter import Meter, price
from extractor.llm.model import Model
from extractor.pipeline.accept.acceptor import Accepted
from extractor.pipeline.commit.committer import Committer, Stored
from extractor.pipeline.configuration import Configuration
from extractor.pipeline.extract.drafter import draft_episodes, drafting_tokens
from extractor.pipeline.extract.preferences import preference_tokens, read_preferences
from extractor.pipeline.extract.recipe import Recipe
from extractor.pipeline.judge import judge_drafts, needs_rewriting, span_digest, with_outcome
from extractor.pipeline.replacement import replace_preferences, replaced
from extractor.records import StoredEpisode, Transcript, Usage, utc_now
from extractor.records.conversation import PROMPT_VERSION, Conversation
from extractor.records.knowledge import Preference
from extractor.sharing.masking import is_told_by
from extractor.storage.catalog import Catalog, Transaction

_SETTLED: dict[str, object] = {"is_rewrite": False, "attempts": 0, "crashes": 0}


@dataclass(frozen=True)
class _Kept:
    """The episodes that an extraction leaves alone, and the first message that it reads."""

    ids: tuple[str, ...] = ()
    next_message: int = 1


@dataclass(eq=False, repr=False)
class Pipeline:
    """Runs the stages for one conversation at a time. Inline calls, bulk runs and workers all use it."""

    _catalog: Catalog
    configuration: Configuration
    _committer: Committer
    _embed: Callable[[list[str]], object]
    _embedder_works: bool = False
    _trying_embedder: ForkSafeLock = field(default_factory=ForkSafeLock)

    def with_model(self, model: Model) -> "Pipeline":
        """The same stages with another way of reaching the same model, such as its Batch API."""
        return replace(self, configuration=replace(self.configuration, model=model))

    def run(self, accepted: Accepted, meter: Meter, *, redo: bool = False) -> Stored | None:
        """None if it was replaced or forgotten meanwhile. The caller publishes.

        Finished cases and a stronger writer's work are left as they are, unless a person asked to `redo` it.
        """
        recipe = self.configuration.checked_recipe()
        if recipe.writes_prose:
            self._check_embedder()
        send = functools.partial(ask, recipe.model, meter=meter)
        conversation, transcript = accepted.conversation, accepted.transcript
        earlier = self._earlier(conversation)
        choose = _stronger_work if any(map(recipe.is_weaker_than, earlier)) else _finished_cases
        kept = _Kept() if redo else choose(recipe, earlier, accepted)
        first = kept.next_message
        start = first if recipe.writes_prose and not recipe.is_small else _past_deleted(accepted, first)
        drafts, reason = draft_episodes(recipe, conversation, transcript.messages, start, send)
        episodes = judge_drafts(recipe, conversation, transcript, drafts, earlier, len(kept.ids))
        stated = None
        if recipe.reads_preferences and conversation.user:
            with self._catalog.read() as transaction:
                known = transaction.preferences.of_owner(conversation.scope, conversation.user)
            stated, loss = read_preferences(recipe.model, conversation, transcript, known, first, send)
            reason = " ".join(filter(None, [reason, loss])) or None
        try:
            return self._commit(accepted, kept, episodes, stated, reason)
        except ModelError:
            self._embedder_works = False
            raise

    def preview(self, accepted: Accepted, meter: Meter) -> list[StoredEpisode]:
        """The episodes that `run` would write if it redid everything. Nothing is stored."""
        recipe = self.configuration.recipe
        send = functools.partial(ask, recipe.model, meter=meter)
        conversation, transcript = accepted.conversation, accepted.transcript
        drafts, _ = draft_episodes(recipe, conversation, transcript.messages, 1, send)
        return judge_drafts(recipe, conversation, transcript, drafts, self._earlier(conversation))

    def estimate(self, transcript: Transcript) -> Usage:
        """What `run` would use if every first reply were good."""
        recipe = self.configuration.recipe
        calls = drafting_tokens(recipe, transcript.messages)
        calls += preference_tokens(recipe.model, transcript) if recipe.reads_preferences else []
        cost = sum(price(recipe.model.name, *call) or 0.0 for call in calls)
        read, written = sum(call[0] for call in calls), sum(call[1] for call in calls)
        return Usage(calls=len(calls), input_tokens=read, output_tokens=written, cost=cost)

    def _earlier(self, conversation: Conversation) -> list[StoredEpisode]:
        if conversation.recipe is None:
            return []
        with self._catalog.read() as transaction:
            stored = transaction.episodes.of_conversation(conversation.key)
        return [episode for episode in stored if episode.id not in conversation.sealed]

    def _check_embedder(self) -> None:
        """Try the embedder before paying a model, since a reply that cannot be embedded is wasted."""
        with self._trying_embedder:
            if not self._embedder_works:
                try:
                    self._embed([f"Is anyone there at {utc_now()}?"])  # A new text, which no cache answers.
                except ModelError as error:
                    raise MendableError(str(error)) from error
                self._embedder_works = True

    def _commit(
        self,
        accepted: Accepted,
        kept: _Kept,
        written: list[StoredEpisode],
        preferences: list[Preference] | None,
        reason: str | None,
    ) -> Stored | None:
        """Without `preferences`, those of the conversation stay as they are."""
        seen = accepted.conversation

        def decide(stored: Stored) -> Stored | None:
            current = stored.conversation
            if current is None or not current.has_transcript_of(seen):
                return None
            is_outcome_late = (current.outcome, current.outcome_reason) != (seen.outcome, seen.outcome_reason)
            new = [with_supplied_outcome(e, current) if is_outcome_late else e for e in written]
            old = [with_supplied_outcome(e, current) if e.id in kept.ids else e for e in stored.episodes]
            episodes = replaced(old, new, [*current.sealed, *kept.ids], current.deleted_spans)
            done = _SETTLED | {"status": "stored" if episodes else "skipped", "reason": reason}
            if kept.next_message <= len(accepted.transcript.messages) or not kept.ids:
                done |= {"recipe": self.configuration.recipe.id, "prompt_version": PROMPT_VERSION}
            finished = current.model_copy(update=done)
            return Stored(queued_for_rewriting(finished, episodes) if is_outcome_late else finished, episodes)

        def alongside(transaction: Transaction) -> None:
            if preferences is not None:
                replace_preferences(transaction, seen, preferences, kept.next_message)

        row = accepted.row
        expected = Stored(row, []) if row and row.recipe is None else None  # Its first extraction.
        return self._committer.commit(
            seen.key, decide, alongside, publish=False, expected=expected, transcript=accepted.transcript
        )


def queued_for_rewriting(conversation: Conversation, episodes: list[StoredEpisode]) -> Conversation:
    """Pending again, if its supplied outcome contradicts what the model wrote. Its episodes go on serving."""
    contradicted = (needs_rewriting(episode) for episode in episodes if episode.id not in conversation.sealed)
    if conversation.status == "pending" or not any(contradicted):
        return conversation
    queued = {"status": "pending", "is_rewrite": True, "reason": None, "due_at": utc_now(), "attempts": 0}
    return conversation.model_copy(update=queued)


def _past_deleted(accepted: Accepted, start: int) -> int:
    """Code may not tell a new case from a deleted one before it, and the two would then stay out together."""
    for first, last in sorted(accepted.conversation.deleted_spans):
        if not any(message.role == "user" for message in accepted.transcript.messages[start - 1 : first - 1]):
            start = max(start, last + 1)
    return start


def _finished_cases(recipe: Recipe, episodes: list[StoredEpisode], accepted: Accepted) -> _Kept:
    """Of a conversation that has grown, the cases before the last, which the new turns may go on with."""
    transcript = accepted.transcript
    if not episodes or len(transcript.messages) <= max(episode.messages_read for episode in episodes):
        return _Kept()

    def is_open(episode: StoredEpisode) -> bool:
        is_ours = episode.recipe == recipe.id or episode.is_vouched_for
        now = span_digest(transcript, episode.first_message, episode.last_message)
        is_contradicted = needs_rewriting(with_supplied_outcome(episode, accepted.conversation))
        return not is_ours or episode.span_digest != now or is_contradicted

    latest = max(episodes, key=lambda episode: episode.last_message)
    start = min(episode.first_message for episode in episodes if episode is latest or is_open(episode))
    for episode in reversed(episodes):
        if episode.last_message >= start:
            start = min(start, episode.first_message)
    finished = [episode for episode in episodes if episode.last_message < start]
    return _Kept(tuple(e.id for e in finished), max((e.last_message for e in finished), default=0) + 1)


def _stronger_work(recipe: Recipe, episodes: list[StoredEpisode], accepted: Accepted) -> _Kept:
    """A weaker writer adds only what the stronger has not read, or what has been replaced since."""
    messages = accepted.transcript.messages
    stronger = list(filter(recipe.is_weaker_than, episodes))
    standing = [episode for episode in stronger if is_told_by(episode, messages)]
    kept = tuple(episode.id for episode in standing)
    if standing != stronger:
        return _Kept(kept, min(episode.first_message for episode in stronger if episode.id not in kept))
    if accepted.conversation.is_rewrite:
        return _Kept(tuple(episode.id for episode in episodes), len(messages) + 1)
    return _Kept(kept, max(max(episode.last_message, episode.messages_read) for episode in standing) + 1)


def with_supplied_outcome(episode: StoredEpisode, conversation: Conversation) -> StoredEpisode:
    """A person's verdict on the episode outranks the conversation's outcome."""
    if conversation.outcome is None or episode.outcome_source == "person":
        return episode
    return with_outcome(episode, conversation.outcome, "supplied", conversation.outcome_reason)
