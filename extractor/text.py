"""Small helpers for text that every layer shows, stores or sends. They import nothing heavy."""

import json
from collections.abc import Iterator


def shorten(text: str, limit: int) -> str:
    """One line of at most `limit` characters."""
    line = " ".join(text[: limit * 4].split())
    return line if len(line) <= limit and len(text) <= limit * 4 else line[: limit - 1].rstrip() + "…"


def elide(text: str, limit: int) -> str:
    """Keep both ends: results and logs tend to start with what they are and end with the verdict."""
    if len(text) <= limit + 30:
        return text
    head = limit * 2 // 3
    return f"{text[:head]} …(shortened)… {text[head - limit :]}"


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
