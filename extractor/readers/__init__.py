"""From files, exports and message objects to `Transcript` records."""

from extractor.readers.options import ReadOptions, ReadProblem
from extractor.readers.reading import read
from extractor.readers.registry import register_reader

__all__ = ["ReadOptions", "ReadProblem", "read", "register_reader"]
