"""Reading loosely typed JSON and SDK objects without trusting their shape."""

import json
import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any

import orjson

from extractor.records.base import storable

Fields = Mapping[str, Any]

_DECIMAL = re.compile(r"-?[0-9]{1,18}(?:\.[0-9]{1,18})?")


def as_fields(value: object) -> Fields:
    """The fields of a mapping, a Pydantic model or a plain object; other values have none."""
    if value is None or type(value) is str:  # These are common, and the checks below are slow.
        return {}
    if isinstance(value, (dict, Mapping)):
        return value
    attributes: Fields = getattr(value, "__dict__", {})
    extra = getattr(value, "__pydantic_extra__", None)
    return {**attributes, **extra} if extra else attributes


def as_list(value: object) -> list[Any]:
    if isinstance(value, list):
        return value
    return list(value) if isinstance(value, tuple) else []


def objects(value: object) -> list[Fields]:
    """The members of a list that are objects."""
    return [fields for member in as_list(value) if (fields := as_fields(member))]


def pick(value: object, *paths: str) -> Any:
    """The first of these fields that has a value. A path such as `author.name` also reaches inside one."""
    fields = as_fields(value)
    for path in paths:
        if (found := fields.get(path)) is None and "." in path:
            outer, _, inner = path.partition(".")
            found = pick(fields.get(outer), inner)
        if found is not None and found != "":
            return found
    return None


def as_word(value: object) -> str:
    """A type or role label in lower case; empty for anything but text."""
    if not isinstance(value, str):
        return ""
    return unicodedata.normalize("NFKC", value[:200]).strip().rstrip(".").lower()


def as_name(value: object) -> str | None:
    """An id or a name as text. Spreadsheets and JSON writers turn 7 into 7.0."""
    if isinstance(value, str):
        return value.strip() or None
    if value is None or isinstance(value, bool | Mapping | list | tuple):
        return None
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_flag(value: object) -> bool | None:
    word = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    if word in ("true", "t", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero"):
        return True
    if word in ("false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso"):
        return False
    return None


def as_number(value: object) -> object:
    """A number that was written as text, as a number. Any other value is returned as it is."""
    if isinstance(value, str) and _DECIMAL.fullmatch(value):
        return float(value) if "." in value else int(value)
    return value


def as_text(value: object) -> str:
    """Text as it is, and any other value as compact JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return orjson.dumps(storable(value)).decode()


def unwrap_json(value: object) -> Any:
    """Decode JSON that was stored in a string, perhaps more than once. Other text is returned as it is."""
    decoded = value
    for _ in range(3):
        if not isinstance(decoded, str) or decoded.lstrip()[:1] not in ("{", "[", '"'):
            break
        try:
            decoded = json.loads(decoded, strict=False)  # orjson refuses NaN and raw control characters.
        except (ValueError, RecursionError):
            break
    return decoded


def json_fields(value: object) -> Fields:
    """The fields of an object that may be stored as JSON in a string."""
    return as_fields(unwrap_json(value))


def snake_keys(fields: Fields) -> dict[str, Any]:
    """The same fields, with `toolCallId`, `Tool Call ID` and `TOOL_CALL_ID` all spelled `tool_call_id`."""
    return {snake_case(str(key)): value for key, value in fields.items()}


def snake_case(name: str) -> str:
    return _snake_case(name[:200])


@lru_cache(maxsize=4096)
def _snake_case(name: str) -> str:
    pairs = pairwise(" " + unicodedata.normalize("NFKC", name))
    spaced = "".join(" " * (a.islower() and b.isupper()) + (b if b.isalnum() else " ") for a, b in pairs)
    return "_".join(spaced.lower().split())
