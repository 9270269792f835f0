"""OpenTelemetry GenAI spans and log events: OTLP JSON, Tempo, Jaeger, and the SDKs' own dumps."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from extractor.readers.formats import UNNAMED, JsonRecord
from extractor.readers.formats.chat import request_messages, response_messages, system_prompt
from extractor.readers.formats.spans import Span, SpanKind
from extractor.readers.formats.traces import TraceReader
from extractor.readers.values import (
    Fields,
    as_fields,
    as_list,
    as_name,
    as_text,
    as_word,
    json_fields,
    objects,
    pick,
    snake_keys,
    unwrap_json,
)

_CONTAINERS = (
    *("resource_spans", "batches", "scope_spans", "instrumentation_library_spans", "spans"),
    *("resource_logs", "scope_logs", "log_records"),
)
_OPERATION_KEYS = "gen_ai.operation.name openinference.span.kind traceloop.span.kind ai.operationId".split()
_OPERATIONS: dict[str, SpanKind] = {
    **dict.fromkeys(("execute_tool", "tool", "ai.toolcall"), "tool"),
    **dict.fromkeys(("invoke_agent", "invoke_workflow", "agent", "workflow"), "root"),
    **dict.fromkeys(("embeddings", "embedding", "retrieval", "retriever", "create_agent", "chain"), "other"),
}
_THREAD_KEYS = (
    *("gen_ai.conversation.id", "session.id", "gen_ai.thread.id", "langfuse.session.id"),
    *("traceloop.association.properties.session_id", "traceloop.association.properties.thread_id"),
    "ai.telemetry.metadata.sessionId",
)
_USER_KEYS = ("user.id", "enduser.id", "langfuse.user.id", "traceloop.association.properties.user_id")
_STATUS_ERROR = 2
_TOOL_NAME_KEYS = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name")
_TOOL_MARKS = ("gen_ai.tool.name", "gcp.vertex.agent.tool_call_args")
_CALL_ID_KEYS = ("gen_ai.tool.call.id", "tool_call.id", "ai.toolCall.id", "tool.id")
_TOOL_INPUT_KEYS = (
    *("gen_ai.tool.call.arguments", "tool_arguments", "gcp.vertex.agent.tool_call_args", "ai.toolCall.args"),
    *("input.value", "traceloop.entity.input"),
)
_TOOL_OUTPUT_KEYS = (
    *("gen_ai.tool.call.result", "tool_response", "gcp.vertex.agent.tool_response", "ai.toolCall.result"),
    *("output.value", "traceloop.entity.output"),
)

# Beside the current names: the deprecated ones, then Vercel's AI SDK, Google's ADK and Langfuse's SDK.
_INPUTS = (
    *("gen_ai.input.messages", "gen_ai.prompt", "ai.prompt.messages", "gcp.vertex.agent.llm_request"),
    *("langfuse.observation.input", "request_data"),
)
_OUTPUTS = (
    *("gen_ai.output.messages", "gen_ai.completion", "gcp.vertex.agent.llm_response"),
    *("langfuse.observation.output", "response_data"),
)
_INDEXED = (("gen_ai.prompt.", "gen_ai.completion."), ("llm.input_messages.", "llm.output_messages."))
_MESSAGE_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
# OpenInference repeats the name of a list in each of its members.
_REPEATED_NAMES = frozenset({"message", "tool_call", "message_content"})
_MAX_KEY_PARTS = 12
_INDEX = re.compile("[0-9]{1,7}")


class OtelReader(TraceReader):
    """Takes spans and log records, alone or in any of OTLP's containers."""

    name = "otel"

    def recognises(self, fields: Fields) -> bool:
        return any(map(_is_span_or_event, islice(_unpacked(fields), 3)))

    def add(self, record: JsonRecord) -> None:
        for fields in _unpacked(record.fields):
            read = self._log_record if "body" in fields or _event_name(fields) else self._span
            trace = _own_id(fields, "trace_id") or f"{UNNAMED}{record.origin.file}"
            self.spans.add(trace, read(record, fields))

    def _log_record(self, record: JsonRecord, fields: Fields) -> Span:
        attributes = decode_attributes(fields.get("attributes"))
        span = Span(record.origin, _own_id(fields, "span_id") or "")
        span.thread = as_name(pick(attributes, *_THREAD_KEYS))
        _add_event(span, _event_name(fields), attributes, decode_value(fields.get("body")))
        if span.sent or span.produced:
            at = pick(fields, "time_unix_nano", "timestamp", "observed_time_unix_nano")
            span.kind, span.started = "model", record.dates.parse(at)
        return span

    def _span(self, record: JsonRecord, fields: Fields) -> Span:
        attributes = decode_attributes(pick(fields, "attributes", "span_attributes", "tags"))
        parent = pick(fields, "parent_span_id", "parent_id", "parent_span_context.spanId")
        parent = parent or next((link.get("spanID") for link in objects(fields.get("references"))), None)
        span_id = _own_id(fields, "span_id") or as_name(fields.get("id")) or next(self.unique_ids)
        span = Span.of(record, fields, span_id, None, parent)
        span.name = as_name(pick(attributes, *_TOOL_NAME_KEYS)) or span.name
        span.thread = as_name(pick(attributes, *_THREAD_KEYS))
        span.user = as_name(pick(attributes, *_USER_KEYS))
        span.call_id = as_name(pick(attributes, *_CALL_ID_KEYS))
        code = pick(fields, "status.code", "status.status_code", "status_code")
        if code == _STATUS_ERROR or as_word(code).endswith("error") or attributes.get("error.type"):
            cause = pick(fields, "status.message", "status.description") or attributes.get("error.type")
            span.error = as_text(cause) or "error"
        # Logfire keeps the events in an attribute, and Jaeger calls them logs.
        events = objects(pick(fields, "events", "span_events", "logs"))
        for event in events + objects(unwrap_json(attributes.get("events"))):
            details = decode_attributes(pick(event, "attributes", "fields")) or event
            name = pick(details, "event.name", "event") or pick(event, "name", "event_name")
            _add_event(span, as_text(name), details)
        _add_exchange(span, attributes)
        return span


def _is_span_or_event(fields: Fields) -> bool:
    if _own_id(fields, "span_id") or ("attributes" in fields and _own_id(fields, "trace_id")):
        return bool(fields.keys() & {"attributes", "span_attributes", "name", "operation_name", "body"})
    return _event_name(fields).startswith("gen_ai.")


def _unpacked(container: Fields) -> Iterator[Fields]:
    """The spans and log records inside any depth of containers."""
    fields = snake_keys(container)
    if fields.keys().isdisjoint(_CONTAINERS):
        yield fields
    for key in _CONTAINERS:
        for member in objects(fields.get(key)):
            yield from _unpacked(member)


def _add_exchange(span: Span, attributes: Fields) -> None:
    """Set the span's kind, and the inputs and outputs that a span of that kind keeps."""
    kind = _OPERATIONS.get(as_word(pick(attributes, *_OPERATION_KEYS)))
    sent, produced = exchange_in(attributes)
    is_llm = as_word(attributes.get("openinference.span.kind")) == "llm"
    is_model = kind is None and (sent or produced or span.sent or span.produced or is_llm)
    if kind == "tool" or (kind is None and pick(attributes, *_TOOL_MARKS) and not sent):
        span.kind = "tool"
        span.inputs = pick(attributes, *_TOOL_INPUT_KEYS)
        span.outputs = pick(attributes, *_TOOL_OUTPUT_KEYS)
    elif is_model or kind == "root" or not span.parent:
        span.kind = "model" if is_model else "root"
        span.inputs = sent or pick(attributes, "input.value", "traceloop.entity.input")
        outputs = pick(attributes, "pydantic_ai.all_messages", "output.value", "traceloop.entity.output")
        span.outputs = produced or outputs


def _own_id(fields: Fields, key: str) -> str | None:
    context = pick(fields, "context", "span_context")
    found = fields.get(key) or fields.get(f"context_{key}")
    return as_name(found or (snake_keys(context).get(key) if isinstance(context, dict) else None))


def _event_name(fields: Fields) -> str:
    """A span's list of attributes is not searched, since it would be decoded for nothing."""
    attributes = decode_attributes(fields.get("attributes")) if "body" in fields else fields.get("attributes")
    return as_text(fields.get("event_name") or pick(attributes, "event.name"))


def _add_event(span: Span, name: str, attributes: Fields, body: object = None) -> None:
    """Add the score or the messages that one event holds."""
    fields = {**attributes, **json_fields(attributes.get("gen_ai.event.content")), **json_fields(body)}
    if name == "gen_ai.evaluation.result":
        value = pick(attributes, "gen_ai.evaluation.score.label", "gen_ai.evaluation.score.value")
        span.scores.append((as_text(attributes.get("gen_ai.evaluation.name")), value))
    elif found := _MESSAGE_EVENT.fullmatch(name):
        span.sent.append(_event_message(found[1], fields))
    elif name != "gen_ai.choice":
        sent, produced = exchange_in(fields)
        span.sent += sent
        span.produced += produced
    elif fields.get("index") in (None, 0, "0"):
        message = unwrap_json(fields.get("message"))
        span.produced.append(_event_message("assistant", as_fields(message) or {"content": message}))


def _event_message(role: str, fields: Fields) -> Fields:
    content = pick(fields, "content", "parts")
    content = blocks if objects(blocks := unwrap_json(content)) else pick(content, "parts") or content
    call_id = pick(fields, "id", "tool_call_id") if role == "tool" else None
    return {"role": role, "content": content, "tool_calls": fields.get("tool_calls"), "tool_call_id": call_id}


def decode_attributes(attributes: object) -> dict[str, Any]:
    """OTLP's and Jaeger's lists of keys and values, or an SDK's plain object."""
    if not isinstance(attributes := unwrap_json(attributes), list):
        return dict(as_fields(attributes))
    return {as_text(entry.get("key")): decode_value(entry.get("value")) for entry in objects(attributes)}


def decode_value(value: object) -> Any:
    """The plain value in an OTLP wrapper such as `{"stringValue": "a"}`."""
    if not isinstance(value, dict) or len(value) != 1:
        return value
    ((kind, inner),) = value.items()
    if kind in ("arrayValue", "array_value"):
        return [decode_value(member) for member in as_list(pick(inner, "values"))]
    if kind in ("kvlistValue", "kvlist_value"):
        return decode_attributes(pick(inner, "values"))
    return inner if kind.endswith(("Value", "_value")) else value


def exchange_in(attributes: Fields) -> tuple[list[Any], list[Any]]:
    """The messages sent to a model, and those that it returned."""
    sent = request_messages(pick(attributes, *_INPUTS))
    produced = response_messages(pick(attributes, *_OUTPUTS))
    for inputs, outputs in _INDEXED:
        sent = sent or _indexed(attributes, inputs, "user")
        produced = produced or _indexed(attributes, outputs, "assistant")
    text, calls = attributes.get("ai.response.text"), attributes.get("ai.response.toolCalls")
    if not produced and (text or calls):
        produced = [{"role": "assistant", "content": text, "tool_calls": calls}]
    if sent and pick(sent[0], "role") != "system":
        sent = [*system_prompt({"system": unwrap_json(attributes.get("gen_ai.system_instructions"))}), *sent]
    return sent, produced


def _indexed(attributes: Fields, prefix: str, role: str) -> list[Any]:
    """Messages that were flattened into keys such as `gen_ai.prompt.0.tool_calls.1.name`."""
    tree: dict[str, Any] = {}
    for key, value in attributes.items():
        parts = [part for part in key.removeprefix(prefix).split(".") if part not in _REPEATED_NAMES]
        if not (key.startswith(prefix) and 1 < len(parts) <= _MAX_KEY_PARTS and _INDEX.fullmatch(parts[0])):
            continue
        node = tree
        for part in parts[:-1]:
            if not isinstance(node.get(part), dict):
                node[part] = {}
            node = node[part]
        node[parts[-1]] = value
    messages = []
    for message in objects(_with_lists(tree)):
        content = pick(message, "contents", "content", "user")
        blocks = unwrap_json(content)
        is_blocks = any("type" in block for block in objects(blocks))
        # A streamed answer's role is recorded as "unknown".
        stated = message.get("role") if message.get("role") not in (None, "", "unknown") else role
        messages.append({**message, "role": stated, "content": blocks if is_blocks else content})
    return messages


def _with_lists(node: object) -> Any:
    """Turn each `{"0": a, "1": b}` in the tree into `[a, b]`."""
    if not isinstance(node, dict):
        return node
    if all(map(_INDEX.fullmatch, node)):
        return [_with_lists(node[key]) for key in sorted(node, key=int)]
    return {key: _with_lists(value) for key, value in node.items()}
