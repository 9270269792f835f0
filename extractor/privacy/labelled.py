"""Names, addresses and birth dates: found by how tool data labels them, and then wherever they recur."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import date
from typing import Any

from extractor.privacy.scripts import IS_UNSPACED, LETTERS, UNSPACED, fold, is_inside_a_word, lower
from extractor.privacy.vocabulary import is_also_a_name, is_everyday
from extractor.records.base import storable

_KINDS = {
    "NAME": re.compile(
        r"(?:first|last|middle|given|family|full|sur|fore|maiden|legal|customer|client|passenger|travell?er|guest|patient"
        r"|recipient|sender|contact|member|employee|student|owner|(?:account|card)?holder|billing|shipping)name|nameoncard"
        r"|姓名|氏名|收件人|お名前|성명"
    ),
    "ADDRESS": re.compile(
        r"(?:shipping|billing|home|postal|mailing|delivery|street|customer|new|old|full)?addr(?:ess)?(?:line)?\d?"
        r"|street(?:name|line)?\d?|zip(?:code)?|post(?:al)?code|shipto|(?:收货)?地址|住所|주소"
    ),
    "BIRTH_DATE": re.compile(r"dob|dateofbirth|birth(?:date|day)|born|出生日期|生日|生年月日|생년월일"),
}
_PERSON = re.compile(
    r"user|customer|client|passenger|travell?er|guest|patient|person|people|recipient|contact|member|profile|holder",
    re.I,
)
_PERSONAL_FIELD = re.compile(r"mail|phone|dob|birth")
_THING = re.compile(
    r"product|item|sku|price|hotel|restaurant|airport|airline|store|company|plan|path|file|version|rating|tool|repo|package"
    r"|step|job|workflow|pipeline|branch|project|theme|event|categor|label|module|class",
    re.I,
)
# They join the parts of a name, as in "Bank of the West", and are no part of it alone.
_JOINING_WORDS = frozenset(
    """a an and are as at be but by for from i if in is it its my no not of on or our that the this to we with
    you your de del der di du el la le los van von""".split()
)
_LOOKS_LIKE_A_NAME = re.compile(r"[^\W\d_a-z][^\W\d_]+(?:[ '’.-]{1,2}[^\W\d_]+){0,3}")
# Too coarse to point at a person, and often the place of travel as well.
_COARSE = re.compile(r"city|town|state|province|region|country(?:code)?|type|id|kind")
_PHONE_LABEL = re.compile(r"(?:(?:tele|cell)?phone|mobile|tel)(?:number|no)?|电话|手机号?|電話番号")
_TABLE_LABEL = re.compile(
    "|".join(["name", _PHONE_LABEL.pattern, *(kind.pattern for kind in _KINDS.values())])
)
_HEADER = re.compile(r"""(?m)^\|?[\w "]{1,40}(?:[,;\t|][\w "-]{1,40}){1,40}\|?(?=\r?$)""")
_LINE = re.compile(r"[^\r\n]{1,5000}")
_LABELLED_TEXT = re.compile(
    r"""(?im)(?:^|[{,;(|])[ \t-]{0,8}["']?([a-z][a-z _]{1,22}\d?)["']?[ ]?[:=][ ]?"""
    r"""(?:"([^"\n]{2,160})"|'([^'\n]{2,160})'|([^\s"'{\[][^\n;|]{1,160}))"""
)


def parse_json(text: str) -> Any:
    """The object or list that `text` spells, else None."""
    if text.lstrip()[:1] not in ("{", "["):
        return None
    try:
        return storable(json.loads(text))
    except (ValueError, RecursionError):
        return None


def labelled_values(
    data: Any, context: str = "", kind: str | None = None, depth: int = 0
) -> Iterator[tuple[str, str]]:
    """(kind, value) pairs. `context` is the tool's name, or the key that holds `data`."""
    if depth > 32:
        return
    if isinstance(data, dict):
        for key, value in data.items():
            label = _label(key)
            inner = _kind(label, value, data, context) or (None if _COARSE.fullmatch(label) else kind)
            yield from labelled_values(value, key, inner, depth + 1)
    elif isinstance(data, list):
        for item in data:
            yield from labelled_values(item, context, kind, depth + 1)
    elif kind and isinstance(data, str | int) and not isinstance(data, bool):
        if len(value := str(data).strip()) > 1 and len(value) < 200 and "[" not in value:
            yield kind, value
    elif isinstance(data, str) and re.search(r"[:=\n]", data):
        if (parsed := parse_json(data)) is not None:
            yield from labelled_values(parsed, context, None, depth + 1)
        else:
            yield from table_values(data)
            if re.search(r"(?i)name|addr|dob|birth|street", data):
                yield from _in_text(data, context, depth)


def table_values(text: str) -> Iterator[tuple[str, str]]:
    """(kind, value) pairs from CSV, tab-separated and Markdown tables, whose header does the labelling."""
    done = 0
    while "\n" in text and (header := _HEADER.search(text, done)):
        done = header.end()
        delimiter = max(",;\t|", key=header[0].count)
        labels = _cells(header[0], delimiter)
        if len(labels) < 2 or not any(_TABLE_LABEL.fullmatch(_label(label)) for label in labels):
            continue
        for line in _LINE.finditer(text, header.end()):
            if len(cells := _cells(line[0], delimiter)) != len(labels):
                break
            done = line.end()
            row = {label: cell for label, cell in zip(labels, cells, strict=True) if _is_data(cell)}
            yield from labelled_values(row)
            for label, cell in row.items():
                if _PHONE_LABEL.fullmatch(_label(label)) and re.fullmatch(r"\d{7,15}", cell):
                    yield "PHONE", cell


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _is_data(cell: str) -> bool:
    """Not a Markdown rule, nor a variable in a list of parameters that runs over several lines."""
    return bool(re.match(r"[^\W_a-z][^()=_]*$", cell)) and cell not in ("None", "NULL", "N/A")


def _label(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())


def _kind(label: str, value: Any, siblings: dict[str, Any], context: str) -> str | None:
    if found := next((kind for kind, labels in _KINDS.items() if labels.fullmatch(label)), None):
        return found
    is_name_like = isinstance(value, str) and bool(_LOOKS_LIKE_A_NAME.fullmatch(value))
    if is_name_like and " " in value and _PERSON.fullmatch(label):
        return "NAME"
    if label != "name":
        return None
    # A bare "name" may as well be a product's or a file's.
    others = " ".join(siblings).lower()
    if _PERSONAL_FIELD.search(others) or (_PERSON.search(context) and not _THING.search(context)):
        return "NAME" if is_name_like or isinstance(value, dict) else None
    is_thing = _THING.search(context) or _THING.search(others.replace("items", ""))
    return "NAME" if is_name_like and not is_thing and _could_be_a_full_name(value) else None


def _could_be_a_full_name(value: str) -> bool:
    """For example, "Rose Green" could; "Run Tests" and "The Hype" could not."""
    words = value.lower().split()
    plain = (word for word in words if word not in _JOINING_WORDS and not is_also_a_name(word))
    is_name_like = len(words) > 1 and value.istitle() and words[0] not in _JOINING_WORDS
    return is_name_like and not any(map(is_everyday, plain))


def _in_text(text: str, context: str, depth: int) -> Iterator[tuple[str, str]]:
    """Results that are `Name: value` lines, or a Python dict as printed."""
    fields = []
    at = 0
    while match := _LABELLED_TEXT.search(text, at):
        value = match[2] or match[3] or re.split(r", [\w ]{2,20}[:=]", match[4])[0]
        at = match.end() if match[4] is None else match.start(4) + len(value)
        # Unquoted and in lower case, it is a variable or a type in source code.
        if match[4] is None or (re.match(r"[A-Z\d][^()\[\]=]*$", value) and value not in ("None", "Any")):
            fields.append((match[1], value.strip().rstrip(".,}")))
    siblings = dict(fields)
    for key, value in fields:
        if kind := _kind(_label(key), value, siblings, context):
            yield from labelled_values(value, key, kind, depth + 1)


_WORD = re.compile(f"[{LETTERS}0-9]+|[{UNSPACED}]")
_NOT_A_NAME_HERE = re.compile(
    r"(?:April|May|June|August) \d|(?:May|Will|Do|Can) (?:I|we|you|it|the|this|that|not)\b|(?:He|So|An) [a-z]"
)
_SENTENCE_START = re.compile(r"(?:^|[.!?\n]|\n[-*#>\d.]+)\s*$")
_TITLE = re.compile(r"\b(?:Mr|Mrs|Ms|Mx|Dr)\. $")
_NEVER_A_PART = _JOINING_WORDS - {"an", "van", "le"} | {
    "user",
    "customer",
    "guest",
    "test",
    "inc",
    "ltd",
    "llc",
}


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
                if placeholder and not is_inside_a_word(text, end) and not _is_ordinary(text, start, end):
                    yield start, end, placeholder
                    done = end
                    break


def _is_ordinary(text: str, start: int, end: int) -> bool:
    """Whether a word of somebody's name, such as "Home" or "Mark", is only a word at this place."""
    found = text[start:end]
    word = lower(found)
    if IS_UNSPACED.match(found) or not found.isalpha() or len(found) == len(text):
        return False
    if _NOT_A_NAME_HERE.match(text, start):
        return True
    if is_also_a_name(word):
        return found.islower()
    before = text[max(0, start - 8) : start]
    begins_a_sentence = bool(_SENTENCE_START.search(before)) and not _TITLE.search(before)
    return is_everyday(word) and (found.islower() or begins_a_sentence)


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
