"""Text as the index sees it: hashed terms, sketches, the keys of errors, and short excerpts to embed."""

import re
import unicodedata
import zlib
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

from py_rust_stemmers import SnowballStemmer  # type: ignore[import-untyped]

MAX_CHARACTERS = 4000
MAX_WORD = 64
CHARACTERS_PER_WORD = 10
SKETCH_BITS = 512
SKETCHED_WORDS = 60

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
_TOKEN = re.compile(r"[^\W_]+|\?")
_DIGIT = re.compile(r"\d")
_PATH = re.compile(r"(?<!\S)\S*[/\\]\S*|(?<![\w.-])[\w.-]+\.(?:py|[jt]sx?|go|rs|java|rb|c|cpp|sh)\b")
# What coding agents put around a command's output.
_WRAPPING = re.compile(
    r"wall time|process exited|chunk id: \w+|original token count|process group pgid|background pids"
    r"|\b(?:output|stdout|stderr|signal):|\((?:none|empty)\)"
)
_ERROR_CODE = re.compile(r"[a-z]{0,4}\d{3,5}")
# What any error or test summary may say, and so tells none from another.
_ANY_ERROR = frozenset(
    """a an the in at on is was with error errors err exception fatal fail failed failure failures traceback
    most recent call last line bash sh zsh exit exited code status returned non zero e s test tests passed
    skipped warning warnings deselected xfailed seconds true false tool use""".split()
)
# These are about the code that was just written, so what mended one does not mend the next.
_OWN_CODE = frozenset(["syntaxerror", "indentationerror"])

_stemmer = SnowballStemmer("english")


class Term(NamedTuple):
    """A word of a text, stemmed."""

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


def sketch(text: str) -> int:
    """A text's words as a set of `SKETCH_BITS` bits. Small words such as "yes" count too."""
    text = _plain(text).lower()
    if not text.isascii():
        text = _UNSPACED.sub(_pairs, unicodedata.normalize("NFKC", text))
    return reduce(or_, map(_bit, _TOKEN.findall(text)[:SKETCHED_WORDS]), 0)


def error_key(error: str) -> int:
    """The same number for the same error, whatever its paths and numbers. 0 when it says too little."""
    parts = _PART.findall(_PATH.sub(" ", _WRAPPING.sub(" ", _plain(error).lower())))
    parts = [part for part in dict.fromkeys(parts) if part not in _ANY_ERROR]
    words = [part for part in parts if not _DIGIT.search(part)]
    if not _OWN_CODE.isdisjoint(words):
        return 0
    # `ModuleNotFoundError: No module named 'x'` is also reported without its class.
    message = [word for word in words if not word.endswith(("error", "exception"))]
    if len(message) >= 3:
        words = message
    elif len(words) < 2:
        codes = [part for part in parts if _ERROR_CODE.fullmatch(part)]
        if not codes and not message:
            return 0
        words += codes
    return _key(f"!{' '.join(sorted(words))}")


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
def _bit(token: str) -> int:
    # Numbers and ids of one length are alike, and so are words that begin alike.
    shape = f"#{min(len(token), 6)}" if _DIGIT.search(token) else token[:5]
    return 1 << zlib.crc32(shape.encode()) % SKETCH_BITS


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
