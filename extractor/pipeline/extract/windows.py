"""Cut a long conversation into pieces that fit one request."""

from collections import deque

from extractor.llm.prices import estimate_tokens
from extractor.text.compact import Line


def size(line: Line) -> int:
    return estimate_tokens(line.text) + 6


def take_window(lines: deque[Line], tokens: int) -> list[Line]:
    """Remove and return the next lines that fit, ending before a user turn where one is in reach."""
    window: list[Line] = []
    used = 0
    while lines and used + size(lines[0]) <= tokens:
        used += size(lines[0])
        window.append(lines.popleft())
    if not lines:
        return window
    if size(lines[0]) > tokens and used < tokens // 2:
        return [*window, _take_part(lines, tokens - used)]
    for role in ("user", "assistant"):
        following = [*window, lines[0]]
        starts = [i for i in range(len(window) // 2 + 1, len(following)) if following[i].role == role]
        if starts:
            lines.extendleft(reversed(window[starts[-1] :]))
            return window[: starts[-1]]
    return window


def _take_part(lines: deque[Line], tokens: int) -> Line:
    """One message larger than a window is read in parts, all under its own number."""
    line = lines.popleft()
    length = max(1, len(line.text) * tokens // size(line) - 30)
    if (space := line.text.rfind(" ", length // 2, length)) > 0:
        length = space
    lines.appendleft(Line(line.number, line.role, line.text[length:].lstrip()))
    return Line(line.number, line.role, line.text[:length])
