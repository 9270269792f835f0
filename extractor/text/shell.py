"""What a tool call does: which command it gives a shell, and whether it only reads or changes something."""

import re
from collections.abc import Mapping
from functools import lru_cache

from extractor.text.strings import unquoted

_SHELL_WORDS = frozenset("bash sh zsh shell powershell terminal exec command commands cmd".split())
_READING_WORDS = frozenset(
    """get list search find lookup look read view show fetch query check describe grep glob ls think calculate
    todo""".split()
)
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# These two are matched with the words of a name, so that `dispatch` is no patch, and a profile no file.
_EDITING_TOOL = re.compile(
    r"^(?:(?:multi ?|notebook )?edit|write)$|\b(?:patch$|str ?replace|(?:edit|write|create|replace).* file)"
)
_SIDE_TOOL = re.compile(
    r"\b(?:think\w*|reason\w*$|todos?|update plan$|transfer to|escalat\w+|hand ?off)\b|^log\b(?! in| out)"
)
_EDITING_COMMAND = re.compile(
    r"\b(?:sed|perl) +-\w*i|\bgit +apply\b|\b(?:apply_)?patch\b|\btee\b|\.write(?:_text|lines)?\("
    r"|(?<![-=\d&>])>>? *(?!/dev/|/tmp/)[\w./-]+\.[a-z]{1,4}\b(?<!\.log)(?<!\.txt)"
)
_PRELUDE = re.compile(
    r"(?:\s*(?:#.*\n|(?:cd|source|export|mkdir|\.) [^&;\n]*(?:&&|;|\n)"
    r"|\w+=\S* |sudo |time |timeout \d+\w? ))*\s*"
)
_HAVE_SUBCOMMANDS = frozenset(
    "git npm pnpm yarn npx pip uv poetry conda cargo go docker kubectl apt apt-get brew make gh mvn".split()
)
_ONLY_LOOK = frozenset(
    "ls cat head tail less nl wc grep egrep rg find which pwd cd echo sed awk tree file stat diff".split()
) | {"git status", "git diff", "git log", "git show", "git grep", "pip list", "pip show"}
_PUTTING_AWAY = re.compile(
    r"(?:^|[;&|\n]|\bsudo) *(?:rm|git +(?:reset|clean|stash|checkout|restore|add|commit|push))\b"
)

Arguments = Mapping[str, object]


def is_shell(tool: str) -> bool:
    """Whether a tool's name is one that agents give a shell: `Bash`, `exec_command`, `run_shell_command`."""
    return tool.lower() in ("run", "execute") or not _SHELL_WORDS.isdisjoint(_name_parts(tool))


def command_of(tool: str | None, arguments: Arguments) -> str | None:
    """The command that a call gives a shell, or None. An editor's `command="view"` is not one."""
    command = arguments.get("command") or arguments.get("cmd")
    if not command or not is_shell(tool or ""):
        return None
    if isinstance(command, list):
        words = [str(word) for word in command]
        return words[2] if len(words) == 3 and words[1] in ("-c", "-lc") else " ".join(words)
    return command if isinstance(command, str) else None


def without_prelude(command: str) -> str:
    """The command from its program on: `cd src && DEBUG=1 timeout 60 pytest -x` gives `pytest -x`."""
    prelude = _PRELUDE.match(command)
    return command[prelude.end() if prelude else 0 :]


def program_of(command: str) -> str:
    """Such as `pytest`, `python -m pytest` or `git apply`, without folders and versions."""
    first, *rest = without_prelude(command).split(maxsplit=3) or [""]
    program = first.rpartition("/")[2].rstrip("0123456789.")
    if rest[:1] == ["-m"]:
        return " ".join([program, *rest[:2]])
    return " ".join([program, *rest[:1]]) if program in _HAVE_SUBCOMMANDS else program


def only_reads(tool: str | None, arguments: Arguments) -> bool:
    """Whether a call changes nothing, as far as its name, or its program and redirections, tell."""
    if command := command_of(tool, arguments):
        line = without_prelude(command).partition("\n")[0]
        looks = all(program_of(part) in _ONLY_LOOK for part in line.split("&&"))
        return looks and not re.search(r"(?<![\d&=-])>(?!&| ?/dev/null)|\bsed +-\w*i", line)
    return arguments.get("command") == "view" or not _READING_WORDS.isdisjoint(_name_parts(tool or ""))


def edits_a_file(tool: str | None, arguments: Arguments) -> bool:
    """Whether a call changes a file, going by the tool's name or by what it gives a shell."""
    if _EDITING_TOOL.search(" ".join(_name_parts(tool or ""))):
        return arguments.get("command") != "view"
    return is_shell(tool or "") and bool(_EDITING_COMMAND.search(unquoted(dict(arguments))))


def is_side_tool(tool: str) -> bool:
    """Whether a tool succeeds without doing what was asked: it thinks, plans, logs or hands the case on."""
    return bool(_SIDE_TOOL.search(" ".join(_name_parts(tool))))


def puts_work_away(command: str) -> bool:
    """Whether it deletes files, or has Git discard, shelve, commit or push work."""
    return bool(_PUTTING_AWAY.search(command))


@lru_cache(maxsize=1000)
def _name_parts(tool: str) -> tuple[str, ...]:
    return tuple(part.lower() for part in _NAME_PART.findall(tool))
