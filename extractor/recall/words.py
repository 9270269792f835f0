"""Text as the index sees it: hashed terms, short excerpts to embed, and what a harness wrote."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import median
from typing import NamedTuple

from py_rust_stemmers import SnowballStemmer  # type: ignore[import-untyped]

from extractor.text.words import STOP_WORDS, keywords, plain_words, without_personal

MAX_WORD = 64
CHARACTERS_PER_WORD = 10
SAME_ADVICE = 0.5
"""Two takeaways that share more than this of their words say the same."""

# Boilerplate is a run of this many words that nearly all of a few conversations at least have. Values that
# vary, such as a sender's name, may interrupt it.
BOILERPLATE_WORDS = 8
NEARLY_ALL = 0.8
FEWEST_CONVERSATIONS = 3
VARYING_WORDS = 3
REQUEST_WORDS = 4
"""If less is usually left, the shared text is the request itself, in a scope with one kind of request."""

_NUMBER = re.compile(r"\W?[A-Za-z]{0,3}-?\d{4}[\d-]*\W?", re.ASCII)
_WORD = re.compile(r"\w+(?:[-.]\w+)*")
_PART = re.compile(r"[^\W_]+")
# ERR-4012, cancel_order and KeyError are codes; 3pm, 21st and 2-bedroom are not.
_CODE = re.compile(r"[^\W\d]\D*\d|[\w.-]*[^\W_]_[^\W_]|[A-Za-z]*[a-z]{2}[A-Z][a-z]|0x|\d+[^\W\d]+\d")

_stemmer = SnowballStemmer("english")


class Term(NamedTuple):
    """A word of a text, stemmed."""

    key: int
    """A signed 32-bit hash: all that the index stores of a word."""
    word: str
    is_code: bool


def terms(text: str) -> list[Term]:
    """The distinct terms that carry meaning, in order."""
    words = (word for word in _WORD.findall(plain_words(text)) if len(word) <= MAX_WORD)
    return list({term.key: term for word in words for term in _terms_of(word)}.values())


def advice_words(takeaway: str) -> bytes:
    """A hash of four bytes for each of its words."""
    words = keywords(plain_words(takeaway)) or takeaway.split()
    return b"".join(sorted(zlib.crc32(word.encode()).to_bytes(4) for word in words))


def is_same_advice(first: bytes, second: bytes) -> bool:
    words, others = set(memoryview(first).cast("I")), memoryview(second).cast("I")
    return len(words.intersection(others)) > SAME_ADVICE * max(len(words), len(others))


def excerpt(text: str, limit: int) -> str:
    """The first `limit` words to embed. Long numbers cost a model many tokens and mean nothing to it."""
    words = without_personal(text).split()
    kept = [word for word in words[: 2 * limit] if not _NUMBER.fullmatch(word)] or words
    return " ".join(kept[:limit])[: limit * CHARACTERS_PER_WORD]


@dataclass(frozen=True)
class Boilerplate:
    """Text that nearly all of a scope's conversations open with, such as a harness's header."""

    triples: frozenset[tuple[str, ...]] = frozenset()

    @classmethod
    def of(cls, openings: Sequence[str]) -> "Boilerplate":
        """From the first user turn of each of some conversations."""
        counts = Counter(triple for text in openings for triple in set(_triples(_PART.findall(text))))
        least = max(NEARLY_ALL * len(openings), FEWEST_CONVERSATIONS)
        found = cls(frozenset(triple for triple, count in counts.items() if count >= least))
        rests = [found.strip(text) for text in openings]
        if rests == list(openings):
            return cls()
        # A stored turn that was cut short went on after its header.
        left = [REQUEST_WORDS if rest.endswith("…") else len(_PART.findall(rest)) for rest in rests]
        return found if median(left) >= REQUEST_WORDS else cls()

    def strip(self, text: str) -> str:
        """The text without it."""
        if not self.triples:
            return text
        words = list(_PART.finditer(text))
        runs: list[list[int]] = []
        for at, triple in enumerate(_triples([word[0] for word in words])):
            if triple in self.triples:
                if not runs or at - runs[-1][1] > VARYING_WORDS:
                    runs.append([at, at])
                runs[-1][1] = at + len(triple)
        for first, end in reversed(runs):
            if end - first >= BOILERPLATE_WORDS:
                rest = text[words[end].start() :] if end < len(words) else "…" * text.endswith("…")
                text = f"{text[: words[first].start()] if first else ''} {rest}"
        return text.strip() if runs else text


def _triples(words: Sequence[str]) -> list[tuple[str, ...]]:
    # Ids and times differ from turn to turn, and stand in the same places.
    shapes = [word.lower() if word.isalpha() else "#" for word in words]
    return list(zip(shapes, shapes[1:], shapes[2:], strict=False))


@lru_cache(maxsize=50_000)
def _terms_of(word: str) -> tuple[Term, ...]:
    parts = _PART.findall(word.casefold())
    found = [Term(_key(_stemmer.stem_word(part)), part, False) for part in parts if _carries_meaning(part)]
    if len(word) < 4 or not _CODE.match(word):
        return tuple(found)
    if len(parts) == 1:
        return tuple(Term(term.key, word, True) for term in found)
    return (Term(_key(_stemmer.stem_word("".join(parts))), word, True), *found)


def _carries_meaning(part: str) -> bool:
    return part not in STOP_WORDS and len(part) >= (3 if part.isdigit() else 2 if part.isascii() else 1)


def _key(stem: str) -> int:
    return zlib.crc32(stem.encode()) - 2**31
