"""Make the requests for a conversation's episodes."""

import json
from collections import deque

from extractor.llm.model import Model
from extractor.llm.prices import estimate_tokens
from extractor.llm.request import Request
from extractor.pipeline.extract.answer import answer_model
from extractor.pipeline.extract.draft import Draft
from extractor.pipeline.extract.schema import Schema
from extractor.prompt_files import prompt
from extractor.records import Episode, Message
from extractor.records.conversation import Conversation
from extractor.text import elide, shorten, unquoted
from extractor.transcripts.compact import ROOMY, TIGHT, Line, compact, one_line
from extractor.transcripts.signals import case_starts, last_answer, read_signals

SMALLEST_WINDOW = 150
# What a continuation, a correction and LangMem's own wrapping add to a request.
_EXTRAS = 450


class RequestMaker:
    """Knows the prompt, and how much of a transcript fits beside it."""

    def __init__(self, model: Model, schema: Schema, instructions: str | None, keep_system: bool) -> None:
        self._model = model
        self._keep_system = keep_system
        is_small = model.profile.is_small
        self.has_example = is_small and schema.fields.keys() == Episode.model_fields.keys()
        # Constrained decoding does not show the schema to a small model, so its prompt lists the fields.
        fields = "\n".join(f"- {name}: {f.get('description', name)}" for name, f in schema.fields.items())
        task = prompt("extract_small", fields=fields) if is_small else prompt("extract")
        example = prompt("example") if self.has_example else None
        self.system = "\n\n".join(filter(None, [task, instructions, example]))
        self._answer = answer_model(schema, is_small)
        shown_schema = "" if is_small else json.dumps(self._answer.model_json_schema())
        self.fixed_tokens = estimate_tokens(self.system + shown_schema)

    def parts(self, messages: list[Message]) -> list[deque[Line]]:
        """A capable model reads the whole conversation; a small one is handed a case at a time."""
        is_small = self._model.profile.is_small
        starts = case_starts(messages) if is_small else []
        parts: list[deque[Line]] = [deque()]
        for line in compact(messages, TIGHT if is_small else ROOMY, self._keep_system):
            if line.number in starts:
                parts.append(deque())
            parts[-1].append(line)
        return [part for part in parts if part]

    @property
    def window_tokens(self) -> int:
        """How much transcript a request can hold. It shrinks once a per-minute limit is known."""
        free = self._model.largest_request - self._model.output_room - self.fixed_tokens - _EXTRAS
        return max(free, SMALLEST_WINDOW)

    def request(self, text: str, hint: str, problem: str, room: int) -> Request:
        """`problem` is what was wrong with the previous reply, if there was one."""
        correction = problem and prompt("correction", problem=problem)
        return Request(self.system, text, self._answer, "\n".join(filter(None, [hint, correction])), room)

    def hint(self, conversation: Conversation, messages: list[Message], first: int, last: int) -> str:
        """Told the outcome beforehand, the model writes a result and an `avoid` that agree with it."""
        signal = read_signals(messages, first, last)
        if self._model.profile.is_trusted:
            if conversation.outcome:
                reason = conversation.outcome_reason or "it was reported afterwards"
                return prompt("known_outcome", outcome=conversation.outcome, reason=one_line(reason))
            is_known = signal and signal.is_hard
            return (
                prompt("known_outcome", outcome=signal.outcome, reason=signal.reason)
                if signal and is_known
                else ""
            )
        # A small model parrots a reason, and forgets the ending unless it is the last thing it reads.
        outcome, answer = (
            conversation.outcome or (signal and signal.outcome),
            last_answer(messages, first, last),
        )
        ending = prompt("ending_small", answer=one_line(shorten(answer, 200))) if answer else ""
        return f"{prompt('outcome_small', outcome=outcome) if outcome else ''} {ending}".strip()


def continuation(carried: Draft, lines: dict[int, Line]) -> list[str]:
    """The last episode so far, so that a case that crosses the seam stays one episode."""
    so_far = elide(one_line(unquoted(carried.content, 250)), 900)
    note = prompt("continuation", first=carried.first, last=carried.last, episode=so_far)
    opening = lines.get(carried.first)
    return [str(Line(opening.number, opening.role, elide(opening.text, 250))), note] if opening else [note]
