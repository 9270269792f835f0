"""Codex's rollout logs, old and new, and the output of `codex exec --json`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from extractor.readers.content import placeholder, split_content
from extractor.readers.conversation import assemble
from extractor.readers.envelopes import is_message
from extractor.readers.formats.base import JsonRecord
from extractor.readers.formats.forks import Session
from extractor.readers.formats.sessions import SessionReader
from extractor.readers.options import ReadOptions
from extractor.readers.problems import Origin
from extractor.readers.repeats import join_steps
from extractor.readers.times import Dates
from extractor.readers.values import (
    Fields,
    as_fields,
    as_list,
    as_name,
    as_text,
    as_word,
    dig,
    first,
    unwrap_json,
)
from extractor.records import Message

_LINE_TYPES = frozenset({"session_meta", "response_item", "event_msg", "turn_context", "compacted"})
_EVENT_ROLES = {"user_message": "user", "agent_message": "assistant"}
_ADDED_CONTEXT = re.compile(
    r"<([a-z]+(?:[_ ][a-z]+){1,4}|skill|INSTRUCTIONS)\b[^<>]*>.*</\1>\Z|# AGENTS\.md instructions"
    r"|Another language model started to solve this problem|Warning: apply_patch was requested",
    re.DOTALL,
)
_IMAGE_LABEL = re.compile(r"</?image\b[^<>]*>")
_AFTER_EDITOR_CONTEXT = "## My request for Codex:"
_EXIT_CODE = re.compile(r"^(?:Process exited with code|Exit code:) (-?\d{1,9})$", re.MULTILINE)


@dataclass
class _Rollout:
    """One session's log, which Codex calls a rollout."""

    origin: Origin
    meta: Fields
    messages: list[Message] = field(default_factory=list)
    unpaired: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """The turns that only one channel has logged so far, by channel, role and words."""

    def is_repeat(self, channel: str, role: str, text: str) -> bool:
        """Most turns are logged twice, as an event and as a response item; either may be missing."""
        words = "".join(text.replace(placeholder("image"), "").split())
        twin = ("item" if channel == "event" else "event", role, words)
        if self.unpaired[twin]:
            self.unpaired[twin] -= 1
            return True
        self.unpaired[channel, role, words] += 1
        return False


class CodexReader(SessionReader):
    """A header starts each session. Most of its turns are logged both as an event and as a response item."""

    name = "codex"
    bookkeeping = (
        *("turn_context", "turn.*", "item.started", "item.updated", "error", "world_state"),
        *("*_begin", "*_end", "*_delta", "*_request", "*/task_*", "*/turn_*", "*/item_*", "*/thread_*"),
        *("*/agent_reasoning_*", "*_review_mode", "*/plan_update"),
        *("*error", "*/warning", "*/background_event"),
        *("*/token_count", "*/ghost_snapshot", "*/context_compacted", "*/raw_response_item", "*/todo_list"),
    )

    def __init__(self, options: ReadOptions) -> None:
        super().__init__(options)
        self._rollouts: list[_Rollout] = []

    def recognises(self, fields: Fields) -> bool:
        return (as_word(fields.get("type")) in _LINE_TYPES and "payload" in fields) or _is_bare_header(fields)

    def kind_of(self, line: Fields) -> str:
        inner = dig(line, "payload", "type") or (
            line.get("type") == "item.completed" and dig(line, "item", "type")
        )
        return "/".join(as_text(kind) for kind in (line.get("type"), inner) if kind)

    def take(self, record: JsonRecord) -> bool:
        line = record.fields
        header = _header_in(line)
        rollout = self._rollout_for(record, header)
        if header:
            return True
        if self.kind_of(line) == "event_msg/thread_rolled_back":
            _roll_back(rollout.messages, dig(line, "payload", "num_turns"))
            return True
        if (items := _items(line, rollout)) is None:
            return False
        rollout.messages += record.decode([{**item, "at": line.get("timestamp")} for item in items])
        return True

    def end_sessions(self) -> Iterator[Session]:
        rollouts = self._rollouts
        self._rollouts = []
        for rollout in rollouts:
            transcript = assemble(
                join_steps(rollout.messages),
                id=_id(rollout.meta),
                fallback_time=Dates().parse(rollout.meta.get("timestamp")),
                folder=rollout.meta.get("cwd"),
                branch=dig(rollout.meta, "git", "branch"),
            )
            yield Session(rollout.origin, transcript, as_name(rollout.meta.get("forked_from_id")))

    def _rollout_for(self, record: JsonRecord, header: Fields) -> _Rollout:
        current = self._rollouts[-1] if self._rollouts else None
        # A fork repeats its parent's header at once; a header after messages starts another log.
        if current is None or (header and current.messages and _id(header) != _id(current.meta)):
            self._rollouts.append(_Rollout(record.origin, header))
        return self._rollouts[-1]


def _header_in(line: Fields) -> Fields:
    if as_word(line.get("type")) == "session_meta":
        return as_fields(dig(line, "payload", "meta")) or as_fields(line.get("payload"))
    return line if _is_bare_header(line) else {}


def _is_bare_header(fields: Fields) -> bool:
    if fields.get("type") == "thread.started":
        return True
    keys = fields.keys()
    return {"id", "timestamp"} <= keys <= {"id", "timestamp", "instructions", "git", "cwd"}


def _id(meta: Fields) -> object:
    return first(meta, "id", "thread_id", "session_id")


def _roll_back(messages: list[Message], turns: object) -> None:
    prompts = [index for index, message in enumerate(messages) if message.role == "user"]
    if isinstance(turns, int) and turns > 0 and prompts:
        del messages[prompts[-min(turns, len(prompts))] :]


def _items(line: Fields, rollout: _Rollout) -> Iterable[Fields] | None:
    """One line as items of the Responses API, or None if it is of no kind that is read."""
    kind = as_word(line.get("type"))
    payload = as_fields(line.get("payload"))
    if kind == "compacted":
        return [{"role": "system", "content": as_text(payload.get("message"))}]
    if kind == "event_msg":
        return _event(payload, rollout)
    if kind == "item.completed":
        return list(_exec_item(as_fields(line.get("item")))) or None
    item = payload if kind == "response_item" else line
    return _response_item(item, rollout) if is_message(item) else None


def _event(event: Fields, rollout: _Rollout) -> Iterable[Fields] | None:
    kind = as_word(event.get("type"))
    if role := _EVENT_ROLES.get(kind):
        images = as_list(event.get("images")) + as_list(event.get("local_images"))
        texts = [as_text(event.get("message")), *(placeholder("image") for _ in images)]
        return _turn("event", role, texts, rollout)
    if kind == "agent_reasoning":
        return _thought("event", as_text(event.get("text")), rollout)
    if kind == "turn_aborted":
        return [{"role": "system", "content": "The turn was interrupted."}]
    return None


def _response_item(item: Fields, rollout: _Rollout) -> Iterator[Fields]:
    kind = as_word(item.get("type"))
    role = as_word(item.get("role"))
    if role in ("user", "assistant"):
        texts = [text for piece in split_content(item.get("content")) for text in piece.texts]
        yield from _turn("item", role, texts, rollout)
    elif kind == "reasoning":
        for part in as_list(item.get("summary")) or as_list(item.get("content")):
            yield from _thought("item", as_text(dig(part, "text") or part), rollout)
    elif kind.endswith("_call_output"):
        yield _with_exit_code(item)
    else:
        yield item


def _turn(channel: str, role: str, texts: list[str], rollout: _Rollout) -> Iterator[Fields]:
    if role == "user":
        texts = [text.strip() for text in texts if not _IMAGE_LABEL.fullmatch(text.strip())]
        is_subagent = dig(rollout.meta, "source", "subagent") is not None
        added = [text for text in texts if is_subagent or _ADDED_CONTEXT.match(text)]
        texts = [text.rpartition(_AFTER_EDITOR_CONTEXT)[2].strip() for text in texts if text not in added]
        if added and not rollout.is_repeat(channel, "system", "\n".join(added)):
            yield {"role": "system", "content": "\n".join(added)}
    text = "\n".join(filter(None, texts))
    if text and not rollout.is_repeat(channel, role, text):
        yield {"role": role, "content": text}


def _thought(channel: str, text: str, rollout: _Rollout) -> Iterator[Fields]:
    if not rollout.is_repeat(channel, "reasoning", text):
        yield {"role": "assistant", "reasoning": text}


def _with_exit_code(result: Fields) -> Fields:
    output = result.get("output")
    wrapped = as_fields(unwrap_json(output))
    if (code := dig(wrapped, "metadata", "exit_code")) is not None:
        return {**result, "output": wrapped.get("output"), "is_error": code != 0}
    if wrapped.keys() == {"content", "success"}:
        return {**result, "output": wrapped["content"], "is_error": wrapped["success"] is False}
    stated = _EXIT_CODE.search(output[:400]) if isinstance(output, str) else None
    return {**result, "is_error": int(stated[1]) != 0} if stated else result


def _exec_item(item: Fields) -> Iterator[Fields]:
    kind = as_word(first(item, "type", "item_type"))
    if kind in ("agent_message", "assistant_message", "reasoning"):
        yield {"role": "assistant", "reasoning" if kind == "reasoning" else "content": item.get("text")}
    elif kind in ("command_execution", "file_change", "mcp_tool_call", "web_search"):
        arguments = item.get("arguments") or {
            key: item[key] for key in ("command", "changes", "query") if key in item
        }
        yield {
            "type": "function_call",
            "call_id": item.get("id"),
            "name": item.get("tool") or kind,
            "arguments": arguments,
        }
        yield {
            "type": "function_call_output",
            "call_id": item.get("id"),
            "output": first(item, "aggregated_output", "result", "error"),
            "is_error": bool(item.get("exit_code")) or item.get("status") == "failed",
        }
