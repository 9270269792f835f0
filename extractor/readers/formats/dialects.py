"""Apps and frameworks whose records each hold a whole conversation: ChatGPT, Claude.ai, ADK and others."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from extractor.readers.accounting import Item
from extractor.readers.conversation import assemble, without_blanks
from extractor.readers.formats import JsonReader, JsonRecord
from extractor.readers.formats.chat import conversation_in, last_branch
from extractor.readers.values import Fields, as_fields, as_list, as_name, as_text, objects, pick, snake_keys

_OPENCODE_MARKERS = ("step-start", "step-finish", "snapshot", "patch", "agent", "retry", "compaction")
_VAPI_CALLS = ("PhoneCall", "webCall", "websocketCall", "call-report")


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
            id=pick(fields, "uuid", "id"),
            user=pick(fields, "account.uuid"),
            fallback_time=record.dates.parse(pick(fields, "updated_at", "created_at")),
            title=fields.get("name"),
        )


def _as_api_message(message: Fields) -> Fields:
    blocks = objects(message.get("content"))
    # `text` repeats the blocks, with a notice in place of each tool call.
    has_blocks = any(block.get("type") != "text" or block.get("text") for block in blocks)
    files = objects(message.get("attachments")) + objects(message.get("files") or message.get("files_v2"))
    text = pick(message, "text") or (not blocks and message.get("content")) or ""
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
            "id": pick(fields, "trajectory_id", "session_id"),
            "messages": [item for step in objects(fields["steps"]) for item in self._items(step)],
        }

    def _items(self, step: Fields) -> Iterator[Fields]:
        said = {"role": step.get("source"), "content": step.get("message"), "message": None}
        yield {**step, **said, "observation": None}
        for result in objects(pick(step, "observation.results")):
            # Where the agent wrote its call as text, the result names none.
            is_called = result.get("source_call_id") or step.get("tool_calls")
            if is_called or result.get("content"):
                yield {
                    **result,
                    "role": "tool" if is_called or step.get("source") == "agent" else "system",
                    "tool_call_id": result.get("source_call_id"),
                    "is_error": pick(result, "extra.is_error"),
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
        content: object = as_list(pick(event, "content.parts"))
        if not content and (heard := pick(event, "input_transcription.text")):
            role = "user"
            content = heard
        content = content or pick(event, "output_transcription.text")
        if not content and (error := pick(event, "error_message", "error_code")):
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
        return isinstance(pick(report, "artifact.messages"), list) or (is_call and "messages" in report)

    def as_native(self, record: JsonRecord) -> Fields:
        report = self._report(record.fields)
        call = {**as_fields(report.get("call")), **report}
        return {
            "id": call.get("id"),
            "user": pick(call, "customerId", "customer.number"),
            "messages": as_list(report.get("messages")) or as_list(pick(report, "artifact.messages")),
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
        undone = pick(session, "revert.messageID") or object()
        kept = takewhile(lambda one: pick(one, "info.id") != undone, objects(record.fields["messages"]))
        details = {"title": session.get("title"), "folder": session.get("directory")}
        return {
            "id": session.get("id"),
            "messages": [item for one in kept for item in self._items(one, "parentID" in session)],
            "metadata": {key: value for key, value in details.items() if value},
        }

    def _items(self, message: Fields, is_subagent: bool) -> Iterator[Fields]:
        info = as_fields(message.get("info"))
        at = pick(info, "time.created")
        parts = [part for part in objects(message.get("parts")) if part.get("type") not in _OPENCODE_MARKERS]
        is_note = info.get("summary") is True or (is_subagent and info.get("role") == "user")
        if added := [part for part in parts if is_note or part.get("synthetic") or part.get("ignored")]:
            yield {"role": "system", "content": [one for one in added if one.get("type") == "text"], "at": at}
        if said := [self._block(part) for part in parts if part not in added]:
            yield {"role": info.get("role"), "content": said, "id": info.get("id"), "at": at}
        if error := pick(info, "error.data.message"):
            yield {"role": "system", "content": error, "at": at}

    def _block(self, part: Fields) -> Fields:
        if part.get("type") != "tool":
            return part
        state = as_fields(part.get("state"))
        named = {"type": "tool_call", "name": part.get("tool"), "id": part.get("callID")}
        return {**state, **named, "is_error": bool(pick(state, "metadata.exit"))}
