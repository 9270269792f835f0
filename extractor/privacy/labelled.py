"""Names, addresses and birth dates, found by how tool data labels them."""

import json
import re
from collections.abc import Iterator
from datetime import date
from typing import Any

_KINDS = {
    "NAME": re.compile(
        r"(?:first|last|middle|given|family|full|sur|fore|maiden|legal|customer|client|passenger|travell?er|guest|patient"
        r"|recipient|sender|contact|member|employee|student|owner|(?:account|card)?holder|billing|shipping)name|nameoncard"
    ),
    "ADDRESS": re.compile(
        r"(?:shipping|billing|home|postal|mailing|delivery|street|customer|new|old|full)?addr(?:ess)?(?:line)?\d?"
        r"|street(?:name|line)?\d?|zip(?:code)?|post(?:al)?code|shipto"
    ),
    "BIRTH_DATE": re.compile(r"dob|dateofbirth|birth(?:date|day)|born"),
}
_PERSON = re.compile(
    r"user|customer|client|passenger|travell?er|guest|patient|person|people|recipient|contact|member|profile|holder",
    re.I,
)
_PERSONAL_FIELD = re.compile(r"mail|phone|dob|birth")
_THING = re.compile(
    r"product|item|sku|price|hotel|restaurant|airport|airline|store|company|plan|path|file|version|rating|tool|repo|package",
    re.I,
)
_LOOKS_LIKE_A_NAME = re.compile(r"[^\W\d_a-z][^\W\d_]+(?:[ '’.-]{1,2}[^\W\d_]+){0,3}")
# Too coarse to point at a person, and often the place of travel as well.
_COARSE = re.compile(r"city|town|state|province|region|country(?:code)?|type|id|kind")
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
            label = re.sub(r"[^a-z0-9]", "", key.lower())
            inner = _kind(label, value, data, context) or (None if _COARSE.fullmatch(label) else kind)
            yield from labelled_values(value, key, inner, depth + 1)
    elif isinstance(data, list):
        for item in data:
            yield from labelled_values(item, context, kind, depth + 1)
    elif kind and isinstance(data, str | int) and not isinstance(data, bool):
        if len(value := str(data).strip()) > 1 and len(value) < 200 and "[" not in value:
            yield kind, value
    elif isinstance(data, str) and (":" in data or "=" in data):
        if (parsed := parse_json(data)) is not None:
            yield from labelled_values(parsed, context, None, depth + 1)
        elif re.search(r"(?i)name|addr|dob|birth|street", data):
            yield from _in_text(data, context, depth)


def spellings(kind: str, value: str) -> list[str]:
    """The forms in which a labelled value tends to recur, the value itself first."""
    if kind == "NAME":
        parts = [part for part in re.split(r"[\s,]+", value) if len(part) > 1 and not part.endswith(".")]
        return [value, *parts]
    if kind == "ADDRESS":
        street = value.split(",")[0]
        return [value, street] if re.search(r"\d", street) and " " in street else [value]
    try:
        born = date.fromisoformat(value[:10])
    except ValueError:
        return [value]
    day, month, year = born.day, born.month, born.year
    suffix = "th" if 10 < day < 14 else {1: "st", 2: "nd", 3: "rd"}.get(day % 10, "th")
    forms = [value, value[:10]]
    for a, b in ((day, month), (month, day)):
        forms += [f"{a}{gap}{b}{gap}{year}" for gap in "/.-"] + [
            f"{a:02}{gap}{b:02}{gap}{year}" for gap in "/.-"
        ]
    for name in (f"{born:%B}", f"{born:%b}"):
        for d in (day, f"{day:02}", f"{day}{suffix}"):
            forms += [
                f"{name} {d}, {year}",
                f"{name} {d} {year}",
                f"{d} {name} {year}",
                f"{d} of {name} {year}",
            ]
    return forms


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
    return "NAME" if is_name_like and " " in value and value.istitle() and not is_thing else None


def _in_text(text: str, context: str, depth: int) -> Iterator[tuple[str, str]]:
    """Results that are `Name: value` lines, or a Python dict as printed."""
    fields, at = [], 0
    while match := _LABELLED_TEXT.search(text, at):
        value = match[2] or match[3] or re.split(r", [\w ]{2,20}[:=]", match[4])[0]
        at = match.end() if match[4] is None else match.start(4) + len(value)
        # Unquoted and in lower case, it is a variable or a type in source code.
        if match[4] is None or (re.match(r"[A-Z\d][^()\[\]=]*$", value) and value not in ("None", "Any")):
            fields.append((match[1], value.strip().rstrip(".,}")))
    siblings = dict(fields)
    for key, value in fields:
        if kind := _kind(re.sub(r"[^a-z0-9]", "", key.lower()), value, siblings, context):
            yield from labelled_values(value, key, kind, depth + 1)
