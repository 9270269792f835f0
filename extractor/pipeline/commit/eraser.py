"""Forget and prune: remove conversations with all that came from them, down to the bytes in a folder.

What is to go is noted in the first transaction, and crossed off as it goes. After a crash, the next process
to open the db finishes it, as does any worker.
"""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from extractor.errors import ExtractorError, InputError
from extractor.pipeline.commit.committer import Change, Committer
from extractor.records import DEFAULT_SCOPE
from extractor.records.conversation import PART, Conversation, conversation_key
from extractor.records.report import Removed
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.erasures import Selection

PER_TRANSACTION = 100

log = logging.getLogger(__name__)


def selection(conversation_id: str | None, user: str | None, scope: str | None) -> Selection:
    if "" in (conversation_id, user, scope) or not (conversation_id or user or scope):
        raise InputError("Say what to forget: a conversation, a user or a scope.")
    if conversation_id and user:
        raise InputError("Forget either a conversation or a user, not both at once.")
    if conversation_id:
        scope = scope or DEFAULT_SCOPE
        return Selection(conversation_key(scope, conversation_id), scope=scope, parts=conversation_id + PART)
    return Selection(user=user, scope=scope)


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

    def prune(self, transcripts_before: datetime | None, episodes_before: datetime | None) -> Removed:
        """A conversation that waits for extraction keeps its transcript."""
        with self._new_request() as request:
            removed = Removed()
            if episodes_before:
                with self._catalog.write() as transaction:
                    transaction.erasures.add(request, Selection(before=episodes_before))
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
                keys = transaction.erasures.next_keys(request, PER_TRANSACTION)
                if not keys:
                    return removed
                for key in keys:
                    transaction.conversations.lock(key)
                transaction.erasures.note_vacuum(request)
                removed += self._remove(transaction, transaction.erasures.cross_off(keys, request))

    def _remove(self, transaction: Transaction, keys: list[str]) -> Removed:
        episodes = [episode for key in keys for episode in transaction.episodes.of_conversation(key)]
        self._committer.apply(transaction, Change(removed=episodes))
        for key in keys:
            transaction.tombstones.leave_for_conversation(key)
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
                idle = [conversation for conversation in locked if not conversation.has_unread_transcript]
                for conversation in idle:
                    transaction.conversations.save(_pruned(conversation), is_new=False)
                keys = [conversation.key for conversation in idle]
                count += transaction.transcripts.remove(keys) + transaction.tasks.remove(keys)
                transaction.erasures.note_vacuum(request)


def _pruned(conversation: Conversation) -> Conversation:
    # A new version, so that an append that has read the transcript starts again.
    values: dict[str, object] = {"version": conversation.version + 1}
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
