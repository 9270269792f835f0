"""Finding the episodes that fit a conversation: embedding, indexing and ranking."""

from extractor.search.index import RecallIndex, open_index
from extractor.search.ranking import Match

__all__ = ["Match", "RecallIndex", "open_index"]
