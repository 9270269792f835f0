"""What a prompt says about each recalled record, before it is given a format."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property, partial
from typing import Literal, NamedTuple

from extractor.recall.steps import (
    SLOT,
    ExampleSteps,
    Line,
    adds_to,
    refusal_in,
    standing_steps,
    step_line,
    what_was_done,
    without_tools,
)
from extractor.records import Step, StoredEpisode
from extractor.records.episode import QUOTING_WRITERS, joined_steps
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


Shaper = Callable[[Form], Block]
"""Gives one record in a form."""


def episode_shaper(episode: StoredEpisode, reached: int = 0, missing: Collection[str] = ()) -> Shaper:
    """`episode` is one that the viewer may see. For `reached` and `missing`, see `ExampleSteps`."""
    outcome: str = "unconfirmed" if episode.outcome == "unknown" else episode.outcome
    if episode.purpose == "limit":
        outcome = "handled rightly"
    elif episode.purpose == "warning" and episode.outcome in ("success", "unknown"):
        outcome += ", but by a mistake"
    attributes = {"date": _date(episode.occurred_at), "outcome": outcome}
    usable = partial(without_tools, missing=missing)
    takeaway = [Line("takeaway", _one_line(usable(episode.takeaway)))] if episode.takeaway else []
    is_quoted = episode.model in QUOTING_WRITERS
    example = _example_fields(episode)
    prose = "" if is_quoted else " ".join([episode.takeaway or "", *example.values()])
    to_follow = ExampleSteps(episode, prose, reached, missing) if episode.purpose == "example" else None
    is_only_steps = is_quoted and standing_steps(episode) and not _is_edited(episode, "action")
    if to_follow and is_only_steps:
        example["action"] = joined_steps(to_follow.steps)

    @cache
    def shape(form: Form) -> Block:
        steps = to_follow.lines(form.steps, form.length) if to_follow else []
        fields = example if to_follow else _warning_fields(episode, form, prose)
        spare = set()
        if form.is_brief and takeaway:
            needed = {*list(fields)[:1], "observation", "avoid", "" if steps else "action"}
            spare = fields.keys() - needed
        if is_only_steps and form.steps:
            spare.add("action")
        lines = []
        for name, text in fields.items():
            is_edited = _is_edited(episode, "steps" if name == "reply" else name)
            if text and (is_edited or name == "what_was_done"):
                lines.append(Line(name, _one_line(usable(text))))
            elif text and name not in spare:
                lines.append(Line(name, shorten(usable(text), form.length)))
        situation = next((line for line in lines if fields[line.name] == episode.situation), None)
        return Block(episode.purpose, attributes, [*takeaway, *lines, *steps], situation)

    return shape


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


def moment_block(record: NextStep | Caution, form: Form = WHOLE) -> Block:
    counts = {"cases": f"{record.support} of {record.out_of}", "last": _date(record.last_seen)}
    is_caution = isinstance(record, Caution)
    step = record.failed if isinstance(record, Caution) else Step.model_construct(**vars(record))
    # The values belong to another case, and an agent would copy them.
    return Block(
        "caution" if is_caution else "next_step", counts, [step_line(step, form.length, with_values=False)]
    )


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


def _warning_fields(episode: StoredEpisode, form: Form, prose: str) -> dict[str, str]:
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
    elif episode.purpose == "limit" and (refusal := refusal_in(standing_steps(episode))):
        # It was right, so its words may be copied.
        is_telling = refusal.edited or adds_to(refusal, prose, episode)
        fields["reply"] = step_line(refusal, form.length).text if is_telling else ""
    return fields | {"result": texts.get("result", ""), "avoid": episode.avoid or ""}
