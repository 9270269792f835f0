"""From files, exports and message objects to `Transcript` records."""

from extractor.readers.conversation import decode_conversation
from extractor.readers.messages import decode_messages
from extractor.readers.options import ReadOptions, ReadProblem
from extractor.readers.reading import read
from extractor.readers.registry import register_reader

__all__ = ["ReadOptions", "ReadProblem", "decode_conversation", "decode_messages", "read", "register_reader"]
