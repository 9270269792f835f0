"""Changes that people make afterwards: edits, outcomes, approval, retirement, deletion."""

from dataclasses import dataclass, replace
from typing import get_args

from extractor.errors import InputError, NotFoundError
from extractor.learning.edits import Edit, rewritten
from extractor.learning.episode_states import is_retired_by_ratings, with_flag_rechecked, with_state
from extractor.pipeline.commit.committer import Committer, Stored
from extractor.pipeline.configuration import Configuration
from extractor.pipeline.judge.outcome import with_outcome
from extractor.pipeline.run import queued_for_rewriting
from extractor.privacy.redact import Redaction, Redactor
from extractor.records import EpisodeState, Message, Outcome, StoredEpisode
from extractor.records.base import storable
from extractor.records.conversation import conversation_key
from extractor.storage.catalog import Catalog
from extractor.storage.transaction import Transaction


@dataclass
class Corrections:
    """Implements the manager's `update`, `delete` and `set_outcome`."""

    catalog: Catalog
    committer: Committer
    configuration: Configuration
    redaction: Redaction

    def update(self, episode_id: str, edit: Edit) -> StoredEpisode:
        overrules_ratings = False

        def decide(stored: Stored) -> Stored:
            nonlocal overrules_ratings
            before, others = self._picked(stored, episode_id)
            after = self._edited(before, edit)
            overrules_ratings = is_retired_by_ratings(before) and after.state != "retired"
            return replace(stored, episodes=[*others, after])

        def pardon(transaction: Transaction) -> None:
            if overrules_ratings:
                transaction.uses.pardon(episode_id)

        stored = self.committer.commit(self._conversation_of(episode_id), decide, pardon)
        return self._picked(stored, episode_id)[0]

    def delete(self, episode_id: str) -> None:
        def decide(stored: Stored) -> Stored:
            return replace(stored, episodes=self._picked(stored, episode_id)[1])

        self.committer.commit(self._conversation_of(episode_id), decide)

    def set_outcome(
        self, scope: str, conversation_id: str, outcome: Outcome, reason: str | None
    ) -> list[StoredEpisode]:
        """Set the outcome of a conversation's episodes, present and future, except those a person judged."""
        _check_choice("outcome", outcome, Outcome)
        key = conversation_key(scope, conversation_id)
        reason = Redactor(self.redaction).value(storable(reason or None))

        def decide(stored: Stored) -> Stored | None:
            if stored.conversation is None:
                return None
            episodes = [
                episode
                if episode.outcome_source == "person"
                else with_outcome(episode, outcome, "supplied", reason)
                for episode in stored.episodes
            ]
            conversation = stored.conversation.model_copy(
                update={"outcome": outcome, "outcome_reason": reason}
            )
            with self.catalog.read() as transaction:
                can_be_rewritten = transaction.transcripts.has(key)
            return Stored(
                queued_for_rewriting(conversation, episodes) if can_be_rewritten else conversation, episodes
            )

        if stored := self.committer.commit(key, decide):
            return stored.episodes
        raise NotFoundError(f"There is no conversation {conversation_id} in scope {scope}.")

    def _conversation_of(self, episode_id: str) -> str:
        with self.catalog.read() as transaction:
            episode = transaction.episodes.get(episode_id)
        return conversation_key(episode.scope, episode.conversation_id)

    def _picked(self, stored: Stored | None, episode_id: str) -> tuple[StoredEpisode, list[StoredEpisode]]:
        """The episode with this id, and the others of its conversation."""
        episodes = stored.episodes if stored else []
        found = next((episode for episode in episodes if episode.id == episode_id), None)
        if found is None:
            raise NotFoundError(f"There is no episode {episode_id} in {self.catalog}.")
        return found, [episode for episode in episodes if episode is not found]

    def _edited(self, episode: StoredEpisode, edit: Edit) -> StoredEpisode:
        if edit.outcome is not None:
            _check_choice("outcome", edit.outcome, Outcome)
        if edit.state is not None:
            _check_choice("state", edit.state, EpisodeState)
        # The texts come first, so that the outcome knows which of them are a person's.
        schema = self.configuration.schema_named(episode.kind)
        edited = rewritten(episode, edit, schema, Redactor(self.redaction))
        if edited != episode:
            edited = with_flag_rechecked(edited, lambda: self._messages_of(episode))
        if edit.outcome is not None:
            edited = with_outcome(edited, edit.outcome, "person", None)
        return StoredEpisode.model_validate(vars(with_state(edited, edit.state, edit.approved)))

    def _messages_of(self, episode: StoredEpisode) -> list[Message] | None:
        with self.catalog.read() as transaction:
            transcript = transaction.transcripts.get(conversation_key(episode.scope, episode.conversation_id))
        return transcript.messages if transcript else None


def _check_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}.")
