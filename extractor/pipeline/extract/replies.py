"""Read the model's replies into drafts."""

from dataclasses import dataclass, field
from typing import Any, get_args

from extractor.errors import InputError
from extractor.llm.failures import UnusableReplyError
from extractor.pipeline.extract.schema import Schema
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


@dataclass(frozen=True)
class Reading:
    """What one reply held."""

    drafts: list[Draft]
    invalid: list[str]
    """What was wrong with each episode that could not be read."""

    @property
    def faults(self) -> list[str]:
        return self.invalid + [draft.flaw for draft in self.drafts if draft.flaw]

    @property
    def sound(self) -> int:
        """How many drafts have no flaw."""
        return sum(draft.flaw is None for draft in self.drafts)


@dataclass(frozen=True)
class ReplyReader:
    """Reads the replies about one conversation."""

    schema: Schema
    facts: Facts
    had_example: bool
    needs_outcome: bool
    """False for a small model, which is asked for prose only."""

    def read(self, reply: dict[str, Any], first: int, last: int) -> Reading:
        """Raises UnusableReplyError when nothing in the reply can be kept."""
        items = reply.get("episodes")
        if not isinstance(items, list):
            raise UnusableReplyError("the reply had no list of episodes")
        drafts = []
        invalid = []
        for item in items:
            try:
                draft = _read_draft(item, self.schema, first, last, self.needs_outcome)
            except InputError as error:
                invalid.append(str(error))
                continue
            draft.flaw = self.facts.flaw([draft.content, draft.avoid, draft.takeaway], self.had_example)
            draft.personal += strings_in(reply.get("personal"))
            drafts.append(draft)
        if invalid and not drafts:
            raise UnusableReplyError(invalid[0])
        return Reading(_without_repeats(drafts), invalid)


def join_across_windows(earlier: list[Draft], drafts: list[Draft], window: list[Line]) -> None:
    """Add a window's drafts to the earlier ones, keeping a case that spans two windows as one."""
    start = window[0].number
    end = window[-1].number
    if earlier and drafts:
        carried = earlier[-1]
        head = drafts[0]
        # Only a user turn can begin a new case.
        new_turn = next(
            (line.number for line in window if line.role == "user" and line.number > carried.last), end + 1
        )
        if head.first < new_turn and (head.first <= carried.last or carried.last >= start - 1):
            head.first = carried.first
            head.last = max(head.last, carried.last)
            head.evidence += carried.evidence
            head.detours += carried.detours
            head.personal += carried.personal
            earlier.pop()
    earlier += drafts


def _read_draft(item: object, schema: Schema, first: int, last: int, needs_outcome: bool) -> Draft:
    """Message numbers are pulled into the window; anything else that is wrong raises InputError."""
    if not isinstance(item, dict):
        raise InputError("an episode was not an object")
    required = schema.definition.get("required", ())
    given = {
        name: item[name]
        for name in schema.fields
        if item.get(name) is not None or (name in item and name in required)
    }
    content = schema.validate(given)
    empty = [name for name, value in content.items() if isinstance(value, str) and not value.strip()]
    if blank := [name for name in empty if name in required and name not in ("avoid", "takeaway")]:
        raise InputError(f"{', '.join(blank)} was empty")
    if not any(content.values()):
        raise InputError("every field was empty")
    if needs_outcome and item.get("outcome") not in get_args(Outcome):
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
        outcome=item["outcome"] if needs_outcome else None,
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
        twin = next((k for k in kept if draft.first <= k.last and _alike(k, draft)), None)
        if twin:
            twin.last = max(twin.last, draft.last)
            twin.detours += draft.detours
            twin.personal += draft.personal
        else:
            kept.append(draft)
    return kept


def _alike(one: Draft, other: Draft) -> bool:
    shared = _words(one) & _words(other)
    return len(shared) >= 0.8 * len(_words(one) | _words(other))


def _words(draft: Draft) -> set[str]:
    return set(str(list(draft.content.values())).lower().split())


def _number(value: object, default: int) -> int:
    return int(value) if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()) else default
