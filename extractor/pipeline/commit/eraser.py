"""Forget and prune: remove conversations with all that came from them, down to the bytes in a folder.

What is to go is noted in the first transaction, and crossed off as it goes. After a crash, the next process
to open the db finishes it, as does any worker.
"""

import logging
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from extractor.errors import ExtractorError, InputError
from extractor.pipeline.commit.committer import Change, Committer
from extractor.records import DEFAULT_SCOPE
from extractor.records.conversation import Conversation
from extractor.records.knowledge import Lesson
from extractor.records.report import Removed
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.database import PAGE
from extractor.storage.erasures import Due, Selection

PER_TRANSACTION = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ToForget:
    """What a `forget` would erase."""

    conversations: int
    episodes: int
    preferences: int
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
    return Selection(scope or (DEFAULT_SCOPE if conversation_id else None), conversation_id, user)


class Eraser:
    """Implements `forget` and `prune`. A folder's files are rewritten only when something was removed."""

    def __init__(self, catalog: Catalog, committer: Committer) -> None:
        self._catalog = catalog
        self._committer = committer

    def forget(self, chosen: Selection) -> Removed:
        with self._new_request() as request:
            with self._catalog.write(publish=False) as transaction:
                if _forget_loose_ends(transaction, chosen):
                    transaction.erasures.note_vacuum(request)
                transaction.erasures.add(request, chosen)
            return self._finish(request)

    def preview(self, chosen: Selection) -> ToForget:
        """What `forget` would erase now. Nothing is changed."""
        with self._catalog.read() as transaction:
            keys = transaction.erasures.keys(chosen)
            episode_ids = transaction.erasures.episode_ids(chosen)
            lessons = [
                lesson for some in _pages(keys) for lesson in transaction.lessons.of_conversations(some)
            ]
            if chosen.key:
                preferences = transaction.preferences.of_conversations(keys)
            else:
                preferences = transaction.preferences.of_owner(chosen.scope, chosen.user)
            if chosen.scope and not (chosen.key or chosen.user):
                lessons = transaction.lessons.in_scope(chosen.scope, include_past=False)
                citing = {}
            else:
                citing = {
                    lesson.id: lesson
                    for ids in _pages(episode_ids)
                    for lesson in transaction.lessons.citing(ids)
                }
        lost = {
            lesson.id: lesson for lesson in (*lessons, *self._lost_with(list(citing.values()), episode_ids))
        }
        in_use = [lesson for lesson in lost.values() if lesson.is_current]
        in_use.sort(key=lambda lesson: (lesson.state != "verified", lesson.id))
        return ToForget(len(keys), len(episode_ids), len(preferences), in_use)

    def prune(self, transcripts_before: datetime | None, episodes_before: datetime | None) -> Removed:
        """A conversation that waits for extraction keeps its transcript."""
        with self._new_request() as request:
            removed = Removed()
            if episodes_before:
                with self._catalog.write() as transaction:
                    transaction.erasures.add(request, Selection(before=episodes_before))
                    if transaction.dependents.remove_orphans(episodes_before):
                        transaction.erasures.note_vacuum(request)
                removed += self._remove_conversations(request)
            if transcripts_before:
                removed += self._remove_transcripts(request, transcripts_before)
            return removed + self._finish(request)

    def finish_interrupted(self) -> None:
        """Finish what a process that died had begun. A failure is logged, and left for the next try."""
        if not self._open_requests():
            return
        try:
            self._catalog.store.check_owner()
            with self._catalog.database.lock("erase", 0) as lease:
                for request in self._open_requests() if lease else ():
                    self._finish(request)
        except ExtractorError as error:
            log.error("An earlier forget or prune is not finished yet: %s", error)

    def _lost_with(self, lessons: list[Lesson], episode_ids: Sequence[str]) -> list[Lesson]:
        """Those that would not outlive these episodes. Only trying it can tell, so it is tried and undone."""
        if not lessons:
            return []
        with self._catalog.rehearse() as transaction:
            cited = {name for lesson in lessons for name in transaction.lessons.evidence_of(lesson.id)}
            for ids in _pages(sorted(cited.intersection(episode_ids))):
                self._committer.rehearse_removal(transaction, transaction.episodes.by_ids(ids))
            after = [transaction.lessons.find(lesson.id) for lesson in lessons]
        return [lesson for lesson, now in zip(lessons, after, strict=True) if not (now and now.is_current)]

    @contextmanager
    def _new_request(self) -> Iterator[str]:
        self._catalog.store.check_owner()
        earlier = self._open_requests()
        # The lock only tells others that this request is in hand. Erasing side by side does no harm.
        with self._catalog.database.lock("erase", 0) as lease:
            yield uuid.uuid4().hex
            for request in earlier if lease else ():
                self._finish(request)

    def _open_requests(self) -> list[str]:
        with self._catalog.read() as transaction:
            return transaction.erasures.requests()

    def _finish(self, request: str) -> Removed:
        removed = self._remove_conversations(request)
        with self._catalog.read() as transaction:
            if not transaction.erasures.is_open(request):
                return removed
        self._catalog.publish_deletions()
        self._catalog.database.vacuum()
        with self._catalog.write() as transaction:
            transaction.erasures.close(request)
        return removed

    def _remove_conversations(self, request: str) -> Removed:
        removed = Removed()
        while True:
            with self._catalog.write(publish=False) as transaction:
                due = transaction.erasures.next_due(request, PER_TRANSACTION)
                if due is None:
                    return removed
                locked = [transaction.conversations.lock(key) for key in due.keys]
                transaction.erasures.note_vacuum(request)
                listed = transaction.erasures.cross_off(due.keys, request)
                # A customer may have come back since the list was made.
                going = [
                    c
                    for c in locked
                    if c and c.key in listed and (not due.before or c.is_older_than(due.before))
                ]
                removed += self._remove(transaction, going, due)

    def _remove(self, transaction: Transaction, going: list[Conversation], due: Due) -> Removed:
        episodes = []
        for conversation in going:
            own = transaction.episodes.of_conversation(conversation.key)
            episodes += own
            if due.before:
                transaction.tombstones.leave_for_retention(conversation, due.before)
            elif due.reason == "user":
                transaction.tombstones.leave_for_users(
                    conversation, {conversation.user, *(e.user for e in own)}
                )
            else:
                transaction.tombstones.leave_for_conversation(conversation.key)
        keys = [conversation.key for conversation in going]
        self._committer.apply(transaction, Change(removed=episodes))
        transaction.lessons.remove(transaction.lessons.of_conversations(keys))
        transaction.preferences.remove(transaction.preferences.of_conversations(keys))
        transaction.dependents.remove_of_conversations(keys)
        transaction.tasks.remove(keys)
        return Removed(
            transcripts=transaction.transcripts.remove(keys),
            conversations=transaction.conversations.remove(keys),
            episodes=len(episodes),
        )

    def _remove_transcripts(self, request: str, before: datetime) -> Removed:
        count = 0
        while True:
            with self._catalog.write() as transaction:
                old = transaction.transcripts.keys_older_than(before, PER_TRANSACTION)
                if not old:
                    return Removed(transcripts=count)
                locked = filter(None, [transaction.conversations.lock(key) for key in old])
                idle = [c for c in locked if c.is_older_than(before) and not c.has_unread_transcript]
                for conversation in idle:
                    transaction.conversations.save(_pruned(conversation), is_new=False)
                keys = [conversation.key for conversation in idle]
                count += transaction.transcripts.remove(keys) + transaction.tasks.remove(keys)
                transaction.erasures.note_vacuum(request)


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
    count = transaction.dependents.remove_of_owner(chosen.scope, chosen.user)
    count += transaction.preferences.remove(transaction.preferences.of_owner(chosen.scope, chosen.user))
    if chosen.scope and not chosen.user:
        count += transaction.lessons.remove(transaction.lessons.in_scope(chosen.scope, include_past=True))
    return count


def _pages(names: Sequence[str]) -> Iterator[Sequence[str]]:
    return (names[at : at + PAGE] for at in range(0, len(names), PAGE))
