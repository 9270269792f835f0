"""Everyday words: those that say nothing about a person.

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
# Endings that the stemmer does not trace back to the plain word, and what the plain word has in their place.
_UNSTEMMED = (("ly", ""), ("ily", "y"), ("ly", "le"), ("ation", ""), ("ication", "y"), ("ications", "y"))
_PREFIX = re.compile(r"(?:un|non|re|pre|mis|over|under|sub|auto|multi)(?=[a-z]{4})")
_MISREAD_BY_THE_STEMMER = frozenset("aisling carly charly claus denis ferris keyes reagent".split())

_stemmer = SnowballStemmer("english")


@functools.cache
def word_list(name: str) -> frozenset[str]:
    """The words of a file in `words/`, as they are written there."""
    lines = (files(__package__) / "words" / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    return frozenset(word for line in lines if not line.startswith("#") for word in line.split())


def stem(word: str) -> str:
    return str(_stemmer.stem_word(word))


@functools.lru_cache(maxsize=20_000)
def is_everyday(word: str) -> bool:
    """Whether a word, given in lower case, is on the lists or is a regular form of an English one."""
    if word in _listed():
        return True
    if not word.isascii() or word in _MISREAD_BY_THE_STEMMER:
        return False
    if _ENDING.search(word) and stem(word) in _english_stems():
        return True
    if len(word) > 5 and any(
        word.removesuffix(end) + plain in _english() for end, plain in _UNSTEMMED if word.endswith(end)
    ):
        return True
    prefix = _PREFIX.match(word)
    return prefix is not None and len(word) < 30 and is_everyday(word[prefix.end() :])


def is_also_a_name(word: str) -> bool:
    """Whether a word, given in lower case, is like "mark" and "rose"."""
    return word in word_list("also_names")


def keeps_its_capitals(word: str) -> bool:
    """Whether the word is normally written just so, like "PIN" or a German noun."""
    return not word.islower() and (word in word_list("english") or word in word_list("other_languages"))


@functools.cache
def _english() -> frozenset[str]:
    return word_list("english") | word_list("english_verbs")


@functools.cache
def _listed() -> frozenset[str]:
    return frozenset(word.lower() for word in _english() | word_list("other_languages"))


@functools.cache
def _english_stems() -> frozenset[str]:
    return frozenset(_stemmer.stem_words([word.lower() for word in _english() if len(word) > 2]))
