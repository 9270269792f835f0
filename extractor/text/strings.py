"""Small helpers for text that every layer shows, stores or sends. They import nothing heavy."""

import json
import re
from collections.abc import Iterator

# Further back than this, a space is not worth the text that cutting at it would lose.
_LONGEST_WORD = 40
_DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)?(?:;[\w=.+-]+){0,4};base64,[A-Za-z0-9+/_-]{16,}={0,2}")
_BASE64 = re.compile(r"(?<![A-Za-z0-9+/])(?:[A-Za-z0-9+/]{60,}+(?:\r?\n)?)++[A-Za-z0-9+/]*+={0,2}")


def shorten(text: str, limit: int) -> str:
    """One line of at most `limit` characters, cut between words."""
    line = " ".join(text[: limit * 4].split())
    if len(line) <= limit and len(text) <= limit * 4:
        return line
    return _beginning(line, limit - 1) + "…"


def elide(text: str, limit: int) -> str:
    """Keep both ends: results and logs tend to start with what they are and end with the verdict."""
    if len(text) <= limit + 30:
        return text
    head = limit * 2 // 3
    tail = limit - head
    ending = _beginning(text[-tail - 1 :][::-1], tail)[::-1]
    return f"{_beginning(text, head)} …(shortened)… {ending}"


def _beginning(text: str, length: int) -> str:
    """Up to `length` characters, less a word that would be cut. Text without spaces is cut anywhere."""
    if len(text) <= length:
        return text
    space = max(text.rfind(gap, max(length - _LONGEST_WORD, 1), length + 1) for gap in " \n")
    return text[: space if space > 0 else length].rstrip()


def without_base64(text: str) -> str:
    """Inline images and files become a placeholder: a model cannot read them, and they cost thousands."""
    if ";base64," in text:
        text = _DATA_URL.sub(lambda found: f"({found[1] or 'file'} left out)", text)
    return _BASE64.sub(_placeholder_if_encoded, text)


def _placeholder_if_encoded(found: re.Match[str]) -> str:
    """Hashes, long paths and gene sequences lack either the length or the mix of characters."""
    run = found[0]
    is_mixed = all(re.search(kind, run) for kind in ("[a-z]", "[A-Z]", "[0-9]"))
    return "(encoded data left out)" if len(run) >= 256 and is_mixed else run


def unquoted(value: object, limit: int | None = None) -> str:
    """JSON without its quotes, which cost tokens and end a small model's constrained string early."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {unquoted(item, limit)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(unquoted(item, limit) for item in value) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    return value if limit is None else elide(value, limit)


def strings_in(value: object) -> Iterator[str]:
    """Every text in JSON data, keys aside."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def printable(text: str) -> str:
    """One line without control characters, which must not reach a terminal or a log."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def first_line(error: object) -> str:
    """Of another library's message, whose later lines may quote a row or a request."""
    return str(error).strip().partition("\n")[0][:300]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def dollars(cost: float) -> str:
    return f"${cost:,.2f}" if cost >= 0.1 or cost == 0 else f"${cost:.4f}"
