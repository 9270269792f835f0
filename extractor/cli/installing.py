"""`install-hooks`."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qs, urlsplit

import typer

from extractor.agents.hooks.events import repository_of
from extractor.cli.hooks import DEFAULT_DB
from extractor.cli.invocation import EMBEDDING, RECIPE, SCOPE, Invocation, command
from extractor.cli.output import notice, print_json, say
from extractor.errors import InputError


@command(SCOPE, EMBEDDING, {name: RECIPE[name] for name in ("model", "schema")})
def install_hooks(
    call: Invocation,
    agent: Annotated[str, typer.Argument(help="claude, codex or gemini.")] = "claude",
    write: Annotated[bool, typer.Option("--write", help="Merge them into the project's settings.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Take them out of the settings again.")] = False,
    file: Annotated[Path | None, typer.Option(help="Another settings file, such as your user's.")] = None,
) -> None:
    """Print the settings that give a coding agent memory, or write them."""
    from extractor.agents.hooks import settings

    if write and remove:
        raise InputError("Give --write or --remove, not both.")
    chosen = settings.agent_named(agent)
    path = file.expanduser() if file else _checkout() / chosen.file
    if not (write or remove):
        hooks = settings.with_hooks({}, chosen, _hook_command(call))
        print_json(hooks) if call.as_json else say(settings.as_text(hooks))
        notice(f"These belong in {path}. With --write, they are merged into it.")
        return
    before = settings.load(path, chosen)
    after = (
        settings.with_hooks(before, chosen, _hook_command(call)) if write else settings.without_hooks(before)
    )
    if after != before:
        settings.save(path, after)
    if call.as_json:
        print_json({"file": str(path), "changed": after != before})
    elif remove:
        say(f"Removed the hooks from {path}. The memory stays." if after != before else f"{path} has none.")
    else:
        say(f"The hooks are in {path}. {chosen.advice}")
        say(_what_happens(call))


def _checkout() -> Path:
    """The top of the current worktree, which is where an agent reads its settings."""
    here = Path.cwd()
    return next((top for top in (here, *here.parents) if (top / ".git").exists()), here)


def _hook_command(call: Invocation) -> str:
    """Name this installation and every setting, since the agent has its own PATH and folder."""
    script = shutil.which("episodes", path=Path(sys.executable).parent)
    words = [script] if script else [sys.executable, "-P", "-m", "extractor"]
    words.append("hook")
    for name, value in _options(call).items():
        words += [f"--{name}", value]
    return shlex.join(word.replace(os.sep, "/") for word in words)


def _options(call: Invocation) -> dict[str, str]:
    given = call.settings
    if given.app:
        options = {"app": given.app, "scope": given.scope}
    else:
        is_file = given.schema is not None and Path(given.schema).is_file()
        options = {
            "db": _db(given.db),
            "scope": given.scope,
            # The model is named now, or a key that appears later would start sending code to a provider.
            "model": given.model or _default_model(),
            "schema": str(Path(given.schema or "").absolute()) if is_file else given.schema,
            "embeddings": given.embeddings,
        }
    return {name: value for name, value in options.items() if value}


def _default_model() -> str:
    from extractor.llm.profile import DEFAULT_MODEL

    return DEFAULT_MODEL if os.environ.get("GROQ_API_KEY") else "verbatim"


def _db(db: str) -> str | None:
    if "://" not in db:
        return None if db == DEFAULT_DB else str(Path(db).expanduser().absolute())
    if urlsplit(db).password or "password" in parse_qs(urlsplit(db).query):
        raise InputError(
            "The db's password would be written into the settings. "
            "Leave it out of the URL, and put it in ~/.pgpass or PGPASSWORD."
        )
    return db


def _what_happens(call: Invocation) -> str:
    options = _options(call)
    repository = repository_of(Path.cwd())
    db = options.get("db", str(repository / DEFAULT_DB))
    scope = options.get("scope", str(repository))
    place = ["--app", options["app"]] if "app" in options else ["--db", db]
    listing = shlex.join(["episodes", "list", *place, "--scope", scope])
    model = options.get("model", "your manager's model")
    reader = "No model reads them." if model == "verbatim" else f"They are sent to {model}."
    return f"Sessions are redacted and stored. {reader} To see what is learnt:\n  {listing}"
