"""Keep the counts that sharing relies on true to the episodes, so that `forget` reaches them."""

from extractor.pipeline.commit.committer import Change
from extractor.sharing.sharer import count_terms
from extractor.storage.catalog import Transaction

_COUNTED_FIELDS = ("user", "content", "takeaway", "avoid", "steps", "user_turns")


def follow_terms(transaction: Transaction, change: Change) -> None:
    rewritten = [
        episode
        for episode in change.changed
        if any(getattr(episode, name) != getattr(change.before[episode.id], name) for name in _COUNTED_FIELDS)
    ]
    outdated = [episode.id for episode in (*change.removed, *rewritten) if episode.user is not None]
    count_terms(transaction, [*change.added, *rewritten], outdated)
