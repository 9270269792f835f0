"""The parts of an episode that code copies from the transcript: steps, quotes and the user's words."""

from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from typing import Any, Literal

from extractor.records import Message, Quote, Role, Step
from extractor.text import phrases
from extractor.text.shell import is_shell
from extractor.text.strings import elide, shorten, without_base64
from extractor.text.tools import ToolUse, error_line, error_text, passing_summary, tool_uses

MAX_STEPS = 200
MAX_USER_TURNS = 40
QUOTE_LENGTH = 300
REPLY_LENGTH = 600
ARGUMENT_LENGTH = 1000
ERROR_LENGTH = 200
_DEED = attrgetter("tool", "arguments", "text", "error")


def steps(messages: Sequence[Message], first: int, last: int) -> list[Step]:
    found = [
        Step(message=number, kind="reply", text=shorten(without_base64(message.content), REPLY_LENGTH))
        for number, message in enumerate(messages[first - 1 : last], first)
        if message.role == "assistant" and message.content.strip()
    ]
    found += map(_tool_step, tool_uses(messages, first, last))
    return _capped(_folded(sorted(found, key=lambda step: step.message)))


def user_turns(messages: Sequence[Message], first: int, last: int) -> list[str]:
    turns = [
        shorten(without_base64(m.content), 500)
        for m in messages[first - 1 : last]
        if m.role == "user" and m.content.strip()
    ]
    return turns if len(turns) <= MAX_USER_TURNS else turns[: MAX_USER_TURNS - 10] + turns[-10:]


def quotes(messages: Sequence[Message], numbers: Sequence[int], first: int, last: int) -> list[Quote]:
    """The beginnings of the cited messages. With fewer than two, the request and its answer are added."""
    quotable = [
        n
        for n in range(first, last + 1)
        if messages[n - 1].role != "system" and messages[n - 1].content.strip()
    ]
    cited = [number for number in dict.fromkeys(numbers) if number in quotable][:5]
    if len(cited) < 2:
        cited += _first_of_substance(messages, quotable, "user")
        cited += _first_of_substance(messages, quotable[::-1], "assistant")
    return [
        Quote(message=n, role=messages[n - 1].role, text=messages[n - 1].content.strip()[:QUOTE_LENGTH])
        for n in sorted(set(cited))
    ]


def _first_of_substance(messages: Sequence[Message], numbers: list[int], role: Role) -> list[int]:
    """The first of the role's turns that is more than a courtesy, else its first of all, if it has any."""
    turns = [number for number in numbers if messages[number - 1].role == role]
    telling = (number for number in turns if not phrases.is_courtesy(messages[number - 1].content))
    return list(islice(telling, 1)) or turns[:1]


def thoughts_source(messages: Sequence[Message], first: int, last: int) -> Literal["recorded", "inferred"]:
    span = messages[first - 1 : last]
    is_recorded = any(m.reasoning or any(call.name == "think" for call in m.tool_calls) for m in span)
    return "recorded" if is_recorded else "inferred"


def _tool_step(use: ToolUse) -> Step:
    error = result = None
    if use.result and use.failed:
        error = error_line(error_text(use.result), ERROR_LENGTH) or "failed"
    elif use.result and is_shell(use.call.name):
        result = passing_summary(use.result.content)
    arguments = _shortened(use.call.arguments)
    return Step(
        message=use.number, kind="tool", tool=use.call.name, arguments=arguments, result=result, error=error
    )


def _folded(steps: list[Step]) -> list[Step]:
    """A run of the very same call or reply becomes its first step with a count."""
    folded: list[Step] = []
    for step in steps:
        if folded and _DEED(folded[-1]) == _DEED(step):
            folded[-1] = folded[-1].model_copy(update={"repeats": folded[-1].repeats + 1})
        else:
            folded.append(step)
    return folded


def _capped(steps: list[Step]) -> list[Step]:
    """Of too many steps, keep both ends and put a count in place of the middle."""
    if len(steps) <= MAX_STEPS:
        return steps
    half = MAX_STEPS // 2
    middle = steps[half:-half]
    errors = sum(step.repeats for step in middle if step.error)
    text = f"{sum(step.repeats for step in middle)} more steps, {errors} of them failed"
    return [*steps[:half], Step(message=middle[0].message, kind="action", text=text), *steps[-half:]]


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value[:20]] + (
            [f"…{len(value) - 20} more"] if len(value) > 20 else []
        )
    return elide(without_base64(value), ARGUMENT_LENGTH) if isinstance(value, str) else value
