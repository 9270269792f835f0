"""Forget and prune: remove conversations with all that came from them, down to the bytes in a folder.

What `forget` is to remove is listed in its first transaction, and crossed off as it goes. After a crash, the
next process to open the db finishes it, as does any worker.
"""

import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from extractor.errors import ExtractorError, InputError
from extractor.pipeline.commit.committer import Change, Committer
from extractor.records import DEFAULT_SCOPE
from extractor.records.conversation import Conversation, conversation_key
from extractor.records.knowledge import Lesson
from extractor.records.report import Removed
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.erasures import Selection

PER_TRANSACTION = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ToForget:
    """What a `forget` would erase."""

    conversations: int
    episodes: int
    lessons: list[Lesson]
    """Those in use now that would be removed, or lose their text. The verified ones come first."""


def selection(
    conversation_id: str | None = None, user: str | None = None, scope: str | None = None
) -> Selection:
    """What `forget`'s arguments name. Raises `InputError` if that is nothing, or is ambiguous."""
    if "" in (conversation_id, user, scope) or not (conversation_id or user or scope):
        raise InputError("Say what to forget: a conversation, a user or a scope.")
    if conversation_id and user:
        raise InputError("Forget either a conversation or a user, not both at once.")
    if conversation_id:
        scope = scope or DEFAULT_SCOPE
        return Selection(scope, conversation_id, key=conversation_key(scope, conversation_id))
    return Selection(scope, user=user)


@dataclass(frozen=True)
class Eraser:
    """Implements `forget` and `prune`. A folder's files are rewritten only when something was removed."""

    catalog: Catalog
    committer: Committer
    lessons_lost_without: Callable[[Transaction, Sequence[str]], list[Lesson]]

    def forget(self, chosen: Selection) -> Removed:
        with self._new_request() as request:
            with self.catalog.write(publish=False) as transaction:
                if _forget_loose_ends(transaction, chosen):
                    transaction.erasures.note_vacuum(request)
                transaction.erasures.add(request, chosen)
            return self._finish(request)

    def preview(self, chosen: Selection) -> ToForget:
        """What `forget` would erase now. Nothing is changed."""
        with self.catalog.read() as transaction:
            pages = _pages(keys := transaction.erasures.keys(chosen))
            episode_ids = [episode.id for some in pages for episode in transaction.episodes.owners(some)]
            if chosen.key or chosen.user:
                lessons = [one for some in pages for one in transaction.lessons.of_conversations(some)]
                lessons += self.lessons_lost_without(transaction, episode_ids)
            else:
                lessons = transaction.lessons.in_scope(chosen.scope, include_past=False)
        in_use = {lesson.id: lesson for lesson in lessons if lesson.is_current}.values()
        ordered = sorted(in_use, key=lambda lesson: (lesson.state != "verified", lesson.id))
        return ToForget(len(keys), len(episode_ids), ordered)

    def prune(self, transcripts_before: datetime | None, episodes_before: datetime | None) -> Removed:
        """A conversation that waits for extraction keeps its transcript."""
        with self._new_request() as request:
            removed = self._expire_conversations(request, episodes_before) if episodes_before else Removed()
            if transcripts_before:
                removed += self._expire_transcripts(request, transcripts_before)
            return removed + self._finish(request)

    def finish_interrupted(self) -> None:
        """Finish what a process that died had begun. A failure is logged, and left for the next try."""
        with self.catalog.read() as transaction:
            if not transaction.erasures.requests():
                return
        try:
            self.prune(None, None)  # It removes nothing itself, and like any request finishes the others.
        except ExtractorError as error:
            log.error("An earlier forget or prune is not finished yet: %s", error)

    @contextmanager
    def _new_request(self) -> Iterator[str]:
        """Gives its id, and afterwards finishes the earlier requests that nobody has in hand."""
        self.catalog.store.check_owner()
        with self.catalog.read() as transaction:
            earlier = transaction.erasures.requests()
        # The lock only tells others that a request is in hand. Erasing side by side does no harm.
        with self.catalog.database.lock("erase", 0) as lease:
            yield uuid.uuid4().hex
            for request in earlier if lease else ():
                self._finish(request)

    def _finish(self, request: str) -> Removed:
        removed = Removed()
        with self.catalog.read() as transaction:
            keys = transaction.erasures.listed(request)
            if not keys and request not in transaction.erasures.requests():
                return removed
        for some in _pages(keys):
            with self._step(request, some) as (transaction, locked):
                # One that was restored since the list was read is no longer on it.
                listed = transaction.erasures.cross_off(some, request)
                going = [conversation for conversation in locked if conversation.key in listed]
                transaction.tombstones.leave_for_forgotten(going, transaction.episodes.owners(listed))
                removed += self._remove(transaction, going)
        self.catalog.publish_deletions()
        self.catalog.database.vacuum()
        with self.catalog.write() as transaction:
            transaction.erasures.close(request)
        return removed

    def _expire_conversations(self, request: str, before: datetime) -> Removed:
        removed = Removed()
        with self.catalog.write() as transaction:
            if transaction.dependents.remove_orphaned_uses(before):
                transaction.erasures.note_vacuum(request)
            keys = transaction.conversations.keys_older_than(before)
        for some in _pages(keys):
            with self._step(request, some) as (transaction, locked):
                # A customer may have come back since the keys were read.
                old = [conversation for conversation in locked if conversation.occurred_at < before]
                transaction.tombstones.leave_for_pruned(old, before)
                removed += self._remove(transaction, old)
        return removed

    def _expire_transcripts(self, request: str, before: datetime) -> Removed:
        count = 0
        with self.catalog.read() as transaction:
            keys = transaction.transcripts.keys_older_than(before)
        for some in _pages(keys):
            with self._step(request, some) as (transaction, locked):
                old = [one for one in locked if one.occurred_at < before and not one.has_unread_transcript]
                for conversation in old:
                    transaction.conversations.save(_pruned(conversation), is_new=False)
                going = [conversation.key for conversation in old]
                count += transaction.transcripts.remove(going) + transaction.tasks.remove(going)
        return Removed(transcripts=count)

    @contextmanager
    def _step(self, request: str, keys: Sequence[str]) -> Iterator[tuple[Transaction, list[Conversation]]]:
        """One short transaction, with those of the conversations that still exist, locked."""
        with self.catalog.write(publish=False) as transaction:
            locked = [conversation for key in keys if (conversation := transaction.conversations.lock(key))]
            transaction.erasures.note_vacuum(request)
            yield transaction, locked

    def _remove(self, transaction: Transaction, going: list[Conversation]) -> Removed:
        keys = [conversation.key for conversation in going]
        episode_ids = [episode.id for episode in transaction.episodes.owners(keys)]
        self.committer.apply(transaction, Change(removed=episode_ids))
        transaction.lessons.remove(transaction.lessons.of_conversations(keys))
        transaction.preferences.remove(transaction.preferences.of_conversations(keys))
        transaction.dependents.remove_of_conversations(keys)
        transaction.tasks.remove(keys)
        return Removed(
            transcripts=transaction.transcripts.remove(keys),
            conversations=transaction.conversations.remove(keys),
            episodes=len(episode_ids),
        )


def _pruned(conversation: Conversation) -> Conversation:
    # A new version, so that an append that has read the transcript starts again.
    values: dict[str, object] = {"version": conversation.version + 1, "is_rewrite": False}
    if conversation.status == "pending":
        values |= {"status": "stored", "reason": None}  # Without its transcript, it cannot be rewritten.
    return conversation.model_copy(update=values)


def _forget_loose_ends(transaction: Transaction, chosen: Selection) -> int:
    """Leave the tombstone, and remove what no stored conversation leads to. Returns how much that was."""
    if chosen.key:
        transaction.conversations.lock(chosen.key)
        transaction.tombstones.leave_for_conversation(chosen.key)
        return transaction.dependents.remove_of_conversations([chosen.key])
    transaction.tombstones.leave_for_owner(chosen.scope, chosen.user)
    count = transaction.preferences.remove(transaction.preferences.of_owner(chosen.scope, chosen.user))
    count += transaction.dependents.remove_uses_of(chosen.user, chosen.scope)
    if chosen.user:
        return count
    return count + transaction.lessons.remove(transaction.lessons.in_scope(chosen.scope, include_past=True))


def _pages(keys: Sequence[str]) -> list[Sequence[str]]:
    return [keys[at : at + PER_TRANSACTION] for at in range(0, len(keys), PER_TRANSACTION)]
