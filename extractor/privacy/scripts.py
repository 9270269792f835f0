"""What the rules need to know about writing systems, and about stretches of a text."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer
    "\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003134f"  # Japanese and Chinese
    "\u1100-\u11ff\uac00-\ud7af"  # Korean, which joins its particles to the word before
)
"""For a character class: the scripts in which a word's end is not marked by a space."""

# Spelled out: `\w` misses the vowel signs of Indian scripts, and excluding UNSPACED compiles slowly.
LETTERS = (
    "A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u02af\u0300-\u036f\u1e00-\u1fff"  # Latin and accents
    "\u0386\u0388-\u0556\u0561-\u0587\u10a0-\u10ff\u1200-\u135f"  # From Greek and Cyrillic to Ethiopic
    "\u0591-\u05bd\u05d0-\u05ea\u0620-\u065f\u066e-\u06d3"  # Hebrew and Arabic
    "\u0900-\u0963\u0971-\u0dff"  # The scripts of India
)
"""For a character class: the letters of the scripts that have spaces."""

IS_UNSPACED = re.compile(f"[{UNSPACED}]")
_TWO_IN_A_WORD = re.compile(f"[{LETTERS}0-9]{{2}}")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


def fold(text: str) -> str:
    """The text with plain digits, letters, spaces and hyphens. Every character keeps its position."""
    return text if text.isascii() else _NOT_ASCII.sub(lambda match: _plain(match[0]), text)


def lower(text: str) -> str:
    """Lower case in which every character keeps its position; `str.lower` makes two of the Turkish İ."""
    return text.replace("İ", "i").lower()


def is_inside_a_word(text: str, at: int) -> bool:
    return at > 0 and bool(_TWO_IN_A_WORD.match(text, at - 1))


@functools.lru_cache(maxsize=8192)
def _plain(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Nd":
        return str(unicodedata.digit(character))
    if category == "Zs" or character in "\u200b\u2060\ufeff":
        return " "
    if character in "\u2010\u2011\u2012\u2013\u2212":
        return "-"
    if character == "\u2019":
        return "'"
    compatible = unicodedata.normalize("NFKC", character)
    return compatible if len(compatible) == 1 and compatible.isascii() else character


class Span(NamedTuple):
    """Where a detail is in a text, in characters, and its kind."""

    start: int
    end: int
    kind: str


def spliced(text: str, replacements: Iterable[tuple[int, int, str]]) -> str:
    """The text with each (start, end, replacement) applied. They must be in order and must not overlap."""
    pieces = []
    done = 0
    for start, end, replacement in replacements:
        pieces += [text[done:start], replacement]
        done = end
    return "".join([*pieces, text[done:]])
