"""What `recall` returns."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from extractor.llm.prices import estimate_tokens
from extractor.recall import render
from extractor.recall.blocks import Block, episode_block, lesson_block, moment_block, preference_block
from extractor.records.episode import Hit
from extractor.records.knowledge import Lesson, Preference
from extractor.records.moments import Caution, Fix, NextStep

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

MAX_TOKENS = 1200
MAX_STEPS = 12
NOTE_TOKENS = 300

Recalled = Hit | Lesson | Preference | NextStep | Fix | Caution


@dataclass(frozen=True)
class Recall:
    """Best first. It is false when nothing was found."""

    episodes: list[Hit] = field(default_factory=list)
    warnings: list[Hit] = field(default_factory=list)
    lessons: list[Lesson] = field(default_factory=list)
    preferences: list[Preference] = field(default_factory=list)
    user: str | None = None
    """Who the prompt is for. Another user's episodes are rendered without their values."""
    next_steps: list[NextStep] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    cautions: list[Caution] = field(default_factory=list)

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
        blocks = [block for _, block in self._fitted(records, formatter, max_tokens, max_steps)]
        return formatter(blocks) if blocks else ""

    def as_note(self, *, max_tokens: int = NOTE_TOKENS, format: render.Format = "text") -> str:
        """Only the fixes, cautions and next steps: a short block to put after the history."""
        formatter = functools.partial(render.as_prompt, format=render.checked(format), frame="frame_note")
        blocks = [block for _, block in self._fitted(self._momentary(), formatter, max_tokens, MAX_STEPS)]
        return formatter(blocks) if blocks else ""

    def as_messages(
        self, *, max_tokens: int = MAX_TOKENS, max_steps: int = MAX_STEPS, format: render.Format = "text"
    ) -> "list[BaseMessage]":
        """A system message, then a user and an assistant turn for each example."""
        formatter = functools.partial(render.as_messages, format=render.checked(format))
        fitted = self._fitted(
            self._by_importance(),
            lambda some: "\n".join(m.text for m in formatter(some)),
            max_tokens,
            max_steps,
        )
        return formatter([block for _, block in fitted]) if fitted else []

    def as_dict(self) -> dict[str, Any]:
        """Plain JSON, with the default prompt."""
        names = ("episodes", "warnings", "lessons", "preferences", "next_steps", "fixes", "cautions")
        records = {name: [record.model_dump(mode="json") for record in getattr(self, name)] for name in names}
        return {**records, "prompt": self.as_prompt()}

    def left_out(
        self, *, max_tokens: int = MAX_TOKENS, max_steps: int = MAX_STEPS, format: render.Format = "text"
    ) -> list[Recalled]:
        """The records that `as_prompt` has no room for, given the same arguments."""
        formatter = functools.partial(render.as_prompt, format=render.checked(format))
        records = self._by_importance()
        shown = {id(record) for record, _ in self._fitted(records, formatter, max_tokens, max_steps)}
        return [record for record in records if id(record) not in shown]

    def _momentary(self) -> list[Recalled]:
        return [*self.fixes, *self.cautions, *self.next_steps]

    def _lasting(self) -> list[Recalled]:
        first: list[Recalled] = [*self.episodes[:1], *self.warnings[:1], *self.preferences, *self.lessons]
        return [*first, *self.episodes[1:], *self.warnings[1:]]

    def _by_importance(self) -> list[Recalled]:
        return [*self._momentary(), *self._lasting()]

    def _fitted(
        self,
        records: Sequence[Recalled],
        formatter: Callable[[Sequence[Block]], str],
        max_tokens: int,
        max_steps: int,
    ) -> list[tuple[Recalled, Block]]:
        """Add the records in order, each in the longest form that still fits."""
        fitted: list[tuple[Recalled, Block]] = []
        for record in records:
            forms = ((max_steps, 500), (max_steps // 2, 240), (max_steps // 4, 140), (0, 100))
            for block in filter(None, (self._block(record, *form) for form in forms)):
                if estimate_tokens(formatter([*(shown for _, shown in fitted), block])) <= max_tokens:
                    fitted.append((record, block))
                    break
        order = ("example", "warning", "lesson", "preference", "fix", "caution", "next_step")
        return sorted(fitted, key=lambda pair: order.index(pair[1].kind))

    def _block(self, record: Recalled, max_steps: int, length: int) -> Block | None:
        if isinstance(record, Lesson):
            return lesson_block(record, length)
        if isinstance(record, Preference):
            return preference_block(record, length)
        if isinstance(record, NextStep | Fix | Caution):
            return moment_block(record, length) if record.user in (None, self.user) else None
        return episode_block(record, self.user, max_steps, length)
