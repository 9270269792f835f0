"""Stretches of a text, and putting something in their place."""

from collections.abc import Iterable
from typing import NamedTuple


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


def blanked(text: str, spans: Iterable[Span]) -> str:
    """The text with NUL for each character of the spans, so that a later rule finds nothing there."""
    return spliced(text, ((start, end, "\0" * (end - start)) for start, end, _ in spans))
