"""`serve` and `mcp`."""

import contextlib
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from extractor.cli.invocation import RECIPE, REDACTION, RETENTION, SCOPE, Invocation, command
from extractor.cli.output import notice, print_json, say
from extractor.errors import SetupError, needs_extra

if TYPE_CHECKING:
    from extractor.manager import EpisodeManager

TOKENS_VARIABLE = "EPISODES_TOKENS"


@command(RECIPE, REDACTION, RETENTION)
def serve(
    call: Invocation,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65_535, help="0 takes a free one.")] = 8321,
    no_worker: Annotated[
        bool, typer.Option("--no-worker", help="Leave extraction to `episodes worker`. Needs no model.")
    ] = False,
    secrets: Annotated[
        list[str] | None,
        typer.Option(
            "--token",
            metavar="[read:]SECRET[:SCOPE]",
            help="Require a token, which may be read-only or limited to a scope. Repeatable. "
            f"{TOKENS_VARIABLE} takes the same, and keeps them out of `ps`.",
        ),
    ] = None,
) -> None:
    """Run the review page, the HTTP API and a worker."""
    with needs_extra("web", "episodes serve"):
        from extractor.web.app import Background, create_app, listen, server_for, url_of
        from extractor.web.rendering import Commands
        from extractor.web.tokens import Tokens

    tokens = Tokens(secrets or _tokens_from_environment())
    retention = call.retention
    if no_worker and call.flags.keys() & RETENTION.keys():
        raise SetupError("The worker does the pruning. Leave out --no-worker, or use `episodes prune`.")
    with listen(host, port, tokens) as listener:
        memory = call.memory(create=True)
        worker = None
        if not no_worker:
            try:
                memory.components.model.check()
            except SetupError as error:
                raise SetupError(f"{error} To serve without extracting, add --no-worker.") from error
            worker = memory.worker(**retention)
        # A db that cannot be opened is reported now, not by the first request.
        memory.components.catalog.open_store()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with Background(worker) as background, contextlib.suppress(KeyboardInterrupt):
            server = server_for(create_app(memory, tokens, background, Commands(_own_settings(call, memory))))
            doing = f"extracting with {memory.components.model.name}" if worker else "without a worker"
            notice(f"Serving {memory.components.catalog.location}, {doing}. Ctrl-C stops it.")
            print_json({"url": url_of(listener)}) if call.as_json else say(url_of(listener))
            sys.stdout.flush()
            server.run([listener])


@command(SCOPE, RECIPE, REDACTION)
def mcp(
    call: Invocation,
    user: Annotated[
        str | None, typer.Option(help="Whose conversations these are, and who recall is for.")
    ] = None,
) -> None:
    """Give an MCP client recall, submit and feedback over stdio, fixed to one scope."""
    with needs_extra("mcp", "episodes mcp"):
        from extractor.agents.mcp import create_server

    # Stdout is the protocol's, and an --app module may print as it loads.
    with contextlib.redirect_stdout(sys.stderr):
        memory = call.memory(create=True)
    worker = None
    try:
        memory.components.model.check()
    except SetupError as error:
        if call.settings.model:
            raise
        notice(f"{error} Until then, submitted conversations wait for `episodes worker`.")
    else:
        memory.components.configuration.checked_recipe()
        worker = memory.worker()
    server = create_server(memory, call.scope, user, worker)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            server.run("stdio")
    finally:
        if worker:
            worker.stop()


def _own_settings(call: Invocation, memory: "EpisodeManager") -> dict[str, str | bool]:
    """What a command in another shell and folder needs in order to write here, and in the same way."""
    if call.settings.app:
        return {"app": call.settings.app}
    chosen = {*RECIPE, *REDACTION} - {"concurrency", "rpm", "tpm"}
    settings = call.settings.model_dump(include=chosen, exclude_defaults=True)
    if "schema" in settings and (file := Path(settings["schema"])).is_file():
        settings["schema"] = str(file.absolute())
    return {"db": memory.components.catalog.location, **settings}


def _tokens_from_environment() -> list[str]:
    try:
        return shlex.split(os.environ.get(TOKENS_VARIABLE, ""))
    except ValueError as error:
        raise SetupError(
            f"{TOKENS_VARIABLE} cannot be read ({error}). Separate tokens with spaces."
        ) from error
