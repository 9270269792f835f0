"""One decoder for the messages of every model API and framework."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import islice

from extractor.errors import InputError
from extractor.readers import content
from extractor.readers.accounting import cause_of
from extractor.readers.options import MAX_MESSAGES, check_count
from extractor.readers.speakers import role_named
from extractor.readers.times import Dates
from extractor.readers.values import (
    Fields,
    as_fields,
    as_list,
    as_name,
    as_word,
    objects,
    pick,
    snake_keys,
    unwrap_json,
)
from extractor.records import Message, Role
from extractor.records.base import Model, storable

_MAX_PARALLEL_CALLS = 64
ROLE_KEYS = ("role", "from", "speaker", "sender", "author", "type")
CONTENT_KEYS = ("content", "parts", "text", "value", "message", "body", "utterance")
BODY_KEYS = (*CONTENT_KEYS, "tool_calls", "function_call")
TIME_KEYS = ("at", "timestamp", "created_at", "createdAt", "create_time", "sent_at", "time", "date")

RESULT_ITEMS = ("_call_output", "_call_result", "tool_result", "tool_search_output")
"""How the `type` of a tool's result ends where it is an item of its own, as in the Responses API."""
BOOKKEEPING_ITEMS = frozenset(
    "remove item_reference compaction mcp_list_tools mcp_approval_request mcp_approval_response".split()
)

_ATTRIBUTES = "role type content id name tool_calls tool_call_id status additional_kwargs".split()
_LANGCHAIN_NOTICE = re.compile(
    r"Model call failed after \d+ attempt|Model call limits exceeded: "
    r"|(?:'[^']+' t|T)ool call limit reached: |Sorry, need more steps to process this request\.\Z"
)
_LANGCHAIN_CLASS = re.compile(r"(human|ai|system|tool|function|chat)message(?:chunk)?")
# In a transcript, `Error:` starts a remark and not a turn, so these are roles only in a message's fields.
_MESSAGE_ROLES: dict[str, Role] = {
    **dict.fromkeys(("info", "warning", "error", "notice", "event", "status", "service", "exit"), "system"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool-call", "qwen"), "assistant"),
    "tool_call_result": "tool",
}

_CALL_TAG = re.compile(r"<tool_call>\s*(\{(?:(?!<tool_call>).)*?\})\s*</tool_call>", re.DOTALL)
_THINK_TAG = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def updated(record: Model, /, **changes: object) -> Model:
    return record.model_copy(update=changes)


def decode_messages(items: Iterable[object]) -> list[Message]:
    """Turn messages of any supported shape into `Message` records, leaving `items` as they are.

    Takes `Message` records, LangChain and SDK message objects, OpenAI, Anthropic and serialised
    LangChain dicts, and `(role, text)` pairs. Raises `InputError` with the number of an unusable message.
    """
    return MessageDecoder(Dates()).decode(items)


class MessageDecoder:
    """Decodes one list. The Responses API lists reasoning and calls as items beside their message."""

    def __init__(self, dates: Dates) -> None:
        self._dates = dates
        self.messages: list[Message] = []
        self.waiting_thoughts: list[str] = []
        self._inner_results: dict[str | None, int] = {}
        """The positions of the results that came inside their calls, by call id."""
        self._tool_names: dict[str | None, str] = {}
        self.number = 0
        """Which item is being decoded, from 1."""

    def decode(self, items: object) -> list[Message]:
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            raise InputError(f"messages must be a list, not {type(items).__name__}")
        listed = list(islice(items, MAX_MESSAGES + 1))
        check_count(len(listed))
        self._dates.learn(pick(one, *TIME_KEYS) for one in listed if isinstance(one, dict) and len(one) > 2)
        for item in listed:
            self.number += 1
            check_count(len(self.messages) + 1)
            try:
                self.add(item)
            except (ValueError, RecursionError) as error:
                raise InputError(f"message {self.number}: {cause_of(error)}") from None
        self._flush_thoughts()
        return self.messages

    def other_role(self, label: str | None) -> Role | None:
        """The role of a message that states none that is known, or None to refuse the message."""
        return None

    def add(self, item: object) -> None:
        if ready := item if isinstance(item, Message) else _plain_turn(item):
            self._append(ready)
            return
        fields = message_fields(item)
        kind = as_word(fields.get("type"))
        if kind == "reasoning":
            self.waiting_thoughts.append(content.reasoning_text(fields))
        elif kind.endswith(RESULT_ITEMS):
            self._append(updated(content.decode_result(snake_keys(fields)), at=self._time(fields)))
        elif kind.endswith("_call") and "content" not in fields:
            self._add_call_item(fields)
        elif not fields:
            expected = "an object with a role and content, or a (role, text) pair"
            raise InputError(f"expected {expected}, not {type(item).__name__}")
        elif kind not in BOOKKEEPING_ITEMS:
            self._add_message(fields)

    def _time(self, fields: Fields) -> datetime | None:
        return self._dates.parse(pick(fields, *TIME_KEYS))

    def _add_call_item(self, fields: Fields) -> None:
        own_arguments = {key: fields[key] for key in ("queries", "code", "operation") if fields.get(key)}
        call = content.decode_call({"action": own_arguments, **fields})
        is_open = self.messages and len(self.messages[-1].tool_calls) < _MAX_PARALLEL_CALLS
        if is_open and self.messages[-1].role == "assistant" and not any(self.waiting_thoughts):
            message = self.messages.pop()
        else:
            message = Message(role="assistant", at=self._time(fields))
        self._append(updated(message, tool_calls=[*message.tool_calls, call]))
        if result := content.result_in_call(fields):  # a hosted tool
            self._append(result)

    def _add_message(self, fields: Fields) -> None:
        if as_word(fields.get("from")) == "function_call":  # ShareGPT
            calls = unwrap_json(fields.get("value"))
            calls = objects(calls) or [as_fields(calls) or {"arguments": calls}]
            fields = {"role": "assistant", "tool_calls": calls}
        role = self._role(fields)
        pieces = body_pieces(role, fields)
        at = self._time(fields)
        message_id = storable(as_name(pick(fields, "id", "uuid", "message_id")))
        for piece in pieces:
            if piece.texts or piece.calls or piece.reasoning or not piece.results:
                said = Message(
                    role=role,
                    content=piece.text,
                    tool_calls=piece.calls,
                    tool_call_id=as_name(pick(fields, "tool_call_id", "toolCallId", "call_id")),
                    name=as_name(pick(fields, "name", "tool_name")),
                    is_error=role == "tool" and content.has_failed(fields, piece.text),
                    reasoning=piece.reasoning,
                    id=message_id,
                    at=at,
                )
                self._append(said)
                message_id = None
            for other in piece.results:
                self._append(updated(other, at=at, id=message_id))
                if piece.calls and other.tool_call_id:
                    self._inner_results[other.tool_call_id] = len(self.messages) - 1
                message_id = None

    def _role(self, fields: Fields) -> Role:
        if role := stated_role(fields):
            return "system" if _is_written_by_langchain(role, fields) else role
        label = speaker_label(fields)
        # Langfuse puts the tool's name where the role belongs.
        if fields.get("tool_call_id") or label in self._tool_names.values():
            return "tool"
        if role := self.other_role(label):
            return role
        found = "an unknown role" if pick(fields, *ROLE_KEYS) is not None else "no role"
        raise InputError(f"it has {found}; use user, assistant, tool or system (or customer, agent, human)")

    def _append(self, message: Message) -> None:
        if self.waiting_thoughts and message.role == "assistant":
            thoughts = content.Content(thoughts=[*self.waiting_thoughts, message.reasoning or ""])
            message = updated(message, reasoning=thoughts.reasoning)
            self.waiting_thoughts = []
        self._flush_thoughts()
        for call in message.tool_calls:
            self._tool_names[call.id] = call.name
            self._inner_results.pop(call.id, None)
        if message.role == "tool" and not message.name and (name := self._called_tool(message)):
            message = updated(message, name=name)
        if (position := self._inner_results.pop(message.tool_call_id, None)) is not None:
            self.messages[position] = message  # It was logged both inside its call and after it.
        else:
            self.messages.append(message)

    def _called_tool(self, result: Message) -> str | None:
        if result.tool_call_id:
            return self._tool_names.get(result.tool_call_id)
        # Without ids, results follow their calls in order.
        for answered, message in enumerate(reversed(self.messages[-_MAX_PARALLEL_CALLS:])):
            if message.role != "tool":
                return message.tool_calls[answered].name if answered < len(message.tool_calls) else None
        return None

    def _flush_thoughts(self) -> None:
        if self.waiting_thoughts:
            if reasoning := content.Content(thoughts=self.waiting_thoughts).reasoning:
                self.messages.append(Message(role="assistant", reasoning=reasoning))
            self.waiting_thoughts = []


def _is_written_by_langchain(role: Role, fields: Fields) -> bool:
    """Its middleware writes a summary as the user, and the notice of a failed or capped run as the agent."""
    if role == "user":
        return bool(pick(fields, "additional_kwargs.lc_source") == "summarization")
    text = fields.get("content")
    return role == "assistant" and isinstance(text, str) and bool(_LANGCHAIN_NOTICE.match(text))


def _plain_turn(item: object) -> Message | None:
    """A shortcut for the commonest shape, a role and a text, since recall decodes a history at every turn."""
    match item:
        case {"role": "user" | "assistant" as role, "content": str(text), **rest} if text and not rest:
            if "<think>" not in text and not _LANGCHAIN_NOTICE.match(text):
                return Message(role=role, content=text)
    return None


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
    if "content" in (inner := as_fields(fields.get("message"))) and "role" in fields.keys() - inner.keys():
        return {**fields, "message": None, **inner}  # The role is outside the message, as in Cursor's logs.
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
    if role := _spoken_role(fields) or _MESSAGE_ROLES.get(as_word(pick(fields, *ROLE_KEYS))):
        return role
    is_user = pick(fields, "isCreatedByUser", "is_user")  # LibreChat, SillyTavern
    return None if not isinstance(is_user, bool) else "user" if is_user else "assistant"


def speaker_label(fields: Fields) -> str | None:
    """What stands where the role belongs, which may be a person's or an agent's name."""
    label = as_name(pick(fields, *ROLE_KEYS))
    return label and unicodedata.normalize("NFC", label)


def _spoken_role(fields: Fields) -> Role | None:
    """A field named `role` settles it. Without one, any of the others may hold a word for a role."""
    for label in map(fields.get, ROLE_KEYS if fields.get("role") is None else ("role",)):
        word = as_word(label if isinstance(label, str) else pick(label, "role", "type"))
        if role := word and role_named(found[1] if (found := _LANGCHAIN_CLASS.fullmatch(word)) else word):
            return role
    return None


def body_pieces(role: Role, fields: Fields) -> list[content.Content]:
    """The message's body, in more than one piece where it goes on after a tool's result."""
    extras = as_fields(fields.get("additional_kwargs"))
    body = _body(role, fields)
    if body is None and not any(key in fields for key in BODY_KEYS):
        fields = snake_keys(fields)
        body = pick(fields, *CONTENT_KEYS)
        if body is None and role == "user" and not any(key in fields for key in CONTENT_KEYS):
            raise InputError("it has no content; put its text in a field named content")
    pieces = content.split_content(body)
    if role == "tool":
        has_results = any(piece.results for piece in pieces)
        return pieces if has_results else [content.Content([content.plain_text(body)])]
    if role == "assistant":
        _add_tagged(pieces[0], fields)
        _add_listed(pieces, fields, extras)
    if files := content.with_files("", fields.get("attachments")):
        pieces[-1].texts.append(files)
    return pieces


def _body(role: Role, fields: Fields) -> object:
    body = pick(fields, *CONTENT_KEYS)
    if body is None and role == "tool":
        return pick(fields, "result", "output", "error")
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


def _add_tagged(opening: content.Content, fields: Fields) -> None:
    """Move the reasoning and the calls that a model wrote as tags out of its text."""
    if opening.texts and (tagged := _THINK_TAG.match(opening.texts[0])):
        opening.thoughts.append(tagged[1].strip())
        opening.texts[0] = opening.texts[0][tagged.end() :]
    if "from" in fields and opening.texts:  # ShareGPT data in the Hermes style
        tagged_calls = [unwrap_json(call) for call in _CALL_TAG.findall(opening.texts[0])]
        if tagged_calls and all(isinstance(call, dict) for call in tagged_calls):
            opening.calls.extend(map(content.decode_call, tagged_calls))
            opening.texts[0] = _CALL_TAG.sub("", opening.texts[0]).strip()


def _add_listed(pieces: list[content.Content], fields: Fields, extras: Fields) -> None:
    """Add the reasoning, the refusal and the calls that have fields of their own."""
    for source in (fields, extras):
        thought = pick(source, "reasoning", "reasoning_content", "thinking")
        if thought is not None:
            pieces[0].thoughts.append(content.reasoning_text(as_fields(thought) or {"text": thought}))
        if isinstance(refusal := source.get("refusal"), str):
            pieces[-1].texts.append(refusal)
    # LangChain lists a call twice: in `tool_calls`, and in the provider's own block.
    listed = _listed_calls(fields) or _listed_calls(extras)
    calls = [content.decode_call(call) for call in listed]
    keys = {call.id or call.name for call in calls}
    for piece in pieces:
        piece.calls = [call for call in piece.calls if (call.id or call.name) not in keys]
    last = pieces[-1]
    last.calls.extend(calls)
    if results := [result for call in listed if (result := content.result_in_call(call))]:
        last.results.extend(results)
        if last.text:  # A message that holds its calls' results was written after them.
            pieces.append(content.Content(last.texts))
            last.texts = []


def _listed_calls(fields: Fields) -> list[Fields]:
    listed = unwrap_json(pick(fields, "tool_calls", "toolCalls"))
    calls = [*(as_list(listed) or [listed]), *as_list(fields.get("invalid_tool_calls"))]
    calls = [call for call in calls if call] or [unwrap_json(fields.get("function_call"))]
    if any(call and not as_fields(call) for call in calls):
        raise InputError("tool_calls must be a list of objects, each with a name and arguments")
    return objects(calls)
