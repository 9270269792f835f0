"""Draft a conversation's episodes: a request for each window of it, asked again while the reply is bad."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from extractor.errors import ModelError
from extractor.llm.ask import Request
from extractor.llm.failures import OutOfRoomError, RequestTooLargeError, UnusableReplyError
from extractor.llm.meter import estimate_tokens
from extractor.pipeline.extract.recipe import SMALLEST_WINDOW, Recipe
from extractor.pipeline.extract.replies import Draft, Reading, join_across_windows, read_reply
from extractor.prompt_files import prompt
from extractor.records import Message, Outcome
from extractor.records.conversation import Conversation
from extractor.records.episode import joined_steps
from extractor.text import facts, phrases
from extractor.text.compact import ROOMY, Allowance, Line, compact, one_line
from extractor.text.grounding import Facts
from extractor.text.signals import Signal, case_starts, is_bare_greeting, read_signals
from extractor.text.strings import elide, shorten, unquoted

REPLY_TRIES = 3
_VERDICT_ROOM = 24
# Reading takes most of a small model's time, and it loses the thread in a long text.
_ALLOWANCE = Allowance(result=100, error=200, reply=240, argument=200, reasoning=100, diff=300, user_turn=360)
_CASE_TOKENS = 400
_OPENING_LINES = 2

Ask = Callable[[Request], dict[str, Any]]


class Verdict(BaseModel):
    """Answer the question."""

    answer: Literal["yes", "no"]


class Case(NamedTuple):
    """One request of the user's, from its first message to its last, as a small model reads it."""

    first: int
    last: int
    text: str
    last_replies: str


def draft_episodes(
    recipe: Recipe, conversation: Conversation, messages: Sequence[Message], first: int, ask: Ask
) -> tuple[list[Draft], str | None]:
    """The drafts for the messages from number `first` on, and why there are none, or what was lost."""
    if reason := _nothing_to_learn(messages[first - 1 :]):
        return [], reason if first == 1 else None
    if not recipe.writes_prose:
        return [_verbatim_draft(messages, first)], None
    drafter = _Drafter(recipe, conversation, messages, ask)
    if recipe.is_small:
        cases = _find_cases(messages, recipe.keep_system, first)
        drafts = [draft for case in cases for draft in drafter.draft_case(case)]
    else:
        drafts = drafter.draft_windows(first)
    if not drafts and first == 1:
        return [], "The model found nothing worth keeping."
    return drafts, " ".join(drafter.losses) or None


def drafting_tokens(recipe: Recipe, messages: Sequence[Message]) -> list[tuple[int, int]]:
    """About how many tokens each request would read and write."""
    if not recipe.writes_prose or _nothing_to_learn(messages):
        return []
    if recipe.is_small:
        sizes = [estimate_tokens(case.text) for case in _find_cases(messages, recipe.keep_system, 1)]
    else:
        lines = compact(messages, ROOMY, recipe.keep_system)
        sizes = [sum(map(size, window)) for window in windows(lines, recipe.window_tokens)]
    return [(recipe.fixed_tokens + 50 + tokens, 60 * len(recipe.schema.fields) + 200) for tokens in sizes]


class _Drafter:
    """Asks the model about one conversation. `losses` tells of the episodes that could not be read."""

    def __init__(
        self, recipe: Recipe, conversation: Conversation, messages: Sequence[Message], ask: Ask
    ) -> None:
        self._recipe = recipe
        self._conversation = conversation
        self._messages = messages
        self._send = ask
        # Without it, a model cannot tell whether "delivered on 3 March" was within the 30 days.
        self._date = prompt("known_date", date=f"{conversation.occurred_at:%Y-%m-%d}")
        allowed = f"{json.dumps(recipe.schema.definition)} {recipe.instructions or ''} {self._date}"
        self._facts = Facts(messages, allowed)
        self.losses: list[str] = []

    def draft_case(self, case: Case) -> list[Draft]:
        """A small model writes a happy ending unless it is told the outcome, so that is settled first."""
        supplied = self._conversation.outcome
        signal = read_signals(self._messages, case.first, case.last)
        verdict = None
        if not supplied and self._recipe.model.profile.can_judge and (not signal or signal.kind == "open"):
            verdict = self._ask_outcome(case, signal)
        outcome = supplied or verdict or (signal.outcome if signal else "unknown")
        drafts, _ = self._ask(case.text, prompt("outcome_small", outcome=outcome), case.first, case.last)
        return [replace(draft, outcome=verdict) for draft in drafts]

    def draft_windows(self, start: int) -> list[Draft]:
        """Read the messages a window at a time. A known outcome goes only with the last window."""
        every_line = compact(self._messages, ROOMY, self._recipe.keep_system)
        lines = deque(line for line in every_line if line.number >= start or line.role == "system")
        by_number = {line.number: line for line in lines}
        drafts: list[Draft] = []
        ceiling = float("inf")
        while lines:
            window = take_window(lines, int(min(ceiling, self._recipe.window_tokens)))
            earlier = _continuation(drafts[-1], by_number) if drafts else []
            text = "\n".join([*earlier, *map(str, window)])
            hint = f"{self._date} {'' if lines else _known_outcome(self._conversation)}".strip()
            first = drafts[-1].first if drafts else max(start, window[0].number)
            try:
                found, invalid = self._ask(text, hint, first, max(first, window[-1].number))
            except (RequestTooLargeError, OutOfRoomError) as error:
                lines.extendleft(reversed(window))
                # If the refusal revealed the real limit, windows have shrunk already. If not, halve them.
                used = sum(map(size, window))
                ceiling = used // 2 if self._recipe.window_tokens >= used else ceiling
                if ceiling < SMALLEST_WINDOW:
                    raise ModelError(f"Even a small part of the conversation failed: {error}") from None
                continue
            self.losses += [f"One episode was unusable: {fault}." for fault in invalid]
            join_across_windows(drafts, found, window)
        return drafts

    def _ask_outcome(self, case: Case, signal: Signal | None) -> Outcome:
        """The request begins as the episode's does, so that llama.cpp reads the case only once."""
        system, text, question = self._recipe.system, case.text, "solved_small"
        if signal:
            # The user had the last word, and a small model believes whatever it reads last.
            system, text, question = prompt("ending_small"), case.last_replies, "satisfied_small"
        verdict = self._send(Request(system, text, Verdict, prompt(question), _VERDICT_ROOM))
        return "success" if verdict["answer"] == "yes" else "failure"

    def _ask(self, text: str, hint: str, first: int, last: int) -> Reading:
        """An unusable reply is asked for again. A flawed one gets one more try, and the better is kept."""
        recipe = self._recipe
        room = recipe.model.output_room
        problem = ""
        readings: list[Reading] = []
        for _ in range(REPLY_TRIES):
            is_last_try = bool(readings)
            note = "\n".join(filter(None, [hint, problem and prompt("correction", problem=problem)]))
            try:
                reply = self._send(Request(recipe.system, text, recipe.answer, note, room))
                readings.append(read_reply(reply, recipe, self._facts, first, last))
                drafts, invalid = readings[-1]
                problem = next(filter(None, [*invalid, *(draft.flaw for draft in drafts)]), "")
            except UnusableReplyError as error:
                problem = str(error)
                if isinstance(error, OutOfRoomError) and not readings:
                    most = recipe.model.largest_request - recipe.fixed_tokens - estimate_tokens(text) - 100
                    if most <= room:
                        raise
                    room = min(room * 2, most)
            if is_last_try or not problem:
                break
        if not readings:
            name = recipe.model.name
            raise UnusableReplyError(f"{name} gave no usable answer in {REPLY_TRIES} tries: {problem}.")
        return max(reversed(readings), key=lambda one: (bool(one[0]), sum(not d.flaw for d in one[0])))


def _verbatim_draft(messages: Sequence[Message], first: int) -> Draft:
    """An episode without a model: the conversation in its own words."""
    last = len(messages)
    said = [turn for turn in facts.user_turns(messages, first, last) if not phrases.GREETING.fullmatch(turn)]
    opening: list[str] = []
    while said and len(" ".join(opening).split()) < 12:
        opening.append(said.pop(0))
    ending = [
        f"{message.role}: {shorten(message.content, 160)}"
        for message in messages[first - 1 :][-6:]
        if message.role != "system" and message.content.strip()
    ]
    content = {
        "observation": shorten(" ".join(opening), 600) or "(no request was recorded)",
        "action": joined_steps(facts.steps(messages, first, last)) or "(the agent did not answer)",
        "result": " / ".join(ending[-3:]),
    }
    return Draft(first, last, content)


def _nothing_to_learn(messages: Sequence[Message]) -> str | None:
    if not any(m.role == "assistant" and (m.content.strip() or m.tool_calls) for m in messages):
        return "The agent never answered."
    return "It is only a greeting." if is_bare_greeting(messages) else None


def _known_outcome(conversation: Conversation) -> str:
    """The note that tells the model a supplied outcome, so that it writes an account that agrees."""
    if conversation.outcome is None:
        return ""
    reason = one_line(conversation.outcome_reason or "it was reported afterwards").rstrip(".")
    return prompt("known_outcome", outcome=conversation.outcome, reason=reason)


def _continuation(carried: Draft, lines: dict[int, Line]) -> list[str]:
    """Lines that remind the model of the last episode so far, so that a case can span two windows."""
    written = carried.content | ({"takeaway": carried.takeaway} if carried.takeaway else {})
    so_far = elide(one_line(unquoted(written, 250)), 1100)
    note = prompt("continuation", first=carried.first, last=carried.last, episode=so_far)
    opening = lines.get(carried.first)
    return [str(Line(opening.number, opening.role, elide(opening.text, 250))), note] if opening else [note]


def _find_cases(messages: Sequence[Message], keep_system: bool, first: int) -> list[Case]:
    """The cases from message `first` on, going by their wording."""
    # A system prompt, or a message with many calls, has no limit of its own.
    compacted = compact(messages, _ALLOWANCE, keep_system)
    lines = [Line(line.number, line.role, elide(line.text, _CASE_TOKENS * 2)) for line in compacted]
    starts = [first, *(start for start in case_starts(messages) if start > first)]
    ends = [start - 1 for start in starts[1:]] + [len(messages)]
    return [_case(start, end, lines) for start, end in zip(starts, ends, strict=True)]


def _case(first: int, last: int, every_line: list[Line]) -> Case:
    """Its text is the opening, and as much of the ending as fits."""
    lines = [line for line in every_line if first <= line.number <= last]
    room = _CASE_TOKENS - sum(map(size, lines[:_OPENING_LINES]))
    fitting = sum(used <= room for used in accumulate(map(size, reversed(lines[_OPENING_LINES:]))))
    ending = len(lines) - max(fitting, _OPENING_LINES)
    texts = [f"{line.role}: {one_line(line.text)}" for line in lines]
    replies = [text for text, line in zip(texts, lines, strict=True) if line.role == "assistant"]
    if ending > _OPENING_LINES:
        texts[_OPENING_LINES:ending] = ["(The middle is left out.)"]
    return Case(first, last, "\n".join(texts), "\n".join(replies[-2:]))


def size(line: Line) -> int:
    return estimate_tokens(line.text) + 6


def windows(lines: Iterable[Line], tokens: int) -> Iterator[list[Line]]:
    left = deque(lines)
    while left:
        yield take_window(left, tokens)


def take_window(lines: deque[Line], tokens: int) -> list[Line]:
    """Remove and return the next lines that fit, ending before a user turn where one is in reach."""
    window: list[Line] = []
    used = 0
    while lines and used + size(lines[0]) <= tokens:
        used += size(lines[0])
        window.append(lines.popleft())
    if not lines:
        return window
    if size(lines[0]) > tokens and used < tokens // 2:
        return [*window, _take_part(lines, tokens - used)]
    for role in ("user", "assistant"):
        following = [*window, lines[0]]
        starts = [i for i in range(len(window) // 2 + 1, len(following)) if following[i].role == role]
        if starts:
            lines.extendleft(reversed(window[starts[-1] :]))
            return window[: starts[-1]]
    return window


def _take_part(lines: deque[Line], tokens: int) -> Line:
    """One message larger than a window is read in parts, all under its own number."""
    line = lines.popleft()
    length = max(1, len(line.text) * tokens // size(line) - 30)
    if (space := line.text.rfind(" ", length // 2, length)) > 0:
        length = space
    lines.appendleft(Line(line.number, line.role, line.text[length:].lstrip()))
    return Line(line.number, line.role, line.text[:length])
