"""Accept a transcript: check it, redact it, and store it durably as pending."""

from dataclasses import dataclass
from datetime import timedelta

import orjson
from sqlalchemy import Connection

from extractor.errors import InputError, TooLargeError
from extractor.jobs.queue import Queue
from extractor.learning.task_episode import TASK
from extractor.privacy.redact import Redaction, Redactor
from extractor.recall.render import without_injected
from extractor.records import DEFAULT_SCOPE, Message, Report, Status, StoredEpisode, Transcript, utc_now
from extractor.records.base import digest
from extractor.records.conversation import Conversation, conversation_key
from extractor.storage import tombstones
from extractor.storage.catalog import Catalog

MAX_CHARACTERS = 20_000_000
MAX_MESSAGES = 100_000
# How long workers leave alone a conversation that its caller is extracting right now.
LEASE = timedelta(minutes=15)


@dataclass(frozen=True)
class Work:
    conversation: Conversation
    transcript: Transcript
    replaced: Conversation | None = None
    """What stood under its id, if that said something else."""


class Intake:
    def __init__(self, catalog: Catalog, queue: Queue, redaction: Redaction) -> None:
        self._catalog, self._queue, self._redaction = catalog, queue, redaction

    def submit(self, raw: Transcript, after: timedelta, append: bool, restore: bool) -> Report:
        """Queue it for a worker."""
        raw = identified(raw)
        clean = None if append else self.cleaned(raw)
        self._queue.prepare()
        with self._catalog.database.write() as connection:
            clean = clean or self._appended(connection, raw)
            accepted = self._accept(connection, clean, None, after, restore, attempts=0)
            if isinstance(accepted, Report):
                return accepted
            self._queue.enqueue(connection, accepted.conversation)
        return transcript_report(raw, "pending")

    def take(self, raw: Transcript, recipe: str | None, restore: bool) -> Work | Report:
        """Store it for the caller to extract now; a report if there is nothing to do."""
        clean = self.cleaned(identified(raw))
        with self._catalog.database.write() as connection:
            accepted = self._accept(connection, clean, recipe, LEASE, restore, attempts=1)
        if isinstance(accepted, Report) and accepted.episodes:
            self._republish(accepted.episodes)
        return accepted

    def peek(self, raw: Transcript, recipe: str) -> Transcript | Report:
        """What `take` would decide, without writing."""
        clean = self.cleaned(identified(raw))
        with self._catalog.database.read() as connection:
            if _is_forgotten(connection, clean):
                return transcript_report(clean, "skipped", _FORGOTTEN)
            known = self._catalog.conversations.get(connection, key_of(clean))
        return (
            transcript_report(clean, "unchanged") if _is_done(known, _content_hash(clean), recipe) else clean
        )

    def cleaned(self, raw: Transcript, redactor: Redactor | None = None) -> Transcript:
        _check_size(raw)
        redactor = redactor or Redactor(self._redaction)
        messages = [kept for message in raw.messages if (kept := without_injected(message))]
        redactor.learn(messages, raw.metadata)
        return raw.model_copy(
            update={"messages": redactor.messages(messages), "metadata": redactor.value(raw.metadata)}
        )

    def _appended(self, connection: Connection, raw: Transcript) -> Transcript:
        """Stored turns stay as they are; only messages with a new id, or none, are added."""
        self._catalog.conversations.lock(connection, key_of(raw))
        stored = self._catalog.conversations.transcript(connection, key_of(raw))
        if stored is None:
            return self.cleaned(raw)
        known, redactor = {message.id for message in stored.messages if message.id}, Redactor(self._redaction)
        clean = self.cleaned(raw, redactor)
        repeated = _repeated(stored.messages, clean.messages)
        if not repeated and not (known and known <= {message.id for message in raw.messages}):
            # Only with the whole history at hand do placeholders get the same numbers again.
            redactor = Redactor(self._redaction)
            redactor.continue_after(stored.model_dump_json())
            clean = self.cleaned(raw, redactor)
        new = [message for message in clean.messages[repeated:] if message.id not in known]
        if not new and not raw.outcome:
            return stored
        # A name that a new tool result labels may have been typed in an earlier turn.
        earlier = redactor.messages(stored.messages) if redactor.has_learnt else stored.messages
        merged = clean.model_copy(
            update={
                "messages": earlier + new,
                "user": raw.user or stored.user,
                "metadata": stored.metadata | clean.metadata,
            }
        )
        _check_size(merged)
        return merged

    def _accept(
        self,
        connection: Connection,
        clean: Transcript,
        recipe: str | None,
        wait: timedelta,
        restore: bool,
        attempts: int,
    ) -> Work | Report:
        key, now, conversations = key_of(clean), utc_now(), self._catalog.conversations
        known = conversations.lock(connection, key)
        if known and known.recipe == TASK:
            raise InputError(f"The id {known.id} belongs to a recorded task in scope {known.scope}.")
        if restore:
            tombstones.lift(connection, key)
        elif not known and _is_forgotten(connection, clean):
            return transcript_report(clean, "skipped", _FORGOTTEN)
        content_hash = _content_hash(clean)
        if known and _is_done(known, content_hash, recipe):
            episodes = self._catalog.episodes.of_conversation(connection, key)
            return transcript_report(clean, "unchanged", known.reason).model_copy(
                update={"episodes": episodes}
            )
        is_same = known is not None and known.content_hash == content_hash
        # An outcome that was supplied afterwards outlives a transcript that says nothing new about it.
        kept = known if known and (is_same or not clean.outcome) else None
        conversation = Conversation(
            id=clean.identity,
            scope=clean.scope or DEFAULT_SCOPE,
            user=clean.user,
            outcome=kept.outcome if kept else clean.outcome,
            outcome_reason=kept.outcome_reason if kept else None,
            occurred_at=known.occurred_at if known and is_same else clean.ended_at or now,
            submitted_at=now,
            due_at=now + wait,
            # The same content keeps its version, so that a call under way for it is not wasted.
            version=known.version + (not is_same) if known else 1,
            content_hash=content_hash,
            recipe=known.recipe if known else None,
            attempts=attempts,
        )
        conversations.save(connection, conversation, is_new=known is None)
        conversations.put_transcript(connection, key, clean)
        return Work(conversation, clean, None if is_same else known)

    def _republish(self, episodes: list[StoredEpisode]) -> None:
        """Put back what the store has lost, as an `InMemoryStore` does at every restart."""
        catalog, active = self._catalog, [episode.id for episode in episodes if episode.state == "active"]
        held = {episode.id for episode in catalog.store.read(episodes[0].scope, active)}
        if lost := [episode_id for episode_id in active if episode_id not in held]:
            with catalog.database.write() as connection:
                catalog.episodes.republish(connection, catalog.episodes.by_ids(connection, lost, lock=True))


_FORGOTTEN = "It was forgotten, and stays out unless it is restored."


def identified(raw: Transcript) -> Transcript:
    """The id is fixed before redaction, which could make two conversations look the same."""
    return raw.model_copy(update={"id": raw.identity, "scope": raw.scope or DEFAULT_SCOPE})


def key_of(transcript: Transcript) -> str:
    return conversation_key(transcript.scope or DEFAULT_SCOPE, transcript.identity)


def _repeated(stored: list[Message], incoming: list[Message]) -> int:
    """How many incoming messages say all the stored ones again, as from a client that resends its history."""

    def said(message: Message) -> tuple[object, ...]:
        return message.role, message.content, [call.name for call in message.tool_calls]

    if list(map(said, stored)) == list(map(said, incoming[: len(stored)])):
        return len(stored)
    # Such a client often keeps only the text, without tool calls and results.
    old, new = (
        [at for at, m in enumerate(turns) if m.role in ("user", "assistant") and m.content]
        for turns in (stored, incoming)
    )
    is_prefix = 1 < len(old) <= len(new) and all(
        stored[a].content == incoming[b].content for a, b in zip(old, new, strict=False)
    )
    return new[len(old) - 1] + 1 if is_prefix else 0


def transcript_report(transcript: Transcript, status: Status, reason: str | None = None) -> Report:
    scope = transcript.scope or DEFAULT_SCOPE
    return Report(conversation_id=transcript.identity, scope=scope, status=status, reason=reason)


def _is_forgotten(connection: Connection, clean: Transcript) -> bool:
    return tombstones.forbids(
        connection, key_of(clean), clean.scope or DEFAULT_SCOPE, clean.user, clean.ended_at
    )


def _is_done(known: Conversation | None, content_hash: str, recipe: str | None) -> bool:
    """With `recipe` None any will do, as for a submit, which does not know what the worker will use."""
    is_finished = known is not None and known.status in ("stored", "skipped")
    return bool(
        known and is_finished and known.content_hash == content_hash and recipe in (None, known.recipe)
    )


def _content_hash(clean: Transcript) -> str:
    return digest(clean.spoken(), clean.user, clean.ended_at, clean.outcome, clean.metadata)


def _check_size(transcript: Transcript) -> None:
    if not transcript.messages:
        raise InputError(f"Conversation {transcript.id} has no messages.")
    size = sum(map(_characters, transcript.messages)) + len(orjson.dumps(transcript.metadata))
    if size > MAX_CHARACTERS or len(transcript.messages) > MAX_MESSAGES:
        raise TooLargeError(
            f"Conversation {transcript.id} has {size:,} characters in {len(transcript.messages):,} messages; "
            f"the limit is {MAX_CHARACTERS:,} in {MAX_MESSAGES:,}. Split it."
        )


def _characters(message: Message) -> int:
    arguments = sum(len(orjson.dumps(call.arguments)) for call in message.tool_calls)
    return len(message.content) + len(message.reasoning or "") + arguments
