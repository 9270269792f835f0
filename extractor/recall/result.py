"""What `recall` returns, and how it is fitted into a number of tokens."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, get_args

from extractor.llm.meter import estimate_tokens
from extractor.recall import blocks, render
from extractor.recall.blocks import Block, Form, Kind
from extractor.records.episode import Hit
from extractor.records.knowledge import Lesson, Preference
from extractor.records.moments import Caution, Fix, Miss, NextStep, Takeaway
from extractor.sharing import Sharing, stored_copy
from extractor.validation import checked

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

MAX_TOKENS = 1000
MAX_STEPS = 12
NOTE_TOKENS = 300

FEW_STEPS = 3
LENGTHS = (blocks.FULL_LENGTH, 240, 100)

Recalled = Hit | Takeaway | Lesson | Preference | NextStep | Fix | Caution
_Writer = Callable[[Sequence[Block]], str]

_PARTS = ("episodes", "warnings", "takeaways", "lessons", "preferences", "next_steps", "fixes", "cautions")
_ORDER = {kind: at for at, kind in enumerate(get_args(Kind))}


@checked
@dataclass(frozen=True)
class Recall:
    """What a recall found, as `user` may see it, with each list best first. It is false when empty."""

    episodes: list[Hit] = field(default_factory=list)
    """The worked examples."""
    warnings: list[Hit] = field(default_factory=list)
    """Failures, successes that were reached by a mistake, and limits that the agent was right to keep."""
    lessons: list[Lesson] = field(default_factory=list)
    preferences: list[Preference] = field(default_factory=list)
    user: str | None = None
    """Who the prompt is for."""
    next_steps: list[NextStep] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    cautions: list[Caution] = field(default_factory=list)
    takeaways: list[Takeaway] = field(default_factory=list)
    """Of further cases than those in `episodes` and `warnings`, whatever their outcome."""
    sharing: Sharing | None = None
    """The db's way of sharing at the time. None if a program built this."""
    misses: list[Miss] = field(default_factory=list)
    """With `explain=True`, the nearest episodes that were left out."""
    _reached: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)
    """The number of the message that the live conversation has come to in each example, by its id."""
    _missing_tools: Collection[str] = field(default=(), repr=False, compare=False)

    def __bool__(self) -> bool:
        return any(getattr(self, name) for name in _PARTS)

    def as_prompt(
        self,
        *,
        max_tokens: int = MAX_TOKENS,
        max_steps: int = MAX_STEPS,
        format: render.Format = "text",
        with_note: bool = True,
    ) -> str:
        """A block to append to a system prompt, or "" when there is nothing to show.

        It has at most `max_tokens`, unless pinned facts alone take more, and `max_steps` for each example.
        `with_note=False` leaves out what holds only for this turn, which `as_note` gives.
        Raises `InputError` if `format` is neither "text" nor "xml".
        """
        write = _writer(format)
        shown = self._fitted(self._by_importance(with_note), write, max_tokens, max_steps)
        return write(list(shown.values())) if shown else ""

    def as_note(self, *, max_tokens: int = NOTE_TOKENS, format: render.Format = "text") -> str:
        """Only the fixes, cautions and next steps: a short block to put after the history, or ""."""
        write = _writer(format, frame="frame_note")
        shown = self._fitted([*self.fixes, *self.cautions, *self.next_steps], write, max_tokens, MAX_STEPS)
        return write(list(shown.values())) if shown else ""

    def as_messages(
        self, *, max_tokens: int = MAX_TOKENS, max_steps: int = MAX_STEPS, format: render.Format = "text"
    ) -> "list[BaseMessage]":
        """The block as LangChain messages: a system message, then two turns for each example."""
        render.checked(format)

        def write(some: Sequence[Block]) -> str:
            return "\n".join(render.message_texts(some, format))

        shown = self._fitted(self._by_importance(), write, max_tokens, max_steps)
        return render.as_messages(list(shown.values()), format) if shown else []

    def as_dict(self) -> dict[str, Any]:
        """Each list of records as plain JSON, and the default block as `prompt`."""
        found: dict[str, Any] = {}
        for name in _PARTS:
            visible = filter(None, map(self._visible, getattr(self, name)))
            found[name] = [record.model_dump(mode="json", exclude={"shared"}) for record in visible]
        if self.misses:
            found["misses"] = [miss.model_dump(mode="json") for miss in self.misses]
        return found | {"prompt": self.as_prompt()}

    def as_seen(self, hit: Hit) -> Hit | None:
        """An episode as `user` may see it, or None. Those that `recall` returned are so already."""
        if hit.user in (None, self.user) or self.sharing == "whole":
            return hit
        return stored_copy(hit) if self.sharing in (None, "depersonalised") else None

    def left_out(
        self, *, max_tokens: int = MAX_TOKENS, max_steps: int = MAX_STEPS, format: render.Format = "text"
    ) -> list[Recalled]:
        """The records that `as_prompt` does not show, given the same arguments."""
        records = self._by_importance()
        shown = self._fitted(records, _writer(format), max_tokens, max_steps)
        return [record for at, record in enumerate(records) if at not in shown]

    def shown(
        self,
        *,
        max_tokens: int = MAX_TOKENS,
        max_steps: int = MAX_STEPS,
        format: render.Format = "text",
        with_note: bool = True,
    ) -> "Recall":
        """This recall with only the records that `as_prompt` shows, given the same arguments."""
        records = self._by_importance(with_note)
        kept = {id(records[at]) for at in self._fitted(records, _writer(format), max_tokens, max_steps)}
        parts: dict[str, Any] = {name: [r for r in getattr(self, name) if id(r) in kept] for name in _PARTS}
        return replace(self, **parts)

    def _by_importance(self, with_note: bool = True) -> list[Recalled]:
        note: list[Recalled] = [*self.fixes, *self.cautions, *self.next_steps] if with_note else []
        return [
            *(lesson for lesson in self.lessons if lesson.pinned),
            *note,
            *self.episodes[:1],
            *self.warnings[:1],
            *self.preferences,
            *(lesson for lesson in self.lessons if not lesson.pinned),
            *self.episodes[1:],
            *self.warnings[1:],
            *self.takeaways,
        ]

    def _visible(self, record: Recalled) -> Recalled | None:
        """A program may build a `Recall` from whole records, or change its user."""
        if isinstance(record, Hit):
            return self.as_seen(record)
        if isinstance(record, Preference):
            return record if self.user in (None, record.user) else None
        is_meant = isinstance(record, Takeaway) or record.user in (None, self.user)
        return record if is_meant or self.sharing == "whole" else None

    def _fitted(
        self, records: Sequence[Recalled], write: _Writer, max_tokens: int, max_steps: int
    ) -> dict[int, Block]:
        """The places and blocks of the `records` that fit, in a prompt's order. They come by importance."""
        visible = {at: seen for at, record in enumerate(records) if (seen := self._visible(record))}
        shapers = {at: self._shaper(record) for at, record in visible.items()}
        whole = {at: shape(Form(max_steps)) for at, shape in shapers.items()}

        def fits(some: dict[int, Block]) -> bool:
            return estimate_tokens(write(list(_in_order(some).values()))) <= max_tokens

        if fits(whole):
            return _in_order(whole)
        taken = {at: whole[at] for at, one in visible.items() if isinstance(one, Lesson) and one.pinned}

        def take_the_first_that_fits(at: int, options: Iterable[Block]) -> bool:
            if block := next((option for option in options if fits(taken | {at: option})), None):
                taken[at] = block
            return bool(block)

        # Breadth first: each record gets a short form. Steps give way first, then prose, a takeaway last.
        few = min(FEW_STEPS, max_steps)
        short = [Form(few, is_brief=True), *(Form(0, length, is_brief=True) for length in LENGTHS)]
        best = next((at for at in whole if whole[at].kind == "example"), None)
        for at in sorted(whole.keys() - taken.keys()):
            record = visible[at]
            # The best example keeps all the schema's fields if it can.
            forms = short[:1] if isinstance(record, Takeaway | Lesson) else [Form(few)] * (at == best) + short
            is_taken = take_the_first_that_fits(at, map(shapers[at], forms))
            if not is_taken and isinstance(record, Hit) and (takeaway := Takeaway.of(record)):
                take_the_first_that_fits(at, [blocks.takeaway_block(takeaway)])
        # Only then does the room that is left go to depth.
        deep = [Form(count) for count in sorted({max_steps, max(max_steps // 2, few), few}, reverse=True)]
        for at in [at for at in taken if isinstance(visible[at], Hit)]:
            take_the_first_that_fits(at, map(shapers[at], deep))
        return _in_order(taken)

    def _shaper(self, record: Recalled) -> blocks.Shaper:
        match record:
            case Hit():
                return blocks.episode_shaper(record, self._reached.get(record.id, 0), self._missing_tools)
            case Takeaway():
                return lambda form: blocks.takeaway_block(record)
            case Lesson():
                return lambda form: blocks.lesson_block(record)
            case Preference():
                return functools.partial(blocks.preference_block, record)
            case Fix():
                return functools.partial(blocks.fix_block, record)
            case _:
                return functools.partial(blocks.moment_block, record)


def _writer(format: render.Format, frame: str = "frame") -> _Writer:
    return functools.partial(render.as_prompt, format=render.checked(format), frame=frame)


def _in_order(some: dict[int, Block]) -> dict[int, Block]:
    """By kind. A limit that is newer than every example leads, since it may be the rule that ended them."""
    latest = max((one.attributes["date"] for one in some.values() if one.kind == "example"), default="")
    leads = {at for at, one in some.items() if one.kind == "limit" and one.attributes["date"] > latest}
    return dict(sorted(some.items(), key=lambda pair: (pair[0] not in leads, _ORDER[pair[1].kind], pair[0])))
