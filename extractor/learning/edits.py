"""Put a person's words into an episode, and note which words those are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from extractor.errors import InputError
from extractor.pipeline.extract.schema import Schema
from extractor.pipeline.extract.verbatim import joined_steps
from extractor.pipeline.judge.outcome import edited_fields_of
from extractor.privacy.redact import Redactor
from extractor.records import EpisodeState, Outcome, Step, StoredEpisode
from extractor.records.base import storable, validated
from extractor.records.episode import QUOTING_WRITERS, Account
from extractor.sharing import added_passages
from extractor.text.strings import strings_in

# Every episode has these two beside its content, and a schema's own field of that name is the same text.
_ADVICE = ("takeaway", "avoid")


@dataclass(frozen=True)
class Edit:
    """What to change. None leaves a field as it is."""

    content: Mapping[str, Any] | None = None
    takeaway: str | None = None
    avoid: str | None = None
    steps: Sequence[Step | Mapping[str, Any]] | None = None
    outcome: Outcome | None = None
    state: EpisodeState | None = None
    approved: bool | None = None
    tags: Sequence[str] | None = None
    metadata: Mapping[str, Any] | None = None


def rewritten(episode: StoredEpisode, edit: Edit, schema: Schema | None, redactor: Redactor) -> StoredEpisode:
    """The episode with the edit's texts in it.

    A form sends every field back, so only the fields that differ count as the person's own.
    """
    redactor.continue_after(episode.model_dump_json())
    given = dict(edit.content or {})
    advice = _changed_advice(episode, edit, given, redactor)
    fields = {
        name: value
        for name, value in given.items()
        if name not in _ADVICE and (name not in episode.content or episode.content[name] != value)
    }
    fields = redactor.value(storable(fields))
    others = _changed_steps(episode, edit, redactor) | _changed_labels(episode, edit, redactor)
    names = [*fields, *advice, *others]
    if not names:
        return episode

    fields |= {name: text or "" for name, text in advice.items() if name in episode.content}
    content = _valid_content(episode, fields, schema) if fields else episode.content
    edited_fields = list(dict.fromkeys([*edited_fields_of(episode), *names]))
    if "steps" in others and episode.model in QUOTING_WRITERS and "action" not in edited_fields:
        # Where no model wrote the episode, its `action` is only its steps joined together.
        content = content | {"action": joined_steps(others["steps"]) or "(no step was kept)"}
    after = episode.model_copy(
        update={
            "content": content,
            **advice,
            **others,
            "edited": True,
            "edited_fields": edited_fields,
            "overruled": _without(episode.overruled, names),
        }
    )
    return after.model_copy(update={"written_in_review": _written_in_review(episode, after, names)})


def _changed_advice(
    episode: StoredEpisode, edit: Edit, content: Mapping[str, Any], redactor: Redactor
) -> dict[str, str | None]:
    changed = {}
    for name in _ADVICE:
        offered = [text for text in (getattr(edit, name), content.get(name)) if text is not None]
        if not all(isinstance(text, str) for text in offered):
            raise InputError(f"The field {name} of episode {episode.id} needs text.")
        current = getattr(episode, name) or episode.content.get(name) or ""
        new = next((text for text in offered if text != current), None)
        if new is not None:
            changed[name] = redactor.text(storable(new.strip())) or None
    return changed


def _changed_steps(episode: StoredEpisode, edit: Edit, redactor: Redactor) -> dict[str, Any]:
    if edit.steps is None:
        return {}
    steps = [
        step if step in episode.steps else _valid_step(step, number, redactor)
        for number, step in enumerate(edit.steps, 1)
    ]
    return {"steps": steps} if steps != episode.steps else {}


def _valid_step(given: object, number: int, redactor: Redactor) -> Step:
    if not isinstance(given, Step | Mapping):
        raise InputError(f"Step {number} must be a Step, or a dict of its fields.")
    try:
        step = validated(Step, **storable(given))
    except InputError as error:
        raise InputError(f"Step {number}: {error}") from None
    if not (step.tool if step.kind == "tool" else step.text.strip()):
        raise InputError(f"Step {number} needs a tool or a text. To drop it, leave it out.")
    texts = step.model_dump(include={"text", "arguments", "result", "error"})
    return step.model_copy(update=redactor.value(texts))


def _changed_labels(episode: StoredEpisode, edit: Edit, redactor: Redactor) -> dict[str, Any]:
    if isinstance(edit.tags, str):
        raise InputError("tags must be a list of strings.")
    changed = {}
    if edit.tags is not None and list(edit.tags) != episode.tags:
        changed["tags"] = redactor.value(storable(edit.tags))
    if edit.metadata:
        changed["metadata"] = episode.metadata | redactor.value(storable(edit.metadata))
    return changed


def _valid_content(episode: StoredEpisode, changed: dict[str, Any], schema: Schema | None) -> dict[str, Any]:
    content = episode.content | changed
    fields = schema.fields if schema else {}
    if unknown := sorted(changed.keys() - episode.content.keys() - fields.keys()):
        raise InputError(
            f"Episode {episode.id} has no field {unknown[0]}; it has {', '.join(episode.content)}."
        )
    for name, value in changed.items():
        old = episode.content.get(name)
        had_text = isinstance(old, str) and old
        has_text = isinstance(value, str) and value.strip()
        if had_text and not has_text and name not in _ADVICE:
            raise InputError(f"The field {name} of episode {episode.id} needs text.")
    # Verbatim episodes and tasks lack fields that a model has to write, and older ones may have others.
    required = set(schema.definition.get("required", ())) if schema else set()
    has_the_schemas_fields = required <= content.keys() <= fields.keys()
    return schema.validate(content) if schema and has_the_schemas_fields else content


def _without(account: Account | None, names: Sequence[str]) -> Account | None:
    """A text that a person replaced may be one that they wanted gone, so no copy of it stays."""
    replaced = {name: None for name in ("result", *_ADVICE) if name in names}
    return account and account.model_copy(update=replaced)


def _written_in_review(before: StoredEpisode, after: StoredEpisode, names: Sequence[str]) -> list[str]:
    old = _texts(before)
    new = _texts(after)
    added = [passage for name in names for passage in added_passages(old.get(name, ""), new.get(name, ""))]
    whole = "\n".join(new.values())
    return [passage for passage in dict.fromkeys([*before.written_in_review, *added]) if passage in whole]


def _texts(episode: StoredEpisode) -> dict[str, str]:
    steps = [[step.text, step.tool, step.arguments, step.result, step.error] for step in episode.steps]
    values = {**episode.content, **{name: getattr(episode, name) for name in _ADVICE}, "steps": steps}
    return {name: "\n".join(strings_in(value)) for name, value in values.items()}
