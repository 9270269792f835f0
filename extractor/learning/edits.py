"""Put a person's words into an episode, and keep two people's edits from overwriting each other."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from extractor.errors import ConflictError, InputError
from extractor.pipeline.extract.schema import Schema
from extractor.pipeline.replacement import is_same_step, with_steps
from extractor.privacy.redact import PLACEHOLDER, Redactor
from extractor.records import EpisodeState, Outcome, Step, StoredEpisode
from extractor.records.base import JsonObject, Record, Text, digest, storable
from extractor.sharing import added_passages
from extractor.text.strings import strings_in

_CALL = re.compile(r"\s*([^\s(][^(]*)\((.*)\)\s*", re.DOTALL)
# Every episode has these two beside its content, and a schema's own field of that name is the same text.
_ADVICE = ("takeaway", "avoid")


class Correction(Record):
    """What to change. None leaves a field as it is."""

    content: JsonObject | None = None
    takeaway: Text | None = None
    avoid: Text | None = None
    steps: Annotated[list[Step] | None, BeforeValidator(lambda steps: storable(steps))] = None
    outcome: Outcome | None = None
    state: EpisodeState | None = None
    approved: bool | None = None
    tags: list[Text] | None = None
    metadata: JsonObject | None = None


def check_unchanged(seen: StoredEpisode, current: StoredEpisode) -> None:
    """Raise `ConflictError` unless the episode still says what a person read before deciding about it."""
    was, now = (_editable(one) | {"tags": one.tags, "outcome": one.outcome} for one in (seen, current))
    if names := ", ".join(name for name in now if now[name] != was.get(name)):
        raise ConflictError(f"Episode {seen.id} was changed after you read it ({names}). Nothing was saved.")


def rewritten(
    episode: StoredEpisode, edit: Correction, schema: Schema | None, redactor: Redactor
) -> StoredEpisode:
    """The episode with the edit's texts in it.

    A form sends every field back, so only the fields that differ count as the person's own.
    """
    redactor.continue_after(episode.model_dump_json())
    advice = _changed_advice(episode, edit, redactor)
    fields = {
        name: redactor.value(value)
        for name, value in (edit.content or {}).items()
        if name not in _ADVICE and (name not in episode.content or episode.content[name] != value)
    }
    steps = [_persons_step(step, at, episode, redactor) for at, step in enumerate(edit.steps or (), 1)]
    has_new_steps = edit.steps is not None and steps != episode.steps
    labels = {"tags": redactor.value(edit.tags)} if edit.tags not in (None, episode.tags) else {}
    labels |= {"metadata": episode.metadata | redactor.value(edit.metadata)} if edit.metadata else {}
    names = [*fields, *advice, *["steps"] * has_new_steps, *labels]
    if not names:
        return episode

    fields |= {name: text or "" for name, text in advice.items() if name in episode.content}
    # A text that a person replaced may be one that they wanted gone, so no copy of it stays.
    replaced = {name: None for name in ("result", *_ADVICE) if name in names}
    changes = {
        "content": _valid_content(episode, fields, schema) if fields else episode.content,
        "edited": True,
        "edited_fields": list(dict.fromkeys([*episode.edited_fields, *names])),
        "overruled": episode.overruled and episode.overruled.model_copy(update=replaced),
    }
    after = episode.model_copy(update=changes | advice | labels)
    after = with_steps(after, steps) if has_new_steps else after
    return after.model_copy(update={"written_in_review": _written_in_review(episode, after, names)})


def new_placeholders(before: StoredEpisode, after: StoredEpisode) -> list[str]:
    """What redaction put into an edit, such as `[EMAIL_2]`, so that the editor can be told."""
    old, new = (
        {found[0] for found in PLACEHOLDER.finditer(one.model_dump_json())} for one in (before, after)
    )
    return sorted(new - old)


def _changed_advice(episode: StoredEpisode, edit: Correction, redactor: Redactor) -> dict[str, str | None]:
    changed = {}
    for name in _ADVICE:
        current = getattr(episode, name) or episode.content.get(name) or ""
        offered = (getattr(edit, name), (edit.content or {}).get(name))
        new = next((text for text in offered if text not in (None, current)), None)
        if isinstance(new, str):
            changed[name] = redactor.text(new.strip()) or None
        elif new is not None:
            raise InputError(f"The field {name} of episode {episode.id} needs text.")
    return changed


def _persons_step(step: Step, number: int, episode: StoredEpisode, redactor: Redactor) -> Step:
    if unchanged := next((known for known in episode.steps if is_same_step(known, step)), None):
        return unchanged
    if not (step.tool if step.kind == "tool" else step.text.strip()):
        raise InputError(f"Step {number} needs a tool or a text. To drop it, leave it out.")
    texts = step.model_dump(include={"text", "arguments", "result", "error"})
    return step.model_copy(update=redactor.value(texts) | {"edited": True, "detour": False})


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
    required = schema.required if schema else set()
    has_the_schemas_fields = required <= content.keys() <= fields.keys()
    return schema.validate(content) if schema and has_the_schemas_fields else content


def _written_in_review(before: StoredEpisode, after: StoredEpisode, names: Sequence[str]) -> list[str]:
    old, new = _texts(before), _texts(after)
    added = [passage for name in names for passage in added_passages(old.get(name, ""), new.get(name, ""))]
    whole = "\n".join(new.values())
    return [passage for passage in dict.fromkeys([*before.written_in_review, *added]) if passage in whole]


def _editable(episode: StoredEpisode) -> dict[str, Any]:
    steps = [[step.text, step.tool, step.arguments, step.result, step.error] for step in episode.steps]
    return episode.content | {"takeaway": episode.takeaway, "avoid": episode.avoid, "steps": steps}


def _texts(episode: StoredEpisode) -> dict[str, str]:
    return {name: "\n".join(strings_in(value)) for name, value in _editable(episode).items()}


# Steps as texts, for forms and the command line


def step_text(step: Step) -> str:
    """What was said or done, or a call such as `refund({"amount": 50})`."""
    if step.kind != "tool":
        return step.text
    return f"{step.tool}({json.dumps(step.arguments, ensure_ascii=False) if step.arguments else ''})"


def keyed_steps(steps: Sequence[Step]) -> dict[str, Step]:
    """The steps in order, each under a key that is its own for as long as nobody changes that very step.

    A step's number would pass to the next one when somebody else drops it.
    """
    seen: Counter[str] = Counter()
    keyed = {}
    for step in steps:
        key = f"{step.message}-{digest(step_text(step))[:8]}"
        seen[key] += 1
        keyed[f"{key}-{seen[key]}"] = step
    return keyed


def corrected_steps(steps: Sequence[Step], texts: Mapping[str, str]) -> list[Step] | None:
    """`texts` has the new text of some steps, by their keys. A blank one drops its step.

    Raises `ConflictError` if a key is no longer there.
    """
    keyed = keyed_steps(steps)
    if texts.keys() - keyed.keys():
        raise ConflictError("Somebody else has since changed or dropped that step. Nothing was saved.")
    corrected = [
        _corrected(step, texts[key], number) if key in texts else step
        for number, (key, step) in enumerate(keyed.items(), 1)
        if key not in texts or texts[key].strip()
    ]
    return corrected if texts else None


def _corrected(step: Step, text: str, number: int) -> Step:
    if step.kind != "tool":
        return step.model_copy(update={"text": text.strip()})
    call = _CALL.fullmatch(text)
    try:
        arguments = json.loads(call[2].strip() or "{}") if call else None
    except (ValueError, RecursionError):
        arguments = None
    if call is None or not isinstance(arguments, dict):
        raise InputError(f'Step {number} is a call, so write it like refund({{"amount": 50}}).')
    return step.model_copy(update={"tool": call[1].strip(), "arguments": arguments})
