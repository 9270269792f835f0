"""What a shell command in a tool call runs."""

import re

from extractor.records import Step

_SHELL = re.compile(r"bash|shell|terminal|exec|command|cmd|run", re.I)
# `cd src && DEBUG=1 timeout 60 pytest` runs pytest.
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


def command_of(step: Step) -> str | None:
    """None for a call that is not to a shell. An editor's `command="view"` is not one."""
    command = step.arguments.get("command") or step.arguments.get("cmd")
    if not command or not _SHELL.search(step.tool or ""):
        return None
    if isinstance(command, list):
        words = [str(word) for word in command]
        return words[2] if len(words) == 3 and words[1] in ("-c", "-lc") else " ".join(words)
    return command if isinstance(command, str) else None


def program_of(command: str) -> str:
    """Such as `pytest`, `python -m pytest` or `git apply`, without folders and versions."""
    prelude = _PRELUDE.match(command)
    first, *rest = command[prelude.end() if prelude else 0 :].split(maxsplit=3) or [""]
    program = first.rpartition("/")[2].rstrip("0123456789.")
    if rest[:1] == ["-m"]:
        return " ".join([program, *rest[:2]])
    return " ".join([program, *rest[:1]]) if program in _HAVE_SUBCOMMANDS else program


def only_looks(command: str) -> bool:
    """Whether it reads files and changes none, as far as its program and its redirections tell."""
    writes = re.search(r"(?<![\d&=-])>(?!&| ?/dev/null)|\bsed +-\w*i", command.partition("\n")[0])
    return program_of(command) in _ONLY_LOOK and not writes
