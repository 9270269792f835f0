"""The copy of an episode or a lesson that another user may see."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from extractor.recent import Recent
from extractor.records import Step, StoredEpisode
from extractor.records.episode import QUOTING_WRITERS
from extractor.records.knowledge import Lesson
from extractor.sharing.crowd import Crowd
from extractor.sharing.owner import EpisodeOwner, Owner, field_slot
from extractor.sharing.ownerless import AnyEpisode, copy_with
from extractor.sharing.terms import asked_terms, shown_texts
from extractor.sharing.wording import Voice, Wording, is_readable

_RULES = ("takeaway", "avoid")
_KEPT = 1000
_SPEAKER = re.compile(r"(?:^| / |(?<=: ))(user|assistant|tool): ")


@dataclass
class Original:
    """One version of an episode, with the last copy that was made of it."""

    terms: frozenset[str]
    """Those whose counts decide how it is shown."""
    copied: tuple[Crowd, dict[str, Any]] | None = None
    """The counts that the copy was made with, and its texts."""

    def copy(self, episode: AnyEpisode, crowd: Crowd) -> AnyEpisode | None:
        crowd = Crowd(self.terms & crowd.common, self.terms & crowd.of_the_trade)
        copied = self.copied
        # The counts are compared, so a word stops being shown as soon as a user who had it is forgotten.
        if copied is None or copied[0] != crowd:
            copied = (crowd, _depersonalised_texts(episode, crowd))
            self.copied = copied
        return _shown(episode, copied[1])


class Originals:
    """Keeps what was worked out for the latest episodes, since an agent recalls them turn after turn."""

    def __init__(self) -> None:
        self._by_version: Recent[Original] = Recent(_KEPT)

    def of(self, episode: StoredEpisode) -> Original:
        stored = episode.model_dump_json(exclude={"score", "why", "usefulness"})
        version = hashlib.sha256(stored.encode()).digest()
        known = self._by_version.get(version)
        return known or self._by_version.put(version, Original(asked_terms(shown_texts(episode))))


def depersonalised(episode: AnyEpisode, crowd: Crowd) -> AnyEpisode | None:
    """None when too little is left to tell what the case was about."""
    return _shown(episode, _depersonalised_texts(episode, crowd))


def _depersonalised_texts(episode: StoredEpisode, crowd: Crowd) -> dict[str, Any]:
    owner = EpisodeOwner(episode)
    wording = Wording(owner, crowd, episode.written_in_review)
    rules = {name: _rule(episode, name, wording, owner) for name in _RULES}
    content = {
        name: (rules[name] or "") if name in rules else _field(episode, name, wording)
        for name in episode.content
    }
    steps = (_step(step, wording, "steps" in episode.edited_fields) for step in episode.steps)
    return {"content": content, "steps": list(filter(None, steps)), **rules}


def _shown(episode: AnyEpisode, texts: dict[str, Any]) -> AnyEpisode | None:
    shown = copy_with(episode, **texts)
    # Without its `avoid`, a warning could pass for a limit that the agent was right to keep.
    if shown.purpose != episode.purpose:
        return None
    has_calls = any(step.kind == "tool" and is_readable(step.tool or "") for step in shown.steps)
    return shown if is_readable(shown.situation) or (shown.purpose == "example" and has_calls) else None


def depersonalised_lesson(lesson: Lesson, crowd: Crowd) -> Lesson | None:
    owner = Owner([lesson.applies_when, lesson.do, lesson.avoid])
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
    shown = wording.text(text, "rule", is_edited=name in episode.edited_fields)
    return shown if is_readable(shown) else None


def _field(episode: StoredEpisode, name: str, wording: Wording) -> Any:
    value = episode.content[name]
    is_edited = name in episode.edited_fields
    if episode.model == "verbatim" and name == "result" and isinstance(value, str):
        return _last_turns(value, wording, is_edited)
    voice: Voice = "user" if name == "observation" and episode.model in QUOTING_WRITERS else "agent"
    # A schema's own field, such as `customer`, says what its value is, unless it holds prose.
    is_prose = isinstance(value, str) and value.count(" ") > 3
    return wording.data(value, voice, None if is_prose else field_slot(name), is_edited=is_edited)


def _last_turns(result: str, wording: Wording, is_edited: bool) -> str:
    """A verbatim result quotes several speakers. A tool's raw data is left out."""
    verdict, *parts = _SPEAKER.split(result)
    turns = [
        f"{role}: " + wording.text(text, "user" if role == "user" else "agent", is_edited=is_edited)
        for role, text in zip(parts[::2], parts[1::2], strict=True)
        if role != "tool"
    ]
    return wording.text(verdict, "agent", is_edited=is_edited) + " / ".join(turns)


def _step(step: Step, wording: Wording, is_edited: bool) -> Step | None:
    text = wording.text(step.text, "agent", is_edited=is_edited) if step.text else ""
    if step.kind == "reply" and not is_readable(text):
        return None
    return Step(
        message=step.message,
        kind=step.kind,
        repeats=step.repeats,
        text=text,
        tool=step.tool and wording.name(step.tool),
        arguments=wording.data(step.arguments, "argument", is_edited=is_edited),
        result=step.result and wording.text(step.result, "agent", is_edited=is_edited),
        error=step.error and wording.text(step.error, "agent", is_edited=is_edited),
    )
