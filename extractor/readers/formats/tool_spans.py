"""Completing a trace's messages from its tool spans, which may be the only record of a call or its result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from extractor.readers.content import decode_arguments, has_failed, plain_text
from extractor.readers.envelopes import is_message
from extractor.readers.formats.span import Span
from extractor.readers.values import as_fields, dig, unwrap_json
from extractor.records import Message, ToolCall


@dataclass(frozen=True)
class Completed:
    """A turn's messages, and the tool spans that could not be given a place in them."""

    messages: list[Message]
    unplaced: Sequence[Span] = ()


def with_tool_spans(messages: Sequence[Message], tools: Sequence[Span]) -> Completed:
    """Add the calls and results that only the spans have. `messages` are this turn's, without history."""
    calls = [call for message in messages for call in message.tool_calls]
    if not calls:
        is_answered = any(message.role == "tool" for message in messages)
        return Completed(list(messages) if is_answered else list(_with_calls(messages, tools)))
    spans = _spans_of(calls, tools)
    matched = {span.id for span in spans.values()}
    # Frameworks wrap tools in spans of other names, so only a surplus says that a call is missing.
    unplaced = [tool for tool in tools if tool.id not in matched] if len(tools) > len(calls) else []
    return Completed(list(_with_results(messages, spans)), unplaced)


def _with_calls(messages: Sequence[Message], tools: Sequence[Span]) -> Iterator[Message]:
    """No model output names a call, so each span becomes one, before the first reply that came after it."""
    waiting = list(tools)
    for message in messages:
        while waiting and message.role == "assistant" and _came_before(waiting[0], message):
            yield from _call_and_result(waiting.pop(0))
        yield message
    for tool in waiting:
        yield from _call_and_result(tool)


def _came_before(tool: Span, reply: Message) -> bool:
    return not (tool.started and reply.at) or tool.started < reply.at


def _call_and_result(tool: Span) -> Iterator[Message]:
    call = ToolCall(name=_name(tool), arguments=_arguments(tool), id=tool.call_id)
    yield Message(role="assistant", tool_calls=[call], at=tool.started)
    if (result := _result(call, tool)).content:
        yield result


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
                is_same_tool = _name(tool) == call.name and not (tool.call_id and call.id)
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
        yield message.model_copy(update={"is_error": True}) if message.tool_call_id in failed else message
        for call in message.tool_calls:
            is_unanswered = number == len(messages) or (is_traceable and call.id not in answered)
            if is_unanswered and position in spans:
                yield _result(call, spans[position])
            position += 1


def _name(tool: Span) -> str:
    return (tool.name or "tool").removeprefix("execute_tool ")


def _arguments(tool: Span) -> dict[str, object]:
    arguments = decode_arguments(tool.inputs)
    if arguments.keys() == {"input"}:
        return decode_arguments(arguments["input"])
    if "kwargs" in arguments and not arguments.get("args"):  # a traced Python function
        return decode_arguments(arguments["kwargs"])
    return arguments


def _result(call: ToolCall, tool: Span) -> Message:
    output = unwrap_json(tool.outputs or next((item for is_output, item in tool.events if is_output), None))
    if as_fields(output).keys() == {"output"}:
        output = output["output"]
    if is_message(output):
        output = dig(output, "kwargs", "content") or dig(output, "content")
    text = tool.error or plain_text(output)
    return Message(
        role="tool",
        content=text,
        tool_call_id=call.id,
        name=call.name,
        is_error=bool(tool.error) or has_failed({}, text),
        at=tool.ended,
    )
