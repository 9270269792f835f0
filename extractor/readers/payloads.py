"""Finding the messages in a model API's request or response, however it was wrapped."""

from typing import Any

from extractor.readers.content import plain_text
from extractor.readers.envelopes import is_message
from extractor.readers.values import Fields, as_fields, as_list, dig, first, objects, snake_keys, unwrap_json
from extractor.records import Role

_PROMPT_KEYS = ("messages", "contents", "input", "prompt", "prompts", "question", "query", "user_input")
_REPLY_KEYS = ("messages", "output", "outputs", "completion", "response", "answer", "result", "final_output")
_EITHER_KEYS = ("message", "new_message", "text", "content", "body", "update", "kwargs", "args")
_MAX_WRAPPING = 5


def system_prompt(request: Fields) -> list[Fields]:
    """The prompt that Anthropic, Gemini and the Responses API keep outside the messages."""
    prompt = first(request, "system", "system_prompt", "instructions", "system_instruction")
    prompt = prompt or dig(request, "config", "system_instruction")
    text = plain_text(dig(prompt, "parts") or prompt)
    return [{"role": "system", "content": text}] if prompt else []


def request_messages(payload: object, depth: int = 0) -> list[Any]:
    value = unwrap_json(payload)
    if found := _as_messages(value, "user"):
        return found
    if depth >= _MAX_WRAPPING:
        return []
    if len(as_list(value)) == 1:  # LangChain sends a batch of one
        return request_messages(value[0], depth + 1)
    fields = snake_keys(as_fields(value))
    for key in (*_PROMPT_KEYS, *_EITHER_KEYS):
        if found := request_messages(fields.get(key), depth + 1) if key in fields else []:
            history = _as_messages(first(fields, "chat_history", "history"), "user")
            return [*system_prompt(fields), *(history if key != "messages" else []), *found]
    return []


def response_messages(payload: object, depth: int = 0) -> list[Any]:
    value = unwrap_json(payload)
    if found := _as_messages(value, "assistant"):
        return found
    if depth >= _MAX_WRAPPING:
        return []
    if any("toolName" in call or "function" in call for call in objects(value)):
        return [{"role": "assistant", "tool_calls": value}]
    if as_list(value):
        return response_messages(value[0], depth + 1)
    fields = snake_keys(as_fields(value))
    if fields.get("tool_calls") or _is_content_blocks(fields.get("content")):
        return [{**fields, "role": "assistant"}]
    # Of several alternatives, a conversation goes on with the first.
    for key in ("choices", "generations", "candidates", *_REPLY_KEYS, *_EITHER_KEYS):
        member = fields.get(key)
        member = as_list(member)[:1] if key in ("choices", "candidates") else member
        if member and (found := response_messages(member, depth + 1)):
            return found
    return []


def _as_messages(value: object, role: Role) -> list[Any]:
    if isinstance(value, str):
        return [{"role": role, "content": value}] if value.strip() else []
    if _is_content_blocks(value):
        return [{"role": role, "content": value}]
    if isinstance(value, dict):
        return [value] if is_message(value) else []
    members = [unwrap_json(member) for member in as_list(value)]
    return members if members and is_message(members[0]) else []


def _is_content_blocks(value: object) -> bool:
    blocks = objects(value)
    has_block = any(block.get("type") in ("text", "tool_use", "tool-call") for block in blocks)
    return has_block and not any("role" in block for block in blocks)
