"""Finding the episodes that fit a conversation: embedding, indexing and ranking."""

from extractor.search.index import RecallIndex
from extractor.search.matches import Match

__all__ = ["Match", "RecallIndex"]
