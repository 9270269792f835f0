"""The session logs of Gemini CLI and of GitHub's Copilot CLI."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from extractor.readers.content import plain_gemini_parts, plain_text
from extractor.readers.conversation import assemble
from extractor.readers.envelopes import stated_role
from extractor.readers.formats.base import JsonRecord
from extractor.readers.formats.forks import Session
from extractor.readers.formats.sessions import SessionReader
from extractor.readers.options import ReadOptions
from extractor.readers.problems import Origin
from extractor.readers.repeats import join_steps
from extractor.readers.values import Fields, as_fields, as_name, as_text, dig, first, objects
from extractor.records import Message

_GEMINI_CONTEXT = (
    "<session_context>",
    "<state_snapshot>",
    "This is the Gemini CLI.",
    "System: Please continue",
)
_COPILOT_NOTICES = {
    "system.message": "content",
    "system.notification": "content",
    "session.error": "message",
    "session.compaction_complete": "summaryContent",
    "abort": "reason",
}


@dataclass
class _Log:
    origin: Origin
    header: Fields
    entries: dict[object, list[Message]] = field(default_factory=dict)
    """By the id of their line, so that a later version of a line replaces the earlier."""
    call_ids: set[str | None] = field(default_factory=set)
    hook_entries: set[object] = field(default_factory=set)
    """The prompts that a hook saw. They stand in until the log proves to have prompts of its own."""
    has_prompts: bool = False


class _HeadedLogReader(SessionReader):
    """For logs in which a header starts each session."""

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._logs: list[_Log] = []

    def log_for(self, record: JsonRecord, header: Fields) -> _Log:
        """The session that a line belongs to. A resumed session repeats its header."""
        session_id = header.get("sessionId")
        if not self._logs or session_id not in (None, self._logs[-1].header.get("sessionId")):
            self._logs.append(_Log(record.origin, header))
        return self._logs[-1]

    def end_sessions(self) -> Iterator[Session]:
        logs = self._logs
        self._logs = []
        for log in logs:
            transcript = assemble(
                join_steps([message for entry in log.entries.values() for message in entry]),
                id=log.header.get("sessionId"),
                folder=dig(log.header, "context", "cwd"),
                branch=dig(log.header, "context", "branch"),
            )
            yield Session(log.origin, transcript)


class GeminiCliReader(_HeadedLogReader):
    """One JSON object in older versions; in newer ones, a header and then a line for each change."""

    name = "gemini-cli"
    takes_messages = True
    bookkeeping = ("$patch",)

    def recognises(self, fields: Fields) -> bool:
        return {"sessionId", "projectHash"} <= fields.keys()

    def kind_of(self, line: Fields) -> str:
        return as_text(line.get("type") or next(iter(line), None))

    def take(self, record: JsonRecord) -> bool:
        line = record.fields
        is_header = self.recognises(line)
        log = self.log_for(record, line if is_header else {})
        if is_header or "$set" in line:
            self._take_snapshot(objects(line.get("messages") or dig(line, "$set", "messages")), log, record)
        elif (rewound := as_name(line.get("$rewindTo"))) in log.entries:
            while log.entries.popitem()[0] != rewound:
                pass
        else:
            return self._take_message(line, log, record)
        return True

    def _take_snapshot(self, messages: list[Fields], log: _Log, record: JsonRecord) -> None:
        """A later snapshot is the history as the model now sees it, shortened. What happened is kept."""
        if any(message.role == "assistant" for entry in log.entries.values() for message in entry):
            return
        for message in messages:
            if not self._take_message(message, log, record):
                self.account_for(message, record)

    def _take_message(self, line: Fields, log: _Log, record: JsonRecord) -> bool:
        role = stated_role(line)
        if role is None:
            return False
        content = line.get("content")
        if role == "user":
            content = line.get("displayContent") or content  # without the text of files named with @
            if log.header.get("kind") == "subagent" or plain_text(content).startswith(_GEMINI_CONTEXT):
                role = "system"
        calls = objects(line.get("toolCalls"))
        thoughts = (
            as_text(first(thought, "description", "subject")) for thought in objects(line.get("thoughts"))
        )
        said = {
            "role": role,
            "content": plain_gemini_parts(content) or content,
            "reasoning": "\n".join(thoughts),
            "tool_calls": calls,
            "id": line.get("id"),
            "at": line.get("timestamp"),
        }
        # Newer versions log each result again, in a user turn.
        messages = [
            m for m in record.decode([said]) if m.role != "tool" or m.tool_call_id not in log.call_ids
        ]
        results = [self._result(call, record) for call in calls if first(call, "result", "resultDisplay")]
        log.call_ids.update(result.tool_call_id for result in results)
        log.entries[as_name(line.get("id")) or object()] = [*messages, *results]
        return True

    def _result(self, call: Fields, record: JsonRecord) -> Message:
        output = plain_gemini_parts(call.get("result")) or first(call, "result", "resultDisplay")
        pieces = record.decode([{"role": "tool", "content": output}])
        return Message(
            role="tool",
            content="\n".join(piece.content for piece in pieces),
            tool_call_id=as_name(call.get("id")),
            name=as_name(call.get("name")),
            is_error=call.get("status") in ("error", "cancelled") or any(piece.is_error for piece in pieces),
            at=record.dates.parse(call.get("timestamp")),
        )


class CopilotCliReader(_HeadedLogReader):
    """A line for each event, with its details under `data`."""

    name = "copilot-cli"
    bookkeeping = (
        *("session.*", "hook.*", "subagent.*", "skill.*", "permission.*", "command.*", "model.*", "result"),
        *(
            "*_delta",
            "*.requested",
            "*.completed",
            "assistant.turn_*",
            "assistant.intent",
            "assistant.reasoning",
        ),
        *("tool.execution_partial_result", "tool.execution_progress", "tool.user_requested"),
    )

    def recognises(self, fields: Fields) -> bool:
        kinds = ("session.start", "user.message", "assistant.message", "assistant.turn_start")
        return fields.get("type") in kinds and isinstance(fields.get("data"), dict)

    def take(self, record: JsonRecord) -> bool:
        line = record.fields
        kind = self.kind_of(line)
        data = as_fields(line.get("data"))
        log = self.log_for(record, data if kind == "session.start" else {})
        if data.get("parentToolCallId") or line.get("agentId"):
            return True  # A subagent's work comes back as a tool's result.
        if (item := self._item(kind, data, log)) is None:
            return False
        messages = record.decode([{**item, "id": line.get("id"), "at": line.get("timestamp")}])
        log.call_ids.update(call.id for message in messages for call in message.tool_calls)
        if kind == "user.message" and item["role"] == "user" and not log.has_prompts:
            log.has_prompts = True
            log.entries = {key: entry for key, entry in log.entries.items() if key not in log.hook_entries}
        key = object()
        log.entries[key] = messages
        if kind == "hook.start":
            log.hook_entries.add(key)
        return True

    def _item(self, kind: str, data: Fields, log: _Log) -> Fields | None:
        if kind == "user.message":
            role = "user" if data.get("source") in (None, "user") else "system"
            files = [
                {"name": first(file, "displayName", "path")} for file in objects(data.get("attachments"))
            ]
            return {"role": role, "content": data.get("content"), "attachments": files}
        if kind == "hook.start" and data.get("hookType") == "userPromptSubmitted" and not log.has_prompts:
            return {"role": "user", "content": dig(data, "input", "prompt")}
        if kind == "assistant.message":
            return {
                "role": "assistant",
                "content": data.get("content"),
                "reasoning": data.get("reasoningText"),
                "tool_calls": objects(data.get("toolRequests")),
            }
        if kind == "tool.execution_start":
            is_requested = as_name(data.get("toolCallId")) in log.call_ids
            return {"role": "assistant", "tool_calls": [] if is_requested else [data]}
        if kind == "tool.execution_complete":
            result = first(as_fields(data.get("result")), "content", "detailedContent")
            return {
                "role": "system" if data.get("isUserRequested") else "tool",
                "content": dig(data, "error", "message") or result or first(data, "error", "output"),
                "tool_call_id": data.get("toolCallId"),
                "is_error": data.get("success") is False,
            }
        if kind in _COPILOT_NOTICES:
            return {"role": "system", "content": data.get(_COPILOT_NOTICES[kind])}
        return None
