"""OpenClaw's session logs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from extractor.readers.conversation import path_to
from extractor.readers.formats import JsonRecord
from extractor.readers.formats.sessions import Log, SessionReader, separate_typed
from extractor.readers.messages import updated
from extractor.readers.values import Fields, as_fields, as_name, as_word, pick
from extractor.records import Message

# The gateway puts events, the sender's details and the time in front of what was typed.
_PREAMBLE = re.compile(
    r"(?:System[^:\n]{0,20}: \[.*\n+|.* \(untrusted[^)\n]*\):\n```json\n(?s:.*?)\n```\s*"
    r"|\[[^\]\n]{0,120}\d{4}-\d\d-\d\d \d\d:\d\d[^\]\n]*\] )+"
)
_SCHEDULED = ("Read HEARTBEAT.md", "[cron:", "A new session was started via", "Pre-compaction memory flush")
_ROLES = {"user": "user", "assistant": "assistant", "toolresult": "tool"}
_NOTES = ("compaction", "branch_summary", "custom_message")


@dataclass
class _Log(Log):
    parents: dict[str | None, str | None] = field(default_factory=dict)

    def messages(self) -> Iterable[Message]:
        """The branch that ends at the last line, unless a link is missing."""
        path = path_to(next(reversed(self.parents), None), self.parents)
        keys = path if path[:1] == list(self.parents)[:1] else self.parents
        return (message for key in keys for message in self.entries.get(key, ()))


class OpenClawReader(SessionReader[_Log]):
    """It also reads the Pi agent that OpenClaw is built on. Each line names the line before it."""

    name = "openclaw"
    bookkeeping = "custom label session_info *_change"
    left_out = ("details",)

    def recognises(self, fields: Fields) -> bool:
        return fields.get("type") == "session" and {"id", "cwd"} <= fields.keys()

    def take(self, record: JsonRecord) -> bool:
        line = record.fields
        header = line if self.recognises(line) else {}
        log = self.log_for(_Log(record.origin, as_name(header.get("id")), header.get("cwd")))
        if header:
            return True
        key = as_name(line.get("id")) or f"line {len(log.parents)}"
        log.parents[key] = as_name(line.get("parentId"))
        if line.get("type") not in ("message", *_NOTES):
            return False
        said = as_fields(line.get("message"))
        role = _ROLES.get(as_word(said.get("role")), "system")
        ran = "command" in said and f"$ {said['command']}\n{said.get('output')}"  # typed after a `!`
        content = ran or pick({**line, **said}, "content", "summary") or said.get("errorMessage") or ""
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
