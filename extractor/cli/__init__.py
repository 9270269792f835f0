"""The `episodes` command. Modules here import the rest of the package only when a command runs."""

import atexit
import functools
import gc
import importlib
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from extractor.cli.output import guarded_output, notice, show_log
from extractor.errors import ExtractorError, ModelError, StorageError

# By the heading in `--help`: each command's module in this package, and its function there.
_COMMANDS = {
    "Remember": {
        "check": "checking.check",
        "read": "reading.read_command",
        "extract": "extracting.extract",
        "reprocess": "extracting.reprocess",
        "collect": "extracting.collect",
        "submit": "queueing.submit",
        "worker": "queueing.worker",
        "retry": "queueing.retry",
        "budget": "queueing.budget",
        "status": "queueing.status",
    },
    "Recall and look": {
        "recall": "recalling.recall",
        "list": "looking.list_episodes",
        "show": "looking.show",
        "review": "looking.review",
        "sharing": "looking.sharing",
    },
    "Correct": {
        "approve": "correcting.approve",
        "edit": "correcting.edit",
        "retire": "correcting.retire",
        "pin": "correcting.pin",
        "restore": "correcting.restore",
        "set-outcome": "correcting.set_outcome",
        "feedback": "correcting.feedback",
        "forget": "correcting.forget",
        "prune": "correcting.prune",
    },
    "Learn": {
        "consolidate": "learning.consolidate",
        "lessons": "learning.lessons",
        "add-episode": "moving.add_episode",
        "add-lesson": "learning.add_lesson",
        "playbook": "learning.playbook",
        "preferences": "learning.preferences",
    },
    "Measure": {
        "eval": "evaluating.evaluate",
        "impact": "evaluating.impact",
    },
    "Serve": {
        "serve": "serving.serve",
        "mcp": "serving.mcp",
        "install-hooks": "hooks.install_hooks",
        "hook": "hooks.hook",
    },
    "Move": {
        "export": "moving.export",
        "import": "moving.import_",
        "adopt": "moving.adopt",
        "republish": "moving.republish",
        "reindex": "moving.reindex",
    },
}


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _with_bare_flags(super().get_params(ctx))


def _with_bare_flags(parameters: list[Any]) -> list[Any]:
    """Typer's help would show `<bool>`, as if a flag took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"episodes {version('episode-extractor')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    show_log()


def main() -> None:
    """Exit 0: all well. 1: some input failed or is pending. 2: a wrong call or set-up."""
    named = next(iter(sys.argv[1:]), None)
    _start_quickly(is_brief=named == "recall")
    try:
        with guarded_output():
            application(named)()
    except SystemExit as stop:
        # For a mistyped flag, the usual 2 would tell a coding agent to block the action that ran its hook.
        sys.exit(1 if named == "hook" and stop.code == 2 else stop.code)
    except ExtractorError as error:
        notice(f"Error: {error}")
        sys.exit(1 if isinstance(error, ModelError | StorageError) else 2)


@functools.cache
def application(named: str | None = None) -> typer.Typer:
    """With only the `named` command, if there is one of that name, since loading all would slow each run."""
    app = typer.Typer(
        cls=_Group,
        name="episodes",
        help="Episodic memory for LLM agents: finished conversations in, few-shot examples out.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        # Its tracebacks print local variables, which hold transcripts.
        pretty_exceptions_enable=False,
    )
    is_known = any(named in commands for commands in _COMMANDS.values())
    for panel, commands in _COMMANDS.items():
        for name, place in commands.items():
            if name == named or not is_known:
                module, function = place.split(".")
                command = getattr(importlib.import_module(f"{__name__}.{module}"), function)
                app.command(name, cls=_Command, rich_help_panel=panel)(command)
    return app


def _start_quickly(is_brief: bool) -> None:
    """Most of a short command's time goes on imports."""
    if is_brief:
        # Imports make many objects and no garbage. In a long run, this would let garbage pile up.
        gc.set_threshold(200_000)
    # What is alive at the exit need not be searched for garbage.
    atexit.register(gc.freeze)
    # numpy would start a thread for each core, and they spin while they wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
