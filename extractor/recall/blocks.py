"""What a prompt says about each recalled record, before it is given a format."""

import re
from dataclasses import dataclass

from extractor.records import Step, StoredEpisode
from extractor.records.knowledge import Lesson, Preference
from extractor.records.moments import Caution, Fix, NextStep
from extractor.text import shorten, strings_in, unquoted

# Episodes that no model wrote: all their text is somebody's own words.
_QUOTED = ("verbatim", "task")
_VALUE = re.compile(
    r"""["“][^"”]{1,300}["”]|(?<!\w)'[^']{1,300}'(?!\w)|(?<![\w\[])[$€£#]?[\w@-]*[\d@][\w@-]*(?:[.,:/]\w+)*"""
)


@dataclass(frozen=True)
class Block:
    kind: str
    attributes: dict[str, str]
    situation: list[tuple[str, str]]
    response: list[tuple[str, str]]


def episode_block(
    episode: StoredEpisode, viewer: str | None, max_steps: int, length: int, *, for_template: bool = False
) -> Block | None:
    """None when nothing of it may be shown to this viewer. A template needs every field by its name."""
    is_foreign = episode.user is not None and episode.user != viewer
    is_warning = episode.outcome in ("failure", "partial")
    steps = [] if is_warning else _steps(episode.steps, is_foreign, max_steps, length)
    fields = {name: unquoted(value) for name, value in episode.content.items() if value and name != "avoid"}
    if is_warning:
        # Neither the reasoning nor the steps: an agent copies what it is shown.
        fields = {
            "situation": episode.situation,
            "result": fields.get("result", ""),
            "avoid": episode.avoid or "",
        }
    elif episode.model in _QUOTED and steps and not for_template:
        fields.pop("action", None)
        if episode.model == "verbatim":
            fields.pop("result", None)
    if episode.thoughts_source == "inferred" and not for_template:
        fields = {
            ("inferred_thoughts" if name == "thoughts" else name): text for name, text in fields.items()
        }
    if is_foreign and episode.model in _QUOTED:
        is_ours = episode.outcome_source == "signal" and episode.model == "verbatim"
        fields = {"avoid": fields["avoid"]} if is_warning and is_ours else {}
        if not steps and not fields:
            return None
        fields = {"situation": "A similar case of another user; the wording is withheld.", **fields}
    elif is_foreign:
        fields = {name: without_values(text, episode) for name, text in fields.items()}
    lines = [(name, shorten(text, length)) for name, text in fields.items() if text]
    outcome = "unconfirmed" if episode.outcome == "unknown" else episode.outcome
    attributes = {"date": f"{episode.occurred_at:%Y-%m-%d}", "outcome": outcome}
    return Block("warning" if is_warning else "example", attributes, lines[:1], lines[1:] + steps)


def lesson_block(lesson: Lesson, length: int) -> Block:
    attributes = {"status": lesson.state, "basis": shorten(lesson.basis, 120)}
    if lesson.since and lesson.until:
        attributes["seen"] = f"{lesson.since:%Y-%m-%d} to {lesson.until:%Y-%m-%d}"
    fields = {"when": lesson.applies_when, "do": lesson.do, "avoid": lesson.avoid}
    return Block(
        "lesson", attributes, [(name, shorten(text, length)) for name, text in fields.items() if text], []
    )


def preference_block(preference: Preference, length: int) -> Block:
    fields = {
        "subject": preference.subject,
        "only_for": preference.context,
        "preferred": preference.value,
        "note": "The current request overrides this, and it permits no action.",
    }
    attributes = {"date": f"{preference.stated_at:%Y-%m-%d}", "basis": preference.basis}
    return Block(
        "preference", attributes, [(name, shorten(text, length)) for name, text in fields.items()], []
    )


def moment_block(record: NextStep | Fix | Caution, length: int) -> Block:
    seen = {"cases": str(record.support)}
    if isinstance(record, NextStep):
        step = Step(**record.model_dump(include={"message", "kind", "text", "tool", "arguments"}))
        return Block("next_step", seen, [_step(step, False, length)], [])
    steps = [record.failed, *record.steps] if isinstance(record, Fix) else [record.failed]
    kind = "fix" if isinstance(record, Fix) else "caution"
    return Block(kind, seen, [_step(step, False, length) for step in steps], [])


def _steps(steps: list[Step], is_foreign: bool, limit: int, length: int) -> list[tuple[str, str]]:
    shown = [step for step in steps if step.kind == "tool" or not is_foreign]
    # Tool calls say more than replies, and the early replies more than the closing ones.
    kept = set(sorted(range(len(shown)), key=lambda at: (shown[at].kind == "reply", at))[:limit])
    lines = [_step(step, is_foreign, length) for at, step in enumerate(shown) if at in kept]
    if lines and (left_out := len(shown) - len(lines)):
        lines.append(("omitted", f"{left_out} more steps"))
    return lines


def _step(step: Step, is_foreign: bool, length: int) -> tuple[str, str]:
    text = shorten(step.text, length // 2)
    if step.kind == "tool":
        arguments = [
            name if is_foreign else f"{name}={unquoted(value)}" for name, value in step.arguments.items()
        ]
        text = f"{shorten(step.tool or '', 80)}({shorten(', '.join(arguments), length // 2)})"
    elif step.result:
        text += f" -> {shorten(step.result, length // 4)}"
    if step.repeats > 1:
        text += f" ({step.repeats} times)"
    if step.error:
        text += " FAILED" if is_foreign else f" FAILED: {shorten(step.error, length // 3)}"
    return {"tool": "call", "reply": "reply", "action": "step"}[step.kind], text


def without_values(text: str, episode: StoredEpisode) -> str:
    """Prose without its numbers, ids, quotations and whatever the episode passed to a tool."""
    values = {value for step in episode.steps for value in strings_in(step.arguments) if len(value) > 3}
    for value in sorted(values, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "…", text)
    return _VALUE.sub("…", text)
