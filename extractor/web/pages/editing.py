"""The form that edits an episode, and how two people's edits of it are merged."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from extractor.errors import InputError
from extractor.learning.edits import corrected_steps, keyed_steps, step_text
from extractor.records import StoredEpisode
from extractor.records.base import digest
from extractor.web.pages.frame import with_plain_newlines
from extractor.web.rendering import as_text, prose

_ADVICE = ("takeaway", "avoid")


@dataclass(frozen=True)
class Draft:
    """The form for one episode. Its fields are named `takeaway`, `content.result`, `step.<key>` and so on."""

    stored: dict[str, str]
    changed: dict[str, str]
    """The fields that this person has changed."""
    conflicts: list[str]
    """The changed fields that somebody else has changed too."""

    @property
    def texts(self) -> dict[str, str]:
        return self.stored | self.changed

    @property
    def steps(self) -> list[str]:
        return [name for name in self.stored if name.startswith("step.")]

    @property
    def lost_steps(self) -> list[str]:
        """What this person wrote for steps that somebody else has since changed or dropped."""
        return [
            self.changed[name]
            for name in self.conflicts
            if name.startswith("step.") and name not in self.stored
        ]

    def base(self, name: str) -> str:
        """A hash of the stored text. The form sends it back as `was.<name>`, to tell who changed it."""
        return _hash(self.stored.get(name, ""))


def draft_of(episode: StoredEpisode, fields: Mapping[str, str]) -> Draft:
    stored = _stored_texts(episode)
    changed = {}
    conflicts = []
    for name in fields:
        if name not in stored and f"was.{name}" not in fields:
            continue
        text = "" if f"drop.{name}" in fields else fields[name]
        base = fields.get(f"was.{name}")
        if _hash(text) == base or text == stored.get(name, ""):
            continue
        changed[name] = text
        if base != _hash(stored.get(name, "")):
            conflicts.append(name)
    return Draft(stored, changed, conflicts)


def update_arguments(episode: StoredEpisode, changed: Mapping[str, str]) -> dict[str, Any]:
    """The changed fields, as `memory.update` takes them."""
    content = {
        name: _value(name, old, changed[f"content.{name}"])
        for name, old in episode.content.items()
        if f"content.{name}" in changed
    }
    steps = {name.removeprefix("step."): text for name, text in changed.items() if name.startswith("step.")}
    tags = [tag.strip() for tag in changed["tags"].split(",") if tag.strip()] if "tags" in changed else None
    advice = {name: changed.get(name) for name in _ADVICE}
    return {"content": content, "steps": corrected_steps(episode.steps, steps), "tags": tags, **advice}


def _stored_texts(episode: StoredEpisode) -> dict[str, str]:
    """Each field's text, by its name in the form. A value that is not text is edited as JSON."""
    texts = {
        name if name in _ADVICE else f"content.{name}": as_text(value)
        for name, value in prose(episode).items()
    }
    texts |= {f"step.{key}": step_text(step) for key, step in keyed_steps(episode.steps).items()}
    texts["tags"] = ", ".join(episode.tags)
    return {name: with_plain_newlines(text) for name, text in texts.items()}


def _value(name: str, old: object, text: str) -> object:
    try:
        return text if isinstance(old, str) else json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(f'The field {name} must be JSON, such as "text", 3, ["a", "b"] or null.') from None


def _hash(text: str) -> str:
    return digest(text)[:12]
