"""The hook events of three coding agents, in one shape."""

import json
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from extractor.errors import InputError

RECALL_SECONDS = 15.0

Kind = Literal["start", "compaction", "prompt", "failure", "stop", "end"]

_KINDS: dict[str, Kind] = {
    "SessionStart": "start",
    "UserPromptSubmit": "prompt",
    "BeforeAgent": "prompt",
    "PostToolUseFailure": "failure",
    "PostToolUse": "failure",
    "AfterTool": "failure",
    "Stop": "stop",
    "AfterAgent": "stop",
    "SessionEnd": "end",
}
_NONZERO_EXIT = re.compile(r"^(?:process exited with code|exit code:?) -?[1-9]", re.I | re.M)
# Codex reports a command's output but not its exit status. A false alarm only costs a look-up.
_SOUNDS_FAILED = re.compile(
    r"error\b|exception\b|\berr!|\b(?:fatal|failed|denied|refused|cannot|unable to|not found|panicked)\b"
    r"|\bno (?:such|module|rule)\b",
    re.I,
)
_END_OF_OUTPUT = 1500
_ESCAPED = "In these records, &lt; and &gt; stand for the less-than and greater-than signs. Type the signs."


class Event(NamedTuple):
    """A hook event that memory answers or learns from."""

    name: str
    kind: Kind
    session: str
    folder: str
    """Where the session began."""
    log: str
    """The path of the session's log, or nothing if it has none yet."""
    log_bytes: int
    text: str
    """The prompt, the error, or the agent's last reply."""
    tool: str
    arguments: dict[str, Any]
    subagent: str
    scope: str = ""

    @property
    def ends_turn(self) -> bool:
        return self.kind in ("stop", "end")

    @property
    def is_from_gemini(self) -> bool:
        return self.name in ("BeforeAgent", "AfterTool")


def parse(payload: bytes) -> Event | None:
    """None for an event that does not concern memory, such as a call that went well."""
    try:
        fields = json.loads(payload.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or not (name := _text(fields, "hook_event_name")):
        raise InputError("Standard input is not a hook event: a JSON object with `hook_event_name`.")
    if not (kind := _KINDS.get(name)):
        return None
    if not (session := _text(fields, "session_id")):
        raise InputError(f"The {name} event has no `session_id`.")
    if kind == "start" and _text(fields, "source") in ("compact", "clear"):
        kind = "compaction"
    if kind == "prompt":
        text = _text(fields, "prompt")
    elif kind == "failure":
        text = _error(fields)
    else:
        text = _text(fields, "last_assistant_message") or _text(fields, "prompt_response")
    if kind in ("prompt", "failure") and not text.strip():
        return None
    arguments = fields.get("tool_input")
    log = Path(_text(fields, "transcript_path")).expanduser().absolute()
    return Event(
        name=name,
        kind=kind,
        session=session,
        # Claude Code's `cwd` follows every `cd`, also into another repository.
        folder=str(Path(os.environ.get("CLAUDE_PROJECT_DIR") or _text(fields, "cwd")).absolute()),
        log=str(log) if log.is_file() else "",
        log_bytes=log.stat().st_size if log.is_file() else 0,
        text=text,
        tool=_text(fields, "tool_name"),
        arguments=arguments if isinstance(arguments, dict) else {},
        subagent=_text(fields, "agent_id"),
    )


def answer(event: Event, context: str) -> str:
    """What a hook prints to give the model `context`."""
    if event.is_from_gemini and ("<" in context or ">" in context):
        # Gemini CLI escapes both, and a command that was copied so would not run. The explanation goes
        # before the block's closing line, so that it is taken out of the log with the block.
        block, _, closing = context.rstrip().rpartition("\n")
        context = f"{block}\n{_ESCAPED}\n{closing}"
    return json.dumps({"hookSpecificOutput": {"hookEventName": event.name, "additionalContext": context}})


def _error(fields: dict[str, Any]) -> str:
    """The tool's error, or nothing if the call went well. Only Claude Code has an event for failures."""
    if fields["hook_event_name"] == "PostToolUseFailure":
        return "" if fields.get("is_interrupt") else _text(fields, "error")
    response = fields.get("tool_response")
    if isinstance(response, str):
        end = response[-_END_OF_OUTPUT:]
        return response if _NONZERO_EXIT.search(response[:200]) or _SOUNDS_FAILED.search(end) else ""
    if not isinstance(response, dict):
        return ""
    output = _text(response, "llmContent")
    if error := response.get("error"):
        return _text(error, "message") if isinstance(error, dict) else str(error)
    return output if _NONZERO_EXIT.search(output[-_END_OF_OUTPUT:]) else ""


def _text(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key)
    return value if isinstance(value, str) else ""
