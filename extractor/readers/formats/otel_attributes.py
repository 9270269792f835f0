"""Messages in OpenTelemetry attributes and events, across the generations of the GenAI conventions."""

import re
from typing import Any

from extractor.readers.payloads import request_messages, response_messages, system_prompt
from extractor.readers.values import Fields, as_fields, as_list, as_text, dig, first, objects, unwrap_json

# Beside the current names: the deprecated ones, then Vercel's AI SDK, Google's ADK and Langfuse's SDK.
_INPUTS = (
    *("gen_ai.input.messages", "gen_ai.prompt", "ai.prompt.messages", "gcp.vertex.agent.llm_request"),
    *("langfuse.observation.input", "request_data"),
)
_OUTPUTS = (
    *("gen_ai.output.messages", "gen_ai.completion", "gcp.vertex.agent.llm_response"),
    *("langfuse.observation.output", "response_data"),
)
_MESSAGE_EVENT = re.compile(r"gen_ai\.(?:(system|user|assistant|tool)\.message|choice)")
# OpenInference repeats the name of a list in each of its members.
_REPEATED_NAMES = frozenset({"message", "tool_call", "message_content"})
_MAX_KEY_PARTS = 12


def decode_attributes(attributes: object) -> dict[str, Any]:
    """OTLP's and Jaeger's lists of keys and values, or an SDK's plain object."""
    attributes = unwrap_json(attributes)
    if not isinstance(attributes, list):
        return dict(as_fields(attributes))
    return {as_text(entry.get("key")): decode_value(entry.get("value")) for entry in objects(attributes)}


def decode_value(value: object) -> Any:
    """The plain value in an OTLP wrapper such as `{"stringValue": "a"}`."""
    if not isinstance(value, dict) or len(value) != 1:
        return value
    ((kind, inner),) = value.items()
    if kind in ("arrayValue", "array_value"):
        return [decode_value(member) for member in as_list(dig(inner, "values"))]
    if kind in ("kvlistValue", "kvlist_value"):
        return decode_attributes(dig(inner, "values"))
    return inner if kind.endswith(("Value", "_value")) else value


def exchange_in(attributes: Fields) -> tuple[list[Any], list[Any]]:
    """The messages sent to a model, and those that it returned."""
    sent = (
        request_messages(first(attributes, *_INPUTS))
        or _indexed(attributes, "gen_ai.prompt.", "user")
        or _indexed(attributes, "llm.input_messages.", "user")
    )
    produced = (
        response_messages(first(attributes, *_OUTPUTS))
        or _indexed(attributes, "gen_ai.completion.", "assistant")
        or _indexed(attributes, "llm.output_messages.", "assistant")
    )
    text = attributes.get("ai.response.text")
    calls = attributes.get("ai.response.toolCalls")
    if not produced and (text or calls):
        produced = [{"role": "assistant", "content": text, "tool_calls": calls}]
    if sent and dig(sent[0], "role") != "system":
        sent = [*system_prompt({"system": unwrap_json(attributes.get("gen_ai.system_instructions"))}), *sent]
    return sent, produced


def event_messages(name: str, attributes: Fields, body: object = None) -> list[tuple[bool, object]]:
    """The messages in one event, each with whether it is an output."""
    fields = {
        **attributes,
        **as_fields(unwrap_json(attributes.get("gen_ai.event.content"))),
        **as_fields(unwrap_json(body)),
    }
    found = _MESSAGE_EVENT.fullmatch(name)
    if not found:
        sent, produced = exchange_in(fields)
        return [*((False, item) for item in sent), *((True, item) for item in produced)]
    role = found[1]
    is_output = role is None  # The event `gen_ai.choice` names no role.
    if is_output:
        if fields.get("index") not in (None, 0, "0"):
            return []
        message = unwrap_json(fields.get("message"))
        fields = dict(as_fields(message)) or {"content": message}
    content = first(fields, "content", "parts")
    blocks = unwrap_json(content)
    item = {
        "role": role or "assistant",
        "content": blocks if objects(blocks) else dig(content, "parts") or content,
        "tool_calls": fields.get("tool_calls"),
        "tool_call_id": first(fields, "id", "tool_call_id") if role == "tool" else None,
    }
    return [(is_output, item)]


def _indexed(attributes: Fields, prefix: str, role: str) -> list[Any]:
    """Messages that were flattened into keys such as `gen_ai.prompt.0.tool_calls.1.name`."""
    tree: dict[str, Any] = {}
    for key, value in attributes.items():
        parts = [part for part in key.removeprefix(prefix).split(".") if part not in _REPEATED_NAMES]
        if not key.startswith(prefix) or not 1 < len(parts) <= _MAX_KEY_PARTS or not _is_index(parts[0]):
            continue
        node = tree
        for part in parts[:-1]:
            if not isinstance(node.get(part), dict):
                node[part] = {}
            node = node[part]
        node[parts[-1]] = value
    messages = []
    for message in objects(_with_lists(tree)):
        content = first(message, "contents", "content", "user")
        blocks = unwrap_json(content)
        is_blocks = any("type" in block for block in objects(blocks))
        # A streamed answer's role is recorded as "unknown".
        stated = message.get("role") if message.get("role") not in (None, "", "unknown") else role
        messages.append({**message, "role": stated, "content": blocks if is_blocks else content})
    return messages


def _is_index(part: str) -> bool:
    return part.isascii() and part.isdigit() and len(part) < 8


def _with_lists(node: object) -> Any:
    """Turn each `{"0": a, "1": b}` in the tree into `[a, b]`."""
    if not isinstance(node, dict):
        return node
    if all(map(_is_index, node)):
        return [_with_lists(node[key]) for key in sorted(node, key=int)]
    return {key: _with_lists(value) for key, value in node.items()}
