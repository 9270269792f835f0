"""Everyday words, by which redaction tells a sentence from a password, and a word from a name.

The lists are the project's own. A frequency list would not do, because the commonest words of any language
include first names, cities and illnesses.
"""

import functools
import re
from importlib.resources import files

from py_rust_stemmers import SnowballStemmer  # type: ignore[import-untyped]

GRAMMAR = frozenset(
    """a an and are as at be but by for from i if in is it its my no not of on or our that the this to we with
    you your de del der di du el la le los van von""".split()
)
"""Words that join the parts of a name, as in "Bank of the West", and are no part of it alone."""

# The stemmer also strips a last vowel, which would make "Dawne" and "Carrie" everyday words.
_ENDING = re.compile(r"(?:s|ed|ing|ly|er|ion|ment|ful|ble|ity|al|ive|[ae]nc[ey]|[ae]nt|i[sz]e|ate|or|ic)$")
_PREFIX = re.compile(r"(?:un|non|re|pre|mis|over|under|sub|auto|multi)(?=[a-z]{4})")

_stemmer = SnowballStemmer("english")


@functools.lru_cache(maxsize=20_000)
def is_everyday(word: str) -> bool:
    """Whether a word, given in lower case, is on the lists or is a regular form of an English one."""
    if word in _words("english") or word in _words("other_languages"):
        return True
    if _ENDING.search(word) and _stemmer.stem_word(word) in _english_stems():
        return True
    prefix = _PREFIX.match(word)
    return prefix is not None and len(word) < 30 and is_everyday(word[prefix.end() :])


def is_also_a_name(word: str) -> bool:
    """Whether a word, given in lower case, is like "mark" and "rose"."""
    return word in _words("also_names")


@functools.cache
def _words(name: str) -> frozenset[str]:
    lines = (files(__package__) / "words" / f"{name}.txt").read_text(encoding="utf-8").lower().splitlines()
    return frozenset(word for line in lines if not line.startswith("#") for word in line.split())


@functools.cache
def _english_stems() -> frozenset[str]:
    return frozenset(_stemmer.stem_words([word for word in _words("english") if len(word) > 2]))
