"""Keep the counts that sharing relies on true to the episodes."""

from extractor.pipeline.commit.committer import Change
from extractor.sharing import count_terms
from extractor.storage.catalog import Transaction


def follow_terms(transaction: Transaction, change: Change) -> None:
    count_terms(transaction, [*change.added, *change.changed], change.before)
