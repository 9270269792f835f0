"""The spans of one trace as one turn of a conversation, whichever product recorded them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Literal

from extractor.readers.content import plain_text
from extractor.readers.conversation import is_blank
from extractor.readers.formats.history import History
from extractor.readers.messages import decode_with_dates, is_message
from extractor.readers.payloads import request_messages, response_messages
from extractor.readers.problems import Origin
from extractor.readers.times import Dates
from extractor.readers.values import as_fields, as_text, dig, unwrap_json
from extractor.records import Message, Role

SpanKind = Literal["model", "tool", "root", "other"]
Score = tuple[str, object]

LONG_AGO = datetime.min.replace(tzinfo=UTC)
_RESPONSE_ENVELOPE = frozenset({"generations", "choices", "candidates", "output", "content", "usage"})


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
    events: list[tuple[bool, object]] = field(default_factory=list)
    """Messages that were logged one by one, each with whether it is an output."""
    scores: list[Score] = field(default_factory=list)


@dataclass
class Turn:
    """One trace: the history that it started from, and what it added."""

    origin: Origin
    trace: str
    started: datetime | None
    user: str | None
    scores: list[Score]
    sent: list[Message]
    produced: list[Message]


@dataclass
class _Chain:
    """Model calls that continue one another."""

    sent: list[Message]
    history: History = field(default_factory=History)


def merge_spans(records: Iterable[Span]) -> dict[str, Span]:
    spans: dict[str, Span] = {}
    for record in records:
        span = spans.setdefault(record.id, record)
        if span is record:
            continue
        for name in (attribute.name for attribute in fields(Span) if attribute.name != "origin"):
            if value := getattr(record, name):
                setattr(span, name, getattr(span, name) + value if name in ("events", "scores") else value)
    return spans


def read_turn(trace: str, spans: dict[str, Span]) -> Turn:
    ordered = sorted(spans.values(), key=lambda span: span.started or LONG_AGO)
    roots = (_application_exchange(span) for span in ordered if span.kind == "root")
    asked, answered = next(filter(any, roots), ([], []))
    chain = _main_chain(_own_calls(ordered, spans), asked)
    system = chain.history.system if chain else []
    if any(message.role == "user" for message in answered):
        # A graph's final state is the conversation itself, across all of its agents.
        messages = answered if answered[0].role == "system" else [*system, *answered]
        boundary = 1 + max(index for index, message in enumerate(messages) if message.role == "user")
    elif chain:
        messages = [*system, *_as_typed(chain.history.messages, asked)]
        boundary = len(system) + sum(message.role != "system" for message in chain.sent)
    else:
        messages, boundary = [*asked, *answered], len(asked)
    messages = _with_tool_results(messages, [span for span in ordered if span.kind == "tool"])
    return Turn(
        origin=ordered[0].origin,
        trace=trace,
        started=next((span.started for span in ordered if span.started), None),
        user=next((span.user for span in ordered if span.user), None),
        scores=[score for span in ordered for score in span.scores],
        sent=messages[:boundary],
        produced=messages[boundary:],
    )


def _own_calls(ordered: Sequence[Span], spans: dict[str, Span]) -> list[Span]:
    """The agent's model calls, once each."""
    calls = [span for span in ordered if span.kind == "model"]
    # A model that a tool calls is that tool's business.
    calls = [call for call in calls if all(up.kind != "tool" for up in _ancestors(call, spans))] or calls
    # A framework and a provider's SDK may both record a call, the one inside the other.
    recorded = (call for call in calls if call.events or (call.inputs and call.outputs))
    wrappers = {up.id for call in recorded for up in _ancestors(call, spans)}
    return [call for call in calls if call.id not in wrappers]


def _ancestors(span: Span, spans: dict[str, Span]) -> Iterator[Span]:
    seen = {span.id}
    while span.parent in spans and span.parent not in seen:
        span = spans[span.parent]
        seen.add(span.id)
        yield span


def _recorded_items(span: Span) -> tuple[list[object], list[object]]:
    return (
        request_messages(span.inputs) or [item for is_output, item in span.events if not is_output],
        response_messages(span.outputs) or [item for is_output, item in span.events if is_output],
    )


def _application_exchange(root: Span) -> tuple[list[Message], list[Message]]:
    """An application's own arguments only sometimes look like messages."""
    asked, answered = (items if all(map(is_message, items)) else [] for items in _recorded_items(root))
    return _decode(asked, root.started), _decode(answered, root.ended or root.started)


def _model_exchange(call: Span) -> tuple[list[Message], list[Message]]:
    sent, produced = _recorded_items(call)
    output = unwrap_json(call.outputs)
    if not produced and output and _RESPONSE_ENVELOPE.isdisjoint(as_fields(output)):
        produced = [("assistant", as_text(output))]  # structured output
    # Langfuse lists the tools on offer as if they were messages.
    sent = [
        item for item in sent if not (dig(item, "role") == "tool" and _defines_tool(dig(item, "content")))
    ]
    return _decode(sent, call.started), _decode(produced, call.ended or call.started)


def _defines_tool(content: object) -> bool:
    definition = as_fields(dig(content, "function")) or as_fields(content)
    return "name" in definition and ("parameters" in definition or "input_schema" in definition)


def _decode(items: list[object], at: datetime | None) -> list[Message]:
    def other_role(label: str) -> Role:
        return "assistant"  # Multi-agent frameworks put an agent's name there.

    messages = decode_with_dates(items, Dates(), other_role)
    return [m if m.at else m.model_copy(update={"at": at}) for m in messages if not is_blank(m)]


def _main_chain(calls: Sequence[Span], asked: Sequence[Message]) -> _Chain | None:
    chains: list[_Chain] = []
    for call in calls:
        sent, produced = _model_exchange(call)
        if not (sent or produced):
            continue
        chain = next((chain for chain in reversed(chains[-20:]) if chain.history.is_continued_by(sent)), None)
        if chain is None:
            chains.append(chain := _Chain(sent))
        chain.history.add(sent, produced)
    question = _last_prompt(asked)

    def rank(chain: _Chain) -> tuple[bool, int]:
        prompts = (message.content for message in chain.history.messages if message.role == "user")
        return bool(question) and any(question in prompt for prompt in prompts), len(chain.history.messages)

    # Among equals, the answer is the last one (guardrails and routers come first) that judges no other.
    best = max(chains, key=rank, default=None)
    tied = [chain for chain in chains if best and rank(chain) == rank(best)]
    unjudging = [chain for chain in tied if not any(_quotes(chain, other) for other in tied)]
    return unjudging[-1] if unjudging and question else best


def _quotes(chain: _Chain, other: _Chain) -> bool:
    """Whether `chain` was given `other`'s answer to judge or to title."""
    answer = other.history.messages[-1].content if other.history.messages else ""
    return (
        chain is not other and len(answer) > 20 and any(answer in message.content for message in chain.sent)
    )


def _last_prompt(messages: Sequence[Message]) -> str:
    return next((message.content.strip() for message in reversed(messages) if message.role == "user"), "")


def _as_typed(messages: list[Message], asked: Sequence[Message]) -> list[Message]:
    """Where a template wrapped the application's input, the person typed only that input."""
    question, prompt = _last_prompt(asked), _last_prompt(messages)
    # A word or two is more likely a parameter, such as a topic or a city, than something said.
    if len(question.split()) < 3 or question not in prompt:
        return messages
    return [
        m.model_copy(update={"content": question}) if m.role == "user" and m.content.strip() == prompt else m
        for m in messages
    ]


def _with_tool_results(messages: list[Message], tools: Sequence[Span]) -> list[Message]:
    """Mark the results of failed tools, and add those that no later model call carried."""
    failed = {tool.call_id for tool in tools if tool.error} - {None}
    messages = [m.model_copy(update={"is_error": True}) if m.tool_call_id in failed else m for m in messages]
    if not messages:
        return messages
    last = messages[-1]
    waiting = [tool for tool in tools if not (last.at and tool.ended and tool.ended < last.at)]
    for call in last.tool_calls:
        matches = (t for t in waiting if (t.call_id == call.id if t.call_id else t.name == call.name))
        if tool := next(matches, None):
            waiting.remove(tool)
            messages.append(
                Message(
                    role="tool",
                    content=tool.error or _tool_output(tool),
                    tool_call_id=call.id,
                    name=call.name,
                    is_error=bool(tool.error),
                    at=tool.ended,
                )
            )
    return messages


def _tool_output(tool: Span) -> str:
    value = unwrap_json(tool.outputs or next((item for is_output, item in tool.events if is_output), None))
    value = value["output"] if as_fields(value).keys() == {"output"} else value
    if is_message(value):
        value = dig(value, "kwargs", "content") or dig(value, "content")
    return plain_text(value)
