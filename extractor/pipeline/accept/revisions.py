"""Work out what a conversation's transcript becomes. This is the slow part, so no transaction is open."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cachetools import TTLCache

from extractor.forking import ForkSafeLock
from extractor.pipeline.accept.alignment import align
from extractor.pipeline.accept.amendments import amended, own_messages
from extractor.pipeline.accept.cleaning import characters, check_size, content_hash, redacted
from extractor.pipeline.accept.likeness import MessageMatcher, are_alike, hidden_values, shown_parts
from extractor.privacy.redact import Redaction, Redactor
from extractor.records import Message, StoredEpisode, Transcript
from extractor.records.base import digest
from extractor.records.conversation import REDACTION_VERSION, Conversation, LiveTurn
from extractor.storage.catalog import Catalog
from extractor.text import facts

LIVE_SECONDS = 15 * 60
LIVE_BYTES = 64_000_000
_BYTES_PER_MESSAGE = 1000


@dataclass(frozen=True)
class Revision:
    """A redacted transcript as it is to be stored."""

    transcript: Transcript
    content_hash: str
    redactor: Redactor
    """It knows the placeholders given out so far."""
    characters: int
    kept: int = 0
    """How many of the messages are stored already, just as they are here."""
    sealed: list[str] = field(default_factory=list)


class Reviser:
    """Remembers live conversations for a while, so that a turn costs the same however long the thread is."""

    def __init__(self, catalog: Catalog, redaction: Redaction) -> None:
        self._catalog = catalog
        self._redaction = redaction
        self._live: TTLCache[object, Revision] = TTLCache(LIVE_BYTES, LIVE_SECONDS, getsizeof=_weight)
        self._lock = ForkSafeLock()

    def replacing(self, known: Conversation | None, said: Transcript) -> Revision:
        """`said` takes the stored transcript's place. If the two say the same, the hash stays as it is."""
        revision = self._fresh(said)
        if known is None or known.content_hash == revision.content_hash:
            return revision
        stored = self._stored(known)
        if stored and _says_the_same(stored, known.redaction_version, said, revision.transcript):
            return replace(revision, content_hash=known.content_hash)
        return revision

    def appending(self, known: Conversation | None, said: Transcript, live: LiveTurn | None) -> Revision:
        if known is None:
            return self._fresh(said)
        if live and said.user is None:
            live = replace(live, own_from=0)  # Without users, no turn is somebody else's.
        with self._lock:
            # Taken out, since its redactor must not serve two threads at once.
            before = self._live.pop(_stamp(known), None)
        stored = before.transcript if before else self._stored(known)
        if stored is None:
            own = said.messages[live.own_from if live else 0 :]
            return self._after_pruning(known, said.model_copy(update={"messages": own}))
        is_same = MessageMatcher(self._redaction)
        alignment = align(stored.messages, said.messages, is_same)
        if before is None:
            redactor = self._resumed_redactor(stored, alignment.twins)
            before = Revision(stored, known.content_hash, redactor, characters(stored.messages))
        new = own_messages(said.messages, alignment, live.own_from) if live else alignment.new
        standing = stored.messages
        if live and live.is_current:
            standing = amended(standing, said.messages, alignment, is_same, before.redactor.messages)
        is_amended = standing != stored.messages
        if is_amended:
            transcript = stored.model_copy(update={"messages": standing})
            before = Revision(transcript, content_hash(transcript), before.redactor, characters(standing))
        revision = _extended(before, said.model_copy(update={"messages": new}))
        return replace(revision, sealed=known.sealed, kept=0 if is_amended else revision.kept)

    def keep_at_hand(self, conversation: Conversation, revision: Revision) -> None:
        """Call it once `revision` is stored as `conversation`."""
        if _weight(revision) <= LIVE_BYTES:
            with self._lock:
                self._live[_stamp(conversation)] = revision

    def _fresh(self, said: Transcript) -> Revision:
        redactor = Redactor(self._redaction)
        clean = redacted(said, redactor)
        return Revision(clean, content_hash(clean), redactor, characters(clean.messages))

    def _stored(self, known: Conversation) -> Transcript | None:
        with self._catalog.read() as transaction:
            return transaction.transcripts.get(known.key)

    def _resumed_redactor(self, stored: Transcript, twins: Sequence[tuple[Message, Message]]) -> Redactor:
        """Values are never stored, but a history that is sent again shows what each placeholder hid."""
        redactor = Redactor(self._redaction)
        redactor.continue_after(stored.model_dump_json())
        for old, raw in twins:
            for placeholder, value in hidden_values(shown_parts(old), shown_parts(raw)) or ():
                redactor.remember(placeholder, value)
        redactor.learn([raw for _, raw in twins])
        return redactor

    def _after_pruning(self, known: Conversation, said: Transcript) -> Revision:
        """What came from the pruned turns is sealed, unless the client has sent those turns again."""
        revision = self._fresh(said)
        with self._catalog.read() as transaction:
            episodes = transaction.episodes.of_conversation(known.key)
            preferences = transaction.preferences.of_conversations([known.key])
        sealed = [episode.id for episode in episodes if not _is_retold(episode, revision.transcript.messages)]
        return replace(revision, sealed=sealed + [preference.id for preference in preferences])


def _extended(before: Revision, said: Transcript) -> Revision:
    """`said` has only the new messages."""
    stored = before.transcript
    added = redacted(said, before.redactor)
    header: dict[str, object] = {"metadata": stored.metadata | added.metadata}
    if not added.messages:
        header |= {"outcome": added.outcome or stored.outcome, "ended_at": stored.ended_at}
    added = added.model_copy(update=header)
    if added == stored.model_copy(update={"messages": []}):
        return replace(before, kept=len(stored.messages))
    # A name that a new tool result labels may have been typed in an earlier turn.
    earlier = before.redactor.mask_learnt(stored.messages) if _labels_values(said) else stored.messages
    merged = added.model_copy(update={"messages": earlier + added.messages})
    size = before.characters + characters(added.messages)
    check_size(merged, size)
    kept = len(earlier) if earlier == stored.messages else 0
    return Revision(merged, digest(before.content_hash, content_hash(added)), before.redactor, size, kept)


def _labels_values(said: Transcript) -> bool:
    probe = Redactor()
    probe.learn(said.messages, said.metadata)
    return probe.has_learnt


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


def _stamp(conversation: Conversation) -> object:
    """Any process that stores the conversation, prunes it or forgets it changes this."""
    return conversation.key, conversation.version, conversation.content_hash, conversation.submitted_at


def _weight(revision: Revision) -> int:
    return revision.characters + _BYTES_PER_MESSAGE * len(revision.transcript.messages)
