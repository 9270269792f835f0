"""One decoder for the messages of every model API and framework."""

from collections.abc import Callable, Iterable, Mapping

from pydantic import ValidationError

from extractor.errors import InputError, describe_invalid
from extractor.readers.accounting import unread_in_message
from extractor.readers.bodies import body_pieces
from extractor.readers.content import Content, decode_call, decode_result, has_failed, reasoning_text
from extractor.readers.envelopes import (
    BOOKKEEPING_ITEMS,
    RESULT_ITEMS,
    ROLE_KEYS,
    TIME_KEYS,
    message_fields,
    speaker_label,
    stated_role,
)
from extractor.readers.problems import TOO_DEEP
from extractor.readers.times import Dates
from extractor.readers.values import (
    Fields,
    as_fields,
    as_name,
    as_word,
    dig,
    first,
    objects,
    snake_keys,
    unwrap_json,
)
from extractor.records import Message, Role
from extractor.records.base import storable

OtherRole = Callable[[str | None], Role | None]
"""Gets the label, if any, of a message with no known role. Returns a role, or None to refuse the message."""
OnUnread = Callable[[str], None]
"""Is told of each part of a message that seems to hold text or a call and is not read."""

_MAX_PARALLEL_CALLS = 64


def decode_messages(items: Iterable[object]) -> list[Message]:
    """Turn messages of any supported shape into `Message` records, leaving `items` as they are.

    Takes `Message` records, LangChain and SDK message objects, OpenAI, Anthropic and serialised
    LangChain dicts, and `(role, text)` pairs. Raises `InputError` with the number of an unusable message.
    """
    return MessageDecoder(Dates()).decode(items)


class MessageDecoder:
    """Decodes one list. The Responses API lists reasoning and calls as items beside their message."""

    def __init__(
        self, dates: Dates, other_role: OtherRole | None = None, on_unread: OnUnread | None = None
    ) -> None:
        self._dates = dates
        self._other_role = other_role
        self._on_unread = on_unread
        self._messages: list[Message] = []
        self._waiting_thoughts: list[str] = []
        self._tool_names: dict[str | None, str] = {}
        self.number = 0
        """Which item is being decoded, from 1."""

    def decode(self, items: object) -> list[Message]:
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            raise InputError(f"messages must be a list, not {type(items).__name__}")
        for item in items:
            self.number += 1
            try:
                self._add(item)
            except ValidationError as error:
                raise InputError(f"message {self.number}: {describe_invalid(error)}") from None
            except ValueError as error:
                raise InputError(f"message {self.number}: {error}") from error
            except RecursionError:
                raise InputError(f"message {self.number}: {TOO_DEEP}") from None
        self._flush_thoughts()
        return self._messages

    def _add(self, item: object) -> None:
        if isinstance(item, Message):
            self._append(item)
            return
        if plain := _plain_turn(item):
            self._append(plain)
            return
        # In a file, bare text among the messages is a notice such as "The chat was transferred."
        fields = {"content": item} if isinstance(item, str) and self._other_role else message_fields(item)
        kind = as_word(fields.get("type"))
        if kind == "reasoning":
            self._waiting_thoughts.append(reasoning_text(fields))
        elif kind.endswith(RESULT_ITEMS):
            self._append(decode_result(snake_keys(fields)).model_copy(update=self._time(fields)))
        elif kind.endswith("_call") and "content" not in fields:
            self._add_call_item(fields)
        elif not fields:
            expected = "an object with a role and content, or a (role, text) pair"
            raise InputError(f"expected {expected}, not {type(item).__name__}")
        elif kind not in BOOKKEEPING_ITEMS:
            self._add_message(fields)

    def _time(self, fields: Fields) -> dict[str, object]:
        return {"at": self._dates.parse(first(fields, *TIME_KEYS))}

    def _add_call_item(self, fields: Fields) -> None:
        own_arguments = {key: fields[key] for key in ("queries", "code", "operation") if fields.get(key)}
        call = decode_call({"action": own_arguments, **fields})
        if self._messages and self._messages[-1].role == "assistant" and not any(self._waiting_thoughts):
            message = self._messages.pop()
        else:
            message = Message(role="assistant").model_copy(update=self._time(fields))
        self._append(message.model_copy(update={"tool_calls": [*message.tool_calls, call]}))
        # Hosted tools carry their result in the same item.
        if (output := first(fields, "error", "output", "outputs", "results")) is not None:
            failed = bool(fields.get("error")) or has_failed(fields)
            self._append(decode_result({"output": output, "call_id": call.id, "is_error": failed}))

    def _add_message(self, fields: Fields) -> None:
        if as_word(fields.get("from")) == "function_call":  # ShareGPT
            calls = unwrap_json(fields.get("value"))
            calls = objects(calls) or [as_fields(calls) or {"arguments": calls}]
            fields = {"role": "assistant", "tool_calls": calls}
        role = self._role(fields)
        pieces = body_pieces(role, fields)
        if self._on_unread:
            for cause in unread_in_message(fields, pieces):
                self._on_unread(cause)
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
                        is_error=role == "tool" and has_failed(fields, piece.text),
                        reasoning=piece.reasoning,
                        id=message_id,
                        at=at,
                    )
                )
                message_id = None
            for other in piece.results:
                self._append(other.model_copy(update={"at": at, "id": storable(message_id)}))
                message_id = None

    def _role(self, fields: Fields) -> Role:
        if role := stated_role(fields):
            is_summary = role == "user" and dig(fields, "additional_kwargs", "lc_source") == "summarization"
            return "system" if is_summary else role
        label = speaker_label(fields)
        # Langfuse puts the tool's name where the role belongs.
        if fields.get("tool_call_id") or label in self._tool_names.values():
            return "tool"
        if self._other_role and (role := self._other_role(label)):
            return role
        found = "an unknown role" if first(fields, *ROLE_KEYS) is not None else "no role"
        raise InputError(
            f"it has {found}; use user, assistant, tool or system (or customer, agent, human, ai)"
        )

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
        for answered, message in enumerate(reversed(self._messages[-_MAX_PARALLEL_CALLS:])):
            if message.role != "tool":
                return message.tool_calls[answered].name if answered < len(message.tool_calls) else None
        return None

    def _flush_thoughts(self) -> None:
        if self._waiting_thoughts:
            if reasoning := Content(thoughts=self._waiting_thoughts).reasoning:
                self._messages.append(Message(role="assistant", reasoning=reasoning))
            self._waiting_thoughts = []


def _plain_turn(item: object) -> Message | None:
    """A shortcut for the commonest shape, a role and a text, since recall decodes a history at every turn."""
    if not isinstance(item, dict) or len(item) != 2:
        return None
    role = item.get("role")
    text = item.get("content")
    if role in ("user", "assistant") and isinstance(text, str) and text and "<think>" not in text:
        return Message(role=role, content=text)
    return None
