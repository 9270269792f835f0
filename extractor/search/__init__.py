"""Finding the episodes that fit a conversation: embedding, indexing and ranking."""

from extractor.search.index import Match, RecallIndex, open_index

__all__ = ["Match", "RecallIndex", "open_index"]
