"""Codex's rollout logs, old and new, and the output of `codex exec --json`."""

import json
import re
import shlex
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from extractor.readers.content import RAW_ARGUMENTS, placeholder, shell_output, split_content
from extractor.readers.formats import JsonRecord
from extractor.readers.formats.sessions import Log, SessionReader, split_prompt, unwrapped
from extractor.readers.messages import is_message, updated
from extractor.readers.values import Fields, as_fields, as_list, as_name, as_text, as_word, json_fields, pick
from extractor.records import Message, ToolCall

_LINE_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
_CONTEXT = re.compile(r"\s*<([a-z]+(?:[_ ][a-z]+){1,4}|skill|INSTRUCTIONS)\b[^<>]*>.*</\1>\s*\Z", re.DOTALL)
_IMAGE_LABEL = re.compile(r"</?image\b[^<>]*>")
_SCRIPT_STATUS = re.compile(
    r"Script (?:(?P<failed>failed)|running with cell ID (?P<cell>\S+)|\w+)\n(?:Wall time.*\n)?(?:Output:\n*)?"
)
_SCRIPT_CALL = re.compile(r"\btools\.(\w+)\(\s*(\{)?")
_SCRIPT_ARGUMENT = re.compile(
    r"""\s*["']?(\w+)["']?\s*:\s*(?:(["'`])((?:\\.|(?!\2)[^\\])*+)\2|(\d{1,18}|true|false))\s*(?:,\s*|(?=\}))""",
    re.DOTALL,
)
_NOT_THE_MODELS = ("user_shell", "unified_exec_interaction")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\n": ""}


@dataclass
class _Command:
    """A call of the shell. Its output and its status may come over several later lines."""

    call: Message
    entry: list[Message]
    """Its place in the log, which holds the call and the result so far."""
    output: str = ""
    is_final: bool = False
    """Whether Codex's own record of the run has come, which the model's view of it cannot improve."""

    @property
    def text(self) -> object:
        return self.call.tool_calls[0].arguments.get("cmd")

    def add_output(self, result: Message) -> None:
        if not self.is_final:
            self.output += result.content
            call_id = self.call.tool_calls[0].id
            self.entry[:] = [self.call, updated(result, content=self.output, tool_call_id=call_id, name=None)]


@dataclass
class _Rollout(Log):
    """One session's log, which Codex calls a rollout."""

    unpaired: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """The turns that only one channel has logged so far, by channel, role and words."""
    commands: deque[_Command] = field(default_factory=lambda: deque(maxlen=200))
    awaited: dict[str | None, list[_Command]] = field(default_factory=dict)
    """The commands whose output is to come, by the id of a call, a script's cell or a shell's session."""

    def is_repeat(self, channel: str, role: str, text: str) -> bool:
        """Most turns are logged twice, as an event and as a response item; either may be missing."""
        words = "".join(text.replace(placeholder("image"), "").split())
        twin = ("item" if channel == "event" else "event", role, words)
        if self.unpaired[twin]:
            self.unpaired[twin] -= 1
            return True
        self.unpaired[channel, role, words] += 1
        return False

    def add(self, message: Message) -> None:
        """Scripts and polls are only how Codex reaches the shell, so they give way to their commands."""
        call = message.tool_calls[0] if message.tool_calls else None
        self.call_ids.update(call.id for call in message.tool_calls)
        if call and call.name in ("exec", "exec_command", "write_stdin", "wait") and call.id:
            calls = _calls_in_script(call) if call.name == "exec" else [call]
            own = (updated(message, tool_calls=[one]) for one in calls)
            self.awaited[call.id] = [command for one in own for command in self._commands_of(one)]
        elif message.role == "tool" and (commands := self.awaited.pop(message.tool_call_id, None)):
            self._add_outputs(message, commands)
        else:
            self.entries[object()] = [unwrapped(message)]

    def add_run(self, call: Message, result: Message) -> None:
        """Codex's own record of a command, whether the model called it directly or from a script."""
        run = call.tool_calls[0]
        unsettled = [command for command in reversed(self.commands) if not command.is_final]
        same_id = (command for command in unsettled if command.call.tool_calls[0].id == run.id)
        same_text = (command for command in unsettled if command.text == run.arguments["cmd"])
        command = next(same_id, None) or next(same_text, None)
        if command or run.id not in self.call_ids:
            command = command or self._commands_of(call)[0]
            command.output = ""
            command.add_output(result)
            command.is_final = True

    def _commands_of(self, message: Message) -> list[_Command]:
        """The running commands that a call only waits for, or else a new one."""
        arguments = message.tool_calls[0].arguments
        part = "cell_id" if "cell_id" in arguments else "session_id"
        if not arguments.get("chars") and (running := self.awaited.get(f"{part} {arguments.get(part)}")):
            return running
        self.commands.append(command := _Command(message, [message]))
        self.entries[object()] = command.entry
        return [command]

    def _add_outputs(self, result: Message, commands: list[_Command]) -> None:
        script = _SCRIPT_STATUS.match(result.content)
        text = result.content[script.end() :] if script else result.content
        cell = script and script["cell"]
        # A script usually prints the report of each of its commands as one line of JSON.
        lines = list(filter(None, text.split("\n"))) if script else []
        outputs = [output for line in lines if (output := shell_output(line)).text != line]
        is_paired = len(outputs) == len(commands) or (cell and len(outputs) < len(commands))
        if len(outputs) < len(lines) or not is_paired:
            commands = _as_one(commands)
            whole = outputs[0] if len(outputs) == len(lines) == 1 else shell_output(text)
            outputs = [whole._replace(exit_code=whole.exit_code or any(one.exit_code for one in outputs))]
        for command, output in zip(commands, outputs, strict=False):
            failed = bool(output.exit_code or result.is_error or (script and script["failed"]))
            command.add_output(updated(result, content=output.text, is_error=failed))
            if output.session:
                self.awaited.setdefault(f"session_id {output.session}", [command])
        if cell:
            self.awaited[f"cell_id {cell}"] = commands[len(outputs) :] or commands[-1:]


def _as_one(commands: list[_Command]) -> list[_Command]:
    """Commands whose output cannot be told apart become one of several lines."""
    head, *rest = [command for command in commands if not command.is_final] or commands[:1]
    if rest := [command for command in rest if head.text and command.text and not command.output]:
        text = "\n".join(as_text(command.text) for command in (head, *rest))
        call = updated(head.call.tool_calls[0], arguments={"cmd": text})
        head.call = updated(head.call, tool_calls=[call])
        for command in rest:
            command.entry.clear()
    return [head]


def _calls_in_script(call: ToolCall) -> list[ToolCall]:
    """The shell calls of a script that spells them all out. Any other script stays one call."""
    script = as_text(call.arguments.get(RAW_ARGUMENTS))
    calls: list[ToolCall] = []
    position = 0
    while found := _SCRIPT_CALL.search(script, position):
        arguments: dict[str, object] = {}
        position = found.end()
        while (part := _SCRIPT_ARGUMENT.match(script, position)) and not (part[2] == "`" and "${" in part[3]):
            arguments[part[1]] = json.loads(part[4]) if part[4] else _unescaped(part[3])
            position = part.end()
        is_spelt_out = found[2] and script.startswith("}", position)
        if found[1] not in ("exec_command", "write_stdin") or not is_spelt_out:
            return [call]
        own_id = f"{call.id}.{len(calls)}" if calls else call.id
        calls.append(ToolCall(name=found[1], arguments=arguments, id=own_id))
    return calls or [call]


def _unescaped(literal: str) -> str:
    def plain(found: re.Match[str]) -> str:
        return chr(int(found[1], 16)) if found[1] else _ESCAPES.get(found[2], found[2])

    return re.sub(r"\\(?:u([0-9a-fA-F]{4})|(.))", plain, literal, flags=re.DOTALL)


class CodexReader(SessionReader[_Rollout]):
    """A header starts each session. Most of its turns are logged both as an event and as a response item."""

    name = "codex"
    bookkeeping = """turn_context turn.* item.started item.updated world_state *_begin *_end *_delta *_request
        */task_* */turn_* */item_* */thread_* */agent_reasoning_* *_review_mode */plan_update *error */warning
        */background_event */token_count */ghost_snapshot */context_compacted */raw_response_item
        */todo_list"""
    # What a message's own text becomes, or loses as a repeat, is settled by `_turn`.
    left_out = "content message summary replacement_history command parsed_cmd formatted_output".split()

    def recognises(self, fields: Fields) -> bool:
        return bool(_header_in(fields)) or (fields.get("type") in _LINE_TYPES and "payload" in fields)

    def kind_of(self, line: Fields) -> str:
        item = line.get("item") if line.get("type") == "item.completed" else None
        inner = pick(line, "payload.type") or pick(item, "type")
        return "/".join(as_text(kind) for kind in (line.get("type"), inner) if kind)

    def take(self, record: JsonRecord) -> bool:
        line = record.fields
        header = _header_in(line)
        # A fork repeats its parent's header at once; a header after messages starts another log.
        if not self.logs or (header and self.logs[-1].entries):
            session = as_name(pick(header, "id", "thread_id", "session_id"))
            named = _Rollout(record.origin, session, header.get("cwd"), pick(header, "git.branch"))
            named.started, named.forked_from = header.get("timestamp"), as_name(header.get("forked_from_id"))
            named.is_subagent = pick(header, "source.subagent") is not None
            self.log_for(named)
        rollout = self.logs[-1]
        kind = self.kind_of(line)
        run = as_fields(pick(line, "payload.item")) if kind == "event_msg/item_completed" else {}
        if kind == "event_msg/thread_rolled_back":
            prompts = [key for key, entry in rollout.entries.items() if entry and entry[0].role == "user"]
            if isinstance(turns := pick(line, "payload.num_turns"), int) and turns > 0 and prompts:
                rollout.rewind(prompts[-turns:][0])
        elif run.get("type") == "CommandExecution" and run.get("source") not in _NOT_THE_MODELS:
            rollout.add_run(*record.decode_line(_step(run, "exec_command", {"cmd": _command_of(run)})))
        elif not header:
            if (items := _items(kind, line, rollout)) is None:
                return False
            for message in record.decode_line(*items):
                rollout.add(message)
        return True


def _header_in(line: Fields) -> Fields:
    if as_word(line.get("type")) == "session_meta":
        return as_fields(pick(line, "payload.meta", "payload"))
    is_old_header = {"id", "timestamp"} <= line.keys() <= {"id", "timestamp", "instructions", "git", "cwd"}
    return line if is_old_header or line.get("type") == "thread.started" else {}


def _items(kind: str, line: Fields, rollout: _Rollout) -> Iterable[Fields] | None:
    """One line as items of the Responses API, or None if it is of no kind that is read."""
    payload = as_fields(line.get("payload"))
    text = as_text(pick(payload, "message", "text"))
    if kind in ("event_msg/user_message", "event_msg/agent_message"):
        images = as_list(payload.get("images")) + as_list(payload.get("local_images"))
        role = "user" if "user" in kind else "assistant"
        return _turn("event", role, [text, *(placeholder("image") for _ in images)], rollout)
    if kind == "event_msg/agent_reasoning":
        return _thoughts("event", [text], rollout)
    if kind in ("compacted", "event_msg/turn_aborted"):
        return [{"role": "system", "content": text if kind == "compacted" else "The turn was interrupted."}]
    if kind.startswith("item.completed"):
        return _exec_item(as_fields(line.get("item")))
    item = payload if kind.startswith("response_item") else line
    return _response_item(item, rollout) if is_message(item) else None


def _response_item(item: Fields, rollout: _Rollout) -> Iterable[Fields]:
    if (role := as_word(item.get("role"))) in ("user", "assistant"):
        texts = [text for piece in split_content(item.get("content")) for text in piece.texts]
        return _turn("item", role, texts, rollout)
    if item.get("type") == "reasoning":
        parts = as_list(item.get("summary")) or as_list(item.get("content"))
        return _thoughts("item", [as_text(pick(part, "text") or part) for part in parts], rollout)
    if (wrapped := json_fields(item.get("output"))).keys() == {"content", "success"}:
        return [{**item, "output": wrapped["content"], "is_error": wrapped["success"] is False}]
    return [item]


def _turn(channel: str, role: str, texts: list[str], rollout: _Rollout) -> Iterator[Fields]:
    if role == "user":
        texts = [text for text in texts if not _IMAGE_LABEL.fullmatch(text.strip())]
        is_typed = not rollout.is_subagent
        parts = [split_prompt(text, is_typed=is_typed and not _CONTEXT.match(text)) for text in texts]
        texts = [typed for typed, _ in parts]
        added = "\n".join(added for _, added in parts if added)
        if added and not rollout.is_repeat(channel, "system", added):
            yield {"role": "system", "content": added}
    text = "\n".join(filter(None, texts))
    if text and not rollout.is_repeat(channel, role, text):
        yield {"role": role, "content": text}


def _thoughts(channel: str, texts: list[str], rollout: _Rollout) -> Iterator[Fields]:
    new = (text for text in texts if not rollout.is_repeat(channel, "reasoning", text))
    return ({"role": "assistant", "reasoning": text} for text in new)


def _exec_item(item: Fields) -> list[Fields] | None:
    kind = as_word(pick(item, "type", "item_type"))
    if kind in ("agent_message", "assistant_message", "reasoning"):
        return [{"role": "assistant", "reasoning" if kind == "reasoning" else "content": item.get("text")}]
    if kind in ("command_execution", "file_change", "mcp_tool_call", "web_search"):
        own = {key: item[key] for key in ("command", "changes", "query") if key in item}
        return [_step(item, item.get("tool") or kind, item.get("arguments") or own)]
    return None


def _command_of(run: Fields) -> str:
    """A command that has run, as the model would have written it. The log has the shell's own arguments."""
    words = [as_text(word) for word in as_list(run.get("command")) or [run.get("command")]]
    is_for_shell = len(words) == 1 or words[-2].lower() in ("-c", "-lc", "-command", "/c")
    return words[-1] if is_for_shell else shlex.join(words)


def _step(item: Fields, tool: object, arguments: object) -> Fields:
    """A call with its result inside it."""
    printed = as_text(item.get("stdout")) + as_text(item.get("stderr"))
    output = item.get("aggregated_output") or printed or pick(item, "result", "error") or ""
    failed = bool(item.get("exit_code")) or item.get("status") in ("failed", "declined")
    call = {"id": item.get("id"), "name": tool, "args": arguments, "output": output, "is_error": failed}
    return {"role": "assistant", "tool_calls": [call]}
