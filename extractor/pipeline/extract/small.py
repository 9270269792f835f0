"""What a small model is given: one case at a time, its two ends only, and its outcome settled beforehand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from extractor.llm.request import Request, Send
from extractor.pipeline.extract.windows import size
from extractor.prompt_files import prompt
from extractor.records import Message, Outcome
from extractor.text.compact import Allowance, Line, compact, one_line
from extractor.text.signals import Signal, case_starts
from extractor.text.strings import elide

# Reading takes most of a small model's time, and it loses the thread in a long text.
_ALLOWANCE = Allowance(result=100, error=200, reply=240, argument=200, reasoning=100, diff=300, user_turn=360)
CASE_TOKENS = 400
_OPENING_LINES = 2
_VERDICT_ROOM = 24


class Verdict(BaseModel):
    """Answer the question."""

    answer: Literal["yes", "no"]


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
        room = CASE_TOKENS - sum(map(size, opening))
        ending: list[Line] = []
        while rest and (size(rest[-1]) <= room or len(ending) < _OPENING_LINES):
            room -= size(rest[-1])
            ending.insert(0, rest.pop())
        gap = ["(The middle is left out.)"] if rest else []
        return "\n".join([*map(_unnumbered, opening), *gap, *map(_unnumbered, ending)])


def find_cases(messages: Sequence[Message], keep_system: bool) -> list[Case]:
    lines = compact(messages, _ALLOWANCE, keep_system)
    starts = [1, *case_starts(messages)]
    ends = [start - 1 for start in starts[1:]] + [len(messages)]
    return [
        Case(first, last, [_fitting(line) for line in lines if first <= line.number <= last])
        for first, last in zip(starts, ends, strict=True)
    ]


def is_left_to_the_model(signal: Signal | None) -> bool:
    """Whether the wording of the case leaves its outcome open."""
    return signal is None or signal.kind == "open"


def ask_outcome(case: Case, signal: Signal | None, system: str, send: Send) -> Outcome:
    """Ask yes or no. The request begins as the episode's does, so that llama.cpp reads the case only once."""
    request = Request(system, case.text, Verdict, prompt("solved_small"), _VERDICT_ROOM)
    if signal:
        # The user had the last word, and a small model believes whatever it reads last.
        replies = [line for line in case.lines if line.role == "assistant"][-2:]
        text = "\n".join(map(_unnumbered, replies))
        request = Request(prompt("ending_small"), text, Verdict, prompt("satisfied_small"), _VERDICT_ROOM)
    return "success" if send(request)["answer"] == "yes" else "failure"


def _unnumbered(line: Line) -> str:
    return f"{line.role}: {one_line(line.text)}"


def _fitting(line: Line) -> Line:
    """A system prompt, or a message with many calls, has no limit of its own."""
    return Line(line.number, line.role, elide(line.text, CASE_TOKENS * 2))
