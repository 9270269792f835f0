"""Changes that people make afterwards: edits, outcomes, approval, retirement, deletion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from extractor.errors import InputError, NotFoundError
from extractor.pipeline.commit.committer import Committer, Stored
from extractor.pipeline.commit.replacement import state_reason_of_person
from extractor.pipeline.configuration import Configuration
from extractor.pipeline.judge.outcome import with_outcome
from extractor.pipeline.run import queued_for_rewriting
from extractor.privacy.redact import Redaction, Redactor
from extractor.records import EpisodeState, Outcome, StoredEpisode
from extractor.records.base import storable
from extractor.records.conversation import conversation_key
from extractor.storage.catalog import Catalog
from extractor.storage.transaction import Transaction


@dataclass(frozen=True)
class Edit:
    """What to change. None leaves a field as it is."""

    content: Mapping[str, Any] | None = None
    avoid: str | None = None
    outcome: Outcome | None = None
    state: EpisodeState | None = None
    approved: bool | None = None
    tags: Sequence[str] | None = None
    metadata: Mapping[str, Any] | None = None


@dataclass
class Corrections:
    """Behind `update`, `delete` and `set_outcome`."""

    catalog: Catalog
    committer: Committer
    configuration: Configuration
    redaction: Redaction

    def update(self, episode_id: str, edit: Edit) -> StoredEpisode:
        is_restored = False

        def decide(stored: Stored) -> Stored:
            nonlocal is_restored
            before, others = self._picked(stored, episode_id)
            after = self._edited(before, edit)
            is_restored = before.state == "retired" and after.state == "active"
            return replace(stored, episodes=[*others, after])

        def pardon(transaction: Transaction) -> None:
            if is_restored:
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
        """It also holds for episodes that are not written yet. A person's verdict on one episode stands."""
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
        given, given_avoid = episode.content, episode.avoid
        if edit.outcome is not None:
            _check_choice("outcome", edit.outcome, Outcome)
            episode = (
                with_outcome(episode, edit.outcome, "person", None)
                if edit.outcome != episode.outcome
                else episode
            )
            episode = episode.model_copy(update={"outcome_source": "person"})
        redactor = Redactor(self.redaction)
        redactor.continue_after(episode.model_dump_json())
        values: dict[str, Any] = {}
        # A form sends every field back; only those that differ are the person's own.
        if changed := {
            name: value
            for name, value in (edit.content or {}).items()
            if name not in given or given[name] != value
        }:
            values |= {"content": self._valid(episode, redactor.value(storable(changed))), "edited": True}
            values |= {"overruled": None} if "result" in changed else {}
        if edit.avoid is not None and (edit.avoid or None) != given_avoid:
            values |= {
                "avoid": redactor.text(storable(edit.avoid)) or None,
                "edited": True,
                "overruled": None,
            }
        if isinstance(edit.tags, str):
            raise InputError("tags must be a list of strings.")
        if edit.tags is not None and list(edit.tags) != episode.tags:
            values |= {"tags": redactor.value(storable(edit.tags)), "edited": True}
        if edit.metadata:
            values |= {"metadata": episode.metadata | redactor.value(storable(edit.metadata)), "edited": True}
        if edit.approved is not None:
            values["approved"] = edit.approved
        state = edit.state or ("active" if edit.approved and episode.state == "flagged" else episode.state)
        _check_choice("state", state, EpisodeState)
        if state != episode.state:
            values |= {
                "state": state,
                "state_reason": None if state == "active" else state_reason_of_person(state),
            }
            values |= {"usefulness": 0.0} if episode.state == "retired" and state == "active" else {}
        return StoredEpisode.model_validate(vars(episode) | values)

    def _valid(self, episode: StoredEpisode, changed: dict[str, Any]) -> dict[str, Any]:
        schema = self.configuration.schema_named(episode.kind)
        content = episode.content | changed
        fields = schema.fields if schema else {}
        if unknown := sorted(changed.keys() - episode.content.keys() - fields.keys()):
            raise InputError(
                f"Episode {episode.id} has no field {unknown[0]}; it has {', '.join(episode.content)}."
            )
        for name, value in changed.items():
            old = episode.content.get(name)
            if (
                name != "avoid"
                and isinstance(old, str)
                and old
                and not (isinstance(value, str) and value.strip())
            ):
                raise InputError(f"The field {name} of episode {episode.id} needs text.")
        # Verbatim episodes and tasks lack fields that a model has to write, and older ones may have others.
        required = set(schema.definition.get("required", ())) if schema else set()
        return schema.validate(content) if schema and required <= content.keys() <= fields.keys() else content


def _check_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}.")
