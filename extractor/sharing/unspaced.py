"""Text in scripts without spaces, where words are known by the list and the rest by runs of characters."""

import functools
from collections.abc import Iterator, Mapping

from extractor.privacy.scripts import IS_UNSPACED
from extractor.privacy.spans import Span
from extractor.privacy.vocabulary import word_list
from extractor.sharing.crowd import Crowd

_LONGEST_WORD = 12
_ALSO_IN_NAMES = "可先发好은도"


def terms(run: str) -> Iterator[str]:
    """What is counted for a run of such characters: its short pieces that the listed words do not cover."""
    is_listed = _listed_characters(run)
    return (run[start:end] for start, end in _pieces(run) if not all(is_listed[start:end]))


def personal_spans(run: str, owners_words: Mapping[str, str], crowd: Crowd) -> Iterator[Span]:
    """A character stays if it is in a listed word, or if every piece that it is in is common."""
    is_listed = _listed_characters(run)
    slots: list[str | None] = [None] * len(run)
    for start, end in _pieces(run):
        if run[start:end] not in crowd.common:
            slots[start:end] = [None if is_listed[at] else "detail" for at in range(start, end)]
    for at, slot in enumerate(slots):
        # A listed word of one character beside an unknown one may be the other half of a name.
        if slot == "detail" and at + 1 < len(run) and run[at + 1] in _ALSO_IN_NAMES:
            slots[at + 1] = "detail"
    for word, slot in owners_words.items():
        start = run.find(word)
        while start >= 0:
            slots[start : start + len(word)] = [slot] * len(word)
            start = run.find(word, start + len(word))
    return (Span(at, at + 1, slot) for at, slot in enumerate(slots) if slot)


def _pieces(run: str) -> list[tuple[int, int]]:
    # Two Chinese characters say about as much as four letters of Thai.
    size = min(len(run), 4 if run[0] < "\u1100" or "\u1780" <= run[0] <= "\u17ff" else 2)
    return [(start, start + size) for start in range(len(run) - size + 1)]


def _listed_characters(run: str) -> list[bool]:
    """For each character, whether it is in a listed word, taking the longest word first."""
    words = _words()
    is_listed: list[bool] = []
    while (start := len(is_listed)) < len(run):
        lengths = range(min(_LONGEST_WORD, len(run) - start), 0, -1)
        length = next((length for length in lengths if run[start : start + length] in words), 0)
        is_listed += [True] * length or [False]
    return is_listed


@functools.cache
def _words() -> frozenset[str]:
    return frozenset(filter(IS_UNSPACED.match, word_list("other_languages")))
