"""The strict way of sharing: another user sees a model's prose without its values, and the names of calls."""

import re
from typing import Any

from extractor.records import Step, StoredEpisode
from extractor.sharing.copies import AnyEpisode, copy_with
from extractor.sharing.terms import QUOTED
from extractor.sharing.wording import without_orders
from extractor.text import strings_in, unquoted

WITHHELD = "…"
WITHHELD_SITUATION = "A similar case of another user; the wording is withheld."

_VALUE = re.compile(
    r"""["“][^"”]{1,300}["”]|(?<!\w)'[^']{1,300}'(?!\w)|(?<![\w\[])[$€£#]?[\w@-]*[\d@][\w@-]*(?:[.,:/]\w+)*"""
)


def strict_copy(episode: AnyEpisode) -> AnyEpisode | None:
    """None when nothing of it may be shown."""
    steps = [_call(step) for step in episode.steps if step.kind == "tool"]
    if episode.model not in QUOTED:
        content: dict[str, Any] = {
            name: value and without_values(unquoted(value), episode)
            for name, value in episode.content.items()
        }
        takeaway = episode.takeaway and without_values(episode.takeaway, episode)
        avoid = episode.avoid and without_values(episode.avoid, episode)
        return copy_with(episode, content=content, takeaway=takeaway, avoid=avoid, steps=steps)
    content = {"observation": WITHHELD_SITUATION}
    if episode.purpose == "example":
        return copy_with(episode, content=content, steps=steps) if steps else None
    # Only then was the warning worded by our code, and by none of the speakers.
    is_ours = episode.model == "verbatim" and episode.outcome_source == "signal"
    return copy_with(episode, content=content, avoid=episode.avoid) if is_ours and episode.avoid else None


def without_values(text: str, episode: StoredEpisode) -> str:
    """Prose without its numbers, ids, quotations and whatever the episode passed to a tool."""
    values = {value for step in episode.steps for value in strings_in(step.arguments) if len(value) > 3}
    for value in sorted(values, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", WITHHELD, text)
    return _VALUE.sub(WITHHELD, text)


def _call(step: Step) -> Step:
    return Step(
        message=step.message,
        kind="tool",
        tool=without_orders(step.tool or ""),
        arguments={without_orders(name): WITHHELD for name in step.arguments},
        error=step.error and WITHHELD,
        repeats=step.repeats,
    )
