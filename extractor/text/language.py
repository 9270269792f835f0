"""Tell whether a conversation is in English, the only language that the wording rules read."""

import re
from collections.abc import Sequence

from extractor.records import Message

# These are frequent in English, and are not words in other languages that use the Latin alphabet.
_COMMON_WORDS = re.compile(
    "the|and|you|your|my|it|its|that|this|have|has|had|are|be|been|not|for|with|what|how|why|when|where|which"
    "|can|cannot|could|would|should|does|did|please|thanks|thank|sorry|from|there|they|she|we|our|just|of"
    "|need|done|here|but|if|at|or|about"
)
_LEAST_SHARE = 0.1
# A text with fewer words, such as "Refund order 12.", gives too little to go by and counts as English.
_FEWEST_WORDS = 8


def is_english(messages: Sequence[Message]) -> bool:
    said = " ".join(m.content[:500] for m in messages[-40:] if m.role in ("user", "assistant"))
    words = re.findall(r"[^\W\d_]+", said.lower())
    letters = "".join(words)
    if sum(not letter.isascii() for letter in letters) > len(letters) / 4:
        return False
    common = sum(bool(_COMMON_WORDS.fullmatch(word)) for word in words)
    return len(words) < _FEWEST_WORDS or common >= _LEAST_SHARE * len(words)
