"""The hook events of three coding agents, in one shape. Most need no memory, so this imports none of it."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from extractor.errors import InputError

Kind = Literal["prompt", "failure", "stop", "end"]

_KINDS: dict[str, Kind] = {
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


@dataclass(frozen=True)
class Event:
    """A hook event that memory answers or learns from."""

    name: str
    kind: Kind
    session: str
    folder: Path
    log: str | None
    text: str
    """The prompt, the error, or the agent's last reply."""
    tool: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    subagent: str = ""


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
    if kind == "prompt":
        text = _text(fields, "prompt")
    elif kind == "failure":
        text = _error(fields)
    else:
        text = _text(fields, "last_assistant_message") or _text(fields, "prompt_response")
    if kind in ("prompt", "failure") and not text.strip():
        return None
    arguments = fields.get("tool_input")
    return Event(
        name=name,
        kind=kind,
        session=session,
        folder=Path(_text(fields, "cwd")).absolute(),
        log=_text(fields, "transcript_path") or None,
        text=text,
        tool=_text(fields, "tool_name"),
        arguments=arguments if isinstance(arguments, dict) else {},
        subagent=_text(fields, "agent_id"),
    )


def answer(event: Event, context: str) -> str:
    return json.dumps({"hookSpecificOutput": {"hookEventName": event.name, "additionalContext": context}})


def repository_of(folder: Path) -> Path:
    """The top of its Git checkout, or of the main checkout for a worktree. Outside Git, the folder itself."""
    folder = folder.resolve()
    for top in (folder, *folder.parents):
        marker = top / ".git"
        if marker.is_dir():
            return top
        if marker.is_file():
            pointer = marker.read_text(encoding="utf-8").removeprefix("gitdir:").strip()
            git_folder = (top / pointer).resolve()
            if git_folder.parent.name != "worktrees":
                return top  # A submodule is a repository of its own.
            shared = git_folder.parent.parent
            return shared.parent if shared.name == ".git" else shared
    return folder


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
