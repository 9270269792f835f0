"""How a case ended, as far as code can tell. A capable model is never shown these guesses."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from extractor.records import Message, Outcome
from extractor.text import phrases
from extractor.text.phrases import topic_change
from extractor.text.shell import edits_a_file, is_side_tool
from extractor.text.tools import ToolUse, has_diff, passes_tests, tool_uses
from extractor.text.words import is_english

Kind = Literal[
    "tool_error",
    "refusal",
    "objection",
    "gave_up",
    "circling",
    "stopped",
    "open",
    "unconfirmed",
    "accepted",
    "completed",
    "tested",
]

# A last turn with this share of its phrases taken from the user's earlier turns adds nothing new.
_REPEATED_SHARE = 0.6
_FEWEST_TURNS_TO_CIRCLE = 4
_FEWEST_PHRASES = 6
_LONGEST_SIGN_OFF = 20

_MEANING: dict[Kind, tuple[Outcome, str]] = {
    "tool_error": ("failure", "a call of {tool} failed and the agent never recovered"),
    "refusal": ("failure", "the agent could not do what was asked"),
    "objection": ("failure", "the user objected and no fix followed"),
    "gave_up": ("failure", "the user gave up"),
    "circling": ("failure", "the user ended by repeating what they had said before"),
    "stopped": ("unknown", "the conversation stopped before an ending"),
    "open": ("unknown", "the user's last turn got no reply"),
    "unconfirmed": ("unknown", "neither a test nor the user confirmed the change to the code"),
    "accepted": ("success", "the user accepted the agent's answer"),
    "completed": ("success", "the agent reported it done and nobody objected"),
    "tested": ("success", "tests that had failed passed in the end"),
}


class Signal(NamedTuple):
    """Evidence of an outcome, and the number of the message that holds it."""

    kind: Kind
    message: int
    tool: str | None = None

    @property
    def outcome(self) -> Outcome:
        return _MEANING[self.kind][0]

    @property
    def reason(self) -> str:
        return _MEANING[self.kind][1].format(tool=self.tool)


class _Reply(NamedTuple):
    """What one turn of the agent does, going by its wording."""

    refuses: bool
    completes: bool
    informs: bool
    asks: bool


def is_bare_greeting(messages: Sequence[Message]) -> bool:
    greets = [
        len(m.content) < 80 and phrases.GREETING.fullmatch(m.content) for m in messages if m.role == "user"
    ]
    return bool(greets) and all(greets) and not any(m.tool_calls for m in messages)


def case_starts(messages: Sequence[Message]) -> list[int]:
    """User turns that open another request after one was answered, going by the wording alone."""
    if not _is_in_english(messages):
        return []
    starts = []
    is_answered = False
    replied = ""
    for number, message in enumerate(messages[:-1], 1):
        if message.role == "assistant" and message.content:
            reply = _read_reply(message.content)
            answers = reply.completes or reply.informs or reply.refuses
            is_answered = (is_answered or answers) and not reply.asks
            replied = message.content
        elif is_answered and message.role == "user" and topic_change(message.content, replied) == "announced":
            starts.append(number)
            is_answered = False
    return starts


def claims_success(text: str) -> bool:
    """Whether a sentence reports something done, and nothing refused or missing."""
    is_negative = phrases.NEGATION.search(text) or phrases.REFUSAL.search(text)
    return not is_negative and bool(phrases.COMPLETION.search(text) or phrases.HAPPY_ENDING.search(text))


def read_signals(messages: Sequence[Message], first: int, last: int) -> Signal | None:
    """The signal that still stands at the end of messages `first` to `last`."""
    uses = tool_uses(messages, first, last)
    if error := _unrecovered_error(uses, messages, last):
        return error
    span = messages[first - 1 : last]
    said = _read_wording(messages, uses, first, last) if _is_in_english(span) else None
    if _changes_code(uses):
        # Only the user's words count here. A coding agent's own are a claim, or talk about the bug.
        if said and said.kind in ("accepted", "objection", "gave_up"):
            return said
        return Signal("tested" if _is_proven(uses) else "unconfirmed", last)
    if not (said and said.outcome == "failure") and _ends_in_circles(span):
        return Signal("circling", last)
    return said


def doubt_about_success(messages: Sequence[Message], first: int, last: int) -> str | None:
    """Why a person should look before messages `first` to `last` become an example.

    It goes by tool results and reads no one's wording, so it holds in any language.
    """
    uses = tool_uses(messages, first, last)
    if error := _unrecovered_error(uses, messages, last):
        return f"the last call, of {error.tool}, failed in message {error.message}"
    tests = _final_tests(uses) if _changes_code(uses) else None
    if tests and not _passes(tests):
        return f"the last test run, in message {tests.result_number}, had failures"
    return None


def _is_in_english(messages: Sequence[Message]) -> bool:
    return is_english(" ".join(m.content[:500] for m in messages[-40:] if m.role in ("user", "assistant")))


def _changes_code(uses: Sequence[ToolUse]) -> bool:
    return any(
        edits_a_file(use.call.name, use.call.arguments) or (use.result and has_diff(use.result.content))
        for use in uses
    )


def _final_tests(uses: Sequence[ToolUse]) -> ToolUse | None:
    """The last test run, unless the code was changed after it."""
    for use in reversed(uses):
        if _passes(use) is not None:
            return use
        if edits_a_file(use.call.name, use.call.arguments):
            return None
    return None


def _is_proven(uses: Sequence[ToolUse]) -> bool:
    """Whether tests that failed earlier pass at the end. Tests that passed all along say nothing of a fix."""
    final = _final_tests(uses)
    if final is None or not _passes(final):
        return False
    return any(use.call.arguments == final.call.arguments and _passes(use) is False for use in uses)


def _passes(use: ToolUse) -> bool | None:
    return passes_tests(use.result.content) if use.result else None


def _ends_in_circles(span: Sequence[Message]) -> bool:
    """Whether the user had the last word, and after several replies was still saying the same."""
    turns = [_phrases_of(message.content) for message in span if message.role == "user"]
    if span[-1].role != "user" or len(turns) < _FEWEST_TURNS_TO_CIRCLE or len(turns[-1]) < _FEWEST_PHRASES:
        return False
    if len(turns[-1]) <= _LONGEST_SIGN_OFF and phrases.THANKS.search(span[-1].content):
        return False
    repeated = turns[-1] & set().union(*turns[:-1])
    return len(repeated) >= _REPEATED_SHARE * len(turns[-1])


def _phrases_of(text: str) -> set[tuple[str, ...]]:
    """Every run of three words in the text."""
    words = re.findall(r"\w+", text[:2000].lower())
    return set(zip(words, words[1:], words[2:], strict=False))


def _read_wording(
    messages: Sequence[Message], uses: Sequence[ToolUse], first: int, last: int
) -> Signal | None:
    worked = {use.result_number for use in uses if _did_work(use)}
    state = _Ending()
    for number in range(first, last + 1):
        message = messages[number - 1]
        if message.role == "user":
            state.hear_user(number, message.content)
        elif message.role == "assistant":
            state.hear_agent(number, _read_reply(message.content), bool(message.tool_calls))
        elif number in worked:
            state.hear_tool()
    return state.signal(is_end=all(m.role == "system" for m in messages[last : last + 3]))


class _Ending:
    """Follows a case turn by turn, to find how it ended.

    `trouble` is a sign of failure, and stands until a fix. `result` is a sign of success, and stands until
    new trouble. `open_at` is the number of a message that still waits for an answer.
    """

    def __init__(self) -> None:
        self.trouble: Signal | None = None
        self.result: Signal | None = None
        self.open_at: int | None = None
        self.attempted = False
        self.tried_again = False
        self.user_spoke_last = False

    def hear_user(self, number: int, text: str) -> None:
        text = " ".join(phrases.sentences(text))
        is_closing = bool(phrases.THANKS.search(text) or phrases.FAREWELL.search(text)) and "?" not in text
        # Someone who goes on at length is not done, whatever they begin with.
        is_long = len(text.split()) > _LONGEST_SIGN_OFF
        self.open_at = None
        self.user_spoke_last = True
        if self.attempted and phrases.OBJECTION.search(text):
            self._set_trouble(Signal("objection", number))
        elif phrases.GIVING_UP.search(text):
            self._set_trouble(self.trouble or Signal("gave_up", number))
        elif self.attempted and phrases.CONFIRMATION.search(text) and "?" not in text and not is_long:
            self.trouble = None
            self.result = Signal("accepted", number)
        elif not is_closing:
            self.tried_again = self.tried_again or not phrases.WHY.match(text)
            self.open_at = number if "?" in text or is_long or not self.result else None
        elif self.attempted and not self.trouble and phrases.THANKS.search(text):
            self.result = Signal("accepted", number)

    def hear_agent(self, number: int, reply: _Reply, calls_tools: bool) -> None:
        self.user_spoke_last = False
        if reply.refuses and not reply.completes:
            self._set_trouble(Signal("refusal", number))
        elif reply.completes or (reply.informs and self.tried_again):
            self.trouble = None
            # "I cannot do X, but I did Y" is for the model, or the user's next words, to weigh.
            if reply.completes and not reply.refuses:
                self.result = Signal("completed", number)
        self.attempted = self.attempted or reply.refuses or reply.completes or reply.informs
        if calls_tools or (reply.asks and not reply.completes and not self.result):
            self.open_at = number
        elif self.attempted:
            self.open_at = None

    def hear_tool(self) -> None:
        self.attempted = self.tried_again = True
        self.open_at = None

    def signal(self, is_end: bool) -> Signal | None:
        if self.trouble:
            return self.trouble
        if not (self.open_at and is_end):
            return self.result
        return Signal("open" if self.user_spoke_last and self.attempted else "stopped", self.open_at)

    def _set_trouble(self, signal: Signal) -> None:
        self.trouble = signal
        self.result = None
        # An objection is itself a second try: whatever the agent answers may be the fix.
        self.tried_again = signal.kind == "objection"


def _read_reply(text: str) -> _Reply:
    refuses = completes = informs = asks = False
    for sentence in phrases.sentences(text):
        if sentence.endswith(("?", "？")):
            asks = asks or not phrases.COURTESY.search(sentence)
            continue
        if re.match(r"(?:if|when|once|unless|in case)\b", sentence, re.I):
            continue
        for clause in re.split(r"(?<!sorry)(?<!sorry,) (?:but|however|so|instead),? ", sentence, flags=re.I):
            if phrases.is_bad_news(clause):
                refuses = True
            elif phrases.DEFERRAL.search(clause):
                asks = True
            elif phrases.COMPLETION.search(clause) and not phrases.NEGATION.search(clause):
                completes = True
            elif len(clause) > 15 and not phrases.COURTESY.search(clause):
                informs = True
    return _Reply(refuses, completes, informs, asks and not informs)


def _did_work(use: ToolUse) -> bool:
    return use.result is not None and not use.failed and not is_side_tool(use.call.name)


def _unrecovered_error(uses: Sequence[ToolUse], messages: Sequence[Message], last: int) -> Signal | None:
    """A signal if the last real tool use failed and the user did not then say that it was solved."""
    final = next((use for use in reversed(uses) if use.failed or _did_work(use)), None)
    if final is None:
        return None
    # Calls made side by side do not recover each other, unless they are the same tool.
    together = [use for use in uses if use.number == final.number]
    worked = {use.call.name for use in together if _did_work(use)}
    failed = next((use for use in together if use.failed and use.call.name not in worked), None)
    if failed is None or failed.result_number is None:
        return None
    later = (m.content for m in messages[failed.result_number : last] if m.role == "user")
    if any(phrases.CONFIRMATION.search(text) and not phrases.OBJECTION.search(text) for text in later):
        return None
    return Signal("tool_error", failed.result_number, failed.call.name)
