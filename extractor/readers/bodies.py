"""What one message holds, gathered from its content and from the fields beside it."""

import re

from extractor.errors import InputError
from extractor.readers.content import (
    Content,
    decode_call,
    placeholder,
    plain_text,
    reasoning_text,
    split_content,
)
from extractor.readers.envelopes import BODY_KEYS, CONTENT_KEYS
from extractor.readers.values import Fields, as_fields, as_list, first, objects, snake_keys, unwrap_json
from extractor.records import Role, ToolCall

_CALL_TAG = re.compile(r"<tool_call>\s*(\{(?:(?!<tool_call>).)*?\})\s*</tool_call>", re.DOTALL)
_THINK_TAG = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def body_pieces(role: Role, fields: Fields) -> list[Content]:
    """The message's body, in more than one piece where it goes on after a tool's result."""
    extras = as_fields(fields.get("additional_kwargs"))
    body = _body(role, fields)
    if body is None and not any(key in fields for key in BODY_KEYS):
        fields = snake_keys(fields)
        body = first(fields, *CONTENT_KEYS)
        if body is None and role == "user" and not any(key in fields for key in CONTENT_KEYS):
            raise InputError("it has no content; put its text in a field named content")
    pieces = split_content(body)
    if role == "tool":
        return pieces if any(piece.results for piece in pieces) else [Content([plain_text(body)])]
    if role == "assistant":
        _add_tagged(pieces[0], fields)
        _add_listed(pieces, fields, extras)
    for attachment in objects(fields.get("attachments")):
        name = first(attachment, "file_name", "filename", "name")
        pieces[-1].texts.append(placeholder("file", name))
    return pieces


def _body(role: Role, fields: Fields) -> object:
    body = first(fields, *CONTENT_KEYS)
    if body is None and role == "tool":
        return first(fields, "result", "output", "error")
    if body == [] and isinstance(fields.get("text"), str):
        return fields["text"]
    if role != "assistant":
        return body
    # In Vercel's AI SDK 4, `content` is only the text; the calls are in `parts` or in `toolInvocations`.
    if any("toolCallId" in part or "toolInvocation" in part for part in objects(fields.get("parts"))):
        return fields["parts"]
    if used := objects(fields.get("toolInvocations")):
        calls = [{"type": "tool-invocation", "toolInvocation": invocation} for invocation in used]
        return [*calls, *(as_list(body) or ([body] if body else []))]
    return body


def _add_tagged(opening: Content, fields: Fields) -> None:
    """Move the reasoning and the calls that a model wrote as tags out of its text."""
    if opening.texts and (tagged := _THINK_TAG.match(opening.texts[0])):
        opening.thoughts.append(tagged[1].strip())
        opening.texts[0] = opening.texts[0][tagged.end() :]
    if "from" in fields and opening.texts:  # ShareGPT data in the Hermes style
        tagged_calls = [unwrap_json(call) for call in _CALL_TAG.findall(opening.texts[0])]
        if tagged_calls and all(isinstance(call, dict) for call in tagged_calls):
            opening.calls.extend(map(decode_call, tagged_calls))
            opening.texts[0] = _CALL_TAG.sub("", opening.texts[0]).strip()


def _add_listed(pieces: list[Content], fields: Fields, extras: Fields) -> None:
    """Add the reasoning, the refusal and the calls that have fields of their own."""
    for source in (fields, extras):
        thought = first(source, "reasoning", "reasoning_content", "thinking")
        if thought is not None:
            pieces[0].thoughts.append(reasoning_text(as_fields(thought) or {"text": thought}))
        if isinstance(refusal := source.get("refusal"), str):
            pieces[-1].texts.append(refusal)
    # LangChain lists a call twice: in `tool_calls`, and in the provider's own block.
    if listed := _listed_calls(fields) or _listed_calls(extras):
        keys = {call.id or call.name for call in listed}
        for piece in pieces:
            piece.calls = [call for call in piece.calls if (call.id or call.name) not in keys]
        pieces[-1].calls.extend(listed)


def _listed_calls(fields: Fields) -> list[ToolCall]:
    listed = unwrap_json(first(fields, "tool_calls", "toolCalls"))
    calls = [*(as_list(listed) or [listed]), *as_list(fields.get("invalid_tool_calls"))]
    calls = [call for call in calls if call] or [unwrap_json(fields.get("function_call"))]
    if any(call and not as_fields(call) for call in calls):
        raise InputError("tool_calls must be a list of objects, each with a name and arguments")
    return [decode_call(call) for call in calls if call]
