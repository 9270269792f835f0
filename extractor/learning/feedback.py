"""Learn from use: note which episodes were shown where, and take ratings."""

from collections.abc import Sequence

from extractor.pipeline.commit.committer import Committer
from extractor.records import StoredEpisode
from extractor.records.conversation import conversation_key
from extractor.storage.catalog import Catalog


class Feedback:
    """Records where episodes were shown, and their ratings.

    When a conversation is committed, its own outcome also rates the episodes that were shown in it.
    """

    def __init__(self, catalog: Catalog, committer: Committer) -> None:
        self._catalog = catalog
        self._committer = committer

    def record_shown(
        self, episode_ids: Sequence[str], scope: str, conversation_id: str, user: str | None
    ) -> None:
        if not episode_ids:
            return
        with self._catalog.write() as transaction:
            if not transaction.tombstones.forbid(conversation_key(scope, conversation_id), scope, user, None):
                transaction.uses.add_shown(episode_ids, scope, conversation_id, user)

    def rate(self, episode_id: str, helpful: bool, conversation_id: str | None) -> StoredEpisode:
        """A rating that names a conversation replaces any earlier one from there, so a repeat is harmless."""
        with self._catalog.write() as transaction:
            transaction.uses.rate(transaction.episodes.get(episode_id, lock=True), helpful, conversation_id)
            self._committer.recount(transaction, [episode_id])
            return transaction.episodes.get(episode_id)
