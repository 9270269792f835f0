"""`hook` and `install-hooks`."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qs, urlsplit

import typer

from extractor.agents.hooks import client, settings
from extractor.agents.hooks.workspace import repository_of
from extractor.cli.invocation import EMBEDDING, RECIPE, SCOPE, Invocation, command
from extractor.cli.output import notice, print_json, say
from extractor.errors import InputError
from extractor.files import replace_file
from extractor.settings import period

_After = Annotated[str, typer.Option(help="How long a session must be quiet before a model reads it.")]
_NoExtract = Annotated[bool, typer.Option("--no-extract", help="Leave extraction to a worker.")]


def hook(
    db: Annotated[str | None, typer.Option(help="A folder or a URL. Default: .episodes at the top.")] = None,
    app: Annotated[str | None, typer.Option(help="Use a manager configured in code.")] = None,
    scope: Annotated[str | None, typer.Option(help="Default: the repository's path.")] = None,
    model: Annotated[str | None, typer.Option(help="Default: Groq's with a key, else verbatim.")] = None,
    schema: Annotated[str | None, typer.Option(help="A preset or a JSON Schema file.")] = None,
    embeddings: Annotated[str | None, typer.Option(help="The embedding model of a new db.")] = None,
    after: _After = client.DEFAULT_AFTER,
    no_extract: _NoExtract = False,
) -> None:
    """Answer a Claude Code, Codex or Gemini CLI hook event from standard input. See install-hooks.

    It does not read episodes.toml, since a repository that you have only cloned must not choose code to run.
    """
    # The script takes a well-formed call straight to the client. This is for help, and for other callers.
    given = {"db": db, "app": app, "scope": scope, "model": model, "schema": schema, "embeddings": embeddings}
    flags = {name: value for name, value in given.items() if value} | {"after": after}
    client.run(flags | {"no-extract": ""} if no_extract else flags)


@command(SCOPE, EMBEDDING, {name: RECIPE[name] for name in ("model", "schema")})
def install_hooks(
    call: Invocation,
    agent: Annotated[str, typer.Argument(help="claude, codex or gemini.")] = "claude",
    write: Annotated[bool, typer.Option("--write", help="Merge them into the project's settings.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Take them out of the settings again.")] = False,
    file: Annotated[Path | None, typer.Option(help="Another settings file, such as your user's.")] = None,
    after: _After = client.DEFAULT_AFTER,
    no_extract: _NoExtract = False,
) -> None:
    """Print the settings that give a coding agent memory, or write them."""
    if write and remove:
        raise InputError("Give --write or --remove, not both.")
    if not (chosen := settings.AGENTS.get(agent)):
        raise InputError(f"There are no hooks for {agent!r}; choose from {', '.join(settings.AGENTS)}.")
    period(after)
    options = {} if remove else {name: value for name, value in _options(call).items() if value}
    if after != client.DEFAULT_AFTER:
        options["after"] = after
    # The command names this installation and every setting, since the agent has its own PATH and folder.
    script = shutil.which("episodes", path=Path(sys.executable).parent)
    words = [script, "hook"] if script else [sys.executable, "-P", "-m", "extractor", "hook"]
    words += [word for name, value in options.items() for word in (f"--{name}", value)]
    words += ["--no-extract"] if no_extract else []
    path = file.expanduser() if file else chosen.settings_file(Path.cwd())
    if not (write or remove):
        hooks = settings.with_hooks({}, chosen, words)
        print_json(hooks) if call.as_json else say(settings.as_text(hooks))
        notice(f"These belong in {path}. With --write, they are merged into it.")
        return
    before = settings.load(path, chosen)
    changed = settings.with_hooks(before, chosen, words) if write else settings.without_hooks(before)
    if changed != before:
        replace_file(path, f"{settings.as_text(changed)}\n".encode())  # A running agent may be reading it.
    is_in_git = settings.keep_out_of_git(path, write)
    if call.as_json:
        print_json({"file": str(path), "changed": changed != before})
    elif remove:
        say(f"Removed the hooks from {path}. The memory stays." if changed != before else f"{path} has none.")
    else:
        say(f"The hooks are in {path}. {chosen.advice}")
        if is_in_git:
            say("They name this machine's paths, so Git now ignores the file, unless it is tracked already.")
        say(_what_happens(options))


def _options(call: Invocation) -> dict[str, str | None]:
    from extractor.llm.providers import DEFAULT_MODEL

    given = call.settings
    if given.app:
        return {"app": given.app, "scope": given.scope}
    is_file = given.schema is not None and Path(given.schema).is_file()
    return {
        "db": _db(given.db),
        "scope": given.scope,
        # The model is named now, or a key that appears later would start sending code to a provider.
        "model": given.model or (DEFAULT_MODEL if os.environ.get("GROQ_API_KEY") else "verbatim"),
        "schema": str(Path(given.schema or "").absolute()) if is_file else given.schema,
        "embeddings": given.embeddings,
    }


def _db(db: str) -> str | None:
    if "://" not in db:
        return None if db == client.DEFAULT_DB else str(Path(db).expanduser().absolute())
    if urlsplit(db).password or "password" in parse_qs(urlsplit(db).query):
        raise InputError(
            "The db's password would be written into the settings. "
            "Leave it out of the URL, and put it in ~/.pgpass or PGPASSWORD."
        )
    return db


def _what_happens(options: dict[str, str]) -> str:
    repository = repository_of(Path.cwd())
    db = options.get("db", str(repository / client.DEFAULT_DB))
    scope = options.get("scope", str(repository))
    place = ["--app", options["app"]] if "app" in options else ["--db", db]
    listing = shlex.join(["episodes", "list", *place, "--scope", scope])
    model = options.get("model", "your manager's model")
    reader = "No model reads them." if model == "verbatim" else f"They are sent to {model}."
    return f"Sessions are redacted and stored. {reader} To see what is learnt:\n  {listing}"
