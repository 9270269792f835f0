"""What `recall` returns."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from extractor.recall import blocks, render
from extractor.recall.blocks import Block, Form
from extractor.recall.budget import Formatter, fitted
from extractor.records.episode import Hit
from extractor.records.knowledge import Lesson, Preference
from extractor.records.moments import Caution, Fix, NextStep, Takeaway
from extractor.sharing.strict import strict_copy

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

MAX_TOKENS = 1200
MAX_STEPS = 12
NOTE_TOKENS = 300

Recalled = Hit | Lesson | Preference | NextStep | Fix | Caution | Takeaway


@dataclass(frozen=True)
class Viewing:
    """What `recall` worked out about showing its episodes, by their ids."""

    copies: Mapping[str, Hit | None] = field(default_factory=dict)
    """Of other users' episodes, what the db's way of sharing lets through."""
    reached: Mapping[str, int] = field(default_factory=dict)
    """The number of the message that the live conversation has come to in each example."""


@dataclass(frozen=True)
class Recall:
    """What a recall found, with each list best first. It is false when nothing was found."""

    episodes: list[Hit] = field(default_factory=list)
    warnings: list[Hit] = field(default_factory=list)
    """Failures, successes that were reached by a mistake, and limits that the agent was right to keep."""
    lessons: list[Lesson] = field(default_factory=list)
    preferences: list[Preference] = field(default_factory=list)
    user: str | None = None
    """Who the prompt is for. Another user's episodes are rendered without their details."""
    next_steps: list[NextStep] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    cautions: list[Caution] = field(default_factory=list)
    takeaways: list[Takeaway] = field(default_factory=list)
    """Of further cases than those in `episodes` and `warnings`."""
    _viewing: Viewing = field(default_factory=Viewing, repr=False, compare=False)

    def __bool__(self) -> bool:
        return bool(self._by_importance())

    def as_prompt(
        self,
        *,
        max_tokens: int = MAX_TOKENS,
        max_steps: int = MAX_STEPS,
        format: render.Format = "text",
        with_note: bool = True,
    ) -> str:
        """A block to append to a system prompt, as `text` or `xml`; empty when there is nothing to show.

        `with_note=False` leaves out what holds only for this turn, which `as_note` gives.
        """
        formatter = functools.partial(render.as_prompt, format=render.checked(format))
        records = self._by_importance() if with_note else self._lasting()
        shown = list(self._fitted(records, formatter, max_tokens, max_steps).values())
        return formatter(shown) if shown else ""

    def as_note(self, *, max_tokens: int = NOTE_TOKENS, format: render.Format = "text") -> str:
        """Only the fixes, cautions and next steps: a short block to put after the history."""
        formatter = functools.partial(render.as_prompt, format=render.checked(format), frame="frame_note")
        shown = list(self._fitted(self._momentary(), formatter, max_tokens, MAX_STEPS).values())
        return formatter(shown) if shown else ""

    def as_messages(
        self, *, max_tokens: int = MAX_TOKENS, max_steps: int = MAX_STEPS, format: render.Format = "text"
    ) -> "list[BaseMessage]":
        """A system message, then a user and an assistant turn for each example."""
        render.checked(format)

        def formatter(some: Sequence[Block]) -> str:
            return "\n".join(render.message_texts(some, format))

        shown = list(self._fitted(self._by_importance(), formatter, max_tokens, max_steps).values())
        return render.as_messages(shown, format) if shown else []

    def as_dict(self) -> dict[str, Any]:
        """Plain JSON, with the default prompt. If it is for a user, it holds no other user's details."""
        found: dict[str, Any] = {}
        for name in "episodes warnings takeaways lessons preferences next_steps fixes cautions".split():
            records = getattr(self, name)
            visible = records if self.user is None else filter(None, map(self._visible, records))
            found[name] = [record.model_dump(mode="json") for record in visible]
        return found | {"prompt": self.as_prompt()}

    def as_seen(self, hit: Hit) -> Hit | None:
        """The episode as `user` may see it, or None. A `Recall` that a program built shares strictly."""
        if hit.user in (None, self.user):
            return hit
        copy = self._viewing.copies[hit.id] if hit.id in self._viewing.copies else strict_copy(hit)
        if copy is None or not blocks.has_something_to_show(copy):
            return None
        return copy.model_copy(update={"score": hit.score, "why": hit.why})

    def left_out(
        self, *, max_tokens: int = MAX_TOKENS, max_steps: int = MAX_STEPS, format: render.Format = "text"
    ) -> list[Recalled]:
        """The records that `as_prompt` does not show, given the same arguments."""
        formatter = functools.partial(render.as_prompt, format=render.checked(format))
        records = self._by_importance()
        shown = self._fitted(records, formatter, max_tokens, max_steps)
        return [record for at, record in enumerate(records) if at not in shown]

    def _momentary(self) -> list[Recalled]:
        return [*self.fixes, *self.cautions, *self.next_steps]

    def _lasting(self) -> list[Recalled]:
        first: list[Recalled] = [*self.episodes[:1], *self.warnings[:1], *self.preferences, *self.lessons]
        first += self.takeaways
        return [*first, *self.episodes[1:], *self.warnings[1:]]

    def _by_importance(self) -> list[Recalled]:
        return [*self._momentary(), *self._lasting()]

    def _visible(self, record: Recalled) -> Recalled | None:
        if isinstance(record, Hit):
            return self.as_seen(record)
        if isinstance(record, Takeaway):
            return record
        # A program may put preferences into a `Recall` without saying whose it is.
        is_meant = isinstance(record, Preference) and self.user is None
        return record if is_meant or record.user in (None, self.user) else None

    def _fitted(
        self, records: Sequence[Recalled], formatter: Formatter, max_tokens: int, max_steps: int
    ) -> dict[int, Block]:
        shapers = [functools.partial(self._block, self._visible(record)) for record in records]
        return fitted(shapers, formatter, max_tokens, max_steps)

    def _block(self, record: Recalled | None, form: Form) -> Block | None:
        if isinstance(record, Hit):
            return blocks.episode_block(record, form, self._viewing.reached.get(record.id, 0))
        if record is None or not form.length:
            return None
        match record:
            case Takeaway():
                return blocks.takeaway_block(record)
            case Lesson():
                return blocks.lesson_block(record, form)
            case Preference():
                return blocks.preference_block(record, form)
            case NextStep():
                return blocks.next_step_block(record, form)
            case Fix():
                return blocks.fix_block(record, form)
            case Caution():
                return blocks.caution_block(record, form)
