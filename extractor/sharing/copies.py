"""The copy of an episode or a lesson that another user may see."""

import re
from typing import Any, TypeVar

from extractor.records import Step, StoredEpisode
from extractor.records.episode import Account
from extractor.records.knowledge import Lesson
from extractor.sharing.crowd import Crowd
from extractor.sharing.owner import Owner
from extractor.sharing.wording import Voice, Wording, is_readable

AnyEpisode = TypeVar("AnyEpisode", bound=StoredEpisode)

# Every other field of a copy has its default, so a field that is added later cannot leak by being overlooked.
_IMPERSONAL_FIELDS = """
id conversation_id scope kind outcome outcome_source conduct unaided_outcome told_outcome thoughts_source
first_message last_message state approved edited edited_fields usefulness occurred_at recorded_at model recipe
score why
""".split()
_RULES = ("takeaway", "avoid")
_SPEAKER = re.compile(r"(?:^| / |(?<=: ))(user|assistant|tool): ")


def copy_with(episode: AnyEpisode, **texts: Any) -> AnyEpisode:
    """The episode with these texts and no others. It has no owner, so it may be shown to anybody."""
    kept = {name: value for name, value in vars(episode).items() if name in _IMPERSONAL_FIELDS}
    if episode.overruled:
        kept["overruled"] = Account(outcome=episode.overruled.outcome, conduct=episode.overruled.conduct)
    return type(episode).model_construct(**kept, **texts)


def depersonalised(episode: AnyEpisode, crowd: Crowd) -> AnyEpisode | None:
    """None when too little is left to tell what the case was about."""
    owner = Owner.of(episode)
    wording = Wording(owner, crowd, getattr(episode, "written_in_review", ()))
    rules = {name: _rule(episode, name, wording, owner) for name in _RULES}
    content = {
        wording.name(name) if episode.edited else name: rules[name]
        if name in rules
        else _field(episode, name, wording)
        for name in episode.content
    }
    copy = copy_with(
        episode,
        content=content,
        user_turns=[wording.text(turn, "user") for turn in episode.user_turns],
        steps=[shown for step in episode.steps if (shown := _step(step, wording, episode.edited))],
        **rules,
    )
    if copy.purpose != episode.purpose:
        return None
    has_calls = any(step.kind == "tool" and is_readable(step.tool or "") for step in copy.steps)
    return copy if is_readable(copy.situation) or (copy.purpose == "example" and has_calls) else None


def depersonalised_lesson(lesson: Lesson, crowd: Crowd) -> Lesson | None:
    owner = Owner.of_texts([lesson.applies_when, lesson.do, lesson.avoid])
    wording = Wording(owner, crowd)
    # A task's goal is what its user asked for.
    applies_when = wording.text(lesson.applies_when, "user" if lesson.origin == "task" else "rule")
    rules = {name: wording.text(getattr(lesson, name), "rule") for name in ("do", "avoid")}
    rules = {name: text if is_readable(text) else "" for name, text in rules.items()}
    if not (is_readable(applies_when) and any(rules.values())):
        return None
    return lesson.model_copy(update={"applies_when": applies_when, **rules, "user": None, "links": []})


def _rule(episode: StoredEpisode, name: str, wording: Wording, owner: Owner) -> str | None:
    text = getattr(episode, name) or episode.content.get(name)
    # A writer that has read a planted order may have obeyed it, in words of its own.
    is_suspect = owner.tried_a_takeover and name not in episode.edited_fields and not episode.approved
    if not isinstance(text, str) or is_suspect:
        return None
    shown = wording.text(text, "rule", may_be_reviewed=True)
    return shown if is_readable(shown) else None


def _field(episode: StoredEpisode, name: str, wording: Wording) -> Any:
    value = episode.content[name]
    if episode.model == "verbatim" and name == "result" and isinstance(value, str):
        verdict, *parts = _SPEAKER.split(value)
        return wording.text(verdict, "agent", may_be_reviewed=True) + " / ".join(
            f"{role}: {wording.text(text, 'user' if role == 'user' else 'agent', may_be_reviewed=True)}"
            for role, text in zip(parts[::2], parts[1::2], strict=True)
            if role != "tool"
        )
    is_the_request = name == "observation" and episode.model in ("verbatim", "task")
    voice: Voice = "user" if is_the_request else "agent"
    if isinstance(value, str) and " " in value.strip():
        return wording.text(value, voice, may_be_reviewed=True)
    # A schema's own field, such as `customer`, says what its value is.
    (shown,) = wording.data({name: value}, voice, may_be_reviewed=True).values()
    return shown


def _step(step: Step, wording: Wording, is_edited: bool) -> Step | None:
    text = wording.text(step.text, "agent", may_be_reviewed=is_edited) if step.text else ""
    if step.kind == "reply" and not is_readable(text):
        return None
    return Step.model_construct(
        message=step.message,
        kind=step.kind,
        repeats=step.repeats,
        text=text,
        tool=step.tool and wording.name(step.tool),
        arguments=wording.data(step.arguments, "argument", may_be_reviewed=is_edited),
        result=step.result and wording.text(step.result, "agent"),
        error=step.error and wording.text(step.error, "agent"),
    )
