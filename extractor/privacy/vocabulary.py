"""The word lists. Sharing uses only the grammar; it never judges a word by how common it is.

Redaction tells a sentence from a password by the everyday words, and a word from a name. A frequency list
would not do, because the commonest words of any language include first names, cities and illnesses.
"""

import functools
import re
from importlib.resources import files

from py_rust_stemmers import SnowballStemmer  # type: ignore[import-untyped]

# The stemmer also strips a last vowel, which would make "Dawne" and "Carrie" everyday words.
_ENDING = re.compile(r"(?:s|ed|ing|ly|er|ion|ment|ful|ble|ity|al|ive|[ae]nc[ey]|[ae]nt|i[sz]e|ate|or|ic)$")
_PREFIX = re.compile(r"(?:un|non|re|pre|mis|over|under|sub|auto|multi)(?=[a-z]{4})")

_stemmer = SnowballStemmer("english")


@functools.lru_cache(maxsize=20_000)
def is_everyday(word: str) -> bool:
    """Whether a word, given in lower case, is a listed English one or a regular form of one."""
    if word in _words("english") or (_ENDING.search(word) and stem(word) in _english_stems()):
        return True
    prefix = _PREFIX.match(word)
    return prefix is not None and len(word) < 30 and is_everyday(word[prefix.end() :])


def is_also_a_name(word: str) -> bool:
    """Whether a word, given in lower case, is like "mark" and "rose"."""
    return word in _words("also_names")


def stem(word: str) -> str:
    return str(_stemmer.stem_word(word)) if word.isascii() and word.isalpha() else word


@functools.cache
def grammar_words() -> dict[str, list[str]]:
    """By language, the words that tell nothing of whoever says them."""
    return {language: words for language, *words in _lines("grammar")}


def _lines(name: str) -> list[list[str]]:
    text = (files(__package__) / "words" / f"{name}.txt").read_text(encoding="utf-8")
    return [line.split() for line in text.lower().splitlines() if not line.startswith("#")]


@functools.cache
def _words(name: str) -> frozenset[str]:
    return frozenset(word for line in _lines(name) for word in line)


@functools.cache
def _english_stems() -> frozenset[str]:
    return frozenset(stem(word) for word in _words("english") if len(word) > 2)
