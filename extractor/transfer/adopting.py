"""Take in episodes that have no transcript: another program's, or one that a person writes."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, get_args

from extractor.errors import InputError, StorageError
from extractor.pipeline.commit.committer import Committer, Stored
from extractor.pipeline.configuration import Configuration
from extractor.pipeline.extract.schema import Schema
from extractor.pipeline.replacement import successor
from extractor.privacy.redact import Redaction, Redactor
from extractor.records import Outcome, StoredEpisode, utc_now
from extractor.records.base import as_utc, digest, storable, validated
from extractor.records.conversation import PROMPT_VERSION, Conversation
from extractor.records.report import Imported
from extractor.storage.catalog import Catalog
from extractor.storage.store import refuse_on_its_loop
from extractor.text.strings import first_line

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore, Item

ADOPTED = "adopted"
HANDWRITTEN = "person"

ITEMS_PER_READ = 1000

_ANY = "*"
_MEANINGS = {"{user}": "user", "{user_id}": "user", "{langgraph_user_id}": "user", "{scope}": "scope"}

_UNSTABLE = "The store gave some items twice as it was paged, so it may have left others out. Run again."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adopter:
    """Stores episodes that have no transcript.

    Each gets a conversation of its own, so that it can be forgotten and exported like any other.
    """

    catalog: Catalog
    committer: Committer
    configuration: Configuration
    redaction: Redaction

    def adopt(self, store: "BaseStore", namespace: Sequence[str], scope: str, outcome: Outcome) -> Imported:
        if outcome not in get_args(Outcome):
            raise InputError(f"outcome must be one of {', '.join(get_args(Outcome))}, not {outcome!r}.")
        _check_pattern(namespace)
        refuse_on_its_loop(store)
        schema = self.configuration.checked_schema()
        added = skipped = ownerless = 0
        items, is_whole = _all_items(store, tuple(itertools.takewhile(_is_fixed, namespace)))
        problems = [] if is_whole else [_UNSTABLE]
        for item in items:
            is_ours = {"id", "scope", "recorded_at"} <= item.value.keys()
            if (named := _named_labels(namespace, item.namespace)) is None or is_ours:
                continue
            owner = {"scope": scope, **named}
            try:
                is_new = self._store(self._from_item(item, schema, owner, outcome))
            except ValueError as error:
                problems.append(f"{'/'.join([*item.namespace, item.key])}: {error}")
                continue
            added += is_new
            skipped += not is_new
            ownerless += "user" not in owner and len(item.namespace) > len(namespace)
        self.catalog.publish()
        if ownerless:
            log.warning(
                "%d items lie under further labels, and were adopted without a user, so every user is shown "
                "them whole. If such a label is the user, run again with {user} in its place.",
                ownerless,
            )
        return Imported(added=added, skipped=skipped, problems=problems)

    def add(self, fields: Mapping[str, Any], about: Mapping[str, Any]) -> StoredEpisode:
        """Store an episode that a person wrote. `about` holds its scope, outcome, takeaway and the like."""
        schema = self.configuration.checked_schema()
        if unknown := sorted(fields.keys() - schema.fields.keys()):
            raise InputError(f"An episode has no field {unknown[0]}; it has {', '.join(schema.fields)}.")
        redactor = Redactor(self.redaction)
        texts = redactor.value(storable({name: about[name] for name in ("takeaway", "avoid", "tags")}))
        content = _content(schema, redactor.value(storable(fields)))
        written = [*content, *(name for name in ("takeaway", "avoid") if texts[name])]
        name = f"written-{digest(content, texts, storable(about['user']))[:12]}"
        episode = _episode(name, schema, utc_now(), HANDWRITTEN, {**about, **texts, "content": content})
        vouched = {"outcome_source": "person", "approved": True, "edited": True, "edited_fields": written}
        episode = episode.model_copy(update=vouched)
        self._store(episode)
        self.catalog.publish(awaited={episode.id})
        with self.catalog.read() as transaction:
            if found := transaction.episodes.by_ids([episode.id]):
                return found[0]
        raise InputError(f"This very episode was erased from scope {episode.scope}, and stays out.")

    def _from_item(
        self, item: "Item", schema: Schema, owner: Mapping[str, str], outcome: Outcome
    ) -> StoredEpisode:
        wrapped = item.value.get("content") if "kind" in item.value else item.value
        if not isinstance(wrapped, dict):
            raise InputError("its content has no fields")
        redactor = Redactor(self.redaction)
        redactor.learn([], storable(wrapped))
        fields = redactor.value(storable(wrapped))
        own: dict[str, Any] = {name: fields[name] for name in ("takeaway", "avoid") if fields.get(name)}
        own["outcome"] = fields["outcome"] if fields.get("outcome") in get_args(Outcome) else outcome
        content = _content(schema, fields)
        others = {
            name: value for name, value in fields.items() if name not in content and own.get(name) != value
        }
        # Ids are not redacted and a namespace may hold an e-mail address, so the id is a hash.
        name = f"adopted-{digest(storable(item.namespace), storable(item.key))[:16]}"
        date = min(as_utc(item.created_at), utc_now())
        return _episode(name, schema, date, ADOPTED, {**owner, **own, "content": content, "metadata": others})

    def _store(self, episode: StoredEpisode) -> bool:
        """Whether anything changed. An item that was edited at its source replaces its earlier copy."""
        said = digest(episode.content, episode.takeaway, episode.avoid, episode.outcome, episode.user)
        conversation = Conversation(
            id=episode.conversation_id,
            scope=episode.scope,
            user=episode.user,
            status="stored",
            occurred_at=episode.occurred_at,
            # The item's own date, which keeps it out if its user has been forgotten since.
            submitted_at=episode.occurred_at,
            due_at=episode.occurred_at,
            content_hash=said,
            recipe=episode.recipe,
            prompt_version=PROMPT_VERSION,
        )

        def decide(stored: Stored) -> Stored | None:
            known = stored.conversation
            if known is None:
                return Stored(conversation, [episode])
            if known.content_hash == said:
                return None
            edited = known.model_copy(update={"content_hash": said, "user": episode.user or known.user})
            return Stored(edited, [successor(old, episode) for old in stored.episodes])

        return self.committer.commit(conversation.key, decide, publish=False) is not None


def _all_items(store: "BaseStore", prefix: tuple[str, ...]) -> tuple[list["Item"], bool]:
    """The items under a prefix, and whether those are surely all.

    Stores page by offset over a time that the items of one batch share, so two pages can overlap and leave
    a gap. One large read has no such seam. Pages follow only where a store caps what it gives.
    """
    limit = ITEMS_PER_READ
    try:
        while len(items := store.search(prefix, limit=limit, refresh_ttl=False)) == limit:
            limit *= 8
        while page := store.search(prefix, limit=limit, offset=len(items), refresh_ttl=False):
            items += page
    except Exception as error:  # A user's store may raise anything.
        raise StorageError(
            f"The store cannot be read ({type(error).__name__}: {first_line(error)}). "
            "Nothing was adopted; run again once it can be read."
        ) from error
    distinct = {(item.namespace, item.key): item for item in items}
    return list(distinct.values()), len(distinct) == len(items)


def _check_pattern(pattern: Sequence[str]) -> None:
    """It is a namespace prefix in which `{user}` and `{scope}` name a label, and `*` stands for any."""
    if isinstance(pattern, str) or not pattern or not all(isinstance(one, str) and one for one in pattern):
        raise InputError('namespace must be a tuple of labels, such as ("memories", "{user}", "episodes").')
    for label in pattern:
        if label.startswith("{") and label not in _MEANINGS:
            raise InputError(f"namespace: {label} means nothing here. Write {{user}}, {{scope}} or *.")


def _named_labels(pattern: Sequence[str], namespace: Sequence[str]) -> dict[str, str] | None:
    """The `user` and `scope` that a namespace names, or None if it does not fit."""
    pairs = list(zip(pattern, namespace, strict=False))
    if len(pairs) < len(pattern) or any(_is_fixed(wanted) and wanted != label for wanted, label in pairs):
        return None
    return {_MEANINGS[wanted]: label for wanted, label in pairs if wanted in _MEANINGS}


def _is_fixed(label: str) -> bool:
    return label != _ANY and label not in _MEANINGS


def _content(schema: Schema, fields: dict[str, Any]) -> dict[str, Any]:
    content = schema.validate(fields)
    if not any(value.strip() if isinstance(value, str) else value for value in content.values()):
        raise InputError("every field is empty")
    return content


def _episode(
    conversation_id: str, schema: Schema, occurred_at: datetime, author: str, fields: Mapping[str, Any]
) -> StoredEpisode:
    return validated(
        StoredEpisode,
        id=digest(storable(fields["scope"]), conversation_id)[:16],
        conversation_id=conversation_id,
        kind=schema.name,
        outcome_source="none" if fields["outcome"] == "unknown" else "supplied",
        occurred_at=occurred_at,
        recorded_at=utc_now(),
        model=author,
        recipe=author,
        **fields,
    )
