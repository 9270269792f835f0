"""Read the model's replies into drafts."""

from dataclasses import dataclass, field
from typing import Any, get_args

from extractor.errors import InputError
from extractor.llm.failures import UnusableReplyError
from extractor.pipeline.extract.recipe import Recipe
from extractor.records import Outcome
from extractor.records.episode import Conduct
from extractor.text.compact import Line
from extractor.text.grounding import Facts
from extractor.text.strings import strings_in


@dataclass
class Draft:
    """An episode before code has attached its facts."""

    first: int
    last: int
    content: dict[str, Any]
    outcome: Outcome | None = None
    """The model's verdict, if it gave one."""
    avoid: str | None = None
    evidence: list[int] = field(default_factory=list)
    takeaway: str | None = None
    conduct: Conduct | None = None
    flaw: str | None = None
    """What the prose holds that the transcript does not."""
    detours: list[int] = field(default_factory=list)
    """The agent's messages that the next agent should not copy."""
    personal: list[str] = field(default_factory=list)
    """The phrases that are the user's own. Other users are not shown them."""

    def absorb(self, other: "Draft") -> None:
        """Take in another draft of the same case. The prose stays this one's."""
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        self.evidence += other.evidence
        self.detours += other.detours
        self.personal += other.personal


Reading = tuple[list[Draft], list[str]]
"""The drafts of one reply, and what was wrong with each episode of it that could not be read."""


def read_reply(reply: dict[str, Any], recipe: Recipe, facts: Facts, first: int, last: int) -> Reading:
    """Raises UnusableReplyError when nothing in the reply can be kept."""
    items = reply.get("episodes")
    if not isinstance(items, list):
        raise UnusableReplyError("the reply had no list of episodes")
    drafts = []
    invalid = []
    for item in items:
        try:
            draft = _read_draft(item, recipe, first, last)
        except InputError as error:
            invalid.append(str(error))
            continue
        draft.flaw = facts.flaw([draft.content, draft.avoid, draft.takeaway], recipe.has_example)
        draft.personal += strings_in(reply.get("personal"))
        drafts.append(draft)
    if invalid and not drafts:
        raise UnusableReplyError(invalid[0])
    return _without_repeats(drafts), invalid


def join_across_windows(earlier: list[Draft], drafts: list[Draft], window: list[Line]) -> None:
    """Add a window's drafts to the earlier ones, keeping a case that spans two windows as one."""
    if earlier and drafts:
        carried, head = earlier[-1], drafts[0]
        # Only a user turn can begin a new case.
        turns = (line.number for line in window if line.role == "user" and line.number > carried.last)
        touches = head.first <= carried.last or carried.last >= window[0].number - 1
        if touches and head.first < next(turns, window[-1].number + 1):
            head.absorb(earlier.pop())
    earlier += drafts


def _read_draft(item: object, recipe: Recipe, first: int, last: int) -> Draft:
    """Message numbers are pulled into the window; anything else that is wrong raises InputError."""
    if not isinstance(item, dict):
        raise InputError("an episode was not an object")
    schema = recipe.schema
    needed = schema.required - {"avoid", "takeaway"}
    given = {name: item[name] for name in schema.fields if name in item}
    content = schema.validate({k: v for k, v in given.items() if v is not None or k in schema.required})
    if blank := [k for k, v in content.items() if k in needed and isinstance(v, str) and not v.strip()]:
        raise InputError(f"{', '.join(blank)} was empty")
    if not any(content.values()):
        raise InputError("every field was empty")
    if not recipe.is_small and item.get("outcome") not in get_args(Outcome):
        raise InputError(f"outcome was not one of {', '.join(get_args(Outcome))}")
    start = min(max(_number(item.get("first_message"), first), first), last)
    end = min(max(_number(item.get("last_message"), last), start), last)
    conduct = item.get(schema.answer_field("conduct"))
    detours = _numbers(item.get(schema.answer_field("detours")))
    if conduct != "mistaken":
        # The step with which a sound case ended is how it was done.
        detours = [number for number in detours if number != end]
    return Draft(
        first=start,
        last=end,
        content=content,
        outcome=None if recipe.is_small else item["outcome"],
        avoid=_text(item.get("avoid")),
        evidence=_numbers(item.get("evidence")),
        takeaway=_text(item.get("takeaway")),
        conduct=conduct if conduct in get_args(Conduct) else None,
        detours=detours,
        personal=list(strings_in(item.get(schema.answer_field("personal")))),
    )


def _numbers(value: object) -> list[int]:
    return [number for number in value if isinstance(number, int)] if isinstance(value, list) else []


def _text(value: object) -> str | None:
    return (value.strip() or None) if isinstance(value, str) else None


def _without_repeats(drafts: list[Draft]) -> list[Draft]:
    """Merge the drafts that overlap and are worded alike. Two real cases that overlap read differently."""
    kept: list[Draft] = []
    for draft in sorted(drafts, key=lambda d: d.first):
        if twin := next((one for one in kept if draft.first <= one.last and _alike(one, draft)), None):
            twin.absorb(draft)
        else:
            kept.append(draft)
    return kept


def _alike(*drafts: Draft) -> bool:
    one, other = (set(str(list(draft.content.values())).lower().split()) for draft in drafts)
    return len(one & other) >= 0.8 * len(one | other)


def _number(value: object, default: int) -> int:
    return int(value) if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()) else default
