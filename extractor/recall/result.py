"""What `recall` returns."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from extractor.llm.prices import estimate_tokens
from extractor.recall import render
from extractor.recall.blocks import Block, episode_block, lesson_block, preference_block
from extractor.records.episode import Hit
from extractor.records.knowledge import Lesson, Preference

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

MAX_TOKENS = 1200
MAX_STEPS = 12


@dataclass(frozen=True)
class Recall:
    """Best first. It is false when nothing was found."""

    episodes: list[Hit] = field(default_factory=list)
    warnings: list[Hit] = field(default_factory=list)
    lessons: list[Lesson] = field(default_factory=list)
    preferences: list[Preference] = field(default_factory=list)
    user: str | None = None
    """Who the prompt is for. Another user's episodes are rendered without their values."""

    def __bool__(self) -> bool:
        return bool(self.episodes or self.warnings or self.lessons or self.preferences)

    def as_prompt(
        self, *, max_tokens: int = MAX_TOKENS, max_steps: int = MAX_STEPS, format: render.Format = "text"
    ) -> str:
        """A block to append to a system prompt, as `text` or `xml`; empty when there is nothing to show."""
        formatter = functools.partial(render.as_prompt, format=render.checked(format))
        blocks = self._fitted(formatter, max_tokens, max_steps)
        return formatter(blocks) if blocks else ""

    def as_messages(
        self, *, max_tokens: int = MAX_TOKENS, max_steps: int = MAX_STEPS, format: render.Format = "text"
    ) -> "list[BaseMessage]":
        """A system message, then a user and an assistant turn for each example."""
        formatter = functools.partial(render.as_messages, format=render.checked(format))
        blocks = self._fitted(lambda some: "\n".join(m.text for m in formatter(some)), max_tokens, max_steps)
        return formatter(blocks) if blocks else []

    def as_dict(self) -> dict[str, Any]:
        """Plain JSON, with the default prompt."""
        names = ("episodes", "warnings", "lessons", "preferences")
        records = {name: [record.model_dump(mode="json") for record in getattr(self, name)] for name in names}
        return {**records, "prompt": self.as_prompt()}

    def _fitted(
        self, formatter: Callable[[Sequence[Block]], str], max_tokens: int, max_steps: int
    ) -> list[Block]:
        """Add records by importance, each in the longest form that still fits."""
        ranked: list[Hit | Lesson | Preference] = [*self.episodes[:1], *self.warnings[:1], *self.preferences]
        ranked += [*self.lessons, *self.episodes[1:], *self.warnings[1:]]
        blocks: list[Block] = []
        for record in ranked:
            forms = ((max_steps, 500), (max_steps // 2, 240), (max_steps // 4, 140), (0, 100))
            for block in filter(None, (self._block(record, *form) for form in forms)):
                if estimate_tokens(formatter([*blocks, block])) <= max_tokens:
                    blocks.append(block)
                    break
        return sorted(
            blocks, key=lambda block: ("example", "warning", "lesson", "preference").index(block.kind)
        )

    def _block(self, record: Hit | Lesson | Preference, max_steps: int, length: int) -> Block | None:
        if isinstance(record, Lesson):
            return lesson_block(record, length)
        if isinstance(record, Preference):
            return preference_block(record, length)
        return episode_block(record, self.user, max_steps, length)
