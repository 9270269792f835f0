"""Gemini CLI's session logs."""

from extractor.readers.content import decode_result
from extractor.readers.formats import JsonRecord
from extractor.readers.formats.sessions import Log, SessionReader, separate_typed
from extractor.readers.messages import stated_role, updated
from extractor.readers.values import Fields, as_name, as_text, objects, pick
from extractor.records import Message


class GeminiCliReader(SessionReader[Log]):
    """Older versions write one JSON object; newer ones write a header, then a line for each change."""

    name = "gemini-cli"
    takes_messages = True
    bookkeeping = "$patch"
    left_out = ("content", "result_display", "description", "subject", "summary")

    def recognises(self, fields: Fields) -> bool:
        return {"sessionId", "projectHash"} <= fields.keys()

    def kind_of(self, line: Fields) -> str:
        return as_text(line.get("type") or next(iter(line), None))

    def take(self, record: JsonRecord) -> bool:
        line = record.fields
        is_header = self.recognises(line)
        session = as_name(line["sessionId"]) if is_header else None
        log = self.log_for(Log(record.origin, session, is_subagent=line.get("kind") == "subagent"))
        if is_header or "$set" in line:
            # Once the agent has spoken, a snapshot is only the model's shortened history.
            if not any(message.role == "assistant" for message in log.messages()):
                for item in objects(pick(line, "messages", "$set.messages")):
                    if not self._take_message(item, log, record):
                        record.doubts.extend(self.report_unread(item, record.origin))
        elif (rewound := as_name(line.get("$rewindTo"))) in log.entries:
            log.rewind(rewound)
        else:
            return self._take_message(line, log, record)
        return True

    def _take_message(self, line: Fields, log: Log, record: JsonRecord) -> bool:
        if (role := stated_role(line)) is None:
            return False
        # What is displayed of a prompt lacks the text of the files named with @.
        content = (role == "user" and line.get("displayContent")) or line.get("content")
        calls = objects(line.get("toolCalls"))
        thoughts = (as_text(pick(one, "description", "subject")) for one in objects(line.get("thoughts")))
        asked = [{key: call.get(key) for key in ("id", "name", "args")} for call in calls]
        said = {"role": role, "content": content, "reasoning": "\n".join(thoughts), "tool_calls": asked}
        decoded = record.decode([{**said, "id": line.get("id"), "at": line.get("timestamp")}])
        # Newer versions log each result again, in a user turn.
        messages = [m for m in decoded if m.role != "tool" or m.tool_call_id not in log.call_ids]
        results = [self._result(call, record) for call in calls if pick(call, "result", "resultDisplay")]
        log.call_ids.update(result.tool_call_id for result in results)
        key = as_name(line.get("id")) or object()
        log.entries[key] = separate_typed([*messages, *results], is_typed=not log.is_subagent)
        return True

    def _result(self, call: Fields, record: JsonRecord) -> Message:
        pieces = record.decode([{"role": "tool", "content": pick(call, "result", "resultDisplay")}])
        failed = call.get("status") == "cancelled" or any(piece.is_error for piece in pieces)
        result = decode_result({**call, "result": "\n".join(m.content for m in pieces), "is_error": failed})
        return updated(result, at=record.dates.parse(call.get("timestamp")))
