"""Extraction, tasks, edits, ratings, import and forgetting all change episodes here.

A writer says what a conversation's episodes should be. The commit does everything that follows from that:
it works out what other users may see, embeds, locks, writes the catalog, the index and the outbox, revises
lessons, and publishes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from extractor.errors import DamagedError
from extractor.recall.index import Entry, RecallIndex
from extractor.records import StoredEpisode, Transcript
from extractor.records.conversation import Conversation
from extractor.sharing import count_terms, with_shared_copies
from extractor.storage.catalog import Catalog, Transaction
from extractor.storage.episodes import in_order

PRIOR_USES = 2
"""Imagined neutral uses, which keep a single verdict from deciding a score."""


@dataclass(frozen=True)
class Stored:
    """A conversation with all its episodes. The conversation is None while the db has no such one."""

    conversation: Conversation | None
    episodes: list[StoredEpisode]


@dataclass(frozen=True)
class Change:
    """What one transaction does to episodes."""

    added: Sequence[StoredEpisode] = ()
    changed: Sequence[StoredEpisode] = ()
    removed: Sequence[str] = ()
    """Their ids."""
    before: dict[str, StoredEpisode] = field(default_factory=dict)
    """The changed episodes as they were, by id."""


@dataclass(frozen=True)
class Committer:
    """The one way that episodes change."""

    catalog: Catalog
    index: RecallIndex
    revise_lessons: Callable[[Transaction, Sequence[str]], None]
    """It gets the ids of changed and removed episodes, inside their transaction."""

    def commit(
        self,
        key: str,
        decide: Callable[[Stored], Stored | None],
        alongside: Callable[[Transaction], None] | None = None,
        *,
        publish: bool = True,
        expected: Stored | None = None,
        transcript: Transcript | None = None,
    ) -> Stored | None:
        """Store what `decide` makes of the conversation with this key, or nothing if it gives None.

        Embedding is too slow for a transaction, so `decide` runs outside one, and runs again if another
        writer got in between. `alongside` runs first inside it, for other rows that must change with these.
        `expected` is what the caller believes is stored. It spares a read, and is checked like one.
        `transcript` is the one behind the episodes, if the caller has it at hand.
        A conversation that is new to the db is stored with it, unless a tombstone keeps it out.
        """
        while True:
            before = expected or self._read(key)
            expected = None
            after = decide(before)
            if after is None or after.conversation is None:
                return None
            conversation = after.conversation
            # A conversation may get its user late, as when a visitor signs in.
            owner = {"user": conversation.user}
            owned = in_order([one if one.user else one.model_copy(update=owner) for one in after.episodes])
            episodes = with_shared_copies(owned, before.episodes, lambda: transcript or self._transcript(key))
            change = _difference(before.episodes, episodes)
            written = [*change.added, *change.changed]
            reworded = [e for e in written if self.index.needs_embedding(change.before.get(e.id), e)]
            entries = self.index.prepare(reworded)
            with self.catalog.write(publish=publish) as transaction:
                if transaction.conversations.lock(key) != before.conversation:
                    continue
                shown = transaction.uses.unrated_in(key)
                # All at once, or two conversations that showed each other's episodes could deadlock.
                transaction.episodes.by_ids([*shown, *(episode.id for episode in before.episodes)], lock=True)
                if transaction.episodes.of_conversation(key) != before.episodes:
                    continue
                if before.conversation is None and _is_kept_out(transaction, conversation):
                    return None
                if before.conversation is None and transcript:
                    transaction.transcripts.add(key, transcript)
                if alongside:
                    alongside(transaction)
                if conversation != before.conversation:
                    transaction.conversations.save(conversation, is_new=before.conversation is None)
                self.apply(transaction, change, entries)
                if shown:
                    transaction.uses.rate_by_outcome(key, _verdict_of(conversation, episodes))
                    self.recount(transaction, shown)
            return Stored(conversation, episodes)

    def hand_over(self, key: str, user: str) -> None:
        """Make an ownerless conversation, and all that came from it, this user's: a visitor has signed in."""

        def decide(stored: Stored) -> Stored | None:
            if stored.conversation is None or stored.conversation.user:
                return None
            return Stored(stored.conversation.model_copy(update={"user": user}), stored.episodes)

        self.commit(key, decide, lambda transaction: transaction.dependents.hand_over_uses(key, user))

    def recount(self, transaction: Transaction, episode_ids: Sequence[str]) -> None:
        """Bring these episodes' scores in line with their uses."""
        before = transaction.episodes.by_ids(episode_ids, lock=True)
        after = []
        for episode in before:
            usefulness, rating = (_score(transaction, episode, explicit) for explicit in (False, True))
            after.append(episode.model_copy(update={"usefulness": usefulness, "rating": rating}))
        self.apply(transaction, _difference(before, after))

    def apply(self, transaction: Transaction, change: Change, entries: Sequence[Entry] = ()) -> None:
        """The caller holds the locks, and has `entries` for the episodes whose embedded text is new."""
        if change.removed:
            transaction.episodes.remove(change.removed)
            transaction.dependents.remove_of_episodes(change.removed)
        transaction.episodes.change(change.changed)
        transaction.episodes.add(change.added)
        embedded = {entry.episode.id for entry in entries}
        reworded = [episode.id for episode in change.changed if episode.id in embedded]
        self.index.remove(transaction, [*change.removed, *reworded])
        self.index.update(transaction, [episode for episode in change.changed if episode.id not in embedded])
        self.index.add(transaction, entries)
        count_terms(transaction, [*change.added, *change.changed], change.before)
        if touched := [*change.removed, *(episode.id for episode in change.changed)]:
            self.revise_lessons(transaction, touched)

    def _read(self, key: str) -> Stored:
        with self.catalog.read() as transaction:
            return Stored(transaction.conversations.get(key), transaction.episodes.of_conversation(key))

    def _transcript(self, key: str) -> Transcript | None:
        try:
            with self.catalog.read() as transaction:
                return transaction.transcript_or_task_log(key)
        except DamagedError:
            return None  # It is reported to whoever reads it. Without it, other users are only shown less.


def _is_kept_out(transaction: Transaction, new: Conversation) -> bool:
    forbid = transaction.tombstones.forbid
    return bool(forbid(new.key, new.scope, new.user, new.submitted_at, occurred_at=new.occurred_at))


def _verdict_of(conversation: Conversation, episodes: Sequence[StoredEpisode]) -> bool | None:
    """Whether what was shown in a conversation helped, going by how it ended. None if that is mixed."""
    outcomes = {conversation.outcome} if conversation.outcome else {e.outcome for e in episodes} - {"unknown"}
    if outcomes == {"success"}:
        return True
    # A refusal that the rules required says nothing against the examples that came before it.
    is_limit = bool(episodes) and all(episode.purpose == "limit" for episode in episodes)
    return False if outcomes == {"failure"} and not is_limit else None


def _score(transaction: Transaction, episode: StoredEpisode, explicit: bool) -> float:
    good, bad, _ = transaction.uses.tally(episode.id, explicit=explicit)
    return (good - bad) / (good + bad + PRIOR_USES)


def _difference(before: Sequence[StoredEpisode], after: Sequence[StoredEpisode]) -> Change:
    old = {episode.id: episode for episode in before}
    staying = {episode.id for episode in after}
    changed = [episode for episode in after if old.get(episode.id, episode) != episode]
    return Change(
        added=[episode for episode in after if episode.id not in old],
        changed=changed,
        removed=[episode.id for episode in before if episode.id not in staying],
        before={episode.id: old[episode.id] for episode in changed},
    )
