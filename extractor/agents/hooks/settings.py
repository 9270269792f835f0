"""Put the hooks into a coding agent's settings, and take them out again."""

import json
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from extractor.agents.hooks.workspace import checkout_of, repository_of
from extractor.errors import SetupError

Settings = dict[str, Any]

TIMEOUT_SECONDS = 30
END_TIMEOUT_SECONDS = 3  # Codex allows no more. The hook only hands the work to another process then.

_EXCLUDED = "# Hooks of episodes, which name this machine's paths\n/{}\n"
_OUR_COMMAND = re.compile(r"""\b(?:episodes(?:\.exe)?["']?|-m extractor) hook\b""")


@dataclass(frozen=True)
class CodingAgent:
    """Where an agent keeps a project's hooks, and what it calls its events."""

    file: str
    events: dict[str, str | None]
    """Each event's name, with the tool that its hook is limited to, if any."""
    advice: str
    """What the user must do before the hooks run."""
    timeout_unit: int = 1
    """1 if the agent counts timeouts in seconds, and 1000 if in milliseconds."""
    reads_main_checkout: bool = False
    """In a worktree, it reads the main checkout's settings."""
    is_blocked_by_failure: bool = False
    """It refuses the prompt when a hook exits as a shell does for a missing program."""

    def settings_file(self, folder: Path) -> Path:
        """Where it reads the hooks when it is started in `folder`."""
        return (repository_of(folder) if self.reads_main_checkout else checkout_of(folder)) / self.file


AGENTS = {
    "claude": CodingAgent(
        ".claude/settings.local.json",
        dict.fromkeys(["SessionStart", "UserPromptSubmit", "PostToolUseFailure", "Stop", "SessionEnd"]),
        "Start a new session to use them.",
    ),
    "codex": CodingAgent(
        ".codex/hooks.json",
        dict.fromkeys(["SessionStart", "UserPromptSubmit", "Stop", "SessionEnd"]) | {"PostToolUse": "Bash"},
        "Codex runs them once you have trusted them with /hooks.",
        reads_main_checkout=True,
    ),
    "gemini": CodingAgent(
        ".gemini/settings.json",
        dict.fromkeys(["SessionStart", "BeforeAgent", "AfterAgent", "SessionEnd"])
        | {"AfterTool": "run_shell_command"},
        "Start a new session in this folder, and trust it, to use them.",
        timeout_unit=1000,
        is_blocked_by_failure=True,
    ),
}


def with_hooks(settings: Settings, agent: CodingAgent, words: list[str]) -> Settings:
    """The settings with hooks that run the command `words`, in place of any that were installed earlier."""
    command = shlex.join(word.replace(os.sep, "/") for word in words)
    if agent.is_blocked_by_failure:
        command += "; exit 0"  # Bash and PowerShell both understand this.
    hooks = dict(without_hooks(settings).get("hooks", {}))
    for event, tools in agent.events.items():
        seconds = END_TIMEOUT_SECONDS if event == "SessionEnd" else TIMEOUT_SECONDS
        handler = {"type": "command", "command": command, "timeout": seconds * agent.timeout_unit}
        group = {"matcher": tools, "hooks": [handler]} if tools else {"hooks": [handler]}
        hooks[event] = [*hooks.get(event, []), group]
    return settings | {"hooks": hooks}


def without_hooks(settings: Settings) -> Settings:
    """The settings without our hooks, and without any group or event that held nothing else."""
    hooks = {}
    for event, groups in settings.get("hooks", {}).items():
        is_list = isinstance(groups, list)
        kept = [rest for group in groups for rest in _without_ours(group)] if is_list else groups
        if kept or kept == groups:
            hooks[event] = kept
    if hooks or not settings.get("hooks"):
        return settings | ({"hooks": hooks} if hooks else {})
    return {key: value for key, value in settings.items() if key != "hooks"}


def load(path: Path, agent: CodingAgent) -> Settings:
    remedy = "Nothing was changed. Mend it, or edit it by hand: without --write, the hooks are printed."
    try:
        settings = json.loads(path.read_text(encoding="utf-8-sig").strip() or "{}")
    except FileNotFoundError:
        return {}
    except (ValueError, OSError) as error:
        raise SetupError(f"{path} cannot be read as plain JSON ({error}). {remedy}") from None
    hooks = settings.get("hooks", {}) if isinstance(settings, dict) else None
    if not isinstance(hooks, dict) or not all(isinstance(hooks.get(name, []), list) for name in agent.events):
        raise SetupError(f"{path} does not have the shape of the agent's settings. {remedy}")
    return dict(settings)


def keep_out_of_git(path: Path, is_kept_out: bool) -> bool:
    """List the file in its repository's own `info/exclude`, or undo that. False if it is in no repository."""
    checkout = checkout_of(path.parent)
    git = repository_of(checkout) / ".git"
    if not git.is_dir():
        return False
    exclude = git / "info/exclude"
    name = (path.parent.resolve() / path.name).relative_to(checkout).as_posix()
    entry = _EXCLUDED.format(re.sub(r"([\\*?\[ ])", r"\\\1", name)).encode()
    try:
        before = exclude.read_bytes() if exclude.exists() else b""
        after = before.replace(entry, b"")
        if is_kept_out:
            after += (b"\n" if after and not after.endswith(b"\n") else b"") + entry
        if after != before:
            exclude.parent.mkdir(exist_ok=True)
            exclude.write_bytes(after)
    except OSError as error:
        raise SetupError(f"{exclude} cannot be written: {error.strerror}.") from error
    return True


def as_text(settings: Settings) -> str:
    return json.dumps(settings, indent=2, ensure_ascii=False)


def _without_ours(group: Any) -> list[Any]:
    """The group with only the user's own handlers, or no group if it held only ours."""
    handlers = group.get("hooks") if isinstance(group, dict) else None
    if not isinstance(handlers, list) or not handlers:
        return [group]
    theirs = [h for h in handlers if not (isinstance(h, dict) and _OUR_COMMAND.search(str(h.get("command"))))]
    return [group | {"hooks": theirs}] if theirs else []
