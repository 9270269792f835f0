"""Put a person's words into an episode, and keep two people's edits from overwriting each other."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from extractor.errors import ConflictError, InputError
from extractor.pipeline.extract.schema import Schema
from extractor.pipeline.judge import edited_fields_of
from extractor.pipeline.replacement import is_same_step, with_steps
from extractor.privacy.redact import PLACEHOLDER, Redactor
from extractor.records import EpisodeState, Outcome, Step, StoredEpisode
from extractor.records.base import digest, storable, validated
from extractor.records.episode import Account
from extractor.sharing import added_passages
from extractor.text.strings import strings_in

_CALL = re.compile(r"\s*([^\s(][^(]*)\((.*)\)\s*", re.DOTALL)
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


def rebased(edit: Edit, seen: StoredEpisode, current: StoredEpisode) -> Edit:
    """An edit that was made on `seen`, less the fields that it only sends back unchanged.

    Raises `ConflictError` if somebody else has since changed a field that it changes, or anything that it
    approves or judges.
    """
    own = (*_ADVICE, "steps", "tags")

    def fields(source: Edit | StoredEpisode) -> dict[str, Any]:
        content = {f"content.{name}": value for name, value in (source.content or {}).items()}
        return storable(content | {name: getattr(source, name) for name in own})  # type: ignore[no-any-return]

    was, now = fields(seen), fields(current)
    given = {name: value for name, value in fields(edit).items() if value is not None or name not in own}
    mine = {name for name, value in given.items() if value != was.get(name) and (value or was.get(name))}
    theirs = {name for name, value in now.items() if value != was.get(name)}
    clashes = {name for name in mine & theirs if given[name] != now[name]}
    if (edit.approved and not current.approved) or edit.outcome not in (None, current.outcome):
        clashes |= (theirs - {"tags"}) | ({"outcome"} if seen.outcome != current.outcome else set())
    if clashes:
        names = ", ".join(sorted(name.removeprefix("content.") for name in clashes))
        raise ConflictError(
            f"Episode {current.id} was changed after you read it ({names}). Nothing was saved."
        )
    content = {name: value for name, value in (edit.content or {}).items() if f"content.{name}" in mine}
    return replace(edit, content=content, **dict.fromkeys(set(own) - mine))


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
    steps = others.pop("steps", None)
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
    if steps is not None:
        after = with_steps(after, steps)
    return after.model_copy(update={"written_in_review": _written_in_review(episode, after, names)})


def new_placeholders(before: StoredEpisode, after: StoredEpisode) -> list[str]:
    """What redaction put into an edit, such as `[EMAIL_2]`, so that the editor can be told."""
    old, new = (
        {found[0] for found in PLACEHOLDER.finditer(one.model_dump_json())} for one in (before, after)
    )
    return sorted(new - old)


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
    steps = [_persons_step(step, number, episode, redactor) for number, step in enumerate(edit.steps, 1)]
    return {"steps": steps} if steps != episode.steps else {}


def _persons_step(given: object, number: int, episode: StoredEpisode, redactor: Redactor) -> Step:
    if not isinstance(given, Step | Mapping):
        raise InputError(f"Step {number} must be a Step, or a dict of its fields.")
    try:
        step = validated(Step, **storable(given))
    except InputError as error:
        raise InputError(f"Step {number}: {error}") from None
    if unchanged := next((known for known in episode.steps if is_same_step(known, step)), None):
        return unchanged
    if not (step.tool if step.kind == "tool" else step.text.strip()):
        raise InputError(f"Step {number} needs a tool or a text. To drop it, leave it out.")
    texts = step.model_dump(include={"text", "arguments", "result", "error"})
    return step.model_copy(update=redactor.value(texts) | {"edited": True, "detour": False})


def _changed_labels(episode: StoredEpisode, edit: Edit, redactor: Redactor) -> dict[str, Any]:
    if isinstance(edit.tags, str) or not all(isinstance(tag, str) for tag in edit.tags or ()):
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
        raise ConflictError(
            "Somebody else has changed or dropped a step that you changed. Nothing was saved."
        )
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
