"""Copilot CLI's session logs."""

from dataclasses import dataclass, field

from extractor.readers.formats import JsonRecord
from extractor.readers.formats.sessions import Log, SessionReader
from extractor.readers.values import Fields, as_fields, as_name, objects, pick

# The events that become system messages, each with the field that holds its text.
_NOTICES = {
    "system.message": "content",
    "system.notification": "content",
    "session.error": "message",
    "session.compaction_complete": "summaryContent",
    "abort": "reason",
}


@dataclass
class _Log(Log):
    hook_entries: list[object] = field(default_factory=list)
    """The prompts that a hook saw. They stand in until the log proves to have prompts of its own."""
    has_prompts: bool = False


class CopilotCliReader(SessionReader[_Log]):
    """Each line is an event, with its details under `data`."""

    name = "copilot-cli"
    bookkeeping = """session.* hook.* subagent.* skill.* permission.* command.* model.* result *_delta
        *.requested *.completed assistant.turn_* assistant.intent assistant.reasoning
        tool.execution_partial_result tool.execution_progress tool.user_requested"""
    left_out = ("transformed_content", "detailed_content", "intention_summary", "tool_telemetry", "arguments")

    def recognises(self, fields: Fields) -> bool:
        kinds = ("session.start", "user.message", "assistant.message", "assistant.turn_start")
        return fields.get("type") in kinds and isinstance(fields.get("data"), dict)

    def take(self, record: JsonRecord) -> bool:
        line = record.fields
        kind = self.kind_of(line)
        data = as_fields(line.get("data"))
        header = data if kind == "session.start" else {}
        folder, branch = pick(header, "context.cwd"), pick(header, "context.branch")
        log = self.log_for(_Log(record.origin, as_name(header.get("sessionId")), folder, branch))
        if data.get("parentToolCallId") or line.get("agentId"):
            return True  # A subagent's work comes back as a tool's result.
        if (item := self._item(kind, data, log)) is None:
            return False
        messages = record.decode_line({**item, "id": line.get("id")})
        log.call_ids.update(call.id for message in messages for call in message.tool_calls)
        if kind == "user.message" and item["role"] == "user" and not log.has_prompts:
            log.has_prompts = True
            log.entries |= {key: [] for key in log.hook_entries}
        log.entries[key := object()] = messages
        if kind == "hook.start":
            log.hook_entries.append(key)
        return True

    def _item(self, kind: str, data: Fields, log: _Log) -> Fields | None:
        if kind == "user.message":
            role = "user" if data.get("source") in (None, "user") else "system"
            files = [{"name": pick(one, "displayName", "path")} for one in objects(data.get("attachments"))]
            return {"role": role, "content": data.get("content"), "attachments": files}
        if kind == "hook.start" and data.get("hookType") == "userPromptSubmitted" and not log.has_prompts:
            return {"role": "user", "content": pick(data, "input.prompt")}
        if kind == "assistant.message":
            said = {"content": data.get("content"), "reasoning": data.get("reasoningText")}
            return {"role": "assistant", **said, "tool_calls": objects(data.get("toolRequests"))}
        if kind == "tool.execution_start":
            is_requested = as_name(data.get("toolCallId")) in log.call_ids
            return {"role": "assistant", "tool_calls": [] if is_requested else [data]}
        if kind == "tool.execution_complete":
            text = pick(data, "error.message", "result.content", "result.detailedContent", "error", "output")
            marks = {"tool_call_id": data.get("toolCallId"), "is_error": data.get("success") is False}
            return {"role": "system" if data.get("isUserRequested") else "tool", "content": text, **marks}
        if kind in _NOTICES:
            return {"role": "system", "content": data.get(_NOTICES[kind])}
        return None
