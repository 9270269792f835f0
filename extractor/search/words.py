"""Text as the index sees it: hashed terms, and short excerpts to embed."""

import re
import unicodedata
import zlib
from functools import lru_cache
from typing import NamedTuple

from py_rust_stemmers import SnowballStemmer  # type: ignore[import-untyped]

MAX_CHARACTERS = 4000
MAX_WORD = 64
CHARACTERS_PER_WORD = 10

_FILLER = """
a about after all also am an and any are as at be been but by can could did do does for from get got had has
have he hello her here hey hi him his how i if in is it its just like ll me my need no not now of oh ok okay
on or our please re she should so some sure thank thanks that the their them then there they this to too up
us ve very want was we well were what when where which who will with would yeah yes you your
"""
FILLER = frozenset(_FILLER.split())

# Redacted values say nothing about the case, and a live chat holds the address that an episode lacks.
_PERSONAL = re.compile(r"\[[A-Z][A-Z_]*_\d+\]|(?<![\w.+-])[\w.+-]+@[\w-]+\.[\w.-]+")
_NUMBER = re.compile(r"\W?[A-Za-z]{0,3}-?\d{4}[\d-]*\W?", re.ASCII)
_WORD = re.compile(r"\w+(?:[-.]\w+)*")
_PART = re.compile(r"[^\W_]+")
# Thai, Japanese and Chinese put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+")
# ERR-4012, cancel_order and KeyError are codes; 3pm, 21st and 2-bedroom are not.
_CODE = re.compile(r"[^\W\d]\D*\d|[\w.-]*[^\W_]_[^\W_]|[A-Za-z]*[a-z]{2}[A-Z][a-z]|0x|\d+[^\W\d]+\d")

_stemmer = SnowballStemmer("english")


class Term(NamedTuple):
    key: int
    """A signed 32-bit hash: all that the index stores of a word."""
    word: str
    is_code: bool


def terms(text: str) -> list[Term]:
    """The distinct terms that carry meaning, in order."""
    text = unicodedata.normalize("NFKC", _plain(text))
    if not text.isascii():
        text = _UNSPACED.sub(_pairs, text)
    words = (word for word in _WORD.findall(text) if len(word) <= MAX_WORD)
    return list({term.key: term for word in words for term in _terms_of(word)}.values())


def excerpt(text: str, limit: int) -> str:
    """The first `limit` words to embed. Long numbers cost a model many tokens and mean nothing to it."""
    words = _plain(text).split()
    kept = [word for word in words[: 2 * limit] if not _NUMBER.fullmatch(word)] or words
    return " ".join(kept[:limit])[: limit * CHARACTERS_PER_WORD]


def _plain(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        # A pasted log or stack trace has its point at one of its ends.
        text = f"{text[: MAX_CHARACTERS // 2]} {text[-MAX_CHARACTERS // 2 :]}"
    return _PERSONAL.sub(" ", text) if "[" in text or "@" in text else text


def _pairs(run: re.Match[str]) -> str:
    letters = run[0]
    return f" {' '.join(letters[at : at + 2] for at in range(max(len(letters) - 1, 1)))} "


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
    return part not in FILLER and len(part) >= (3 if part.isdigit() else 2 if part.isascii() else 1)


def _key(stem: str) -> int:
    return zlib.crc32(stem.encode()) - 2**31
