"""Which of an episode's steps matter to the reader, and how each is written."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from extractor.records import Step
from extractor.sharing.strict import WITHHELD
from extractor.text import shell
from extractor.text.strings import elide, shorten, unquoted

SHORT_EPISODE = 3
"""An episode with no more steps than this is shown whole, wherever the conversation is."""
COMING_FIRST = 3
COMMAND_LINES = 7

_READING_TOOL = re.compile(
    r"(?:^|[_.\W])(?i:get|list|search|find|look_?up|read|view|show|fetch|query|check|describe|grep|glob|ls"
    r"|think|calculate|todo)(?![a-z])"
)
_LIST = re.compile(r": (?:[-*•]|1\.|#+) ")
_CLOSING_QUESTION = re.compile(r"\b(?:Would|Could|Do|Is|Shall|Can|Which|What|How|Please)\b[^.?!]*\?$")
_GREETING = re.compile(
    r"(?:hello|hi)\b\W+(?:how (?:can|may) i (?:help|assist)(?: you)?(?: today)?\W*)?", re.I
)
_FAREWELL = re.compile(r"(?:thanks?(?: you)?\W+(?:and )?)?(?:good)?bye\W*", re.I)


class Line(NamedTuple):
    """A named text. Code keeps its line breaks and its angle brackets."""

    name: str
    text: str
    is_code: bool = False


def command_of(step: Step) -> str | None:
    return shell.command_of(step.tool, step.arguments)


def step_lines(steps: Sequence[Step], reached: int, limit: int, length: int) -> list[Line]:
    """Up to `limit` steps in their order. `reached` is the message number of the first still to come."""
    steps = _with_runs_folded(steps)
    kept = sorted(_by_importance(steps, reached if len(steps) > SHORT_EPISODE else 0)[:limit])
    lines = [step_line(steps[at], length) for at in kept]
    if lines and (left_out := len(steps) - len(kept)):
        lines.append(Line("omitted", f"{left_out} other step{'s' * (left_out > 1)}"))
    return lines


def what_was_done(steps: Sequence[Step], limit: int, length: int) -> str:
    """The errors, the changes and the last reply in one line, so that they cannot pass for an example."""
    telling = [at for at, step in enumerate(steps) if step.error or _changes_something(step)]
    kept = sorted({*telling, len(steps) - 1})[-limit:] if steps and limit else []
    return "; ".join(shorten(step_line(steps[at], length).text, length // 2) for at in kept)


def step_line(step: Step, length: int, *, with_values: bool = True) -> Line:
    text = _call(step, length, with_values) if step.kind == "tool" else _prose(step.text, length // 2)
    if step.result:
        text += f" -> {shorten(step.result, length // 4)}"
    space = "\n" if "\n" in text else " "
    if step.repeats > 1:
        text += f"{space}({step.repeats} times)"
    if step.error:
        says_nothing = step.error in (WITHHELD, "failed")
        text += f"{space}FAILED" if says_nothing else f"{space}FAILED: {shorten(step.error, length // 2)}"
    return Line({"tool": "call", "reply": "reply", "action": "step"}[step.kind], text, step.kind == "tool")


def _prose(text: str, length: int) -> str:
    """A list in a long reply holds one case's details. What leads up to it and the closing question teach."""
    if len(text) > length and (listing := _LIST.search(text)):
        question = _CLOSING_QUESTION.search(text, listing.end())
        text = f"{text[: listing.start() + 1]} … {question[0] if question else ''}"
    return shorten(text, length)


def _call(step: Step, length: int, with_values: bool) -> str:
    tool = shorten(step.tool or "", 80)
    command = command_of(step)
    if command and command != WITHHELD:
        lines = command.strip().split("\n")
        if len(lines) > COMMAND_LINES:
            lines[3:-2] = ["…"]
        shown = "\n".join(lines)
        return f"{tool}: {elide(shown, length)}"
    arguments = [
        f"{name}={unquoted(value)}" if with_values and value != WITHHELD else name
        for name, value in step.arguments.items()
    ]
    return f"{tool}({shorten(', '.join(arguments), length // 2)})"


def _with_runs_folded(steps: Sequence[Step]) -> list[Step]:
    """Five lookups with one tool, each for another id, teach no more than the first."""
    folded: list[Step] = []
    for step in steps:
        if folded and _is_another_lookup(folded[-1], step):
            folded[-1] = folded[-1].model_copy(update={"repeats": folded[-1].repeats + step.repeats})
        else:
            folded.append(step)
    return folded


def _is_another_lookup(last: Step, step: Step) -> bool:
    if step.kind != "tool" or step.tool != last.tool or step.arguments.keys() != last.arguments.keys():
        return False
    return not (last.error or step.error or command_of(step) or _changes_something(step))


def _by_importance(steps: Sequence[Step], reached: int) -> list[int]:
    """Places of steps. Of those already passed, only errors, recoveries and changes are of any use."""
    with_calls = {step.message for step in steps if step.kind == "tool"}
    deeds = [at for at, step in enumerate(steps) if step.kind != "reply" or step.message not in with_calls]
    deeds = [at for at in deeds if not _GREETING.fullmatch(steps[at].text)]
    # Of the calls that failed in one way, the last stands for all: it is the one that a recovery follows.
    last_failures = {steps[at].error: at for at in deeds}
    deeds = [at for at in deeds if not steps[at].error or last_failures[steps[at].error] == at]
    coming = [at for at in deeds if steps[at].message >= reached]
    passed = [at for at in reversed(deeds) if steps[at].message < reached]
    weighty = {at for at in deeds if not _only_looks(steps[at])}
    mending = [at for at in sorted(weighty) if steps[at].kind != "reply" and not steps[at].error]
    recoveries = [
        [at, *[then for then in mending if then > at][:1]]
        for at in (*coming, *passed)
        if steps[at].error and at in weighty
    ]
    changes = [at for at in (*reversed(coming), *passed) if _changes_something(steps[at])]
    rest = [at for at in coming if not _FAREWELL.fullmatch(steps[at].text)]
    ordered = [
        *[at for at in coming if reached or at in weighty][: COMING_FIRST if reached else 1],
        *(at for pair in recoveries[:2] for at in pair),
        *changes[:3],
        *(at for pair in recoveries[2:] for at in pair if at in coming),
        *sorted(rest, key=lambda at: (at not in weighty, steps[at].kind == "reply")),
        *(range(len(steps)) if len(steps) <= SHORT_EPISODE else ()),
    ]
    return list(dict.fromkeys(ordered))


def _only_looks(step: Step) -> bool:
    command = command_of(step)
    return shell.only_reads(step.tool, step.arguments) if command else step.tool == "think"


def _changes_something(step: Step) -> bool:
    if step.kind != "tool" or step.error:
        return False
    if command_of(step):
        return shell.edits_a_file(step.tool, step.arguments)
    return not _READING_TOOL.search(step.tool or "") and step.arguments.get("command") != "view"
