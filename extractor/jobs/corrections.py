"""Changes that people make afterwards: edits, outcomes, approval, retirement, deletion."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from extractor.errors import InputError, NotFoundError
from extractor.jobs.setup import Setup
from extractor.pipeline.judge.outcome import with_outcome
from extractor.privacy.redact import Redaction, Redactor
from extractor.recall.usefulness import Usefulness
from extractor.records import EpisodeState, Outcome, StoredEpisode
from extractor.records.base import storable
from extractor.records.conversation import conversation_key
from extractor.storage.catalog import Catalog


@dataclass(frozen=True)
class Edit:
    content: Mapping[str, Any] | None = None
    avoid: str | None = None
    outcome: Outcome | None = None
    state: EpisodeState | None = None
    approved: bool | None = None
    tags: Sequence[str] | None = None
    metadata: Mapping[str, Any] | None = None


@dataclass
class Corrections:
    catalog: Catalog
    setup: Setup
    usefulness: Usefulness
    redaction: Redaction

    def update(self, episode_id: str, edit: Edit) -> StoredEpisode:
        catalog = self.catalog
        catalog.store.check_owner()
        while True:
            before = catalog.episodes.get(episode_id)
            after = self._edited(before, edit)
            entries = catalog.index.prepare([after]) if after.content != before.content else None
            with catalog.database.write() as connection:
                catalog.conversations.lock(connection, conversation_key(before.scope, before.conversation_id))
                # Otherwise it changed while we embedded, and the edit is applied to what it is now.
                if catalog.episodes.by_ids(connection, [episode_id], lock=True) == [before]:
                    if before.state == "retired" and after.state == "active":
                        self.usefulness.pardon(connection, episode_id)
                    catalog.episodes.change(connection, [after], entries)
                    break
        catalog.outbox.publish()
        return after

    def delete(self, episode_id: str) -> None:
        catalog = self.catalog
        catalog.store.check_owner()
        episode = catalog.episodes.get(episode_id)
        with catalog.database.write() as connection:
            catalog.conversations.lock(connection, conversation_key(episode.scope, episode.conversation_id))
            catalog.episodes.remove(connection, [episode])
        catalog.outbox.publish()

    def set_outcome(
        self, scope: str, conversation_id: str, outcome: Outcome, reason: str | None
    ) -> list[StoredEpisode]:
        """It also holds for episodes that are not written yet. A person's verdict on one episode stands."""
        _check_choice("outcome", outcome, Outcome)
        catalog, key = self.catalog, conversation_key(scope, conversation_id)
        catalog.store.check_owner()
        reason = Redactor(self.redaction).value(storable(reason or None))
        with catalog.database.write() as connection:
            conversation = catalog.conversations.lock(connection, key)
            if conversation is None:
                raise NotFoundError(f"There is no conversation {conversation_id} in scope {scope}.")
            catalog.conversations.change(connection, key, outcome=outcome, outcome_reason=reason)
            episodes = [
                episode
                if episode.outcome_source == "person"
                else with_outcome(episode, outcome, "supplied", reason)
                for episode in catalog.episodes.of_conversation(connection, key)
            ]
            catalog.episodes.change(connection, episodes)
            self.usefulness.learn_from(
                connection, conversation.model_copy(update={"outcome": outcome}), episodes
            )
        catalog.outbox.publish()
        return episodes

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
            values |= {"state": state, "state_reason": None if state == "active" else f"A person {state} it."}
            values |= {"usefulness": 0.0} if episode.state == "retired" and state == "active" else {}
        return StoredEpisode.model_validate(vars(episode) | values)

    def _valid(self, episode: StoredEpisode, changed: dict[str, Any]) -> dict[str, Any]:
        schema, content = self.setup.schema, episode.content | changed
        fields = schema.fields if schema and schema.name == episode.kind else {}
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
        return schema.validate(content) if schema and fields.keys() == content.keys() else content


def _check_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}.")
