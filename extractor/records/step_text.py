"""A step as one text that a person can read and edit."""

import json
import re
from collections.abc import Mapping, Sequence

from extractor.errors import InputError
from extractor.records.episode import Step

_CALL = re.compile(r"\s*([^\s(][^(]*)\((.*)\)\s*", re.DOTALL)


def step_text(step: Step) -> str:
    """What was said or done, or a call such as `refund({"amount": 50})`."""
    if step.kind != "tool":
        return step.text
    return f"{step.tool}({json.dumps(step.arguments, ensure_ascii=False) if step.arguments else ''})"


def corrected_steps(steps: Sequence[Step], texts: Mapping[int, str]) -> list[Step] | None:
    """`texts` has the new text for some steps, by their number from 1. A blank one drops its step."""
    if not texts:
        return None
    return [
        _corrected(step, texts[number], number) if number in texts else step
        for number, step in enumerate(steps, 1)
        if texts.get(number, "kept").strip()
    ]


def _corrected(step: Step, text: str, number: int) -> Step:
    if step.kind != "tool":
        return step.model_copy(update={"text": text.strip()})
    call = _CALL.fullmatch(text)
    try:
        arguments = json.loads(call[2].strip() or "{}") if call else None
    except (ValueError, RecursionError):
        arguments = None
    if call is None or not isinstance(arguments, dict):
        raise InputError(f'Step {number} is a call, so write it like refund({{"amount": 50}}).')
    return step.model_copy(update={"tool": call[1].strip(), "arguments": arguments})
