"""Another user's copy of an episode, made by applying the masks that were stored with it.

A text is found among the masks by its hash. One that has no entry is withheld, so that no change to an
episode can show more than was cleared. The hash covers its `Place`, so new places need a migration.
"""

import functools
import hashlib
from collections.abc import Callable, Container, Iterable
from copy import copy as shallow_copy
from typing import Any, Literal, NamedTuple, TypeVar

from extractor.privacy.scripts import spliced
from extractor.records import Step, StoredEpisode
from extractor.records.conversation import TASK
from extractor.records.episode import QUOTING_WRITERS, Account, joined_steps

WITHHELD = "…"
"""What stands for an argument or an error that may not be shown."""

# With its spaces and its grammar set aside, such a text is mostly slots.
_MOST_MASKED = 0.4

AnyEpisode = TypeVar("AnyEpisode", bound=StoredEpisode)

# Every other field of a copy has its default, so a field that is added later cannot leak by being overlooked.
_IMPERSONAL_FIELDS = frozenset(
    """id conversation_id scope kind outcome outcome_source conduct unaided_outcome told_outcome
    thoughts_source first_message last_message state approved edited edited_fields usefulness rating
    occurred_at recorded_at model recipe score why""".split()
)


class Mask(NamedTuple):
    """A stretch of a text that becomes a slot."""

    start: int
    end: int
    slot: str
    term: str = ""
    """The mask is lifted for a viewer to whom this term is no news. Without one it never is."""


class Place(NamedTuple):
    """Where in an episode a text stands."""

    part: Literal["prose", "step", "error", "name", "argument"]
    field: str = ""
    """The field of the prose or the path of the argument; for the name of a field, the path to it."""
    tool: str = ""


Show = Callable[[Place, str], str | None]
"""Gives what is shown of a text, or None to withhold it."""


def text_key(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(errors="replace"), digest_size=6).hexdigest()


def packed(masks: Iterable[Mask]) -> str:
    return ";".join(" ".join(map(str, mask)).rstrip() for mask in sorted(set(masks)))


@functools.lru_cache(maxsize=4096)
def unpacked(masks: str) -> tuple[Mask, ...]:
    fields = (mask.split(" ") for mask in masks.split(";") if mask)
    return tuple(Mask(int(start), int(end), *rest) for start, end, *rest in fields)


def masked(
    text: str, masks: Iterable[Mask], lifted: Container[str], *, at_any_cost: bool = False
) -> str | None:
    """The text with its slots. None if they would be most of it, unless it is wanted `at_any_cost`."""
    slots: list[Mask] = []
    for mask in masks:
        if mask.term and mask.term in lifted:
            continue
        last = slots[-1] if slots else None
        if last and text[last.end : mask.start] in ("", " ", "-", "_", "'", "."):
            slot = mask.slot if last.slot == "detail" and mask.start < last.end else last.slot
            slots[-1] = Mask(last.start, max(last.end, mask.end), slot)
        else:
            slots.append(mask)
    if not at_any_cost and sum(slot.end - slot.start for slot in slots) > _MOST_MASKED * len(text):
        return None
    return spliced(text, ((start, end, f"[{slot}]") for start, end, slot, _ in slots))


def copy_of(
    episode: AnyEpisode, lifted: Container[str] = (), *, is_strict: bool = False, has_steps: bool = True
) -> AnyEpisode | None:
    """What another user may see of an episode that has its masks. None if that would teach nothing."""
    shared = episode.shared
    if shared is None or shared.texts is None or (shared.is_suspect and not episode.approved):
        return None
    stored = shared.texts

    def show(place: Place, text: str) -> str | None:
        masks = stored.get(text_key(*place, text))
        if masks is None or (is_strict and not _is_written(episode, place, shared.is_cleared)):
            return None
        is_a_value = place.part in ("name", "argument")
        return masked(text, unpacked(masks), lifted, at_any_cost=is_a_value) if masks else text

    texts = shown_texts(episode, show, has_steps=has_steps)
    if episode.overruled:
        texts["overruled"] = Account(outcome=episode.overruled.outcome, conduct=episode.overruled.conduct)
    # Each copy gets lists and dicts of its own.
    blank = {name: shallow_copy(default) for name, default in _private_fields(type(episode))}
    copy = episode.model_copy(update=blank | texts)
    # Without its `avoid`, a warning could pass for a limit that the agent was right to keep.
    return copy if copy.purpose == episode.purpose and _teaches(copy) else None


def shown_texts(episode: StoredEpisode, show: Show, *, has_steps: bool = True) -> dict[str, Any]:
    """The fields of a copy that hold text, with each text passed through `show`."""
    steps = [shown for step in episode.steps if (shown := _step(step, show))] if has_steps else []
    content = {}
    for name, value in episode.content.items():
        # What `verbatim` wrote, and a task's goal, are the user's own turns or the steps over again.
        is_a_tasks = episode.model == TASK and name in ("observation", "action")
        if (is_a_tasks or episode.model == "verbatim") and name not in episode.edited_fields:
            content[name] = joined_steps(steps) if name == "action" else ""
        else:
            content[name] = _data(value, Place("prose", name), show)
    advice = {"takeaway": episode.takeaway, "avoid": episode.avoid}
    shown_advice = {name: text and show(Place("prose", name), text) for name, text in advice.items()}
    return {"content": content, "steps": steps, **shown_advice}


def _step(step: Step, show: Show) -> Step | None:
    text = step.text and show(Place("step"), step.text)
    if text is None:
        return None
    if text == step.text and not (step.tool or step.arguments or step.result or step.error):
        return step
    shown = {
        "text": text,
        "tool": step.tool and (show(Place("name"), step.tool) or WITHHELD),
        "arguments": _data(step.arguments, Place("argument", "", step.tool or ""), show),
        "result": step.result and show(Place("error"), step.result),
        "error": step.error and (show(Place("error"), step.error) or WITHHELD),
    }
    return step.model_copy(update=shown)


def _data(value: Any, place: Place, show: Show) -> Any:
    if isinstance(value, dict):
        names = {key: show(Place("name", place.field), key) or WITHHELD for key in value}
        inside = {key: place._replace(field=f"{place.field}.{key}") for key in value}
        return {names[key]: _data(item, inside[key], show) for key, item in value.items()}
    if isinstance(value, list):
        return [_data(item, place, show) for item in value]
    if value is None or value == "":
        return value
    shown = show(place, str(value))
    return value if shown == str(value) else shown or ("" if place.part == "prose" else WITHHELD)


def _is_written(episode: StoredEpisode, place: Place, is_cleared: bool) -> bool:
    """What `strict` keeps: developers' names, and prose that is cleared, or a person's, or our code's."""
    if place.part != "prose":
        return place.part == "name"
    if episode.model not in QUOTING_WRITERS:
        return is_cleared or episode.is_vouched_for
    is_the_codes_advice = episode.model == "verbatim" and place.field == "avoid"
    return is_the_codes_advice or place.field.partition(".")[0] in episode.edited_fields


def _teaches(copy: StoredEpisode) -> bool:
    """The general advice that code gives for a failure does not count."""
    has_advice = copy.avoid and (copy.model != "verbatim" or "avoid" in copy.edited_fields)
    return bool(copy.steps or copy.takeaway or has_advice or any(copy.content.values()))


@functools.cache
def _private_fields(kind: type[StoredEpisode]) -> list[tuple[str, object]]:
    """Each with its default."""
    fields = kind.model_fields.items()
    return [(name, field.default) for name, field in fields if name not in _IMPERSONAL_FIELDS | {"content"}]
