"""Store a transcript durably as pending, unless there is nothing to do for it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import timedelta

from extractor.errors import InputError, OtherUserError
from extractor.pipeline.accept.cleaning import as_said, identified, key_of
from extractor.pipeline.accept.revisions import Reviser, Revision
from extractor.pipeline.commit.committer import Committer, Stored
from extractor.privacy.redact import Redaction
from extractor.records import DEFAULT_SCOPE, Report, Status, Transcript, utc_now
from extractor.records.conversation import REDACTION_VERSION, TASK, Conversation, LiveTurn
from extractor.storage.catalog import Catalog, Transaction

_FORGOTTEN = "It was forgotten, and stays out unless it is restored."


@dataclass(frozen=True)
class Terms:
    """How a transcript is to be accepted."""

    wait: timedelta = timedelta()
    """How long workers leave it alone."""
    append: bool = False
    restore_forgotten: bool = False
    recipes: Collection[str] | None = None
    """What these wrote needs no new extraction. None stands for any, as a submit cannot know the worker's."""
    attempts: int = 0
    enqueue: Callable[[Transaction, Conversation], None] | None = None
    live: LiveTurn | None = None


@dataclass(frozen=True)
class Accepted:
    """A stored conversation, ready for the extract stage."""

    conversation: Conversation
    transcript: Transcript
    replaced: Conversation | None = None
    """What stood under its id, if that said something else."""
    row: Conversation | None = None
    """The conversation as the caller has just written it, which spares the commit a read."""


class Acceptor:
    """Redacts outside any transaction, then checks inside one that the conversation has not moved on."""

    def __init__(self, catalog: Catalog, committer: Committer, redaction: Redaction) -> None:
        self._catalog = catalog
        self._committer = committer
        self._reviser = Reviser(catalog, redaction)

    def accept(self, raw: Transcript, terms: Terms) -> Accepted | Report:
        """A report says why there is nothing to extract."""
        said = as_said(identified(raw))
        while True:
            seen, revision = self._revise(said, terms.append, terms.live)
            with self._catalog.write() as transaction:
                known = transaction.conversations.lock(key_of(said))
                if _version(known) != _version(seen):
                    # Another writer changed the conversation while this one was redacting.
                    continue
                result = _store(transaction, known, revision, terms)
            if isinstance(result, Accepted) and terms.append:
                self._reviser.keep_at_hand(result.conversation, revision)
            if isinstance(result, Report) and known and known.user != revision.transcript.user:
                return self._name_owner(result, revision.transcript)
            return result

    def preview(self, raw: Transcript, recipes: Collection[str] | None) -> Transcript | Report:
        """What `accept` would decide, without writing."""
        known, revision = self._revise(as_said(identified(raw)), append=False)
        with self._catalog.read() as transaction:
            if not known and _is_forgotten(transaction, revision.transcript):
                return transcript_report(revision.transcript, "skipped", _FORGOTTEN)
        if _is_done(known, revision, recipes):
            return transcript_report(revision.transcript, "unchanged")
        return revision.transcript

    def _revise(
        self, said: Transcript, append: bool, live: LiveTurn | None = None
    ) -> tuple[Conversation | None, Revision]:
        with self._catalog.read() as transaction:
            known = transaction.conversations.get(key_of(said))
        said = _with_owner(said, known)
        if append:
            return known, self._reviser.appending(known, said, live)
        return known, self._reviser.replacing(known, said)

    def _name_owner(self, unchanged: Report, clean: Transcript) -> Report:
        """The first release stored it without the user that its log names. That needs no model to mend."""

        def decide(stored: Stored) -> Stored | None:
            if stored.conversation is None or stored.conversation.user:
                return None
            return replace(stored, conversation=stored.conversation.model_copy(update={"user": clean.user}))

        def keep_transcript(transaction: Transaction) -> None:
            transaction.transcripts.put(key_of(clean), clean)

        owned = self._committer.commit(key_of(clean), decide, keep_transcript)
        return unchanged.model_copy(update={"episodes": owned.episodes}) if owned else unchanged


def transcript_report(transcript: Transcript, status: Status, reason: str | None = None) -> Report:
    scope = transcript.scope or DEFAULT_SCOPE
    return Report(conversation_id=transcript.identity, scope=scope, status=status, reason=reason)


def _with_owner(said: Transcript, known: Conversation | None) -> Transcript:
    """A conversation keeps its user, or `forget` would miss their words and others would be shown them."""
    if known and known.recipe == TASK:
        raise InputError(f"The id {known.id} belongs to a recorded task in scope {known.scope}.")
    if known is None or known.user is None:
        return said
    if said.user not in (None, known.user):
        raise OtherUserError(
            f"Conversation {known.id} in scope {known.scope} belongs to another user, so nothing was stored. "
            "Give each user's turns a conversation id of their own."
        )
    return said.model_copy(update={"user": known.user})


def _store(
    transaction: Transaction, known: Conversation | None, revision: Revision, terms: Terms
) -> Accepted | Report:
    clean = revision.transcript
    key = key_of(clean)
    if terms.restore_forgotten:
        transaction.tombstones.lift(key)
        transaction.erasures.cross_off([key])
    elif not known and _is_forgotten(transaction, clean):
        return transcript_report(clean, "skipped", _FORGOTTEN)
    if known and _is_done(known, revision, terms.recipes):
        unchanged = transcript_report(clean, "unchanged", known.reason)
        return unchanged.model_copy(update={"episodes": transaction.episodes.of_conversation(key)})
    conversation = _pending(known, revision, terms)
    is_same = known is not None and known.has_transcript_of(conversation)
    transaction.conversations.save(conversation, is_new=known is None)
    if known is None:
        transaction.transcripts.add(key, clean)
    elif not revision.kept:
        transaction.transcripts.put(key, clean)
    elif not is_same:
        transaction.transcripts.append(
            key, clean.model_copy(update={"messages": clean.messages[revision.kept :]})
        )
    if terms.enqueue:
        terms.enqueue(transaction, conversation)
    return Accepted(conversation, clean, None if is_same else known, row=conversation)


def _pending(known: Conversation | None, revision: Revision, terms: Terms) -> Conversation:
    clean = revision.transcript
    now = utc_now()
    conversation = Conversation(
        id=clean.identity,
        scope=clean.scope or DEFAULT_SCOPE,
        user=clean.user,
        outcome=clean.outcome,
        occurred_at=clean.ended_at or now,
        submitted_at=now,
        due_at=now + terms.wait,
        content_hash=revision.content_hash,
        attempts=terms.attempts,
        redaction_version=REDACTION_VERSION,
        sealed=revision.sealed,
    )
    if known is None:
        return conversation
    kept: dict[str, object] = known.model_dump(include={"recipe", "prompt_version"})
    if terms.append or known.content_hash == revision.content_hash:
        kept["deleted_spans"] = known.deleted_spans
    is_same = known.content_hash == revision.content_hash
    if is_same:
        # The same content keeps its version, so that a call under way for it is not wasted.
        kept |= known.model_dump(include={"version", "occurred_at", "sealed"})
    else:
        kept["version"] = known.version + 1
    if is_same or not clean.outcome:
        # An outcome that was supplied afterwards outlives a transcript that says nothing new about it.
        kept |= known.model_dump(include={"outcome", "outcome_reason"})
    if revision.kept:
        kept["redaction_version"] = known.redaction_version
    return conversation.model_copy(update=kept)


def _version(conversation: Conversation | None) -> object:
    return conversation and (conversation.version, conversation.content_hash, conversation.user)


def _is_forgotten(transaction: Transaction, clean: Transcript) -> bool:
    scope = clean.scope or DEFAULT_SCOPE
    return transaction.tombstones.forbid(key_of(clean), scope, clean.user, clean.ended_at)


def _is_done(known: Conversation | None, revision: Revision, recipes: Collection[str] | None) -> bool:
    return (
        known is not None
        and known.status in ("stored", "skipped")
        and known.content_hash == revision.content_hash
        and (recipes is None or known.recipe in recipes)
    )
