"""Make the requests for a conversation's episodes."""

import json

from extractor.llm.model import Model
from extractor.llm.prices import estimate_tokens
from extractor.llm.request import Request
from extractor.pipeline.extract.answer import brief_answer, full_answer
from extractor.pipeline.extract.draft import Draft
from extractor.pipeline.extract.schema import Schema
from extractor.prompt_files import prompt
from extractor.records.conversation import Conversation
from extractor.text.compact import Line, one_line
from extractor.text.strings import elide, unquoted

SMALLEST_WINDOW = 150
# What a continuation, a correction and LangMem's own wrapping add to a request.
_EXTRAS = 500


class RequestMaker:
    """Knows the prompt, and how much of a transcript fits beside it."""

    def __init__(self, model: Model, schema: Schema, instructions: str | None, keep_system: bool) -> None:
        self._model = model
        self.keep_system = keep_system
        is_small = model.profile.is_small
        self.has_example = is_small and schema.is_default
        # Constrained decoding does not show the schema to a small model, so its prompt lists the fields.
        fields = "\n".join(f"- {name}: {f.get('description', name)}" for name, f in schema.fields.items())
        otherwise = "for a success what its description asks" if "avoid" in schema.fields else '""'
        task = prompt("extract_small", fields=fields) if is_small else prompt("extract", otherwise=otherwise)
        example = prompt("example") if self.has_example else None
        self.system = "\n\n".join(filter(None, [task, instructions, example]))
        self._answer = brief_answer(schema) if is_small else full_answer(schema)
        shown_schema = "" if is_small else json.dumps(self._answer.model_json_schema())
        self.fixed_tokens = estimate_tokens(self.system + shown_schema)

    @property
    def window_tokens(self) -> int:
        """How much transcript a request can hold. It shrinks once a per-minute limit is known."""
        free = self._model.largest_request - self._model.output_room - self.fixed_tokens - _EXTRAS
        return max(free, SMALLEST_WINDOW)

    def request(self, text: str, hint: str, problem: str, room: int) -> Request:
        """`problem` is what was wrong with the previous reply, if there was one."""
        correction = problem and prompt("correction", problem=problem)
        return Request(self.system, text, self._answer, "\n".join(filter(None, [hint, correction])), room)


def known_outcome(conversation: Conversation) -> str:
    """The note that tells the model a supplied outcome, so that it writes an account that agrees."""
    if conversation.outcome is None:
        return ""
    reason = one_line(conversation.outcome_reason or "it was reported afterwards").rstrip(".")
    return prompt("known_outcome", outcome=conversation.outcome, reason=reason)


def continuation(carried: Draft, lines: dict[int, Line]) -> list[str]:
    """Lines that remind the model of the last episode so far, so that a case can span two windows."""
    written = carried.content | ({"takeaway": carried.takeaway} if carried.takeaway else {})
    so_far = elide(one_line(unquoted(written, 250)), 1100)
    note = prompt("continuation", first=carried.first, last=carried.last, episode=so_far)
    opening = lines.get(carried.first)
    return [str(Line(opening.number, opening.role, elide(opening.text, 250))), note] if opening else [note]
