"""What a prompt says about each recalled record, before it is given a format."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from extractor.recall.steps import Line, step_line, step_lines, what_was_done
from extractor.recall.trails import standing_steps as standing_steps
from extractor.records import Step, StoredEpisode
from extractor.records.episode import QUOTING_WRITERS
from extractor.records.knowledge import Lesson, Preference
from extractor.records.moments import Caution, Fix, NextStep, Takeaway
from extractor.sharing.strict import WITHHELD_SITUATION
from extractor.text.strings import shorten, unquoted

Kind = Literal[
    "takeaway", "example", "limit", "warning", "lesson", "preference", "fix", "caution", "next_step"
]
"""In the order of a prompt: what holds for this turn alone comes last."""

FULL_LENGTH = 500
DEEDS_IN_A_WARNING = 4


class Form(NamedTuple):
    """How much of a record is shown."""

    steps: int
    length: int
    """Of each text, in characters. At 0, an episode is only its takeaway."""


@dataclass(frozen=True)
class Block:
    """One record in a prompt."""

    kind: Kind
    attributes: dict[str, str]
    lines: list[Line]
    situation: Line | None = None
    """The one of `lines` that says what the user wanted."""


def episode_block(episode: StoredEpisode, form: Form, reached: int = 0) -> Block | None:
    """`episode` is one that the viewer may see. None if this form leaves nothing of it."""
    attributes = episode_attributes(episode)
    takeaway = [Line("takeaway", shorten(episode.takeaway, FULL_LENGTH))] if episode.takeaway else []
    if not form.length:
        return Block(episode.purpose, attributes, takeaway) if takeaway else None
    steps = []
    if episode.purpose == "example":
        steps = step_lines(standing_steps(episode), reached, form.steps, form.length)
        fields = _example_fields(episode, has_steps=bool(steps))
    else:
        fields = _warning_fields(episode, form)
    prose = [
        Line(name, shorten(text, form.length * (2 if name == "what_was_done" else 1)))
        for name, text in fields.items()
        if text
    ]
    return Block(episode.purpose, attributes, [*takeaway, *prose, *steps], prose[0] if prose else None)


def episode_attributes(episode: StoredEpisode) -> dict[str, str]:
    outcome: str = "unconfirmed" if episode.outcome == "unknown" else episode.outcome
    if episode.purpose == "warning" and episode.outcome in ("success", "unknown"):
        outcome += ", but by a mistake"
    return {"date": f"{episode.occurred_at:%Y-%m-%d}", "outcome": outcome}


def has_something_to_show(copy: StoredEpisode) -> bool:
    """Whether another user's episode is left with more than a note that it is withheld."""
    has_steps = copy.purpose == "example" and bool(standing_steps(copy))
    return bool(copy.situation != WITHHELD_SITUATION or has_steps or copy.takeaway or copy.avoid)


def takeaway_block(takeaway: Takeaway) -> Block:
    date = f"{takeaway.occurred_at:%Y-%m-%d}"
    return Block("takeaway", {"date": date}, [Line("takeaway", takeaway.text)])


def lesson_block(lesson: Lesson, form: Form) -> Block:
    attributes = {"status": lesson.state, "basis": shorten(lesson.basis, 120)}
    if lesson.since and lesson.until:
        attributes["seen"] = f"{lesson.since:%Y-%m-%d} to {lesson.until:%Y-%m-%d}"
    fields = {"when": lesson.applies_when, "do": lesson.do, "avoid": lesson.avoid}
    return Block("lesson", attributes, _lines(fields, form))


def preference_block(preference: Preference, form: Form) -> Block:
    fields = {
        "subject": preference.subject,
        "only_for": preference.context,
        "preferred": preference.value,
        "note": "The current request overrides this, and it permits no action.",
    }
    attributes = {"date": f"{preference.stated_at:%Y-%m-%d}", "basis": preference.basis}
    return Block("preference", attributes, _lines(fields, form))


def next_step_block(next_step: NextStep, form: Form) -> Block:
    step = Step.model_construct(
        kind=next_step.kind, text=next_step.text, tool=next_step.tool, arguments=next_step.arguments
    )
    # The values belong to another case, and an agent would copy them.
    line = step_line(step, form.length, with_values=False)
    return Block("next_step", {"cases": f"{next_step.support} of {next_step.out_of}"}, [line])


def fix_block(fix: Fix, form: Form) -> Block:
    name = "got_past_it_with" if fix.worked else "tried_in_vain"
    lines = [step_line(fix.failed, form.length)._replace(name="failed")]
    lines += [step_line(step, form.length)._replace(name=name) for step in fix.steps]
    cases = f"{fix.support} case{'s' * (fix.support != 1)}"
    return Block("fix", {"outcome": f"worked in {cases}" if fix.worked else f"none found in {cases}"}, lines)


def caution_block(caution: Caution, form: Form) -> Block:
    line = step_line(caution.failed, form.length, with_values=False)
    return Block("caution", {"cases": f"{caution.support} of {caution.out_of}"}, [line])


def _lines(fields: dict[str, str], form: Form) -> list[Line]:
    return [Line(name, shorten(text, form.length)) for name, text in fields.items() if text]


def _example_fields(episode: StoredEpisode, has_steps: bool) -> dict[str, str]:
    fields = {name: unquoted(value) for name, value in episode.content.items() if value}
    if episode.takeaway:
        fields.pop("takeaway", None)
    if "avoid" in episode.edited_fields or "avoid" in episode.content:
        fields["avoid"] = episode.avoid or fields.get("avoid", "")
    # The first release did not note which field a person had edited.
    is_edited_somewhere = episode.edited and not episode.edited_fields
    # A verbatim result quotes the last replies, which a person may have replaced or dropped.
    has_corrected_steps = bool({"action", "steps"}.intersection(episode.edited_fields))
    if episode.model in QUOTING_WRITERS and (has_steps or has_corrected_steps) and not is_edited_somewhere:
        repeating_the_steps = {"action"} if has_steps else set()
        repeating_the_steps |= {"result"} if episode.model == "verbatim" else set()
        for name in repeating_the_steps.difference(episode.edited_fields):
            fields.pop(name, None)
    if episode.thoughts_source == "inferred" and "thoughts" not in episode.edited_fields:
        return {("inferred_thoughts" if name == "thoughts" else name): text for name, text in fields.items()}
    return fields


def _warning_fields(episode: StoredEpisode, form: Form) -> dict[str, str]:
    """A warning has neither reasoning nor steps to follow, since an agent copies what it is shown."""
    texts = {name: unquoted(value) for name, value in episode.content.items() if value}
    fields = {"situation": episode.situation}
    if episode.purpose == "limit" and not episode.takeaway:
        fields["reason"] = texts.get("thoughts", "")
    if "action" in episode.edited_fields:
        fields["what_was_done"] = texts.get("action", "")
    elif episode.is_contradicted and "avoid" not in episode.edited_fields:
        # The prose was written for another outcome, and does not say what went wrong.
        deeds = what_was_done(episode.steps, min(form.steps, DEEDS_IN_A_WARNING) or 1, form.length)
        fields["what_was_done"] = deeds or texts.get("action", "")
    return fields | {"result": texts.get("result", ""), "avoid": episode.avoid or ""}
