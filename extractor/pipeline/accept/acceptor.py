"""Store a transcript durably as pending, unless there is nothing to do for it."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import get_args

from extractor.errors import InputError, OtherUserError
from extractor.pipeline.accept.reconcile import own_start
from extractor.pipeline.accept.revisions import Reviser, Revision, as_said
from extractor.pipeline.commit.committer import Committer
from extractor.privacy.redact import Redaction
from extractor.records import DEFAULT_SCOPE, Report, Status, StoredEpisode, Transcript, utc_now
from extractor.records.conversation import (
    PART,
    REDACTION_VERSION,
    TASK,
    Conversation,
    LiveHistory,
    SameId,
    conversation_key,
    part_id,
    thread_key,
)
from extractor.storage.catalog import Catalog, Transaction

IsDone = Callable[[Conversation, list[StoredEpisode]], bool]
"""Whether what was written from an unchanged transcript needs no new extraction."""

_WHY_KEPT_OUT = {
    "forgotten": "It was forgotten, and stays out unless it is restored.",
    "pruned": "It is past its retention period, and stays out unless it is restored.",
}
_NOT_THEIRS = "None of these turns began under this user."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Terms:
    """How a transcript is to be accepted."""

    wait: timedelta = timedelta()
    """How long workers leave it alone."""
    append: bool = False
    restore_forgotten: bool = False
    is_done: IsDone | None = None
    """With None, any finished extraction will do, as a submit cannot know the worker's recipe."""
    attempts: int = 0
    enqueue: Callable[[Transaction, Conversation], None] | None = None
    live: LiveHistory | None = None
    same_id: SameId | None = None
    """What to do if an unrelated conversation has the id. None replaces it, and logs that."""

    def __post_init__(self) -> None:
        if self.same_id not in (None, *get_args(SameId)):
            raise InputError(f"same_id must be one of {', '.join(get_args(SameId))}, not {self.same_id!r}.")


@dataclass(frozen=True)
class Accepted:
    """A stored conversation, ready for the extract stage."""

    conversation: Conversation
    transcript: Transcript
    row: Conversation | None = None
    """The conversation as the caller has just written it, which spares the commit a read."""


@dataclass(frozen=True)
class Replacement:
    """A stored conversation that has the id of an incoming one, and says something else."""

    conversation: Conversation
    is_unrelated: bool
    """False for an edited or a grown version of it."""


class Acceptor:
    """Redacts outside any transaction, then checks inside one that the conversation has not moved on."""

    def __init__(self, catalog: Catalog, committer: Committer, redaction: Redaction) -> None:
        self._catalog = catalog
        self._committer = committer
        self._reviser = Reviser(catalog, redaction)

    def accept(self, raw: Transcript, terms: Terms) -> Accepted | Report:
        """Store it, or report why there is nothing to extract. Either names the id that it went to.

        Raises `InputError` if it is empty or too large, or its id is not its to take.
        """
        said = as_said(identified(raw))
        while True:
            revision = self._revise(said, terms)
            if isinstance(revision, Report):
                return revision
            seen, clean = revision.known, revision.transcript
            if seen and seen.user is None and clean.user:
                # First, so that no moment has a user's conversation with episodes that everybody sees whole.
                self._hand_over(seen, clean.user)
                seen = seen.model_copy(update={"user": clean.user})
            with self._catalog.write() as transaction:
                known = transaction.conversations.lock(key_of(clean))
                if _version(known) != _version(seen):
                    continue  # Another writer changed the conversation while this one was redacting.
                result = self._store(transaction, known, revision, terms)
            if isinstance(result, Report):
                if terms.append and known is None:
                    log.warning("A turn of conversation %s was not recorded. %s", clean.id, result.reason)
            elif terms.append:
                self._reviser.keep_at_hand(result.conversation, revision)
            elif revision.starts_anew and terms.same_id is None:
                log.warning(
                    "Conversation %s in scope %s has replaced an unrelated one with the same id. "
                    'Pass append=True to add to a conversation, or same_id="keep_both".',
                    clean.id,
                    clean.scope,
                )
            return result

    def preview(
        self, raw: Transcript, is_done: IsDone | None, same_id: SameId | None = None
    ) -> Transcript | Report:
        """What `accept` would store, report or raise, without writing."""
        revision = self._replacing(as_said(identified(raw)), same_id)
        with self._catalog.read() as transaction:
            report = _nothing_to_do(transaction, revision.known, revision, Terms(is_done=is_done))
        return report or revision.transcript

    def would_replace(self, raw: Transcript) -> Replacement | None:
        """What stands under this transcript's id, unless that is nothing, or says the very same."""
        said = as_said(identified(raw))
        revision = self._replacing(said, "keep_both")
        holder = revision.known or self._get(said)
        if holder is None or (revision.known and holder.content_hash == revision.content_hash):
            return None
        return Replacement(holder, is_unrelated=revision.known is None)

    def id_for(self, thread_id: str, scope: str, user: str | None) -> str:
        """Where a live thread's turns go: its id is its first user's, and each further user has a part."""
        with self._catalog.read() as transaction:
            return _own_id(thread_id, user, _sides(transaction, thread_id, scope))

    def _revise(self, said: Transcript, terms: Terms) -> Revision | Report:
        if terms.live:
            return self._following(said, terms.live)
        if not terms.append:
            return self._replacing(said, terms.same_id)
        known = self._get(said)
        return self._reviser.appending(known, _with_owner(said, known), None, is_current=False)

    def _replacing(self, said: Transcript, same_id: SameId | None) -> Revision:
        """What was kept beside an unrelated conversation has `~2` or so after its id, and is found there."""
        for number in itertools.count(1):
            beside = said if number == 1 else said.model_copy(update={"id": f"{said.id}~{number}"})
            known = self._get(beside)
            if known is None and number > 1 and same_id != "keep_both":
                break
            if not (known and (known.recipe == TASK or _has_other_user(said, known))):
                revision = self._reviser.replacing(known, _with_owner(beside, known))
                if not revision.starts_anew:
                    return revision
        known = self._get(said)
        said = _with_owner(said, known)
        if same_id == "refuse":
            raise InputError(
                f"An unrelated conversation in scope {said.scope} has the id {said.id}, so this is left out. "
                "Pass --same-id keep_both or --same-id replace (same_id= in code), or use another scope."
            )
        return self._reviser.fresh(known, said, starts_anew=True)

    def _following(self, said: Transcript, live: LiveHistory) -> Revision | Report:
        """Take from an agent's history only what is this user's, since several may share its thread."""
        thread_id, scope = said.identity, said.scope or DEFAULT_SCOPE
        with self._catalog.read() as transaction:
            sides = _sides(transaction, thread_id, scope)
            own_id = _own_id(thread_id, said.user, sides)
            known = sides.pop(own_id, None)
            is_shared = bool(sides) or transaction.tombstones.has_forgotten_user(scope, thread_id)
            latest = max(sides.values(), key=lambda side: side.submitted_at, default=None)
            others_ids = transaction.transcripts.latest_ids(latest.key) if latest else set()
        said = _with_owner(said.model_copy(update={"id": own_id}), known)
        messages = said.messages
        own_from = own_start(messages, is_shared, others_ids) if live.saw_turn_begin else len(messages)
        has_ids = any(message.id for message in messages if message.role == "user")
        if is_shared and not (known and has_ids and not live.starts_over):
            # Without stored ids, this user's earlier turns cannot be told from other users'.
            said = said.model_copy(update={"messages": messages[own_from:]})
            own_from = 0
        if not said.messages:
            log.info("A turn of conversation %s was not recorded. %s", own_id, _NOT_THEIRS)
            return transcript_report(said, "unchanged", _NOT_THEIRS)
        if live.starts_over and live.is_current:
            return self._reviser.fresh(known, said, starts_anew=True)
        # Without users, no turn is somebody else's.
        return self._reviser.appending(known, said, own_from if said.user else 0, live.is_current)

    def _hand_over(self, visit: Conversation, user: str) -> None:
        """A visitor has signed in. Their sub-agents' tasks go first, so that a crash cannot miss them."""
        with self._catalog.read() as transaction:
            thread = transaction.conversations.of_thread(thread_key(visit.scope, visit.id))
        for conversation in [*(part for part in thread if part.id.startswith(visit.id + PART)), visit]:
            self._committer.hand_over(conversation.key, user)

    def _store(
        self, transaction: Transaction, known: Conversation | None, revision: Revision, terms: Terms
    ) -> Accepted | Report:
        clean = revision.transcript
        key = key_of(clean)
        if terms.restore_forgotten:
            transaction.tombstones.lift(key, clean.user)
            transaction.erasures.cross_off([key])
        if report := _nothing_to_do(transaction, known, revision, terms):
            return report
        conversation = _pending(known, revision, terms)
        is_same = known is not None and known.has_transcript_of(conversation)
        transaction.conversations.save(conversation, is_new=known is None)
        if not revision.kept:
            if known:
                transaction.transcripts.remove([key])
            transaction.transcripts.add(key, clean)
        elif not is_same:
            appendix = clean.model_copy(update={"messages": clean.messages[revision.kept :]})
            transaction.transcripts.append(key, appendix)
        if fingerprints := revision.redactor.saved():
            transaction.transcripts.put_fingerprints(key, self._reviser.mask_key_id, fingerprints)
        if terms.enqueue:
            terms.enqueue(transaction, conversation)
        return Accepted(conversation, clean, row=conversation)

    def _get(self, said: Transcript) -> Conversation | None:
        with self._catalog.read() as transaction:
            return transaction.conversations.get(key_of(said))


def identified(raw: Transcript) -> Transcript:
    """The id is fixed before redaction, which could make two conversations look the same."""
    return raw.model_copy(update={"id": raw.identity, "scope": raw.scope or DEFAULT_SCOPE})


def key_of(transcript: Transcript) -> str:
    return conversation_key(transcript.scope or DEFAULT_SCOPE, transcript.identity)


def transcript_report(transcript: Transcript, status: Status, reason: str | None = None) -> Report:
    scope = transcript.scope or DEFAULT_SCOPE
    return Report(conversation_id=transcript.identity, scope=scope, status=status, reason=reason)


def _sides(transaction: Transaction, thread_id: str, scope: str) -> dict[str, Conversation]:
    """The thread's own conversation and those of its further users, by id."""
    found = transaction.conversations.of_thread(thread_key(scope, thread_id))
    return {c.id: c for c in found if c.id in (thread_id, c.user and part_id(thread_id, c.user))}


def _own_id(thread_id: str, user: str | None, sides: dict[str, Conversation]) -> str:
    if user is None:
        return thread_id
    part = part_id(thread_id, user)
    is_taken = thread_id in sides and sides[thread_id].user not in (None, user)
    return part if is_taken or part in sides else thread_id


def _has_other_user(said: Transcript, known: Conversation) -> bool:
    return bool(said.user and known.user and said.user != known.user)


def _with_owner(said: Transcript, known: Conversation | None) -> Transcript:
    """A conversation keeps its user, or `forget` would miss their words and others would be shown them."""
    if known is None:
        return said
    if known.recipe == TASK:
        raise InputError(f"The id {known.id} belongs to a recorded task in scope {known.scope}.")
    if _has_other_user(said, known):
        raise OtherUserError(
            f"Conversation {known.id} in scope {known.scope} belongs to another user, so nothing was stored. "
            "Give each user's turns a conversation id of their own, or pass --same-id keep_both."
        )
    return said.model_copy(update={"user": known.user or said.user})


def _nothing_to_do(
    transaction: Transaction, known: Conversation | None, revision: Revision, terms: Terms
) -> Report | None:
    """The report for a transcript that a tombstone keeps out, or that has been extracted just as it is."""
    clean = revision.transcript
    if known is None and not terms.restore_forgotten:
        whose = (key_of(clean), clean.scope or DEFAULT_SCOPE, clean.user)
        text = None if terms.append else revision.content_hash
        why = transaction.tombstones.forbid(*whose, clean.ended_at, content_hash=text)
        return transcript_report(clean, "skipped", _WHY_KEPT_OUT[why]) if why else None
    if not known or known.status not in ("stored", "skipped") or known.content_hash != revision.content_hash:
        return None
    episodes = transaction.episodes.of_conversation(known.key)
    if terms.is_done and not terms.is_done(known, episodes):
        return None
    return transcript_report(clean, "unchanged", known.reason).model_copy(update={"episodes": episodes})


def _pending(known: Conversation | None, revision: Revision, terms: Terms) -> Conversation:
    clean = revision.transcript
    now = utc_now()
    conversation = Conversation(
        id=clean.identity,
        scope=clean.scope or DEFAULT_SCOPE,
        user=clean.user,
        outcome=clean.outcome,
        # A date in the future would outlast retention, and count as the newest case until then.
        occurred_at=min(clean.ended_at or now, now),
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
    is_same = known.content_hash == revision.content_hash
    if is_same:
        # The same content keeps its version, so that a call under way for it is not wasted.
        kept |= known.model_dump(include={"version", "occurred_at", "sealed"})
    else:
        kept["version"] = known.version + 1
    if is_same or not revision.starts_anew:
        kept["deleted_spans"] = known.deleted_spans
    if is_same or not (clean.outcome or revision.starts_anew):
        # An outcome that was supplied afterwards outlives a version that says nothing new about it.
        kept |= known.model_dump(include={"outcome", "outcome_reason"})
    if revision.kept:
        kept["redaction_version"] = known.redaction_version
    return conversation.model_copy(update=kept)


def _version(conversation: Conversation | None) -> object:
    return conversation and (conversation.version, conversation.content_hash, conversation.user)
