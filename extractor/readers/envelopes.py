"""Finding a message's own fields and its role, however a framework has wrapped it."""

import re
import unicodedata

from extractor.readers.roles import role_named
from extractor.readers.values import Fields, as_fields, as_list, as_name, as_word, first, snake_keys
from extractor.records import Role

ROLE_KEYS = ("role", "from", "speaker", "sender", "author", "type")
CONTENT_KEYS = ("content", "parts", "text", "value", "message", "body", "utterance")
BODY_KEYS = (*CONTENT_KEYS, "tool_calls", "function_call")
TIME_KEYS = ("at", "timestamp", "created_at", "createdAt", "create_time", "sent_at", "time", "date")

RESULT_ITEMS = ("_call_output", "_call_result", "tool_result", "tool_search_output")
"""How the `type` of a tool's result ends where it is an item of its own, as in the Responses API."""
BOOKKEEPING_ITEMS = frozenset(
    "remove item_reference compaction mcp_list_tools mcp_approval_request mcp_approval_response".split()
)

_ATTRIBUTES = (
    *("role", "type", "content", "id", "name"),
    *("tool_calls", "tool_call_id", "status", "additional_kwargs"),
)
_LANGCHAIN_CLASS = re.compile(r"(human|ai|system|tool|function|chat)message(?:chunk)?")
# In a transcript, `Error:` starts a remark and not a turn, so these are roles only in a message's fields.
_MESSAGE_ROLES: dict[str, Role] = {
    **dict.fromkeys(("info", "warning", "error", "notice", "event", "status", "service", "exit"), "system"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool-call", "qwen"), "assistant"),
    "tool_call_result": "tool",
}


def is_message(item: object) -> bool:
    """Whether `item` has the shape of a message, for finding messages in a trace or an unknown file."""
    fields = message_fields(item)
    if "messages" in fields:
        return False
    kind = as_word(fields.get("type"))
    if kind in BOOKKEEPING_ITEMS or kind == "reasoning" or kind.endswith(("_call", *RESULT_ITEMS)):
        return True
    has_body = any(key in fields for key in BODY_KEYS)
    is_labelled = isinstance(fields.get("role"), str) or {"from", "value"} <= fields.keys()
    return has_body and (is_labelled or _spoken_role(fields) is not None)


def message_fields(item: object) -> Fields:
    """The message's own fields, out of a (role, text) pair or a framework's envelope."""
    if isinstance(item, tuple | list):
        return {"role": item[0], "content": item[1]} if len(item) == 2 and isinstance(item[0], str) else {}
    fields = as_fields(item)
    if "__lc_escaped__" in fields:  # LangChain, dumped twice
        fields = as_fields(fields["__lc_escaped__"])
    if "content" not in fields and hasattr(item, "content"):  # an object with slots or properties
        fields = {name: getattr(item, name) for name in _ATTRIBUTES if hasattr(item, name)}
    if fields.get("role") == "tool_call_invocation":  # Retell
        return {"role": "assistant", "tool_calls": [fields]}
    if "role" in fields:
        return fields
    if fields.get("type") == "constructor" and (path := as_list(fields.get("id"))):  # LangChain's dumpd
        kind = "remove" if path[-1] == "RemoveMessage" else path[-1]
        return {**as_fields(fields.get("kwargs")), "type": kind}
    if "content" not in fields and "content" in (data := as_fields(fields.get("data"))):  # messages_to_dict
        return {**data, "type": fields.get("type")}
    if "role" in (inner := as_fields(fields.get("message"))):  # a completion's choice
        return {**fields, "type": None, "message": None, **inner}
    if fields.get("kind") in ("request", "response") and "parts" in fields:  # Pydantic AI
        return {**fields, "role": "user" if fields["kind"] == "request" else "assistant"}
    if isinstance(fields.get("author"), str) and "parts" in as_fields(fields.get("content")):  # Google ADK
        role = "user" if fields["author"] == "user" else "assistant"
        return {**fields, "type": None, "role": role, "content": as_fields(fields["content"])["parts"]}
    return fields if any(key in fields for key in ROLE_KEYS) else snake_keys(fields)


def stated_role(fields: Fields) -> Role | None:
    """The role that a message's fields give, or None if they hold only a name or nothing."""
    if role := _spoken_role(fields) or _MESSAGE_ROLES.get(as_word(first(fields, *ROLE_KEYS))):
        return role
    is_user = first(fields, "isCreatedByUser", "is_user")  # LibreChat, SillyTavern
    if isinstance(is_user, bool):
        return "user" if is_user else "assistant"
    return None


def speaker_label(fields: Fields) -> str | None:
    """What stands where the role belongs, which may be a person's or an agent's name."""
    label = as_name(first(fields, *ROLE_KEYS))
    return label and unicodedata.normalize("NFC", label)


def _spoken_role(fields: Fields) -> Role | None:
    for key in ROLE_KEYS:
        label = fields.get(key)
        if label is None:
            continue
        if not isinstance(label, str):
            label = first(as_fields(label), "role", "type")
        word = as_word(label)
        if role := role_named(word):
            return role
        if langchain_class := _LANGCHAIN_CLASS.fullmatch(word):
            return role_named(langchain_class[1])
        if key == "role":
            break
    return None
