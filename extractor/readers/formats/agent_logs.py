"""The session logs of Gemini CLI, Copilot CLI, Cursor and OpenClaw."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath

from extractor.readers.conversation import path_to
from extractor.readers.formats import JsonRecord
from extractor.readers.formats.sessions import Log, SessionReader, separate_typed
from extractor.readers.formats.text_calls import with_text_calls
from extractor.readers.messages import stated_role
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
    updated,
)
from extractor.records import Message

# The events that become system messages, each with the field that holds its text.
_COPILOT_NOTICES = {
    "system.message": "content",
    "system.notification": "content",
    "session.error": "message",
    "session.compaction_complete": "summaryContent",
    "abort": "reason",
}

# The gateway puts events, the sender's details and the time in front of what was typed.
_PREAMBLE = re.compile(
    r"(?:System[^:\n]{0,20}: \[.*\n+|.* \(untrusted[^)\n]*\):\n```json\n(?s:.*?)\n```\s*"
    r"|\[[^\]\n]{0,120}\d{4}-\d\d-\d\d \d\d:\d\d[^\]\n]*\] )+"
)
_SCHEDULED = ("Read HEARTBEAT.md", "[cron:", "A new session was started via", "Pre-compaction memory flush")
_OPENCLAW_ROLES = {"user": "user", "assistant": "assistant", "toolresult": "tool"}
_OPENCLAW_NOTES = ("compaction", "branch_summary", "custom_message")


class GeminiCliReader(SessionReader[Log]):
    """Older versions write one JSON object; newer ones write a header, then a line for each change."""

    name = "gemini-cli"
    takes_messages = True
    bookkeeping = ("$patch",)
    left_out = ("content", "result_display", "description", "subject", "summary")

    def recognises(self, fields: Fields) -> bool:
        return {"sessionId", "projectHash"} <= fields.keys()

    def kind_of(self, line: Fields) -> str:
        return as_text(line.get("type") or next(iter(line), None))

    def take(self, record: JsonRecord) -> bool:
        line = record.fields
        is_header = self.recognises(line)
        header = line if is_header else {}
        is_subagent = header.get("kind") == "subagent"
        log = self.log_for(Log(record.origin, as_name(header.get("sessionId")), is_subagent=is_subagent))
        if is_header or "$set" in line:
            # Once the agent has spoken, a snapshot is only the model's shortened history.
            if not any(message.role == "assistant" for message in log.messages()):
                for item in objects(line.get("messages") or dig(line, "$set", "messages")):
                    if not self._take_message(item, log, record):
                        self.account_for(item, record)
        elif (rewound := as_name(line.get("$rewindTo"))) in log.entries:
            while log.entries.popitem()[0] != rewound:
                pass
        else:
            return self._take_message(line, log, record)
        return True

    def _take_message(self, line: Fields, log: Log, record: JsonRecord) -> bool:
        role = stated_role(line)
        if role is None:
            return False
        content = line.get("content")
        if role == "user":
            content = line.get("displayContent") or content  # without the text of files named with @
        calls = objects(line.get("toolCalls"))
        thoughts = (as_text(first(one, "description", "subject")) for one in objects(line.get("thoughts")))
        said = {
            "role": role,
            "content": content,
            "reasoning": "\n".join(thoughts),
            "tool_calls": [{key: call.get(key) for key in ("id", "name", "args")} for call in calls],
            "id": line.get("id"),
            "at": line.get("timestamp"),
        }
        # Newer versions log each result again, in a user turn.
        decoded = record.decode([said])
        messages = [m for m in decoded if m.role != "tool" or m.tool_call_id not in log.call_ids]
        results = [self._result(call, record) for call in calls if first(call, "result", "resultDisplay")]
        log.call_ids.update(result.tool_call_id for result in results)
        key = as_name(line.get("id")) or object()
        log.entries[key] = separate_typed([*messages, *results], is_typed=not log.is_subagent)
        return True

    def _result(self, call: Fields, record: JsonRecord) -> Message:
        pieces = record.decode([{"role": "tool", "content": first(call, "result", "resultDisplay")}])
        return Message(
            role="tool",
            content="\n".join(piece.content for piece in pieces),
            tool_call_id=as_name(call.get("id")),
            name=as_name(call.get("name")),
            is_error=call.get("status") in ("error", "cancelled") or any(piece.is_error for piece in pieces),
            at=record.dates.parse(call.get("timestamp")),
        )


@dataclass
class _CopilotLog(Log):
    hook_entries: list[object] = field(default_factory=list)
    """The prompts that a hook saw. They stand in until the log proves to have prompts of its own."""
    has_prompts: bool = False


class CopilotCliReader(SessionReader[_CopilotLog]):
    """Each line is an event, with its details under `data`."""

    name = "copilot-cli"
    bookkeeping = (
        *("session.*", "hook.*", "subagent.*", "skill.*", "permission.*", "command.*", "model.*", "result"),
        *("*_delta", "*.requested", "*.completed"),
        *("assistant.turn_*", "assistant.intent", "assistant.reasoning"),
        *("tool.execution_partial_result", "tool.execution_progress", "tool.user_requested"),
    )
    left_out = ("transformed_content", "detailed_content", "intention_summary", "tool_telemetry", "arguments")

    def recognises(self, fields: Fields) -> bool:
        kinds = ("session.start", "user.message", "assistant.message", "assistant.turn_start")
        return fields.get("type") in kinds and isinstance(fields.get("data"), dict)

    def take(self, record: JsonRecord) -> bool:
        line = record.fields
        kind = self.kind_of(line)
        data = as_fields(line.get("data"))
        header = data if kind == "session.start" else {}
        folder, branch = dig(header, "context", "cwd"), dig(header, "context", "branch")
        log = self.log_for(_CopilotLog(record.origin, as_name(header.get("sessionId")), folder, branch))
        if data.get("parentToolCallId") or line.get("agentId"):
            return True  # A subagent's work comes back as a tool's result.
        if (item := self._item(kind, data, log)) is None:
            return False
        messages = record.decode_line({**item, "id": line.get("id")})
        log.call_ids.update(call.id for message in messages for call in message.tool_calls)
        if kind == "user.message" and item["role"] == "user" and not log.has_prompts:
            log.has_prompts = True
            log.entries |= {key: [] for key in log.hook_entries}
        key = object()
        log.entries[key] = messages
        if kind == "hook.start":
            log.hook_entries.append(key)
        return True

    def _item(self, kind: str, data: Fields, log: _CopilotLog) -> Fields | None:
        if kind == "user.message":
            role = "user" if data.get("source") in (None, "user") else "system"
            files = [{"name": first(one, "displayName", "path")} for one in objects(data.get("attachments"))]
            return {"role": role, "content": data.get("content"), "attachments": files}
        if kind == "hook.start" and data.get("hookType") == "userPromptSubmitted" and not log.has_prompts:
            return {"role": "user", "content": dig(data, "input", "prompt")}
        if kind == "assistant.message":
            said = {"content": data.get("content"), "reasoning": data.get("reasoningText")}
            return {"role": "assistant", **said, "tool_calls": objects(data.get("toolRequests"))}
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


class CursorReader(SessionReader[Log]):
    """A line holds a role and a message, and no results. Cursor names the file after its session."""

    name = "cursor"
    bookkeeping = ("turn_ended",)

    def recognises(self, fields: Fields) -> bool:
        return fields.keys() == {"role", "message"} and bool(as_list(dig(fields, "message", "content")))

    def take(self, record: JsonRecord) -> bool:
        if not {"role", "message"} <= record.fields.keys():
            return False
        path = PurePath(record.origin.file)
        log = self.log_for(Log(record.origin, path.stem if "agent-transcripts" in path.parts else None))
        log.entries[object()] = with_text_calls(record.decode([record.fields]))
        return True


@dataclass
class _OpenClawLog(Log):
    parents: dict[str | None, str | None] = field(default_factory=dict)

    def messages(self) -> Iterable[Message]:
        """The branch that ends at the last line, unless a link is missing."""
        path = path_to(next(reversed(self.parents), None), self.parents)
        keys = path if path[:1] == list(self.parents)[:1] else self.parents
        return (message for key in keys for message in self.entries.get(key, ()))


class OpenClawReader(SessionReader[_OpenClawLog]):
    """It also reads the Pi agent that OpenClaw is built on. Each line names the line before it."""

    name = "openclaw"
    bookkeeping = ("custom", "label", "session_info", "*_change")
    left_out = ("details",)

    def recognises(self, fields: Fields) -> bool:
        return fields.get("type") == "session" and {"id", "cwd"} <= fields.keys()

    def take(self, record: JsonRecord) -> bool:
        line = record.fields
        header = line if self.recognises(line) else {}
        log = self.log_for(_OpenClawLog(record.origin, as_name(header.get("id")), header.get("cwd")))
        if header:
            return True
        key = as_name(line.get("id")) or f"line {len(log.parents)}"
        log.parents[key] = as_name(line.get("parentId"))
        if line.get("type") not in ("message", *_OPENCLAW_NOTES):
            return False
        said = as_fields(line.get("message"))
        role = _OPENCLAW_ROLES.get(as_word(said.get("role")), "system")
        ran = "command" in said and f"$ {said['command']}\n{said.get('output')}"  # typed after a `!`
        content = ran or first({**line, **said}, "content", "summary") or said.get("errorMessage") or ""
        role = "system" if said.get("errorMessage") and not said.get("content") else role
        result = {name: said.get(name) for name in ("toolCallId", "isError")}
        decoded = record.decode_line({"role": role, "content": content, "id": key, **result})
        log.entries[key] = [part for message in decoded for part in _apart_from_preamble(message)]
        return True


def _apart_from_preamble(message: Message) -> Iterable[Message]:
    if message.role == "user" and (added := _PREAMBLE.match(message.content)):
        yield updated(message, role="system", content=added[0].strip(), id=None)
        message = updated(message, content=message.content[added.end() :])
    yield from separate_typed([message], is_typed=not message.content.startswith(_SCHEDULED))
