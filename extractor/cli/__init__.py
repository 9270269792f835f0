"""The `episodes` command. Modules here import the rest of the package only when a command runs."""

import atexit
import copy
import gc
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated

import typer

from extractor.cli import (
    adopting,
    checking,
    correcting,
    evaluating,
    extracting,
    hooks,
    installing,
    learning,
    looking,
    moving,
    queueing,
    reading,
    recalling,
    serving,
    sharing,
)
from extractor.cli.help import Command, Group
from extractor.cli.output import notice, show_log, tolerate_any_character
from extractor.errors import ExtractorError, ModelError, StorageError

app = typer.Typer(
    cls=Group,
    name="episodes",
    help="Episodic memory for LLM agents: finished conversations in, few-shot examples out.",
    no_args_is_help=True,
    add_completion=False,
    # Its tracebacks print local variables, which hold transcripts.
    pretty_exceptions_enable=False,
)

_COMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    "Remember": {
        "check": checking.check,
        "read": reading.read_command,
        "extract": extracting.extract,
        "reprocess": extracting.reprocess,
        "collect": extracting.collect,
        "submit": queueing.submit,
        "worker": queueing.worker,
        "retry": queueing.retry,
        "status": queueing.status,
    },
    "Recall and look": {
        "recall": recalling.recall,
        "list": looking.list_episodes,
        "show": looking.show,
        "review": looking.review,
        "sharing": sharing.sharing,
    },
    "Correct": {
        "approve": correcting.approve,
        "edit": correcting.edit,
        "retire": correcting.retire,
        "restore": correcting.restore,
        "set-outcome": correcting.set_outcome,
        "feedback": correcting.feedback,
        "forget": correcting.forget,
        "prune": correcting.prune,
    },
    "Learn": {
        "consolidate": learning.consolidate,
        "lessons": learning.lessons,
        "add-episode": adopting.add_episode,
        "add-lesson": learning.add_lesson,
        "preferences": learning.preferences,
        "eval": evaluating.evaluate,
    },
    "Serve": {
        "serve": serving.serve,
        "mcp": serving.mcp,
        "install-hooks": installing.install_hooks,
        "hook": hooks.hook,
    },
    "Move": {
        "export": moving.export,
        "import": moving.import_,
        "adopt": adopting.adopt,
        "republish": adopting.republish,
        "reindex": moving.reindex,
    },
}
for _panel, _commands in _COMMANDS.items():
    for _name, _command in _commands.items():
        app.command(_name, cls=Command, rich_help_panel=_panel)(_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"episodes {version('episode-extractor')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    show_log()


def main() -> None:
    """Exit 0: all well. 1: some input failed or is pending. 2: a wrong call or set-up."""
    _start_quickly()
    tolerate_any_character()
    try:
        with hooks.never_blocking() if sys.argv[1:2] == ["hook"] else nullcontext():
            _narrowed_to(sys.argv[1:2])()
    except ExtractorError as error:
        notice(f"Error: {error}")
        sys.exit(1 if isinstance(error, ModelError | StorageError) else 2)
    finally:
        _flush()


def _narrowed_to(names: list[str]) -> typer.Typer:
    """Typer works out the options of every command at each run, so it is given only the one that is named."""
    narrowed = copy.copy(app)
    narrowed.registered_commands = [command for command in app.registered_commands if command.name in names]
    return narrowed if narrowed.registered_commands else app


def _start_quickly() -> None:
    """A hook runs a command at every prompt, and most of its time goes on imports."""
    # Imports make many objects and no garbage, and what is alive at the exit need not be searched for any.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # numpy would start a thread for each core, and they spin while they wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _flush() -> None:
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        # As after `| head`: the interpreter would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
