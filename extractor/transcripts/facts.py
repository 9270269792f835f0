"""The parts of an episode that code copies from the transcript: steps, quotes and the user's words."""

from collections.abc import Sequence
from typing import Any

from extractor.records import Message, Quote, Step
from extractor.text import elide, shorten
from extractor.transcripts.tools import tool_uses

MAX_STEPS = 200
MAX_USER_TURNS = 40
QUOTE_LENGTH = 300


def steps(messages: Sequence[Message], first: int, last: int) -> list[Step]:
    found = [
        Step(message=number, kind="reply", text=shorten(message.content, 400))
        for number, message in enumerate(messages[first - 1 : last], first)
        if message.role == "assistant" and message.content.strip()
    ]
    for use in tool_uses(messages, first, last):
        error = shorten(use.result.content, 200) or "failed" if use.result and use.failed else None
        arguments = _shortened(use.call.arguments)
        found.append(
            Step(message=use.number, kind="tool", tool=use.call.name, arguments=arguments, error=error)
        )
    return _capped(_folded(sorted(found, key=lambda step: step.message)))


def user_turns(messages: Sequence[Message], first: int, last: int) -> list[str]:
    turns = [
        shorten(m.content, 500) for m in messages[first - 1 : last] if m.role == "user" and m.content.strip()
    ]
    return turns if len(turns) <= MAX_USER_TURNS else turns[: MAX_USER_TURNS - 10] + turns[-10:]


def quotes(messages: Sequence[Message], numbers: Sequence[int], first: int, last: int) -> list[Quote]:
    """Exact beginnings of the cited messages; without a usable citation, the request and the last reply."""
    quotable = [
        n
        for n in range(first, last + 1)
        if messages[n - 1].role != "system" and messages[n - 1].content.strip()
    ]
    cited = [number for number in dict.fromkeys(numbers) if number in quotable][:5]
    if len(cited) < 2:
        cited += [n for n in quotable if messages[n - 1].role == "user"][:1]
        cited += [n for n in quotable if messages[n - 1].role == "assistant"][-1:]
    return [
        Quote(message=n, role=messages[n - 1].role, text=messages[n - 1].content.strip()[:QUOTE_LENGTH])
        for n in sorted(set(cited))
    ]


def recorded_reasoning(messages: Sequence[Message], first: int, last: int) -> bool:
    span = messages[first - 1 : last]
    return any(m.reasoning or any(call.name == "think" for call in m.tool_calls) for m in span)


def _folded(steps: list[Step]) -> list[Step]:
    """A run of one tool, or of the same reply, becomes its first step with a count."""
    folded: list[Step] = []
    for step in steps:
        last = folded[-1] if folded else None
        if last and (last.tool, last.text, last.error) == (step.tool, step.text, step.error):
            folded[-1] = last.model_copy(update={"repeats": last.repeats + 1})
        else:
            folded.append(step)
    return folded


def _capped(steps: list[Step]) -> list[Step]:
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
    return elide(value, 300) if isinstance(value, str) else value
