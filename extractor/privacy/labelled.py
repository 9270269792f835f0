"""Names, addresses and birth dates, found by how tool data labels them."""

import csv
import json
import re
from collections.abc import Iterator
from typing import Any

from extractor.privacy.vocabulary import GRAMMAR, is_also_a_name, is_everyday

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
        return json.loads(text)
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
    if "\n" not in text:
        return
    done = 0
    for header in _HEADER.finditer(text):
        if header.start() < done:
            continue
        delimiter = max(",;\t|", key=header[0].count)
        labels = _cells(header[0], delimiter)
        if len(labels) < 2 or not any(_TABLE_LABEL.fullmatch(_label(label)) for label in labels):
            continue
        for line in _LINE.finditer(text, header.end()):
            cells = _cells(line[0], delimiter)
            if len(cells) != len(labels):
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
    if len(words) < 2 or not value.istitle() or words[0] in GRAMMAR:
        return False
    return not any(is_everyday(word) and not is_also_a_name(word) for word in words if word not in GRAMMAR)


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
