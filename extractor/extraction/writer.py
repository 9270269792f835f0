"""Have the model write a conversation's episodes, through LangMem, one window at a time."""

import functools
import json
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from extractor.errors import InputError, ModelError
from extractor.extraction.compact import ROOMY, TIGHT, Line, compact, one_line
from extractor.extraction.draft import Draft, answer_model, read_draft, without_repeats
from extractor.extraction.grounding import Facts
from extractor.extraction.schema import Schema
from extractor.extraction.signals import case_starts
from extractor.extraction.windows import size, take_window
from extractor.llm.failures import OutOfRoomError, RequestTooLargeError, UnusableReplyError
from extractor.llm.meter import Meter
from extractor.llm.model import Model
from extractor.llm.prices import estimate_tokens, price
from extractor.prompt_files import prompt
from extractor.records import Episode, Message, Usage
from extractor.text import elide, unquoted

if TYPE_CHECKING:
    from langchain_core.runnables import Runnable

REPLY_TRIES = 3
SMALLEST_WINDOW = 150
# What a continuation, a correction and LangMem's own wrapping add to a request.
_EXTRAS = 450


@dataclass
class _Job:
    facts: Facts
    meter: Meter
    losses: list[str]
    drafts: list[Draft] = field(default_factory=list)


class Writer:
    def __init__(self, model: Model, schema: Schema, instructions: str | None, keep_system: bool) -> None:
        self._model, self._schema, self._keep_system = model, schema, keep_system
        self._has_example = model.is_local and schema.fields.keys() == Episode.model_fields.keys()
        self._allowed = f"{json.dumps(schema.definition)} {instructions or ''}"
        # Constrained decoding does not show the schema to a local model, so its prompt lists the fields.
        fields = "\n".join(f"- {name}: {f.get('description', name)}" for name, f in schema.fields.items())
        parts = [
            prompt("extract_small", fields=fields) if model.is_local else prompt("extract"),
            instructions,
        ]
        self.system = "\n\n".join(filter(None, [*parts, prompt("example") if self._has_example else None]))
        self._answer = answer_model(schema, model.is_local)
        shown_schema = "" if model.is_local else json.dumps(self._answer.model_json_schema())
        self._fixed_tokens = estimate_tokens(self.system + shown_schema)

    def write(
        self, messages: list[Message], hint: Callable[[int, int], str], meter: Meter
    ) -> tuple[list[Draft], list[str]]:
        """The drafts, and what was lost on the way. `hint` tells what is known of a span's ending."""
        facts, drafts, losses = Facts(messages, self._allowed), [], list[str]()
        for part in self._parts(messages):
            job = _Job(facts, meter, losses)
            self._write_part(job, part, hint(part[0].number, part[-1].number))
            drafts += job.drafts
        return drafts, losses

    def _write_part(self, job: _Job, lines: deque[Line], hint: str) -> None:
        by_number, ceiling = {line.number: line for line in lines}, float("inf")
        while lines:
            window = take_window(lines, int(min(ceiling, self._window_tokens())))
            earlier = _continuation(job.drafts[-1], by_number) if job.drafts else []
            try:
                drafts = self._ask(job, window, earlier, "" if lines else hint)
            except (RequestTooLargeError, OutOfRoomError) as error:
                lines.extendleft(reversed(window))
                # A refusal may have taught us the real limit; otherwise halve.
                used = sum(map(size, window))
                ceiling = used // 2 if self._window_tokens() >= used else ceiling
                if ceiling < SMALLEST_WINDOW:
                    raise ModelError(f"Even a small part of the conversation failed: {error}") from None
                continue
            _join(job.drafts, drafts, window)

    def estimate(self, messages: list[Message]) -> Usage:
        usage, written = Usage(), 60 * len(self._schema.fields) + 100
        for lines in self._parts(messages):
            while lines:
                read = self._fixed_tokens + 50 + sum(map(size, take_window(lines, self._window_tokens())))
                cost = price(self._model.name, read, written) or 0.0
                usage += Usage(calls=1, input_tokens=read, output_tokens=written, cost=cost)
        return usage

    @functools.cached_property
    def _extractor(self) -> "Runnable[Any, Any]":
        from extractor.llm.structured import thread_extractor

        return thread_extractor(self._model, self._answer)

    def _parts(self, messages: list[Message]) -> list[deque[Line]]:
        """A capable model reads the whole conversation; a small one is handed a case at a time."""
        is_small = self._model.is_local
        starts = case_starts(messages) if is_small else []
        parts: list[deque[Line]] = [deque()]
        for line in compact(messages, TIGHT if is_small else ROOMY, self._keep_system):
            if line.number in starts:
                parts.append(deque())
            parts[-1].append(line)
        return [part for part in parts if part]

    def _window_tokens(self) -> int:
        free = self._model.largest_request - self._model.output_room - self._fixed_tokens - _EXTRAS
        return max(free, SMALLEST_WINDOW)

    def _ask(self, job: _Job, window: list[Line], earlier: list[str], hint: str) -> list[Draft]:
        text = "\n".join([*earlier, *map(str, window)])
        first = job.drafts[-1].first if earlier else window[0].number
        room, problem = self._model.output_room, ""
        best: tuple[list[Draft], list[str]] | None = None
        for _ in range(REPLY_TRIES):
            note = "\n".join(filter(None, [hint, problem and prompt("correction", problem=problem)]))
            try:
                drafts, invalid = self._read(
                    job, self._call(text, note, room, job.meter), first, window[-1].number
                )
            except UnusableReplyError as error:
                problem = str(error)
                if isinstance(error, OutOfRoomError):
                    most = self._model.largest_request - self._fixed_tokens - estimate_tokens(text) - 100
                    if most <= room and best is None:
                        raise
                    room = max(room, min(room * 2, most))
                if best is None:
                    continue
                break
            faults = invalid + [draft.flaw for draft in drafts if draft.flaw]
            was_retried = best is not None
            if best is None or _sound(drafts) >= _sound(best[0]):
                best = (drafts, invalid) if drafts or best is None else best
            if not faults or was_retried:
                break
            problem = faults[0]
        if best is None:
            raise UnusableReplyError(
                f"{self._model.name} gave no usable answer in {REPLY_TRIES} tries: {problem}."
            )
        job.losses.extend([f"One episode was unusable: {fault}." for fault in best[1]])
        return best[0]

    def _call(self, text: str, note: str, room: int, meter: Meter) -> object:
        from langchain_core.messages import HumanMessage

        from extractor.llm.structured import run_langmem

        inputs = {"system": self.system, "messages": [HumanMessage(f"{text}\n")]}
        return run_langmem(self._extractor, inputs, meter, room, note).episodes

    def _read(self, job: _Job, items: object, first: int, last: int) -> tuple[list[Draft], list[str]]:
        if not isinstance(items, list):
            raise UnusableReplyError("the reply had no list of episodes")
        drafts, invalid = [], []
        for item in items:
            try:
                draft = read_draft(item, self._schema, first, last)
            except InputError as error:
                invalid.append(str(error))
                continue
            avoid = draft.avoid if draft.outcome != "success" else None
            draft.flaw = job.facts.flaw([draft.content, avoid], self._has_example)
            drafts.append(draft)
        if invalid and not drafts:
            raise UnusableReplyError(invalid[0])
        return without_repeats(drafts), invalid


def _sound(drafts: list[Draft]) -> int:
    return sum(draft.flaw is None for draft in drafts)


def _continuation(carried: Draft, lines: dict[int, Line]) -> list[str]:
    """The last episode so far, so that a case that crosses the seam stays one episode."""
    so_far = elide(one_line(unquoted(carried.content, 250)), 900)
    note = prompt("continuation", first=carried.first, last=carried.last, episode=so_far)
    opening = lines.get(carried.first)
    return [str(Line(opening.number, opening.role, elide(opening.text, 250))), note] if opening else [note]


def _join(earlier: list[Draft], drafts: list[Draft], window: list[Line]) -> None:
    start, end = window[0].number, window[-1].number
    if earlier and drafts:
        carried, head = earlier[-1], drafts[0]
        # Only a user turn can begin a new case.
        new_turn = next(
            (line.number for line in window if line.role == "user" and line.number > carried.last), end + 1
        )
        if head.first < new_turn and (head.first <= carried.last or carried.last >= start - 1):
            head.first, head.last = carried.first, max(head.last, carried.last)
            head.evidence += carried.evidence
            earlier.pop()
    earlier += drafts
