"""Work out what a conversation's transcript becomes. This is the slow part, so no transaction is open."""

import functools
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import orjson
from cachetools import TTLCache

from extractor.errors import DamagedError, InputError, TooLargeError
from extractor.forking import ForkSafeLock
from extractor.pipeline.accept.likeness import (
    MessageMatcher,
    are_alike,
    hidden_values,
    is_version_of,
    shown_parts,
)
from extractor.pipeline.accept.reconcile import Alignment, align
from extractor.privacy.redact import Redaction, Redactor
from extractor.readers.options import MAX_MESSAGES
from extractor.records import Message, StoredEpisode, Transcript
from extractor.records.base import digest
from extractor.records.conversation import REDACTION_VERSION, Conversation, conversation_key
from extractor.storage.catalog import Catalog
from extractor.text import facts
from extractor.text.injected import without_injected

MAX_CHARACTERS = 20_000_000
LIVE_SECONDS = 15 * 60
LIVE_BYTES = 64_000_000
_BYTES_PER_MESSAGE = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Revision:
    """A redacted transcript as it is to be stored."""

    transcript: Transcript
    content_hash: str
    redactor: Redactor
    """It knows the placeholders given out so far."""
    characters: int
    known: Conversation | None = None
    """The conversation that it revises, as that was read."""
    kept: int = 0
    """How many of the messages are stored already, just as they are here."""
    sealed: list[str] = field(default_factory=list)
    starts_anew: bool = False
    """Nothing of the stored messages goes on in it: they were pruned, or are another conversation's."""


class Reviser:
    """Remembers live conversations for a while, so that a turn costs the same however long the thread is."""

    def __init__(self, catalog: Catalog, redaction: Redaction) -> None:
        self._catalog = catalog
        self._redaction = redaction
        self._live: TTLCache[object, Revision] = TTLCache(LIVE_BYTES, LIVE_SECONDS, getsizeof=_weight)
        self._lock = ForkSafeLock()
        self._has_warned_of_key = False

    @functools.cached_property
    def mask_key_id(self) -> str:
        return hashlib.blake2s(digest_size=4, key=self._catalog.database.mask_key).hexdigest()

    def fresh(self, known: Conversation | None, said: Transcript, *, starts_anew: bool = False) -> Revision:
        """`said` alone, whatever is stored."""
        redactor = self._redactor(conversation_key(said.scope or "", said.identity), None)
        return replace(_whole(redacted(said, redactor), redactor), known=known, starts_anew=starts_anew)

    def replacing(self, known: Conversation | None, said: Transcript) -> Revision:
        """`said` takes the stored transcript's place. If the two say the same, the hash stays as it is."""
        revision = self.fresh(known, said)
        if known is None or known.content_hash == revision.content_hash:
            return revision
        try:
            with self._catalog.read() as transaction:
                stored = transaction.transcripts.get(known.key)
                episodes = [] if stored else transaction.episodes.of_conversation(known.key)
        except DamagedError:
            return revision  # Nothing of it can be read, so nothing is lost.
        if stored and _says_the_same(stored, known.redaction_version, said, revision.transcript):
            return replace(revision, content_hash=known.content_hash)
        turns = [Message(role="user", content=turn) for episode in episodes for turn in episode.user_turns]
        is_version = is_version_of(stored.messages if stored else turns, revision.transcript.messages)
        return replace(revision, starts_anew=not is_version)

    def appending(
        self, known: Conversation | None, said: Transcript, own_from: int | None, is_current: bool
    ) -> Revision:
        """`own_from` is given for an agent's live history: the turns before it may be another user's.

        If that history `is_current`, it outranks the stored one, so an edit or a regeneration is followed.
        """
        if known is None:
            return self.fresh(None, said)
        with self._lock:
            # Taken out, since its redactor must not serve two threads at once.
            at_hand = self._live.pop(_stamp(known), None)
        before = at_hand or self._resumed(known)
        if before is None:
            return self._after_pruning(known, said.model_copy(update={"messages": said.messages[own_from:]}))
        redactor, stored = before.redactor, before.transcript
        is_same = MessageMatcher(self._redaction, redactor.stands_for)
        alignment = align(stored.messages, said.messages, is_same, is_live=own_from is not None)
        if not at_hand:
            _learn_from_twins(redactor, alignment)
        if is_current:
            standing = alignment.still_standing(is_same, lambda raw: redactor.messages([raw])[0])
            if standing != stored.messages:
                before = _whole(stored.model_copy(update={"messages": standing}), redactor)
        new = said.model_copy(update={"messages": alignment.new_messages(own_from or 0)})
        revision = _extended(before, new)
        is_appended = revision.transcript.messages[: len(stored.messages)] == stored.messages
        kept = len(stored.messages) if is_appended else 0
        return replace(revision, known=known, sealed=known.sealed, kept=kept)

    def keep_at_hand(self, conversation: Conversation, revision: Revision) -> None:
        """Call it once `revision` is stored as `conversation`."""
        if _weight(revision) <= LIVE_BYTES:
            with self._lock:
                self._live[_stamp(conversation)] = replace(revision, starts_anew=False)

    def _resumed(self, known: Conversation) -> Revision | None:
        """The stored transcript, with a redactor that goes on where the last one stopped."""
        with self._catalog.read() as transaction:
            transaction.begin_snapshot()
            stored = transaction.transcripts.get(known.key)
            fingerprints = transaction.transcripts.fingerprints(known.key)
        if stored is None:
            return None
        saved = fingerprints.get(self.mask_key_id)
        if fingerprints and not saved and not self._has_warned_of_key:
            self._has_warned_of_key = True
            log.warning(
                "Conversation %s was redacted under another key, so a value that was masked there is missed "
                "here unless its history is sent again. Give every process the same EPISODES_MASK_KEY.",
                known.id,
            )
        redactor = self._redactor(known.key, saved)
        redactor.continue_after(stored.model_dump_json())
        return Revision(stored, known.content_hash, redactor, _size(stored.messages))

    def _redactor(self, key: str, saved: dict[str, Any] | None) -> Redactor:
        # Salted with the conversation, so that two of them cannot be linked by a value.
        @functools.lru_cache(maxsize=4096)
        def fingerprint(value: str) -> str:
            secret = self._catalog.database.mask_key
            return hashlib.blake2s(f"{key}{value}".encode(), digest_size=6, key=secret).hexdigest()

        return Redactor(self._redaction, fingerprint, saved)

    def _after_pruning(self, known: Conversation, said: Transcript) -> Revision:
        """What came from the pruned turns is sealed, unless the client has sent those turns again."""
        revision = self.fresh(known, said)
        with self._catalog.read() as transaction:
            episodes = transaction.episodes.of_conversation(known.key)
            preferences = transaction.preferences.of_conversations([known.key])
        sealed = [episode.id for episode in episodes if not _is_retold(episode, revision.transcript.messages)]
        starts_anew = len(sealed) == len(episodes)
        return replace(revision, sealed=sealed + [each.id for each in preferences], starts_anew=starts_anew)


def as_said(raw: Transcript) -> Transcript:
    """Without what memory itself had put into the prompt. Raises `InputError` if it is empty or too large."""
    if not raw.messages:
        raise InputError(f"Conversation {raw.id} has no messages.")
    _check_size(raw, _size(raw.messages))
    return raw.model_copy(update={"messages": [kept for m in raw.messages if (kept := without_injected(m))]})


def redacted(said: Transcript, redactor: Redactor) -> Transcript:
    redactor.learn(said.messages, said.metadata)
    messages = redactor.messages(said.messages)
    return said.model_copy(update={"messages": messages, "metadata": redactor.value(said.metadata)})


def content_hash(clean: Transcript) -> str:
    return digest(clean.spoken(), clean.user, clean.ended_at, clean.outcome, clean.metadata)


def _whole(clean: Transcript, redactor: Redactor) -> Revision:
    return Revision(clean, content_hash(clean), redactor, _size(clean.messages))


def _learn_from_twins(redactor: Redactor, alignment: Alignment) -> None:
    """A history that is sent again shows what each placeholder hid, also where no fingerprint was kept."""
    for old, raw in alignment.pairs():
        values = hidden_values(shown_parts(old), shown_parts(raw), redactor.stands_for)
        for placeholder, value in values or ():
            if redactor.stands_for(placeholder, value) is None:
                redactor.remember(placeholder, value)
    redactor.learn([raw for _, raw in alignment.pairs()])


def _extended(before: Revision, said: Transcript) -> Revision:
    """`said` has only the new messages."""
    stored = before.transcript
    known = before.redactor.saved().get("spellings")
    added = redacted(said, before.redactor)
    header: dict[str, object] = {"metadata": stored.metadata | added.metadata}
    if not added.messages:
        header |= {"outcome": added.outcome or stored.outcome, "ended_at": stored.ended_at}
    added = added.model_copy(update=header)
    if added == stored.model_copy(update={"messages": []}):
        return before
    # A password, or a name that a new tool result labels, may have been typed in an earlier turn.
    has_learnt = before.redactor.saved().get("spellings", {}) != (known or {})
    earlier = before.redactor.mask_learnt(stored.messages) if has_learnt else stored.messages
    merged = added.model_copy(update={"messages": earlier + added.messages})
    size = before.characters + _size(added.messages)
    _check_size(merged, size)
    return Revision(merged, digest(before.content_hash, content_hash(added)), before.redactor, size)


def _says_the_same(stored: Transcript, redaction_version: int, said: Transcript, clean: Transcript) -> bool:
    if redaction_version == REDACTION_VERSION:
        return content_hash(stored) == content_hash(clean)
    # An earlier release masked other values, and missed some ways to name the user.
    has_same_header = (stored.ended_at, stored.outcome) == (said.ended_at, said.outcome)
    old, raw, new = ([*t.spoken(), t.metadata] for t in (stored, said, clean))
    return (
        has_same_header
        and len(old) == len(raw)
        and all(are_alike(a, b) or are_alike(a, c) for a, b, c in zip(old, raw, new, strict=True))
    )


def _is_retold(episode: StoredEpisode, messages: Sequence[Message]) -> bool:
    """Whether the messages have all the user's turns that the episode kept, and its last reply."""
    said = [turn for at in range(1, len(messages) + 1) for turn in facts.user_turns(messages, at, at)]
    replies = [step.text for at in range(1, len(messages) + 1) for step in facts.steps(messages, at, at)]
    last_reply = [step.text for step in episode.steps if step.kind == "reply"][-1:]
    return (
        bool(episode.user_turns)
        and all(any(are_alike(turn, other) for other in said) for turn in episode.user_turns)
        and all(any(are_alike(reply, other) for other in replies) for reply in last_reply)
    )


def _size(messages: Sequence[Message]) -> int:
    arguments = sum(len(orjson.dumps(call.arguments)) for m in messages for call in m.tool_calls)
    return arguments + sum(len(m.content) + len(m.reasoning or "") for m in messages)


def _check_size(transcript: Transcript, in_messages: int) -> None:
    size = in_messages + len(orjson.dumps(transcript.metadata))
    if size > MAX_CHARACTERS or len(transcript.messages) > MAX_MESSAGES:
        raise TooLargeError(
            f"Conversation {transcript.id} has {size:,} characters in {len(transcript.messages):,} messages; "
            f"the limit is {MAX_CHARACTERS:,} in {MAX_MESSAGES:,}. Split it."
        )


def _stamp(conversation: Conversation) -> object:
    """Any process that stores the conversation, prunes it or forgets it changes this."""
    return conversation.key, conversation.version, conversation.content_hash, conversation.submitted_at


def _weight(revision: Revision) -> int:
    return revision.characters + _BYTES_PER_MESSAGE * len(revision.transcript.messages)
