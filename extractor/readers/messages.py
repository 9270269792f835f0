"""One decoder for the messages of every model API and framework."""

import re
from collections.abc import Callable, Iterable, Mapping

from pydantic import ValidationError

from extractor.errors import InputError, describe_invalid
from extractor.readers.content import (
    Content,
    decode_call,
    decode_result,
    is_marked_error,
    placeholder,
    plain_text,
    reasoning_text,
    split_content,
)
from extractor.readers.problems import TOO_DEEP
from extractor.readers.roles import role_named
from extractor.readers.times import Dates
from extractor.readers.values import (
    Fields,
    as_fields,
    as_list,
    as_name,
    as_word,
    first,
    objects,
    snake_keys,
    unwrap_json,
)
from extractor.records import Message, Role, ToolCall
from extractor.records.base import storable

OtherRole = Callable[[str], Role]

ROLE_KEYS = ("role", "from", "speaker", "sender", "author", "type")
CONTENT_KEYS = ("content", "parts", "text", "value", "message", "body", "utterance")
TIME_KEYS = ("at", "timestamp", "created_at", "createdAt", "create_time", "sent_at", "time", "date")

_RESULT_ITEMS = ("_call_output", "_call_result", "tool_result", "tool_search_output")
_BOOKKEEPING_ITEMS = frozenset(
    {
        "remove",
        "item_reference",
        "compaction",
        "mcp_list_tools",
        "mcp_approval_request",
        "mcp_approval_response",
    }
)
_ATTRIBUTES = (
    *("role", "type", "content", "id", "name"),
    *("tool_calls", "tool_call_id", "status", "additional_kwargs"),
)
_LANGCHAIN_CLASS = re.compile(r"(human|ai|system|tool|function|chat)message(?:chunk)?")
_CALL_TAG = re.compile(r"<tool_call>\s*(\{(?:(?!<tool_call>).)*?\})\s*</tool_call>", re.DOTALL)
_THINK_TAG = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def decode_messages(items: Iterable[object]) -> list[Message]:
    """Turn messages of any supported shape into `Message` records, leaving `items` as they are.

    Takes `Message` records, LangChain and SDK message objects, OpenAI, Anthropic and serialised
    LangChain dicts, and `(role, text)` pairs. Raises `InputError` with the number of an unusable message.
    """
    return decode_with_dates(items, Dates())


def decode_with_dates(items: object, dates: Dates, other_role: OtherRole | None = None) -> list[Message]:
    """`other_role` decides for a speaker whose label is no known role."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InputError(f"messages must be a list, not {type(items).__name__}")
    decoder = _Decoder(dates, other_role)
    for number, item in enumerate(items, 1):
        try:
            decoder.add(item)
        except ValidationError as error:
            raise InputError(f"message {number}: {describe_invalid(error)}") from None
        except ValueError as error:
            raise InputError(f"message {number}: {error}") from error
        except RecursionError:
            raise InputError(f"message {number}: {TOO_DEEP}") from None
    return decoder.finish()


def is_message(item: object) -> bool:
    """Whether `item` has the shape of a message, for finding messages in a trace or an unknown file."""
    fields = _unwrap(item)
    if "messages" in fields:
        return False
    kind = as_word(fields.get("type"))
    if kind in _BOOKKEEPING_ITEMS or kind == "reasoning" or kind.endswith(("_call", *_RESULT_ITEMS)):
        return True
    has_body = any(key in fields for key in (*CONTENT_KEYS, "tool_calls", "function_call"))
    is_labelled = isinstance(fields.get("role"), str) or {"from", "value"} <= fields.keys()
    return has_body and (is_labelled or _role(fields) is not None)


class _Decoder:
    """Collects messages. The Responses API lists reasoning and calls as items beside their message."""

    def __init__(self, dates: Dates, other_role: OtherRole | None) -> None:
        self._dates, self._other_role = dates, other_role
        self._messages: list[Message] = []
        self._waiting_thoughts: list[str] = []
        self._tool_names: dict[str | None, str] = {}

    def add(self, item: object) -> None:
        if isinstance(item, Message):
            self._append(item)
            return
        fields = _unwrap(item)
        kind = as_word(fields.get("type"))
        if kind == "reasoning":
            self._waiting_thoughts.append(reasoning_text(fields))
        elif kind.endswith(_RESULT_ITEMS):
            self._append(decode_result(snake_keys(fields)).model_copy(update=self._time(fields)))
        elif kind.endswith("_call") and "content" not in fields:
            self._add_call_item(fields)
        elif kind not in _BOOKKEEPING_ITEMS:
            self._add_message(fields, item)

    def finish(self) -> list[Message]:
        self._flush_thoughts()
        return self._messages

    def _time(self, fields: Fields) -> dict[str, object]:
        return {"at": self._dates.parse(first(fields, *TIME_KEYS))}

    def _add_call_item(self, fields: Fields) -> None:
        own_arguments = {key: fields[key] for key in ("queries", "code", "operation") if fields.get(key)}
        call = decode_call({"action": own_arguments, **fields})
        calls = [call]
        if self._messages and self._messages[-1].role == "assistant" and not any(self._waiting_thoughts):
            message = self._messages.pop()
            calls = [*message.tool_calls, call]
        else:
            message = Message(role="assistant").model_copy(update=self._time(fields))
        self._append(message.model_copy(update={"tool_calls": calls}))
        # Hosted tools carry their result in the same item.
        if (output := first(fields, "error", "output", "outputs", "results")) is not None:
            failed = bool(fields.get("error")) or is_marked_error(fields)
            self._append(decode_result({"output": output, "call_id": call.id, "is_error": failed}))

    def _add_message(self, fields: Fields, item: object) -> None:
        if as_word(fields.get("from")) == "function_call":  # ShareGPT
            calls = unwrap_json(fields.get("value"))
            calls = objects(calls) or [as_fields(calls) or {"arguments": calls}]
            fields = {"role": "assistant", "tool_calls": calls}
        role = _role(fields) or self._unusual_role(fields)
        if role is None:
            raise InputError(_why_no_role(fields, item))
        extras = as_fields(fields.get("additional_kwargs"))
        if role == "user" and extras.get("lc_source") == "summarization":
            role = "system"
        pieces = _pieces(role, fields, extras)
        at = self._dates.parse(first(fields, *TIME_KEYS))
        message_id = as_name(first(fields, "id", "uuid", "message_id"))
        for piece in pieces:
            if piece.texts or piece.calls or piece.reasoning or not piece.results:
                self._append(
                    Message(
                        role=role,
                        content=piece.text,
                        tool_calls=piece.calls,
                        tool_call_id=as_name(first(fields, "tool_call_id", "toolCallId", "call_id")),
                        name=as_name(first(fields, "name", "tool_name")),
                        is_error=role == "tool" and is_marked_error(fields),
                        reasoning=piece.reasoning,
                        id=message_id,
                        at=at,
                    )
                )
                message_id = None
            for other in piece.results:
                self._append(other.model_copy(update={"at": at, "id": storable(message_id)}))
                message_id = None

    def _unusual_role(self, fields: Fields) -> Role | None:
        label = as_name(first(fields, *ROLE_KEYS))
        # Langfuse puts the tool's name where the role belongs.
        if fields.get("tool_call_id") or label in self._tool_names.values():
            return "tool"
        return self._other_role(label) if label and self._other_role else None

    def _append(self, message: Message) -> None:
        if self._waiting_thoughts and message.role == "assistant":
            thoughts = Content(thoughts=[*self._waiting_thoughts, message.reasoning or ""])
            message = message.model_copy(update={"reasoning": thoughts.reasoning})
            self._waiting_thoughts = []
        self._flush_thoughts()
        for call in message.tool_calls:
            self._tool_names[call.id] = call.name
        if message.role == "tool" and not message.name and (name := self._called_tool(message)):
            message = message.model_copy(update={"name": name})
        self._messages.append(message)

    def _called_tool(self, result: Message) -> str | None:
        if result.tool_call_id:
            return self._tool_names.get(result.tool_call_id)
        # Without ids, results follow their calls in order.
        for answered, message in enumerate(reversed(self._messages[-64:])):
            if message.role != "tool":
                return message.tool_calls[answered].name if answered < len(message.tool_calls) else None
        return None

    def _flush_thoughts(self) -> None:
        if self._waiting_thoughts:
            if reasoning := Content(thoughts=self._waiting_thoughts).reasoning:
                self._messages.append(Message(role="assistant", reasoning=reasoning))
            self._waiting_thoughts = []


def _unwrap(item: object) -> Fields:
    """The message's own fields, out of a pair or one of LangChain's envelopes."""
    if isinstance(item, tuple | list):
        return {"role": item[0], "content": item[1]} if len(item) == 2 and isinstance(item[0], str) else {}
    fields = as_fields(item)
    fields = as_fields(fields["__lc_escaped__"]) if "__lc_escaped__" in fields else fields  # dumped twice
    if "content" not in fields and hasattr(item, "content"):  # slots or properties
        fields = {name: getattr(item, name) for name in _ATTRIBUTES if hasattr(item, name)}
    if "role" in fields:
        return fields
    if fields.get("type") == "constructor" and (path := as_list(fields.get("id"))):  # dumpd
        return {
            **as_fields(fields.get("kwargs")),
            "type": "remove" if path[-1] == "RemoveMessage" else path[-1],
        }
    if "content" not in fields and "content" in (data := as_fields(fields.get("data"))):  # messages_to_dict
        return {**data, "type": fields.get("type")}
    if "role" in (inner := as_fields(fields.get("message"))):  # a completion's choice
        return {**fields, "type": None, "message": None, **inner}
    if fields.get("kind") in ("request", "response") and "parts" in fields:  # Pydantic AI
        return {**fields, "role": "user" if fields["kind"] == "request" else "assistant"}
    return fields if any(key in fields for key in ROLE_KEYS) else snake_keys(fields)


def _role(fields: Fields) -> Role | None:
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


def _why_no_role(fields: Fields, item: object) -> str:
    if not fields:
        return (
            f"expected an object with a role and content, or a (role, text) pair, not {type(item).__name__}"
        )
    found = "an unknown role" if first(fields, *ROLE_KEYS) is not None else "no role"
    return f"it has {found}; use user, assistant, tool or system (or customer, agent, human, ai)"


def _pieces(role: Role, fields: Fields, extras: Fields) -> list[Content]:
    body = first(fields, *CONTENT_KEYS)
    if body == [] and isinstance(fields.get("text"), str):
        body = fields["text"]
    if body is None and not any(key in fields for key in (*CONTENT_KEYS, "tool_calls", "function_call")):
        fields = snake_keys(fields)
        body = first(fields, *CONTENT_KEYS)
        if body is None and role == "user" and not any(key in fields for key in CONTENT_KEYS):
            raise InputError("it has no content; put its text in a field named content")
    pieces = split_content(body)
    if role == "tool":
        return pieces if any(piece.results for piece in pieces) else [Content([plain_text(body)])]
    if role == "assistant":
        _add_assistant_fields(pieces, fields, extras)
    for attachment in objects(fields.get("attachments")):
        pieces[-1].texts.append(placeholder("file", first(attachment, "file_name", "filename", "name")))
    return pieces


def _add_assistant_fields(pieces: list[Content], fields: Fields, extras: Fields) -> None:
    opening, closing = pieces[0], pieces[-1]
    if opening.texts and (tagged := _THINK_TAG.match(opening.texts[0])):
        opening.thoughts.append(tagged[1].strip())
        opening.texts[0] = opening.texts[0][tagged.end() :]
    if "from" in fields and opening.texts:  # ShareGPT data in the Hermes style
        tagged_calls = [unwrap_json(call) for call in _CALL_TAG.findall(opening.texts[0])]
        if tagged_calls and all(isinstance(call, dict) for call in tagged_calls):
            opening.calls.extend(map(decode_call, tagged_calls))
            opening.texts[0] = _CALL_TAG.sub("", opening.texts[0]).strip()
    for source in (fields, extras):
        thought = first(source, "reasoning", "reasoning_content", "thinking")
        if thought is not None:
            opening.thoughts.append(reasoning_text(as_fields(thought) or {"text": thought}))
        if isinstance(refusal := source.get("refusal"), str):
            closing.texts.append(refusal)
    # LangChain lists a call twice: in `tool_calls`, and in the provider's own block.
    if listed := _listed_calls(fields) or _listed_calls(extras):
        keys = {call.id or call.name for call in listed}
        for piece in pieces:
            piece.calls = [call for call in piece.calls if (call.id or call.name) not in keys]
        closing.calls.extend(listed)


def _listed_calls(fields: Fields) -> list[ToolCall]:
    listed = unwrap_json(first(fields, "tool_calls", "toolCalls"))
    calls = [*(as_list(listed) or [listed]), *as_list(fields.get("invalid_tool_calls"))]
    calls = [call for call in calls if call] or [unwrap_json(fields.get("function_call"))]
    if any(call and not as_fields(call) for call in calls):
        raise InputError("tool_calls must be a list of objects, each with a name and arguments")
    return [decode_call(call) for call in calls if call]
