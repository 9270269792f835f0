"""What a prompt says about each recalled record, before it is given a format."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Literal, NamedTuple

from extractor.recall.steps import (
    SLOT,
    Line,
    example_lines,
    refusal_in,
    standing_steps,
    step_line,
    what_was_done,
)
from extractor.records import Step, StoredEpisode
from extractor.records.episode import QUOTING_WRITERS
from extractor.records.knowledge import Lesson, Preference
from extractor.records.moments import Caution, Fix, NextStep, Takeaway
from extractor.text.strings import count, shorten, unquoted

Kind = Literal[
    "example", "limit", "warning", "takeaway", "lesson", "preference", "fix", "caution", "next_step"
]
"""In the order of a prompt: what holds for this turn alone comes last."""

FULL_LENGTH = 600
DEEDS_IN_A_WARNING = 4


class Form(NamedTuple):
    """How much of a record is shown. Takeaways, lessons and what a person wrote are whole in every form."""

    steps: int = 12
    length: int = FULL_LENGTH
    """Of each text, in characters."""
    is_brief: bool = False
    """An episode then leaves out the fields that its takeaway can stand for."""


WHOLE = Form()


@dataclass(frozen=True)
class Block:
    """One record in a prompt."""

    kind: Kind
    attributes: dict[str, str]
    lines: list[Line]
    situation: Line | None = None
    """The one of `lines` that says what the user wanted."""
    written: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)
    """Its text in each format so far. Fitting a budget asks for it many times."""

    @cached_property
    def has_slots(self) -> bool:
        return any(SLOT.search(line.text) for line in self.lines)


def episode_block(
    episode: StoredEpisode, form: Form, reached: int = 0, tools: Collection[str] | None = None
) -> Block:
    """`episode` is one that the viewer may see. For `reached` and `tools`, see `example_lines`."""
    steps = []
    if episode.purpose == "example":
        fields = _example_fields(episode)
        prose = (
            "" if episode.model in QUOTING_WRITERS else " ".join([episode.takeaway or "", *fields.values()])
        )
        steps = example_lines(
            episode, prose, limit=form.steps, length=form.length, reached=reached, tools=tools
        )
        if (
            episode.model in QUOTING_WRITERS
            and standing_steps(episode)
            and form.steps
            and not _is_edited(episode, "action")
        ):
            fields.pop("action", None)  # It is only the steps, joined together.
        needed = {"observation", "avoid", *list(fields)[:1], *([] if steps else ["action"])}
    else:
        fields = _warning_fields(episode, form)
        needed = set(fields) - {"result"}
    if form.is_brief and episode.takeaway:
        fields = {name: text for name, text in fields.items() if name in needed or _is_edited(episode, name)}
    lines = [
        Line(
            name,
            _one_line(text)
            if _is_edited(episode, name) or name == "what_was_done"
            else shorten(text, form.length),
        )
        for name, text in fields.items()
        if text
    ]
    situation = next((line for line in lines if fields[line.name] == episode.situation), None)
    takeaway = [Line("takeaway", _one_line(episode.takeaway))] if episode.takeaway else []
    return Block(episode.purpose, episode_attributes(episode), [*takeaway, *lines, *steps], situation)


def episode_attributes(episode: StoredEpisode) -> dict[str, str]:
    outcome: str = "unconfirmed" if episode.outcome == "unknown" else episode.outcome
    if episode.purpose == "warning" and episode.outcome in ("success", "unknown"):
        outcome += ", but by a mistake"
    elif episode.purpose == "limit":
        outcome = "handled rightly"
    return {"date": _date(episode.occurred_at), "outcome": outcome}


def takeaway_block(takeaway: Takeaway) -> Block:
    attributes = {"date": _date(takeaway.occurred_at)}
    if takeaway.purpose != "example":
        attributes["purpose"] = takeaway.purpose
    elif takeaway.outcome == "unknown":
        attributes["outcome"] = "unconfirmed"
    return Block("takeaway", attributes, [Line("takeaway", _one_line(takeaway.text))])


def lesson_block(lesson: Lesson) -> Block:
    attributes = {"status": "pinned" if lesson.pinned else lesson.state, "basis": shorten(lesson.basis, 120)}
    if lesson.since and lesson.until:
        attributes["seen"] = " to ".join(dict.fromkeys(map(_date, (lesson.since, lesson.until))))
    fields = {"when": lesson.applies_when, "do": lesson.do, "avoid": lesson.avoid}
    return Block("lesson", attributes, [Line(name, _one_line(text)) for name, text in fields.items() if text])


def preference_block(preference: Preference, form: Form = WHOLE) -> Block:
    fields = {
        "subject": preference.subject,
        "only_for": preference.context,
        "preferred": preference.value,
        "note": "The current request overrides this, and it permits no action.",
    }
    lines = [Line(name, shorten(text, form.length)) for name, text in fields.items() if text]
    return Block("preference", {"date": _date(preference.stated_at), "basis": preference.basis}, lines)


def next_step_block(next_step: NextStep, form: Form = WHOLE) -> Block:
    step = Step.model_construct(
        kind=next_step.kind, text=next_step.text, tool=next_step.tool, arguments=next_step.arguments
    )
    # The values belong to another case, and an agent would copy them.
    return Block("next_step", _counts(next_step), [step_line(step, form.length, with_values=False)])


def caution_block(caution: Caution, form: Form = WHOLE) -> Block:
    return Block("caution", _counts(caution), [step_line(caution.failed, form.length, with_values=False)])


def fix_block(fix: Fix, form: Form = WHOLE) -> Block:
    name = "got_past_it_with" if fix.worked else "tried_in_vain"
    lines = [step_line(fix.failed, form.length)._replace(name="failed")]
    lines += [step_line(step, form.length)._replace(name=name) for step in fix.steps]
    cases = count(fix.support, "case")
    outcome = f"worked in {cases}" if fix.worked else f"none found in {cases}"
    if misses := fix.out_of - fix.support:
        outcome += f" and not in {misses}"
    last = f"last on {_date(fix.last_seen)}{'; it has failed since' * fix.failed_since}"
    return Block("fix", {"outcome": outcome, "when": last}, lines)


def _counts(record: NextStep | Caution) -> dict[str, str]:
    return {"cases": f"{record.support} of {record.out_of}", "last": _date(record.last_seen)}


def _date(moment: datetime) -> str:
    return moment.date().isoformat()


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _is_edited(episode: StoredEpisode, name: str) -> bool:
    # The first release did not note which field a person had edited.
    return name in episode.edited_fields or (episode.edited and not episode.edited_fields)


def _texts(episode: StoredEpisode) -> dict[str, str]:
    """The fields of the schema, less any that could bring back a step that a person corrected."""
    texts = {name: unquoted(value) for name, value in episode.content.items() if value}
    # A verbatim result only quotes the last turns, which are mostly farewells.
    stale = {"result"} if episode.model == "verbatim" else set()
    if "steps" in episode.edited_fields and episode.model not in QUOTING_WRITERS:
        stale.add("action")
    return {name: text for name, text in texts.items() if name not in stale or _is_edited(episode, name)}


def _example_fields(episode: StoredEpisode) -> dict[str, str]:
    fields = _texts(episode)
    if episode.takeaway:
        fields.pop("takeaway", None)
    if "avoid" in episode.edited_fields or "avoid" in episode.content:
        fields["avoid"] = episode.avoid or fields.get("avoid", "")
    if episode.thoughts_source == "inferred" and "thoughts" not in episode.edited_fields:
        return {("inferred_thoughts" if name == "thoughts" else name): text for name, text in fields.items()}
    return fields


def _warning_fields(episode: StoredEpisode, form: Form) -> dict[str, str]:
    """A warning has neither reasoning nor steps to follow, since an agent copies what it is shown."""
    texts = _texts(episode)
    fields = {"situation": episode.situation}
    if episode.purpose == "limit" and not episode.takeaway:
        fields["reason"] = texts.get("thoughts", "")
    if "action" in episode.edited_fields:
        fields["what_was_done"] = texts.get("action", "")
    elif (episode.is_contradicted or episode.model == "verbatim") and "avoid" not in episode.edited_fields:
        # No prose says what went wrong: there is none, or it was written for another outcome.
        deeds = what_was_done(episode.steps, min(form.steps, DEEDS_IN_A_WARNING) or 1, form.length)
        fields["what_was_done"] = deeds or shorten(texts.get("action", ""), form.length)
    elif episode.purpose == "limit" and not form.is_brief:
        # It was right, so its words may be copied.
        fields["reply"] = refusal.text if (refusal := refusal_in(standing_steps(episode))) else ""
    return fields | {"result": texts.get("result", ""), "avoid": episode.avoid or ""}
