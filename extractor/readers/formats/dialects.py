"""Small formats that are rewritten as native records: Claude.ai, ATIF, ADK, Vapi and OpenCode."""

from collections.abc import Iterator
from itertools import takewhile

from extractor.readers.accounting import Item
from extractor.readers.conversation import filled
from extractor.readers.formats import JsonReader, JsonRecord
from extractor.readers.formats.chat import conversation_in, last_branch
from extractor.readers.values import Fields, as_fields, as_list, as_name, as_text, objects, pick, snake_keys

_OPENCODE_MARKERS = ("step-start", "step-finish", "snapshot", "patch", "agent", "retry", "compaction")
_VAPI_CALLS = ("PhoneCall", "webCall", "websocketCall", "call-report")


class Dialect(JsonReader):
    """A reader that rewrites its record as a native one."""

    takes_messages = True

    def as_native(self, fields: Fields, record: JsonRecord) -> Fields:
        raise NotImplementedError

    def add(self, record: JsonRecord) -> Iterator[Item]:
        yield conversation_in(self.as_native(record.fields, record), record, self.options.agents)
        record.account_for(record.fields, record.read, *self.left_out)


class ClaudeAiReader(Dialect):
    """A conversation of Claude.ai's data export. Newer exports keep the branches that were edited away."""

    name = "claude-ai"
    left_out = ("chat_messages", "summary", "settings", "project")

    def recognises(self, fields: Fields) -> bool:
        return isinstance(fields.get("chat_messages"), list)

    def as_native(self, fields: Fields, record: JsonRecord) -> Fields:
        items = map(self._item, last_branch(objects(fields["chat_messages"]), fields))
        said = [item for item in items if item["content"] or item["attachments"]]
        named = {"id": pick(fields, "uuid", "id"), "user": pick(fields, "account.uuid")}
        return {**fields, **named, "messages": said, "metadata": filled(title=fields.get("name"))}

    def _item(self, message: Fields) -> Fields:
        blocks = objects(message.get("content"))
        # `text` repeats the blocks, with a notice in place of each tool call.
        has_blocks = any(block.get("type") != "text" or block.get("text") for block in blocks)
        text = message.get("text") or (not blocks and message.get("content")) or ""
        files = objects(message.get("attachments")) + objects(message.get("files") or message.get("files_v2"))
        files = list({as_name(file.get("file_name")): file for file in files}.values())
        return {**message, "content": blocks if has_blocks else text, "text": None, "attachments": files}


class AtifReader(Dialect):
    """The Agent Trajectory Interchange Format, which Harbor and Terminal-Bench write."""

    name = "atif"
    left_out = ("steps", "agent", "notes")

    def recognises(self, fields: Fields) -> bool:
        return as_text(fields.get("schema_version")).startswith("ATIF") and "steps" in fields

    def as_native(self, fields: Fields, record: JsonRecord) -> Fields:
        messages = [item for step in objects(fields["steps"]) for item in self._items(step)]
        return {"id": pick(fields, "trajectory_id", "session_id"), "messages": messages}

    def _items(self, step: Fields) -> Iterator[Fields]:
        said = {"role": step.get("source"), "content": step.get("message"), "message": None}
        yield {**step, **said, "observation": None}
        for result in objects(pick(step, "observation.results")):
            # Where the agent wrote its call as text, the result names none.
            is_called = result.get("source_call_id") or step.get("tool_calls")
            if is_called or result.get("content"):
                role = "tool" if is_called or step.get("source") == "agent" else "system"
                marks = {"call_id": result.get("source_call_id"), "is_error": pick(result, "extra.is_error")}
                yield {**result, **marks, "role": role, "at": step.get("timestamp")}


class AdkReader(Dialect):
    """A session of Google's Agent Development Kit."""

    name = "adk"
    left_out = ("events", "state")

    def recognises(self, fields: Fields) -> bool:
        event = next(iter(objects(fields.get("events"))), {})
        return "author" in event and pick(event, "invocation_id", "invocationId", "content.parts") is not None

    def as_native(self, fields: Fields, record: JsonRecord) -> Fields:
        kept: list[Fields] = []
        for event in map(snake_keys, objects(fields["events"])):
            rewound = snake_keys(as_fields(event.get("actions"))).get("rewind_before_invocation_id")
            if rewound and rewound in (invocations := [past.get("invocation_id") for past in kept]):
                del kept[invocations.index(rewound) :]
            elif not event.get("partial"):  # A streamed reply is repeated whole in its last event.
                kept.append({**event, "actions": None, "type": None})  # `actions` changes the state.
        messages = [item for event in kept for item in self._items(event, record)]
        return {**fields, "messages": messages, "metadata": filled(app=pick(fields, "app_name", "appName"))}

    def _items(self, event: Fields, record: JsonRecord) -> Iterator[Fields]:
        role = "user" if event.get("author") == "user" else "assistant"
        if content := as_list(pick(event, "content.parts")) or pick(event, "output_transcription.text"):
            yield {**event, "role": role, "content": content}
        elif heard := pick(event, "input_transcription.text"):
            yield {**event, "role": "user", "content": heard}
        elif error := pick(event, "error_message", "error_code"):
            yield {**event, "role": "system", "content": error}
        else:
            record.account_for(event, [])


class VapiReader(Dialect):
    """A Vapi call, from its API or from the webhook's end-of-call report."""

    name = "vapi"
    left_out = "messages artifact transcript summary analysis assistant assistant_overrides".split()

    def recognises(self, fields: Fields) -> bool:
        report = as_fields(fields.get("message")) or fields
        is_call = as_text(report.get("type")).endswith(_VAPI_CALLS)
        return isinstance(pick(report, "artifact.messages"), list) or (is_call and "messages" in report)

    def as_native(self, fields: Fields, record: JsonRecord) -> Fields:
        report = as_fields(fields.get("message")) or fields
        call = {**as_fields(report.get("call")), **report}
        messages = as_list(report.get("messages")) or as_list(pick(report, "artifact.messages"))
        user = pick(call, "customerId", "customer.number")
        return {"id": call.get("id"), "user": user, "messages": messages, "metadata": call.get("metadata")}


class OpenCodeReader(Dialect):
    """What `opencode export` prints: a session's details, and each message's details and parts."""

    name = "opencode"
    left_out = ("messages", "summary", "revert")

    def recognises(self, fields: Fields) -> bool:
        opening = next(iter(objects(as_list(fields.get("messages"))[:1])), {})
        return "parts" in opening and "role" in as_fields(opening.get("info"))

    def as_native(self, fields: Fields, record: JsonRecord) -> Fields:
        session = as_fields(fields.get("info"))
        undone = pick(session, "revert.messageID") or object()
        kept = takewhile(lambda one: pick(one, "info.id") != undone, objects(fields["messages"]))
        messages = [item for one in kept for item in self._items(one, "parentID" in session, record)]
        details = filled(title=session.get("title"), folder=session.get("directory"))
        return {"id": session.get("id"), "messages": messages, "metadata": details}

    def _items(self, message: Fields, is_subagent: bool, record: JsonRecord) -> Iterator[Fields]:
        record.account_for(info := as_fields(message.get("info")), [], "summary", "system", "error")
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


DIALECTS = (ClaudeAiReader, OpenCodeReader, AtifReader, AdkReader, VapiReader)
