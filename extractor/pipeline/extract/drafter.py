"""Draft a conversation's episodes: a request for each window of it, asked again while the reply is bad."""

import json
from collections import deque
from collections.abc import Iterator

from extractor.errors import ModelError
from extractor.llm.failures import OutOfRoomError, RequestTooLargeError, UnusableReplyError
from extractor.llm.prices import estimate_tokens, price
from extractor.llm.request import Send
from extractor.pipeline.extract.draft import Draft, Drafts
from extractor.pipeline.extract.recipe import Recipe
from extractor.pipeline.extract.replies import Reading, ReplyReader, join_across_windows
from extractor.pipeline.extract.requests import SMALLEST_WINDOW, RequestMaker, continuation, known_outcome
from extractor.pipeline.extract.small import Case, ask_outcome, find_cases, is_left_to_the_model
from extractor.pipeline.extract.verbatim import verbatim_draft
from extractor.pipeline.extract.windows import size, take_window
from extractor.prompt_files import prompt
from extractor.records import Message, Outcome, Transcript, Usage
from extractor.records.conversation import Conversation
from extractor.text.compact import ROOMY, Line, compact
from extractor.text.grounding import Facts
from extractor.text.signals import is_bare_greeting, read_signals

REPLY_TRIES = 3


def draft_episodes(recipe: Recipe, conversation: Conversation, transcript: Transcript, send: Send) -> Drafts:
    """Draft the episodes of one conversation. `send` gets each request answered, directly or from a batch."""
    messages = transcript.messages
    if reason := _nothing_to_learn(messages):
        return Drafts(reason=reason)
    requests = recipe.requests
    if requests is None:
        return Drafts([verbatim_draft(messages)])
    facts = Facts(messages, f"{json.dumps(recipe.schema.definition)} {recipe.instructions or ''}")
    is_small = recipe.model.profile.is_small
    reader = ReplyReader(recipe.schema, facts, requests.has_example, needs_outcome=not is_small)
    drafter = _Drafter(recipe, requests, reader, send)
    if is_small:
        cases = find_cases(messages, requests.keep_system)
        drafts = [
            draft for case in cases for draft in drafter.draft_case(case, messages, conversation.outcome)
        ]
    else:
        lines = deque(compact(messages, ROOMY, requests.keep_system))
        drafts = drafter.draft_windows(lines, known_outcome(conversation))
    if not drafts:
        return Drafts(reason="The model found nothing worth keeping.")
    return Drafts(drafts, " ".join(drafter.losses) or None)


def estimate_drafting(recipe: Recipe, transcript: Transcript) -> Usage:
    """What `draft_episodes` would use if every first reply were good."""
    usage = Usage()
    requests = recipe.requests
    if requests is None or _nothing_to_learn(transcript.messages):
        return usage
    written = 60 * len(recipe.schema.fields) + 150
    for tokens in _transcript_tokens(recipe, requests, transcript.messages):
        read = requests.fixed_tokens + 50 + tokens
        cost = price(recipe.model.name, read, written) or 0.0
        usage += Usage(calls=1, input_tokens=read, output_tokens=written, cost=cost)
    return usage


def _transcript_tokens(recipe: Recipe, requests: RequestMaker, messages: list[Message]) -> Iterator[int]:
    """How much of the transcript each request holds."""
    if recipe.model.profile.is_small:
        yield from (estimate_tokens(case.text) for case in find_cases(messages, requests.keep_system))
        return
    lines = deque(compact(messages, ROOMY, requests.keep_system))
    while lines:
        yield sum(map(size, take_window(lines, requests.window_tokens)))


class _Drafter:
    """Asks the model about one conversation. `losses` tells of the episodes that could not be read."""

    def __init__(self, recipe: Recipe, requests: RequestMaker, reader: ReplyReader, send: Send) -> None:
        self._model = recipe.model
        self._requests = requests
        self._reader = reader
        self._send = send
        self.losses: list[str] = []

    def draft_case(self, case: Case, messages: list[Message], supplied: Outcome | None) -> list[Draft]:
        """A small model writes a happy ending unless it is told the outcome, so that is settled first."""
        signal = read_signals(messages, case.first, case.last)
        verdict = None
        if not supplied and self._model.profile.can_judge and is_left_to_the_model(signal):
            verdict = ask_outcome(case, signal, self._requests.system, self._send)
        outcome = supplied or verdict or (signal.outcome if signal else "unknown")
        reading = self._ask(case.text, prompt("outcome_small", outcome=outcome), case.first, case.last)
        for draft in reading.drafts:
            draft.outcome = verdict
        return reading.drafts

    def draft_windows(self, lines: deque[Line], hint: str) -> list[Draft]:
        """Read the lines a window at a time. `hint`, the known outcome, goes only with the last window."""
        drafts: list[Draft] = []
        by_number = {line.number: line for line in lines}
        ceiling = float("inf")
        while lines:
            window = take_window(lines, int(min(ceiling, self._requests.window_tokens)))
            earlier = continuation(drafts[-1], by_number) if drafts else []
            text = "\n".join([*earlier, *map(str, window)])
            first = drafts[-1].first if drafts else window[0].number
            try:
                reading = self._ask(text, "" if lines else hint, first, window[-1].number)
            except (RequestTooLargeError, OutOfRoomError) as error:
                lines.extendleft(reversed(window))
                # If the refusal revealed the real limit, windows have shrunk already. If not, halve them.
                used = sum(map(size, window))
                ceiling = used // 2 if self._requests.window_tokens >= used else ceiling
                if ceiling < SMALLEST_WINDOW:
                    raise ModelError(f"Even a small part of the conversation failed: {error}") from None
                continue
            self.losses += [f"One episode was unusable: {fault}." for fault in reading.invalid]
            join_across_windows(drafts, reading.drafts, window)
        return drafts

    def _ask(self, text: str, hint: str, first: int, last: int) -> Reading:
        """An unusable reply is asked for again. A flawed one gets one more try, and the better is kept."""
        room = self._model.output_room
        problem = ""
        best: Reading | None = None
        for _ in range(REPLY_TRIES):
            try:
                reply = self._send(self._requests.request(text, hint, problem, room))
                reading = self._reader.read(reply, first, last)
            except UnusableReplyError as error:
                if best:
                    return best
                problem = str(error)
                if isinstance(error, OutOfRoomError):
                    room = self._more_room(room, text, error)
                continue
            if best:
                return reading if reading.drafts and reading.sound >= best.sound else best
            if not reading.faults:
                return reading
            best = reading
            problem = reading.faults[0]
        if best:
            return best
        raise UnusableReplyError(
            f"{self._model.name} gave no usable answer in {REPLY_TRIES} tries: {problem}."
        )

    def _more_room(self, room: int, text: str, error: OutOfRoomError) -> int:
        most = self._model.largest_request - self._requests.fixed_tokens - estimate_tokens(text) - 100
        if most <= room:
            raise error
        return min(room * 2, most)


def _nothing_to_learn(messages: list[Message]) -> str | None:
    if not any(m.role == "assistant" and (m.content.strip() or m.tool_calls) for m in messages):
        return "The agent never answered."
    return "It is only a greeting." if is_bare_greeting(messages) else None
