"""Find again, anywhere in a conversation, the values that were labelled or detected somewhere in it."""

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import date
from typing import Any

from extractor.privacy.scripts import IS_UNSPACED, LETTER, UNSPACED, fold, lower
from extractor.privacy.vocabulary import GRAMMAR, is_also_a_name, is_everyday

_SPACED_WORD = re.compile(rf"(?:{LETTER}|[0-9])+")
_WORD = re.compile(rf"{_SPACED_WORD.pattern}|[{UNSPACED}]")
_NOT_A_NAME_HERE = re.compile(
    r"(?:April|May|June|August) \d|(?:May|Will|Do|Can) (?:I|we|you|it|the|this|that|not)\b|(?:He|So|An) [a-z]"
)
_SENTENCE_START = re.compile(r"(?:^|[.!?\n]|\n[-*#>\d.]+)\s*$")
_TITLE = re.compile(r"\b(?:Mr|Mrs|Ms|Mx|Dr)\. $")
_NEVER_A_PART = GRAMMAR - {"an", "van", "le"} | {"user", "customer", "guest", "test", "inc", "ltd", "llc"}


class KnownValues:
    """Values with their placeholders, looked up by first word: one regex of thousands of them would crawl."""

    def __init__(self, fingerprint: Callable[[str], str], saved: Mapping[str, Any]) -> None:
        self._fingerprint = fingerprint
        self._placeholders: dict[str, str] = dict(saved.get("spellings", {}))
        self._lengths = {word: set(lengths) for word, lengths in saved.get("lengths", {}).items()}

    def saved(self) -> dict[str, Any]:
        lengths = {word: sorted(lengths) for word, lengths in self._lengths.items()}
        return {"spellings": dict(self._placeholders), "lengths": lengths}

    def __len__(self) -> int:
        return len(self._placeholders)

    def placeholder(self, value: str) -> str | None:
        return self._placeholders.get(self._fingerprint(lower(fold(value))))

    def add(self, kind: str, value: str, placeholder: str) -> None:
        for spelling in _spellings(kind, fold(value)):
            if word := _WORD.search(spelling):
                spelling = lower(spelling[word.start() :])
                self._placeholders.setdefault(self._fingerprint(spelling), placeholder)
                self._lengths.setdefault(self._fingerprint(lower(word[0])), set()).add(len(spelling))

    def find(self, text: str) -> Iterator[tuple[int, int, str]]:
        """(start, end, placeholder) for each value in folded text."""
        lowered = lower(text)
        done = 0
        for word in _WORD.finditer(lowered):
            start = word.start()
            if start < done or not (lengths := self._lengths.get(self._fingerprint(word[0]))):
                continue
            for length in sorted(lengths, reverse=True):
                end = start + length
                placeholder = self._placeholders.get(self._fingerprint(lowered[start:end]))
                if placeholder and _ends_at(text, end) and not _is_ordinary(text, start, end):
                    yield start, end, placeholder
                    done = end
                    break


def _ends_at(text: str, end: int) -> bool:
    return not (_SPACED_WORD.match(text, end) and _SPACED_WORD.match(text, end - 1, end))


def _is_ordinary(text: str, start: int, end: int) -> bool:
    """Whether a word of somebody's name, such as "Home" or "Mark", is only a word at this place."""
    found = text[start:end]
    word = lower(found)
    if IS_UNSPACED.match(found) or not found.isalpha() or len(found) == len(text):
        return False
    if _NOT_A_NAME_HERE.match(text, start):
        return True
    if not is_everyday(word) and not is_also_a_name(word):
        return False
    if found.islower():
        return True
    before = text[max(0, start - 8) : start]
    begins_a_sentence = _SENTENCE_START.search(before) and not _TITLE.search(before)
    return bool(begins_a_sentence) and not is_also_a_name(word)


def _spellings(kind: str, value: str) -> list[str]:
    """The forms in which a value tends to recur, the value itself first."""
    if kind == "NAME":
        parts = [part for part in re.split(r"[\s,・]+", value) if len(part) > 1 and not part.endswith(".")]
        joined = [value.replace(" ", "")] if IS_UNSPACED.match(value) else []
        return [value, *joined, *(part for part in parts if lower(part) not in _NEVER_A_PART)]
    if kind == "ADDRESS":
        street = value.split(",")[0]
        return [value, street] if re.search(r"\d", street) and " " in street else [value]
    return [value, *_date_spellings(value)] if kind == "BIRTH_DATE" else [value]


def _date_spellings(value: str) -> Iterator[str]:
    try:
        born = date.fromisoformat(value[:10])
    except ValueError:
        return
    yield value[:10]
    yield f"{born:%Y/%m/%d}"
    yield f"{born.year}年{born.month}月{born.day}日"
    for first, second in ((born.day, born.month), (born.month, born.day)):
        for gap in "/.-":
            yield f"{first}{gap}{second}{gap}{born.year}"
            yield f"{first:02}{gap}{second:02}{gap}{born.year}"
    suffix = "th" if 10 < born.day < 14 else {1: "st", 2: "nd", 3: "rd"}.get(born.day % 10, "th")
    for month in (f"{born:%B}", f"{born:%b}"):
        for day in (born.day, f"{born.day:02}", f"{born.day}{suffix}"):
            yield f"{month} {day}, {born.year}"
            yield f"{month} {day} {born.year}"
            yield f"{day} {month} {born.year}"
            yield f"{day} of {month} {born.year}"
