"""Write a live conversation to the db as it grows: in order, only its tail, and under whoever spoke."""

import logging
import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta

from extractor.agents.history import OVERLAP, History, Place
from extractor.errors import NotFoundError, OtherUserError, StorageError
from extractor.forking import ForkSafeLock
from extractor.manager import EpisodeManager
from extractor.recent import Recent
from extractor.records import Message, Transcript
from extractor.records.base import validated
from extractor.records.conversation import DELEGATED_BY, Conversation, LiveTurn, part_id

MAX_UNWRITTEN = 100
CURRENT_SECONDS = 20
"""A snapshot older than this removes no stored turns, since another process may have recorded later ones."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Address:
    """One user's side of a conversation."""

    conversation_id: str
    scope: str
    user: str | None
    delegated_by: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """The history at one moment, waiting to be written."""

    history: History
    after: timedelta
    saw_turn_begin: bool
    """If False, the last turn may be somebody else's, as when a reviewer resumes a customer's run."""
    starts_over: bool = False
    taken_at: float = field(default_factory=time.monotonic)


class Speakers:
    """Who this process has seen speak in one thread."""

    def __init__(self) -> None:
        self.users: set[str] = set()
        self._authors: Recent[str] = Recent(OVERLAP)

    def author(self, message: Message, claimant: str) -> str:
        """A message belongs to the user in whose run it first appeared."""
        if message.id is None:
            return claimant
        return self._authors.get(message.id) or self._authors.put(message.id, claimant)


class Recorder:
    """Writes one user's side of a conversation, and keeps what the db could not take until it is back.

    A thread's id goes to its first user. Each further user's turns become a part with an id of its own.
    """

    def __init__(self, memory: EpisodeManager, address: Address, speakers: Speakers) -> None:
        self.address = address
        """If the thread turns out to be another user's, `conversation_id` changes to this user's part."""
        self._memory = memory
        self._thread = address.conversation_id
        self._speakers = speakers
        self._unwritten: deque[Snapshot] = deque()
        self._writing = ForkSafeLock()
        self._written: Place | None = None
        self._is_stored = False
        self._shown: set[str] = set()
        if address.user:
            speakers.users.add(address.user)

    def add(self, snapshot: Snapshot) -> None:
        if len(self._unwritten) >= MAX_UNWRITTEN:
            log.error(
                "Memory is too far behind, so a turn of conversation %s was not recorded.", self._thread
            )
        else:
            self._unwritten.append(snapshot)

    def write(self, shown: Collection[str]) -> None:
        """Write what waits, and note that these episodes were shown."""
        with self._writing:
            while self._unwritten:
                snapshot = self._unwritten.popleft()
                try:
                    self._write(snapshot)
                except StorageError:
                    # It is dated back, so that it no longer counts as current when it is tried again.
                    self._unwritten.appendleft(replace(snapshot, taken_at=-CURRENT_SECONDS))
                    raise
            if new := sorted(set(shown) - self._shown):
                address = self.address
                self._memory.components.feedback.record_shown(
                    new, address.scope, address.conversation_id, address.user
                )
                self._shown.update(new)

    def _write(self, snapshot: Snapshot) -> None:
        history = snapshot.history
        start = self._written.length - OVERLAP if self._written and history.passes(self._written) else 0
        messages = history.between(start)
        if self._written is None:
            self._choose_id()
        try:
            self._submit(messages, snapshot)
        except OtherUserError:
            self._choose_id()
            self._submit(messages, snapshot)
        self._written = history.end

    def _choose_id(self) -> None:
        user = self.address.user
        if user is None:
            return
        part = part_id(self._thread, user)
        if self._stored(part):
            chosen = part
            self._is_stored = True
        elif thread := self._stored(self._thread):
            chosen = self._thread if thread.user in (None, user) else part
            self._is_stored = chosen == self._thread
        else:
            chosen = self._thread
        self.address = replace(self.address, conversation_id=chosen)

    def _stored(self, conversation_id: str) -> Conversation | None:
        try:
            return self._memory.conversation(conversation_id, scope=self.address.scope)
        except NotFoundError:
            return None

    def _submit(self, messages: list[Message], snapshot: Snapshot) -> None:
        address = self.address
        is_shared = address.conversation_id != self._thread or len(self._speakers.users) > 1
        own_from = self._own_from(messages, snapshot, is_shared)
        has_ids = any(message.id for message in messages if message.role == "user")
        if is_shared and not (self._is_stored and has_ids):
            # Without stored ids, this user's earlier turns cannot be told from other users'.
            messages = messages[own_from:]
            own_from = 0
        if not messages:
            return
        transcript = validated(
            Transcript,
            messages=messages,
            id=address.conversation_id,
            scope=address.scope,
            user=address.user,
            metadata={DELEGATED_BY: address.delegated_by} if address.delegated_by else {},
        )
        is_current = time.monotonic() - snapshot.taken_at < CURRENT_SECONDS
        if snapshot.starts_over and is_current:
            self._memory.submit(transcript, after=snapshot.after)
        else:
            self._memory.components.background.submit(
                transcript, snapshot.after, append=True, live=LiveTurn(own_from, is_current)
            )
        self._is_stored = True

    def _own_from(self, messages: Sequence[Message], snapshot: Snapshot, is_shared: bool) -> int:
        """Where the messages begin that are known to be this user's."""
        user = self.address.user
        if not snapshot.saw_turn_begin:
            return len(messages)
        turns = [at for at, message in enumerate(messages) if message.role == "user"]
        if not turns:
            # A summary may hold what others said.
            return next((at for at, m in enumerate(messages) if m.role != "system"), len(messages))
        start = turns.pop()
        if user and self._speakers.author(messages[start], user) != user:
            return len(messages)
        while not is_shared and turns and turns[-1] == start - 1:
            start = turns.pop()
        return start
