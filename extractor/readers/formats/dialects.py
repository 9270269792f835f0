"""Apps and frameworks whose records each hold a whole conversation: ChatGPT, Claude.ai, ADK and others."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from typing import Any

from extractor.errors import InputError
from extractor.readers.accounting import Item
from extractor.readers.content import decode_arguments, file_placeholders, placeholder
from extractor.readers.conversation import assemble, join_steps, outcome_named, path_to, without_blanks
from extractor.readers.formats import JsonReader, JsonRecord
from extractor.readers.formats.chat import conversation_in, last_branch
from extractor.readers.options import ReadOptions
from extractor.readers.speakers import role_named
from extractor.readers.values import (
    Fields,
    as_fields,
    as_list,
    as_name,
    as_text,
    as_word,
    dig,
    first,
    objects,
    snake_keys,
)
from extractor.records import Message, Outcome, ToolCall

_NOT_SHOWN = frozenset({"user_editable_context", "model_editable_context", "reasoning_recap"})
_COMPARISON_KEYS = frozenset({"conversation_id", "input", "output", "create_time"})
# Private-use characters delimit citations and widgets; older exports use lenticular brackets.
_ENTITY = re.compile('\ue200entity\ue202\\["[^"]*", ?"([^"]*)"[^\ue200\ue201]*\ue201')
_CITATION = re.compile(" ?\ue200[^\ue200\ue201]*\ue201|[\ue200-\ue206]|【\\d+(?::\\d+)?†[^【】]*】")

_OPENCODE_MARKERS = ("step-start", "step-finish", "snapshot", "patch", "agent", "retry", "compaction")
_VAPI_CALLS = ("PhoneCall", "webCall", "websocketCall", "call-report")


class ChatGptReader(JsonReader):
    """Reads conversations.json, and the thumbs in message_feedback.json as outcomes."""

    name = "chatgpt"

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._ratings: dict[str | None, Outcome | None] = {}

    def recognises(self, fields: Fields) -> bool:
        is_rating = "conversation_id" in fields and as_word(fields.get("rating")).startswith("thumbs")
        is_conversation = isinstance(fields.get("mapping"), dict) or "linear_conversation" in fields
        return is_conversation or is_rating or _is_comparison(fields)

    def add(self, record: JsonRecord) -> Iterator[Item]:
        fields = record.fields
        if _is_comparison(fields):
            return
        if "mapping" not in fields and "linear_conversation" not in fields:
            self._ratings[as_name(first(fields, "message_id", "id"))] = outcome_named(fields["rating"])
            return
        tree = {as_name(key): as_fields(node) for key, node in as_fields(fields.get("mapping")).items()}
        current = fields.get("current_node")
        nodes = (
            _final_branch(tree, as_name(current))
            if "mapping" in fields
            else objects(fields["linear_conversation"])
        )
        links = (current, nodes[0].get("parent") if nodes else None)
        if tree and any(link and as_name(link) not in tree for link in links):
            yield record.origin.warning("a link between its messages is broken, so it may be incomplete")
        shown = [
            message for node in nodes if (message := _chatgpt_message(as_fields(node.get("message")), record))
        ]
        # A rating of an earlier answer says nothing about how the conversation ended.
        is_answered = shown and shown[-1].role == "assistant" and shown[-1].id
        yield assemble(
            join_steps(shown),
            id=first(fields, "conversation_id", "id"),
            fallback_time=record.dates.parse(first(fields, "update_time", "create_time")),
            outcome=self._ratings.get(shown[-1].id) if is_answered else None,
            title=fields.get("title"),
        )


def _is_comparison(fields: Fields) -> bool:
    """Whether it is a record of model_comparisons.json, which only repeats pieces of the conversations."""
    return fields.keys() >= _COMPARISON_KEYS and isinstance(fields["input"], dict)


def _final_branch(nodes: dict[str | None, Fields], current: str | None) -> list[Fields]:
    parents = {as_name(child): key for key, node in nodes.items() for child in as_list(node.get("children"))}
    parents |= {key: parent for key, node in nodes.items() if (parent := as_name(node.get("parent")))}
    if current not in nodes:
        inner = set(parents.values())
        leaves = [key for key in reversed(nodes) if key not in inner]
        current = max(leaves, key=lambda key: _created(nodes[key]), default=None)
    path = path_to(current, {key: parents.get(key) for key in nodes})
    if path and parents.get(path[0]) in nodes:
        raise InputError("its messages' parent links form a loop; export it again")
    return [nodes[key] for key in path]


def _created(node: Fields) -> float:
    created = dig(node, "message", "create_time")
    return created if isinstance(created, int | float) else 0


def _chatgpt_message(fields: Fields, record: JsonRecord) -> Message | None:
    content = as_fields(fields.get("content"))
    metadata = as_fields(fields.get("metadata"))
    kind = as_word(content.get("content_type"))
    is_hidden = metadata.get("is_visually_hidden_from_conversation") or metadata.get("is_user_system_message")
    if not fields or is_hidden or kind in _NOT_SHOWN:
        return None
    role = role_named(as_word(dig(fields, "author", "role") or fields.get("role")))
    if role is None:
        record.doubt("a message's author has no known role, so the message was kept as a system note")
        role = "system"
    text = _text(content) if content else as_text(fields.get("content"))
    record.account_for(fields, [Message(role=role, content=text)], "thoughts")
    at = record.dates.parse(fields.get("create_time"))
    message = partial(Message, role=role, id=as_name(fields.get("id")), at=at)
    recipient = as_name(fields.get("recipient")) or "all"
    if kind == "thoughts":
        thoughts = (as_text(first(one, "content", "summary")) for one in objects(content.get("thoughts")))
        return message(reasoning="\n".join(thoughts) or None)
    if role == "assistant" and recipient != "all":
        return message(tool_calls=[ToolCall(name=recipient, arguments=decode_arguments(text))])
    if role == "tool":
        name = as_name(dig(fields, "author", "name"))
        return message(content=text, name=name, is_error=kind == "system_error") if text else None
    if role == "user":
        files = objects(metadata.get("attachments"))
        if placeholder("image") in text:  # The images are among the parts too.
            files = [
                file
                for file in files
                if not as_word(first(file, "mime_type", "mimeType")).startswith("image")
            ]
        return message(content="\n".join([text, *file_placeholders(files, "name")]).strip())
    return message(content=_CITATION.sub("", _ENTITY.sub(r"\1", text)))


def _text(content: Fields) -> str:
    if "parts" not in content:
        return as_text(first(content, "text", "result", "content", "summary"))
    parts = as_list(content["parts"])
    is_transcribed = any(dig(part, "content_type") == "audio_transcription" for part in parts)
    return "\n".join(filter(None, (_part(part, is_transcribed) for part in parts)))


def _part(part: object, is_transcribed: bool) -> str:
    if part is None or isinstance(part, str):
        return part or ""
    if (text := dig(part, "text")) is not None:
        return as_text(text)
    kind = as_word(dig(part, "content_type"))
    if "audio" in kind:
        return "" if is_transcribed else placeholder("audio")
    return placeholder("image" if "image" in kind else "file")


class ClaudeAiReader(JsonReader):
    """Each record is a conversation, with its messages in `chat_messages`."""

    name = "claude-ai"

    def recognises(self, fields: Fields) -> bool:
        return isinstance(fields.get("chat_messages"), list)

    def add(self, record: JsonRecord) -> Iterator[Item]:
        fields = record.fields
        # Newer exports keep the branches that were edited away.
        branch = last_branch(objects(fields["chat_messages"]), fields)
        messages = record.decode([_as_api_message(message) for message in branch])
        yield assemble(
            without_blanks(messages),
            id=first(fields, "uuid", "id"),
            user=dig(fields, "account", "uuid"),
            fallback_time=record.dates.parse(first(fields, "updated_at", "created_at")),
            title=fields.get("name"),
        )


def _as_api_message(message: Fields) -> Fields:
    blocks = objects(message.get("content"))
    # `text` repeats the blocks, with a notice in place of each tool call.
    has_blocks = any(block.get("type") != "text" or block.get("text") for block in blocks)
    files = objects(message.get("attachments")) + objects(message.get("files") or message.get("files_v2"))
    text = first(message, "text") or (not blocks and message.get("content")) or ""
    return {
        **message,
        "content": blocks if has_blocks else text,
        "text": None,
        "attachments": list({as_name(file.get("file_name")): file for file in files}.values()),
    }


class Dialect(JsonReader):
    """A reader that rewrites its record as a native one."""

    takes_messages = True

    def as_native(self, record: JsonRecord) -> Fields:
        raise NotImplementedError

    def add(self, record: JsonRecord) -> Iterator[Item]:
        yield conversation_in(self.as_native(record), record, self.options.agents)


class AtifReader(Dialect):
    """The Agent Trajectory Interchange Format, which Harbor and Terminal-Bench write."""

    name = "atif"

    def recognises(self, fields: Fields) -> bool:
        return as_text(fields.get("schema_version")).startswith("ATIF") and "steps" in fields

    def as_native(self, record: JsonRecord) -> Fields:
        fields = record.fields
        return {
            "id": first(fields, "trajectory_id", "session_id"),
            "messages": [item for step in objects(fields["steps"]) for item in self._items(step)],
        }

    def _items(self, step: Fields) -> Iterator[Fields]:
        said = {"role": step.get("source"), "content": step.get("message"), "message": None}
        yield {**step, **said, "observation": None}
        for result in objects(dig(step, "observation", "results")):
            # Where the agent wrote its call as text, the result names none.
            is_called = result.get("source_call_id") or step.get("tool_calls")
            if is_called or result.get("content"):
                yield {
                    **result,
                    "role": "tool" if is_called or step.get("source") == "agent" else "system",
                    "tool_call_id": result.get("source_call_id"),
                    "is_error": dig(result, "extra", "is_error"),
                    "at": step.get("timestamp"),
                }


class AdkReader(Dialect):
    """A session of Google's Agent Development Kit."""

    name = "adk"

    def recognises(self, fields: Fields) -> bool:
        events = objects(fields.get("events"))
        if not events or "author" not in events[0]:
            return False
        return "invocation_id" in snake_keys(events[0]) or "parts" in as_fields(events[0].get("content"))

    def as_native(self, record: JsonRecord) -> Fields:
        session = snake_keys(record.fields)
        events = self._without_rewound([snake_keys(event) for event in objects(session["events"])])
        return {
            "id": session.get("id"),
            "user": session.get("user_id"),
            "messages": [item for event in events if (item := self._item(event, record))],
            "metadata": {"app": session["app_name"]} if session.get("app_name") else None,
        }

    def _without_rewound(self, events: list[dict[str, Any]]) -> list[Fields]:
        kept: list[Fields] = []
        for event in events:
            invocation = snake_keys(as_fields(event.get("actions"))).get("rewind_before_invocation_id")
            if invocation and invocation in (invocations := [past.get("invocation_id") for past in kept]):
                del kept[invocations.index(invocation) :]
            elif not event.get("partial"):  # A streamed reply is repeated whole in its last event.
                kept.append(event)
        return kept

    def _item(self, event: Fields, record: JsonRecord) -> Fields | None:
        role = "user" if event.get("author") == "user" else "assistant"
        content: object = as_list(dig(event, "content", "parts"))
        if not content and (heard := dig(event, "input_transcription", "text")):
            role = "user"
            content = heard
        content = content or dig(event, "output_transcription", "text")
        if not content and (error := first(event, "error_message", "error_code")):
            role = "system"
            content = error
        event = {**event, "actions": None, "type": None}  # `actions` changes the session's state.
        if not content:
            record.account_for(event, [])
        return {**event, "role": role, "content": content} if content else None


class VapiReader(Dialect):
    """A Vapi call, from its API or from the webhook's end-of-call report."""

    name = "vapi"

    def recognises(self, fields: Fields) -> bool:
        report = self._report(fields)
        is_call = as_text(report.get("type")).endswith(_VAPI_CALLS)
        return isinstance(dig(report, "artifact", "messages"), list) or (is_call and "messages" in report)

    def as_native(self, record: JsonRecord) -> Fields:
        report = self._report(record.fields)
        call = {**as_fields(report.get("call")), **report}
        return {
            "id": call.get("id"),
            "user": call.get("customerId") or dig(call, "customer", "number"),
            "messages": as_list(report.get("messages")) or as_list(dig(report, "artifact", "messages")),
            "metadata": call.get("metadata"),
        }

    def _report(self, fields: Fields) -> Fields:
        return as_fields(fields.get("message")) or fields


class OpenCodeReader(Dialect):
    """What `opencode export` prints: a session's details, and each message's details and parts."""

    name = "opencode"

    def recognises(self, fields: Fields) -> bool:
        opening = next(iter(objects(as_list(fields.get("messages"))[:1])), {})
        return "parts" in opening and "role" in as_fields(opening.get("info"))

    def as_native(self, record: JsonRecord) -> Fields:
        session = as_fields(record.fields.get("info"))
        undone = dig(session, "revert", "messageID") or object()
        kept = takewhile(lambda one: dig(one, "info", "id") != undone, objects(record.fields["messages"]))
        details = {"title": session.get("title"), "folder": session.get("directory")}
        return {
            "id": session.get("id"),
            "messages": [item for one in kept for item in self._items(one, "parentID" in session)],
            "metadata": {key: value for key, value in details.items() if value},
        }

    def _items(self, message: Fields, is_subagent: bool) -> Iterator[Fields]:
        info = as_fields(message.get("info"))
        at = dig(info, "time", "created")
        parts = [part for part in objects(message.get("parts")) if part.get("type") not in _OPENCODE_MARKERS]
        is_note = info.get("summary") is True or (is_subagent and info.get("role") == "user")
        if added := [part for part in parts if is_note or part.get("synthetic") or part.get("ignored")]:
            yield {"role": "system", "content": [one for one in added if one.get("type") == "text"], "at": at}
        if said := [self._block(part) for part in parts if part not in added]:
            yield {"role": info.get("role"), "content": said, "id": info.get("id"), "at": at}
        if error := dig(info, "error", "data", "message"):
            yield {"role": "system", "content": error, "at": at}

    def _block(self, part: Fields) -> Fields:
        if part.get("type") != "tool":
            return part
        state = as_fields(part.get("state"))
        named = {"type": "tool_call", "name": part.get("tool"), "id": part.get("callID")}
        return {**state, **named, "is_error": bool(dig(state, "metadata", "exit"))}
