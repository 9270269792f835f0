"""The logs of Claude Code and Qwen Code, and the output of `claude -p --output-format stream-json`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from extractor.readers.formats import JsonRecord
from extractor.readers.formats.sessions import Log, SessionReader, separate_typed
from extractor.readers.messages import updated
from extractor.readers.speakers import role_named
from extractor.readers.values import Fields, as_fields, as_list, as_name, as_text, as_word, pick
from extractor.records import Message

# A log may open with one of these kinds of line, each known by a field of its own.
_OPENING_LINES = {"summary": "leafUuid", "file-history-snapshot": "snapshot", "queue-operation": "operation"}
_LOCAL_OUTPUT = ("<local-command-stdout>", "<local-command-stderr>")


@dataclass(eq=False)
class _Line:
    parent: str | None
    messages: list[Message]
    reply: str | None = None
    """The id of the model's reply, which may be logged over several lines."""
    is_queued: bool = False

    @property
    def is_prompt(self) -> bool:
        roles = {message.role for message in self.messages}
        return "user" in roles and "tool" not in roles and not self.is_queued


@dataclass
class _Log(Log):
    session: str | None = None
    agent: str | None = None
    lines: dict[str, _Line] = field(default_factory=dict)
    queue: list[_Line] = field(default_factory=list)
    """The prompts that were typed while the agent was working, and still wait."""
    absorbed: list[_Line] = field(default_factory=list)
    """Those that have left the queue for the running turn since the agent last spoke."""

    def messages(self) -> Iterable[Message]:
        return _said_once(_without_rewound(self.lines))


class ClaudeCodeReader(SessionReader[_Log]):
    """Each line names the line before it, so the log is a tree in which a rewind starts a new branch."""

    name = "claude-code"
    bookkeeping = """summary file-history-snapshot system progress attachment result stream_event last-prompt
        *-title *_summary"""
    left_out = ("tool_use_result", "tool_call_result", "rendered", "error", "origin")

    def recognises(self, fields: Fields) -> bool:
        kind = as_word(fields.get("type"))
        if kind in ("user", "assistant"):
            message = as_fields(fields.get("message"))
            return "content" in message or "parts" in message or {"uuid", "sessionId"} <= fields.keys()
        is_start = kind == "system" and fields.get("subtype") == "init"
        return is_start or _OPENING_LINES.get(kind) in fields or {"parentUuid", "sessionId"} <= fields.keys()

    def take(self, record: JsonRecord) -> bool:
        fields = record.fields
        uuid = as_name(fields.get("uuid"))
        if fields.get("type") == "queue-operation":
            if main := next((log for log in reversed(self.logs) if not log.is_subagent), None):
                _take_queued(record, main)
            return True
        if not uuid and "message" not in fields:
            return False
        parent = as_name(pick(fields, "parentUuid", "logicalParentUuid"))
        line = _Line(parent, [], reply=as_name(pick(fields, "message.id")))
        log = self._log_of(record, parent)
        log.folder = fields.get("cwd", log.folder)
        log.branch = fields.get("gitBranch", log.branch)
        log.forked_from = as_name(pick(fields, "forkedFrom.sessionId")) or log.forked_from
        key = uuid or f"line {len(log.lines)}"
        earlier = log.lines.setdefault(key, line)  # Even a broken line links its neighbours.
        if (messages := _messages(record, is_typed=not log.is_subagent)) is None:
            return False
        # Qwen Code writes the parts of one message on several lines with the same id.
        goes_on = "parts" in as_fields(fields.get("message")) and messages != earlier.messages
        line.messages = [*earlier.messages, *messages] if goes_on else messages
        log.lines[key] = line
        if line.parent in log.lines and any(m.content.startswith(_LOCAL_OUTPUT) for m in messages):
            command = log.lines[line.parent]  # It was for the program, and not for the model.
            command.messages = [
                updated(m, role="system") if m.role == "user" and m.content.startswith("/") else m
                for m in command.messages
            ]
        _drop_queued_copy(messages, log)
        return True

    def _log_of(self, record: JsonRecord, parent: str | None) -> _Log:
        fields = record.fields
        session = as_name(pick(fields, "sessionId", "session_id"))
        is_subagent = bool(fields.get("isSidechain") or fields.get("parent_tool_use_id"))
        agent = (as_name(fields.get("agentId")) or "subagent") if is_subagent else None
        for log in reversed(self.logs):
            # A resumed session goes on from the old one's lines under a new id.
            if log.agent == agent and (session in (None, log.session) or parent in log.lines):
                break
        else:
            log = _Log(record.origin, is_subagent=is_subagent, agent=agent)
            self.logs.append(log)
        if session and session != log.session:
            log.forked_from = log.session
            log.session = session
            log.id = f"{session}:{agent}" if agent else session
        return log


def _take_queued(record: JsonRecord, log: _Log) -> None:
    """`dequeue` starts a turn, which gets a line. After `remove`, the running turn may log none."""
    fields = record.fields
    operation = fields.get("operation")
    messages = separate_typed(record.decode_line({"role": "user", "content": fields.get("content") or ""}))
    if operation == "enqueue":
        log.queue.append(_Line(None, messages, is_queued=True))
    elif operation == "popAll":  # back into the input box
        log.queue.clear()
    elif log.queue:
        log.queue.remove(line := _with_words_of(messages, log.queue) or log.queue[0])
        if operation == "remove" and "absorbed" in as_text(fields.get("reason") or "absorbed"):
            line.parent = next(reversed(log.lines), None)
            log.lines[f"line {len(log.lines)}"] = line
            log.absorbed.append(line)


def _drop_queued_copy(messages: list[Message], log: _Log) -> None:
    """A queued prompt that also has a line of its own is read from that line."""
    if any(message.role == "assistant" for message in messages):
        log.absorbed.clear()
    if copy := _with_words_of(messages, [*log.absorbed, *log.queue]):
        copy.messages = []


def _with_words_of(messages: list[Message], lines: list[_Line]) -> _Line | None:
    words = [message.content for message in messages if message.role in ("user", "system")]
    return next((line for line in lines if words and [m.content for m in line.messages] == words), None)


def _said_once(lines: Iterable[_Line]) -> Iterator[Message]:
    """Some versions log a reply again, from its start, each time that it grows by a block."""
    seen: set[tuple[str, object]] = set()
    for line in lines:
        for message in line.messages:
            if line.reply and message.role == "assistant":
                content = "" if (line.reply, message.content) in seen else message.content
                reasoning = None if (line.reply, message.reasoning) in seen else message.reasoning
                seen |= {(line.reply, message.content), (line.reply, message.reasoning)}
                message = updated(message, content=content, reasoning=reasoning)
            yield message
        if any(message.role != "assistant" for message in line.messages):
            seen.clear()


def _without_rewound(lines: dict[str, _Line]) -> Iterator[_Line]:
    """Drop a prompt that a later one replaced, and all that followed from it.

    Walking up from the last line would also lose parallel tool results, which are logged as siblings.
    """
    final_prompts = {line.parent: key for key, line in lines.items() if line.is_prompt}
    dropped: set[str] = set()
    for key, line in lines.items():
        if line.parent in dropped or (line.parent and line.is_prompt and final_prompts[line.parent] != key):
            dropped.add(key)
        else:
            yield line


def _messages(record: JsonRecord, *, is_typed: bool) -> list[Message] | None:
    """The line's messages, or None if it holds none of a known role.

    `is_typed` is false where no person can have typed the line, as in a subagent's log.
    """
    fields = record.fields
    role = as_word(fields.get("type"))
    body = fields.get("message")
    message = {"content": body} if isinstance(body, str) else as_fields(body)
    if pick(fields, "attachment.type") == "queued_command":  # typed while the agent was working
        role, message = "user", {"content": pick(fields, "attachment.prompt")}
        is_typed &= pick(fields, "attachment.commandMode") in (None, "prompt")
    elif role == "system" and "<local-command-" in as_text(fields.get("content")):
        role, message = "user", fields
    elif not message or role == "system" or not role_named(role or as_text(message.get("role"))):
        return None
    if fields.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
        role = "system"
    content = message.get("content") or as_list(message.get("parts")) or ""
    item = {"role": role or message.get("role"), "content": content, "id": fields.get("uuid")}
    return separate_typed(record.decode_line(item), is_typed=is_typed and not _is_added(fields))


def _is_added(line: Fields) -> bool:
    """Whether the program wrote this user line."""
    if pick(line, "attachment.origin.kind", "origin.kind") not in (None, "human"):
        return True
    if "parts" in as_fields(line.get("message")):  # Qwen Code
        is_typed_kind = line.get("subtype") in (None, "mid_turn_user_message")
        return not is_typed_kind or line.get("provenance") not in (None, "real_user")
    flags = ("isMeta", "isCompactSummary", "isSynthetic", "sourceToolUseID")
    return any(map(line.get, flags)) or line.get("promptSource") == "system"
