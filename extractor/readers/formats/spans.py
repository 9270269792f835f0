"""A span in one shape for every tracing product, and the messages that model and tool spans add up to."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from extractor.readers.accounting import Origin
from extractor.readers.content import decode_arguments, decode_result
from extractor.readers.formats import JsonRecord
from extractor.readers.formats.chat import request_messages, response_messages
from extractor.readers.messages import is_message, updated
from extractor.readers.values import Fields, as_fields, as_name, as_text, pick, unwrap_json
from extractor.records import Message, ToolCall
from extractor.records.base import EPOCH, digest

SpanKind = Literal["model", "tool", "root", "other"]
"""A `root` span is the application's own run, whose input and output are what the user said and saw."""
Score = tuple[str, object]
"""A score's name and its value."""
KINDS: dict[str, SpanKind] = {"llm": "model", "chat_model": "model", "generation": "model", "tool": "tool"}


@dataclass
class Span:
    """What is known of a span. Records with the same id fill each other's gaps."""

    origin: Origin
    id: str
    kind: SpanKind | None = None
    parent: str | None = None
    name: str | None = None
    started: datetime | None = None
    ended: datetime | None = None
    thread: str | None = None
    user: str | None = None
    inputs: object = None
    outputs: object = None
    error: str | None = None
    call_id: str | None = None
    sent: list[object] = field(default_factory=list)
    """With `produced`, the messages that were logged one by one, as events."""
    produced: list[object] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)

    def ancestors(self, spans: dict[str, "Span"]) -> list["Span"]:
        found = {self.id: self}
        while (parent := next(reversed(found.values())).parent) in spans and parent not in found:
            found[parent] = spans[parent]
        return list(found.values())[1:]

    def recorded(self) -> tuple[list[object], list[object]]:
        return request_messages(self.inputs) or self.sent, response_messages(self.outputs) or self.produced

    @classmethod
    def of(cls, record: JsonRecord, fields: Fields, id: str, kind: SpanKind | None, parent: object) -> "Span":
        """A span with what every product writes alike."""
        started = record.dates.parse(pick(fields, "start_time_unix_nano", "start_time", "timestamp"))
        ended = record.dates.parse(pick(fields, "end_time_unix_nano", "end_time"))
        name = as_text(as_name(fields.get("name"))).removeprefix("execute_tool ") or None
        return cls(record.origin, id, kind, as_name(parent), name, started, ended)


def merge_spans(records: Iterable[Span]) -> dict[str, Span]:
    spans: dict[str, Span] = {}
    for record in records:
        span = spans.setdefault(record.id, record)
        for name, value in vars(record).items() if span is not record else ():
            if value and name != "origin":
                is_listed = name in ("sent", "produced", "scores")
                setattr(span, name, getattr(span, name) + value if is_listed else value)
    return spans


def signature(message: Message) -> Hashable:
    """What stays the same when a message is sent back as history: not its id, reasoning or spacing."""
    if message.tool_calls:
        return "calls", digest([(call.name, call.arguments) for call in message.tool_calls])
    return message.role, message.tool_call_id or hash("".join(message.content.split()))


def is_answer(messages: Sequence[Message]) -> bool:
    return bool(messages) and all(m.role == "assistant" and not m.tool_calls for m in messages)


class History:
    """The messages of a series of model calls, each kept once."""

    def __init__(self) -> None:
        self.system: list[Message] = []
        self.messages: list[Message] = []
        self._signatures: list[Hashable] = []

    def is_continued_by(self, sent: Sequence[Message]) -> bool:
        """Whether a call belongs here, and is not a judge or a router with a prompt of its own."""
        turns = [message for message in sent if message.role != "system"]
        call_ids = {call.id for message in self.messages for call in message.tool_calls} - {None}
        if any(message.tool_call_id in call_ids for message in turns):
            return True
        known = set(self._signatures)
        if any(message.role != "user" and signature(message) in known for message in turns):
            return True
        if [m.content for m in sent if m.role == "system"] != [message.content for message in self.system]:
            return False
        return bool(self.system) or not turns or signature(turns[0]) in known

    def add(self, sent: Sequence[Message], produced: Sequence[Message], *, is_new_turn: bool = False) -> None:
        """Append what is new in `sent`, then `produced`.

        With `is_new_turn`, a lone "yes" is taken as said again, not as the history's earlier "yes".
        """
        self.system = self.system or [message for message in sent if message.role == "system"]
        turns = [message for message in sent if message.role != "system"]
        signatures = [signature(message) for message in turns]
        known, matched = self._align(signatures)
        is_resent = turns and turns[-1].id and any(message.id == turns[-1].id for message in self.messages)
        has_only_prompts = not is_resent and all(message.role == "user" for message in turns)
        if is_new_turn and known < len(self.messages) and has_only_prompts:
            # Leading user messages may be context that is sent with every turn.
            known = len(self.messages)
            matched = min(matched, max(len(turns) - 1, 0))
        elif matched and matched == len(turns) and produced:
            produced = self._after_repeated_input(known, produced)
        new = turns[matched:]
        # Parallel calls may come back with each result after its own call, between messages already known.
        present = set(self._signatures)
        results = [m for m in turns[:matched] if m.tool_call_id and signature(m) not in present]
        # Applications trim or decorate an answer before they put it in the history.
        if matched and new and known < len(self.messages) and is_answer([new[0], self.messages[-1]]):
            new = new[1:]
        added = [*results, *new, *produced]
        self.messages += added
        self._signatures += map(signature, added)

    def _align(self, signatures: Sequence[Hashable]) -> tuple[int, int]:
        """Where the last message that both have ends: in the history, and then in `signatures`."""
        count = len(self._signatures)
        for overlap in range(min(count, len(signatures)), 0, -1):  # the whole history, or its last turns
            start = count - overlap
            if self._signatures[start] == signatures[0] and self._signatures[start:] == signatures[:overlap]:
                return count, overlap
        known = 0
        matched = 0
        present = set(self._signatures)
        for position, wanted in enumerate(signatures, 1):
            if wanted in present and wanted in self._signatures[known:]:
                known = self._signatures.index(wanted, known) + 1
                matched = position
        return known, matched

    def _after_repeated_input(self, known: int, produced: Sequence[Message]) -> Sequence[Message]:
        """The new part of `produced` when a call repeats an input. A retry replaces the earlier answer."""
        repeated = self._signatures[known:]
        if [signature(message) for message in produced[: len(repeated)]] == repeated:
            return produced[len(repeated) :]
        if all(message.role == "assistant" for message in self.messages[known:]):
            del self.messages[known:], self._signatures[known:]
        return produced


def with_tool_spans(messages: Sequence[Message], tools: Sequence[Span]) -> tuple[list[Message], list[Span]]:
    """A turn's messages with the calls and results that only the spans have, and the spans left over."""
    calls = [call for message in messages for call in message.tool_calls]
    if not calls:
        is_answered = any(message.role == "tool" for message in messages)
        return list(messages if is_answered else _with_calls(messages, tools)), []
    spans = _spans_of(calls, tools)
    matched = {span.id for span in spans.values()}
    # Frameworks wrap tools in spans of other names, so only a surplus says that a call is missing.
    unplaced = [tool for tool in tools if tool.id not in matched] if len(tools) > len(calls) else []
    return list(_with_results(messages, spans)), unplaced


def _with_calls(messages: Sequence[Message], tools: Sequence[Span]) -> Iterator[Message]:
    """No model output names a call, so each span becomes one, before the first reply that came after it."""
    waiting = deque(messages)
    for tool in tools:
        started = tool.started or EPOCH
        while waiting and (waiting[0].role != "assistant" or (waiting[0].at and waiting[0].at <= started)):
            yield waiting.popleft()
        call = ToolCall(name=tool.name or "tool", arguments=_arguments(tool), id=tool.call_id)
        yield Message(role="assistant", tool_calls=[call], at=tool.started)
        if (result := _result(call, tool)).content:
            yield result
    yield from waiting


def _spans_of(calls: Sequence[ToolCall], tools: Sequence[Span]) -> dict[int, Span]:
    """The span of each call, by the call's position: matched by id, else by arguments, else in order."""
    spans: dict[int, Span] = {}
    by_id = {tool.call_id: tool for tool in reversed(tools) if tool.call_id}
    for position, call in enumerate(calls):
        if call.id in by_id:
            spans[position] = by_id.pop(call.id)
    matched = {span.id for span in spans.values()}
    waiting = [(tool, _arguments(tool)) for tool in tools if tool.id not in matched]
    for needs_same_arguments in (True, False):
        for position, call in enumerate(calls):
            for index, (tool, arguments) in enumerate([] if position in spans else waiting):
                is_same_tool = (tool.name or "tool") == call.name and not (tool.call_id and call.id)
                if is_same_tool and (arguments == call.arguments or not needs_same_arguments):
                    spans[position] = waiting.pop(index)[0]
                    break
    return spans


def _with_results(messages: Sequence[Message], spans: dict[int, Span]) -> Iterator[Message]:
    """Mark the results of failed tools, and add those that no later model call carried."""
    calls = [call for message in messages for call in message.tool_calls]
    answered = {message.tool_call_id for message in messages if message.role == "tool"}
    failed = {calls[position].id for position, span in spans.items() if span.error} - {None}
    # A result without a known id could answer any call, except those that end the turn.
    is_traceable = answered <= {call.id for call in calls} - {None}
    position = 0
    for number, message in enumerate(messages, 1):
        yield updated(message, is_error=True) if message.tool_call_id in failed else message
        for call in message.tool_calls:
            is_unanswered = number == len(messages) or (is_traceable and call.id not in answered)
            if is_unanswered and position in spans:
                yield _result(call, spans[position])
            position += 1


def _arguments(tool: Span) -> dict[str, object]:
    arguments = decode_arguments(tool.inputs)
    if arguments.keys() == {"input"}:
        return decode_arguments(arguments["input"])
    if "kwargs" in arguments and not arguments.get("args"):  # a traced Python function
        return decode_arguments(arguments["kwargs"])
    return arguments


def _result(call: ToolCall, tool: Span) -> Message:
    output = unwrap_json(tool.outputs or next(iter(tool.produced), None))
    if as_fields(output).keys() == {"output"}:
        output = output["output"]
    if is_message(output):
        output = pick(output, "kwargs.content", "content")
    result = decode_result({"content": tool.error or output, "id": call.id, "is_error": bool(tool.error)})
    return updated(result, name=call.name, at=tool.ended)
