"""Cut a conversation into what one request can hold: windows for a capable model, cases for a small one."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from extractor.llm.meter import estimate_tokens
from extractor.records import Message
from extractor.text.compact import Allowance, Line, compact, one_line
from extractor.text.signals import case_starts
from extractor.text.strings import elide

# Reading takes most of a small model's time, and it loses the thread in a long text.
_ALLOWANCE = Allowance(result=100, error=200, reply=240, argument=200, reasoning=100, diff=300, user_turn=360)
_CASE_TOKENS = 400
_OPENING_LINES = 2


@dataclass(frozen=True)
class Case:
    """One request of the user's, from its first message to its last."""

    first: int
    last: int
    lines: list[Line]

    @property
    def text(self) -> str:
        """The opening, and as much of the ending as fits."""
        opening = self.lines[:_OPENING_LINES]
        rest = self.lines[_OPENING_LINES:]
        room = _CASE_TOKENS - sum(map(size, opening))
        ending: list[Line] = []
        while rest and (size(rest[-1]) <= room or len(ending) < _OPENING_LINES):
            room -= size(rest[-1])
            ending.insert(0, rest.pop())
        gap = ["(The middle is left out.)"] if rest else []
        return "\n".join([*map(_unnumbered, opening), *gap, *map(_unnumbered, ending)])

    @property
    def last_replies(self) -> str:
        return "\n".join([_unnumbered(line) for line in self.lines if line.role == "assistant"][-2:])


def find_cases(messages: Sequence[Message], keep_system: bool, first: int) -> list[Case]:
    """The cases from message `first` on, going by their wording."""
    lines = compact(messages, _ALLOWANCE, keep_system)
    starts = [first, *(start for start in case_starts(messages) if start > first)]
    ends = [start - 1 for start in starts[1:]] + [len(messages)]
    return [
        Case(start, end, [_fitting(line) for line in lines if start <= line.number <= end])
        for start, end in zip(starts, ends, strict=True)
    ]


def size(line: Line) -> int:
    return estimate_tokens(line.text) + 6


def windows(lines: Iterable[Line], tokens: int) -> Iterator[list[Line]]:
    left = deque(lines)
    while left:
        yield take_window(left, tokens)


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


def _unnumbered(line: Line) -> str:
    return f"{line.role}: {one_line(line.text)}"


def _fitting(line: Line) -> Line:
    """A system prompt, or a message with many calls, has no limit of its own."""
    return Line(line.number, line.role, elide(line.text, _CASE_TOKENS * 2))
