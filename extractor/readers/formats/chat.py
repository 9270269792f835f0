"""Records that hold their messages: native, OpenAI, Anthropic, Gemini, LangChain and ShareGPT."""

from collections.abc import Iterator, Sequence
from typing import Any

from extractor.errors import InputError
from extractor.readers.conversation import with_messages, with_system_as_agent
from extractor.readers.envelopes import is_message
from extractor.readers.formats.base import JsonReader, JsonRecord
from extractor.readers.formats.shell_runs import is_shell_run, with_shell_calls
from extractor.readers.formats.trees import last_branch
from extractor.readers.options import ReadOptions
from extractor.readers.owners import owner_warnings, stated_user
from extractor.readers.payloads import response_messages, system_prompt
from extractor.readers.problems import Item, Origin, reported
from extractor.readers.repeats import without_repeated_calls
from extractor.readers.spool import Spool
from extractor.readers.values import (
    Fields,
    as_fields,
    as_list,
    as_name,
    first,
    objects,
    snake_keys,
    unwrap_json,
)
from extractor.records import Transcript

_LIST_KEYS = (
    *("messages", "conversations", "conversation", "turns", "dialogue", "dialog", "chat", "transcript"),
    *("contents", "input", "prompt", "items", "data", "history", "chat_history", "utterances", "trajectory"),
    *("traj", "chosen", "messages_tree", "transcript_with_tool_calls"),
)
_REQUEST_KEYS = ("request", "body", "request_body", "values", "inputs", "input", "chat")
_RESPONSE_KEYS = ("response", "response_body", "output", "outputs", "completion", "preferred_output")
_ID_KEYS = ("id", "conversation_id", "thread_id", "session_id", "chat_id", "dialogue_id", "custom_id", "uuid")
_SIDES = ("human", "user", "assistant")
_TIME_KEYS = ("updated_at", "created_at", "timestamp", "created")


class ChatReader(JsonReader):
    """Finds the list of messages under its usual names, and the response beside a request."""

    name = "chat"
    takes_messages = True

    def recognises(self, fields: Fields) -> bool:
        fields = snake_keys(fields)
        request, items = _find_messages(fields)
        if items is None:
            return "messages" in fields or _is_exchange(fields)
        # Messages of several conversations in one list are the rows of a table.
        ids = {as_name(first(item, "conversation_id", "thread_id")) for item in objects(items)}
        return len(ids - {None}) <= 1 or any(key in request for key in _ID_KEYS)

    def add(self, record: JsonRecord) -> Iterator[Item]:
        fields = snake_keys(record.fields)
        items = _all_messages(fields)
        request, _ = _find_messages(fields)
        native = {
            **fields,
            "id": first(fields, *_ID_KEYS),
            "user": stated_user({**request, **fields}),
            "metadata": unwrap_json(fields.get("metadata")),
            "messages": items,
        }
        transcript = conversation_in(native, record, self.options.agents)
        for warning in owner_warnings(native):
            yield from self.warnings.once(record.origin, warning)
        if items and "speaker" in as_fields(items[0]):
            transcript = transcript.model_copy(update={"messages": with_system_as_agent(transcript.messages)})
        if transcript.ended_at is None and (own_time := first(fields, *_TIME_KEYS)):
            transcript = transcript.model_copy(update={"ended_at": record.dates.parse(own_time)})
        yield transcript


class MessageListReader(JsonReader):
    """Bare messages: each JSON array of them is a conversation, and so is a file with one on each line."""

    name = "chat"

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._messages = Spool[Fields]()
        self._first: JsonRecord | None = None

    def recognises(self, fields: Fields) -> bool:
        # Once a list has begun, an item with an odd role stays in it, where it gets a warning.
        has_text = any(key in fields for key in ("content", "text", "value"))
        return is_message(fields) or (has_text and bool(self._first or self.options.agents))

    def add(self, record: JsonRecord) -> Iterator[Item]:
        if self._first and self._first.array != record.array:
            yield from self.end_file(record.origin.file)
        self._first = self._first or record
        self._messages.add("", record.fields)

    def end_file(self, name: str) -> Iterator[Item]:
        if self._first:
            whole = JsonRecord({}, Origin(name, self._first.origin.line), self._first.dates)
            yield from reported(whole.origin, self._conversation, whole)
            yield from whole.doubts
        self.close()

    def close(self) -> None:
        self._messages.close()
        self._first = None

    def _conversation(self, whole: JsonRecord) -> Iterator[Item]:
        yield conversation_in({"messages": self._messages.all("")}, whole, self.options.agents)


def conversation_in(native: Fields, record: JsonRecord, agents: Sequence[str]) -> Transcript:
    """Decode a native record from a file. What is guessed or left out is noted on `record`."""
    items = last_branch(native["messages"], native)
    if is_shell_run(native, items):
        items = with_shell_calls(items)
    record.dates.learn([native.get("ended_at")])
    return with_messages(native, without_repeated_calls(record.decode(items, agents)), record.dates)


def _find_messages(fields: Fields) -> tuple[Fields, list[Any] | None]:
    """The list of messages, and the object that holds it."""
    for request in (fields, *(as_fields(fields[key]) for key in _REQUEST_KEYS if key in fields)):
        for key in _LIST_KEYS:
            items = unwrap_json(request.get(key))
            if not isinstance(items, list):
                continue
            if len(items) == 1 and is_message(next(iter(as_list(items[0])), None)):  # a batch of one
                items = items[0]
            if key == "conversation" and items and all(map(_is_pair, items)):
                items = [(side, pair[side]) for pair in items for side in _SIDES if side in pair]
                return snake_keys(request), items
            if key == "messages" or any(map(is_message, items[:3])):
                return snake_keys(request), items
    return fields, None


def _is_pair(item: object) -> bool:
    """Whether it holds both sides of an exchange, like `{"human": ..., "assistant": ...}`."""
    return isinstance(item, dict) and len(item.keys() & _SIDES) == 2


def _is_exchange(fields: Fields) -> bool:
    """Whether it is a request with a plain prompt, or a response alone."""
    if isinstance(fields.get("input"), str):
        return "model" in fields or "output" in fields
    replies = objects(first(fields, "choices", "output"))
    return bool(replies) and is_message(replies[0])


def _all_messages(fields: Fields) -> list[Any]:
    request, items = _find_messages(fields)
    if items is None:
        if "messages" in fields:
            raise InputError(f"messages must be a list, not {type(fields['messages']).__name__}")
        prompt = "\n\n".join(
            text for key in ("instruction", "input") if isinstance(text := fields.get(key), str)
        )
        items = [("user", prompt.strip())] if prompt.strip() else []
    if fields.get("object") == "list":  # OpenAI lists a conversation's items newest first by default.
        times = [item.get("created_at") for item in objects(items)]
        if times and isinstance(times[0], int) and isinstance(times[-1], int) and times[0] > times[-1]:
            items = items[::-1]
    replies = response_messages({key: fields[key] for key in ("choices",) if key in fields})
    replies = replies or response_messages(first(fields, *_RESPONSE_KEYS) or as_fields(fields.get("chosen")))
    return [*system_prompt(request), *_without_repeats(items, replies)]


def _without_repeats(items: list[Any], replies: list[Any]) -> list[Any]:
    """A graph returns its whole state, and some logs give the final answer a second time."""
    if not items or not replies:
        return items or replies
    first_text, last_text, reply_text = (
        first(as_fields(item), "content", "value") for item in (items[0], items[-1], replies[0])
    )
    if len(replies) > len(items) and first_text and reply_text == first_text:
        return replies
    return items if len(replies) == 1 and last_text and reply_text == last_text else [*items, *replies]
