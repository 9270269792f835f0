"""The strict way of sharing: another user sees a model's prose without its values, and the names of calls."""

import re
from typing import Any

from extractor.records import Step, StoredEpisode
from extractor.records.episode import QUOTING_WRITERS
from extractor.sharing.ownerless import AnyEpisode, copy_with
from extractor.text.strings import strings_in, unquoted

WITHHELD = "…"
WITHHELD_SITUATION = "A similar case of another user; the wording is withheld."

_VALUE = re.compile(
    r"""["“][^"”]{1,300}["”]|(?<!\w)'[^']{1,300}'(?!\w)|(?<![\w\[])[$€£#]?[\w@-]*[\d@][\w@-]*(?:[.,:/]\w+)*"""
)


def strict_copy(episode: AnyEpisode) -> AnyEpisode | None:
    """None when nothing of it may be shown."""
    steps = [_call(step) for step in episode.steps if step.kind == "tool"]
    if episode.model not in QUOTING_WRITERS:
        content: dict[str, Any] = {
            name: value and without_values(unquoted(value), episode)
            for name, value in episode.content.items()
        }
        takeaway = episode.takeaway and without_values(episode.takeaway, episode)
        avoid = episode.avoid and without_values(episode.avoid, episode)
        return copy_with(episode, content=content, takeaway=takeaway, avoid=avoid, steps=steps)
    content = {"observation": WITHHELD_SITUATION}
    rules = {
        name: without_values(text, episode)
        for name in ("takeaway", "avoid")
        if (text := getattr(episode, name)) and name in episode.edited_fields
    }
    # Then the warning was worded by our code, and by none of the speakers.
    if episode.model == "verbatim" and episode.outcome_source in ("signal", "person") and episode.avoid:
        rules.setdefault("avoid", episode.avoid)
    if episode.purpose != "example":
        steps = []
    return copy_with(episode, content=content, steps=steps, **rules) if steps or rules else None


def without_values(text: str, episode: StoredEpisode) -> str:
    """Prose without its numbers, ids, quotations and whatever the episode passed to a tool."""
    values = {value for step in episode.steps for value in strings_in(step.arguments) if len(value) > 3}
    for value in sorted(values, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", WITHHELD, text)
    return _VALUE.sub(WITHHELD, text)


def _call(step: Step) -> Step:
    from extractor.sharing.wording import without_orders

    return Step(
        message=step.message,
        kind="tool",
        tool=without_orders(step.tool or ""),
        arguments={without_orders(name): WITHHELD for name in step.arguments},
        error=step.error and WITHHELD,
        repeats=step.repeats,
    )
