"""Take an accepted conversation through the other stages: extract, judge, commit."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from extractor.errors import ModelError
from extractor.forking import ForkSafeLock
from extractor.llm.direct import direct
from extractor.llm.failures import EmbedderError
from extractor.llm.meter import Meter
from extractor.llm.request import Send
from extractor.pipeline.accept.acceptor import Accepted
from extractor.pipeline.commit.committer import Committer, Stored
from extractor.pipeline.commit.preferences import replace_preferences
from extractor.pipeline.commit.replacement import replaced
from extractor.pipeline.configuration import Configuration
from extractor.pipeline.extract.drafter import draft_episodes, estimate_drafting
from extractor.pipeline.extract.preferences import StatedPreferences, estimate_preferences, read_preferences
from extractor.pipeline.judge.episodes import judge_drafts
from extractor.pipeline.judge.outcome import needs_rewriting, with_outcome
from extractor.records import StoredEpisode, Transcript, Usage, utc_now
from extractor.records.conversation import AWAITS_REWRITING, PROMPT_VERSION, Conversation
from extractor.records.knowledge import Preference
from extractor.storage.catalog import Catalog, Transaction


@dataclass(frozen=True)
class _Written:
    episodes: list[StoredEpisode]
    preferences: list[Preference] | None
    """None leaves the conversation's preferences as they are."""
    reason: str | None


class Pipeline:
    """Runs the stages for one conversation at a time. Inline calls, bulk runs and workers all use it."""

    def __init__(
        self,
        catalog: Catalog,
        configuration: Configuration,
        committer: Committer,
        embed: Callable[[list[str]], object],
    ) -> None:
        self._catalog = catalog
        self.configuration = configuration
        self._committer = committer
        self._embed = embed
        self._embedder_works = False
        self._trying_embedder = ForkSafeLock()

    @functools.cached_property
    def for_batches(self) -> "Pipeline":
        """Batches have no per-minute limit, and every process must make the same requests for them."""
        configuration = replace(self.configuration, model=self.configuration.model.without_limits())
        return Pipeline(self._catalog, configuration, self._committer, self._embed)

    def run(self, accepted: Accepted, meter: Meter, send: Send | None = None) -> Stored | None:
        """None if it was replaced or forgotten meanwhile. The caller publishes.

        `send` decides how requests travel, and must add what they use to `meter`.
        """
        recipe = self.configuration.checked_recipe()
        if recipe.model.profile.writes_prose:
            self._check_embedder()
        send = send or direct(recipe.model, meter)
        conversation = accepted.conversation
        transcript = accepted.transcript
        drafts = draft_episodes(recipe, conversation, transcript, send)
        episodes = judge_drafts(recipe, conversation, transcript, drafts.items)
        stated = StatedPreferences()
        if recipe.reads_preferences:
            stated = read_preferences(
                recipe.model, conversation, transcript, self._known_preferences(conversation), send
            )
        reason = " ".join(filter(None, [drafts.reason, stated.loss])) or None
        try:
            return self._commit(accepted, _Written(episodes, stated.items, reason), meter)
        except ModelError:
            self._embedder_works = False
            raise

    def preview(self, accepted: Accepted, meter: Meter) -> list[StoredEpisode]:
        """The episodes that `run` would write. Nothing is stored."""
        recipe = self.configuration.recipe
        drafts = draft_episodes(
            recipe, accepted.conversation, accepted.transcript, direct(recipe.model, meter)
        )
        return judge_drafts(recipe, accepted.conversation, accepted.transcript, drafts.items)

    def estimate(self, transcript: Transcript) -> Usage:
        recipe = self.configuration.recipe
        usage = estimate_drafting(recipe, transcript)
        return usage + estimate_preferences(recipe.model, transcript) if recipe.reads_preferences else usage

    def _check_embedder(self) -> None:
        """Try the embedder before paying a model, since a reply that cannot be embedded is wasted."""
        with self._trying_embedder:
            if not self._embedder_works:
                try:
                    self._embed(["Is anyone there?"])
                except ModelError as error:
                    raise EmbedderError(str(error)) from error
                self._embedder_works = True

    def _known_preferences(self, conversation: Conversation) -> list[Preference]:
        if conversation.user is None:
            return []
        with self._catalog.read() as transaction:
            found = transaction.preferences.of_owner(conversation.scope, conversation.user)
        return [preference for preference in found if preference.state == "current"]

    def _commit(self, accepted: Accepted, written: _Written, meter: Meter) -> Stored | None:
        seen = accepted.conversation
        recipe = self.configuration.recipe

        def decide(stored: Stored) -> Stored | None:
            current = stored.conversation
            if current is None or not current.has_transcript_of(seen):
                return None
            new = written.episodes
            is_outcome_late = (current.outcome, current.outcome_reason) != (seen.outcome, seen.outcome_reason)
            if is_outcome_late and current.outcome:
                new = [with_outcome(e, current.outcome, "supplied", current.outcome_reason) for e in new]
            episodes = replaced(stored.episodes, new, current.sealed)
            done = {
                "status": "stored" if episodes else "skipped",
                "reason": written.reason,
                "recipe": recipe.id,
                "prompt_version": PROMPT_VERSION,
                "attempts": 0,
                "crashes": 0,
            }
            finished = current.model_copy(update=done)
            return Stored(queued_for_rewriting(finished, episodes) if is_outcome_late else finished, episodes)

        def alongside(transaction: Transaction) -> None:
            transaction.usage.add(seen.scope, recipe.model.name, meter.usage)
            if written.preferences is not None:
                replace_preferences(transaction, seen, written.preferences)

        row = accepted.row
        is_first_extraction = row is not None and row.recipe is None
        expected = Stored(row, []) if is_first_extraction else None
        return self._committer.commit(seen.key, decide, alongside, publish=False, expected=expected)


def queued_for_rewriting(conversation: Conversation, episodes: list[StoredEpisode]) -> Conversation:
    """Pending again, if its supplied outcome contradicts what the model wrote. Its episodes go on serving."""
    contradicted = (needs_rewriting(episode) for episode in episodes if episode.id not in conversation.sealed)
    if conversation.status == "pending" or not any(contradicted):
        return conversation
    queued = {"status": "pending", "reason": AWAITS_REWRITING, "due_at": utc_now(), "attempts": 0}
    return conversation.model_copy(update=queued)
