"""The options that commands share, and the memory that they describe."""

import functools
import inspect
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from extractor.cli.output import notice
from extractor.errors import InputError, SetupError
from extractor.settings import Settings, app_manager, load_settings, period

if TYPE_CHECKING:
    from extractor.manager import EpisodeManager


def option(kind: Any, flag: str, text: str, panel: str | None = None) -> Any:
    return Annotated[kind | None, typer.Option(flag, help=text, show_default=False, rich_help_panel=panel)]


_MODEL = "Model"
_EVERYWHERE = {
    "db": option(str, "--db", "A folder or a postgresql:// URL. Default: .episodes"),
    "app": option(str, "--app", "Use a manager configured in code: package.module:name."),
}
SCOPE = {"scope": option(str, "--scope", "The tenant or agent that the records belong to.")}
EMBEDDING = {"embeddings": option(str, "--embeddings", "The embedding model of a new db.", _MODEL)}
REDACTION = {"redact": option(bool, "--redact/--no-redact", "Mask personal details. On by default.", _MODEL)}
MODEL = {
    "model": option(
        str, "--model", "groq:..., openai:..., local, local:<GGUF or repo>, or verbatim.", _MODEL
    ),
    "rpm": option(int, "--rpm", "Requests a minute, if the provider does not report its limits.", _MODEL),
    "tpm": option(int, "--tpm", "Tokens a minute, likewise.", _MODEL),
}
RECIPE = {
    **MODEL,
    "schema": option(str, "--schema", "episode, support, tutoring, coding, or a JSON Schema file.", _MODEL),
    "instructions": option(str, "--instructions", "Added to the extraction prompt.", _MODEL),
    "keep_system": option(bool, "--keep-system", "Send system prompts to the model too.", _MODEL),
    "preferences": option(bool, "--preferences", "Also find users' preferences, with a second call.", _MODEL),
    "concurrency": option(int, "--concurrency", "Calls at once. Default: 16; less for local models.", _MODEL),
    **EMBEDDING,
}
RETENTION = {
    "keep_transcripts": option(str, "--keep-transcripts", "Drop transcripts older than this, such as 30d."),
    "keep_episodes": option(str, "--keep-episodes", "Drop whole conversations older than this."),
}
_JSON = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Invocation:
    """One run of a command."""

    def __init__(self, flags: dict[str, Any], as_json: bool, cleanup: ExitStack) -> None:
        self.flags = flags
        self.as_json = as_json
        self._cleanup = cleanup
        self.settings = load_settings({name: flags[name] for name in flags.keys() & Settings.model_fields})

    @property
    def scope(self) -> str:
        return "default" if self.settings.scope is None else self.settings.scope

    @property
    def manager_options(self) -> dict[str, Any]:
        return self.settings.model_dump(include={*RECIPE, *REDACTION})

    @property
    def retention(self) -> dict[str, Any]:
        return {name: period(getattr(self.settings, name)) for name in RETENTION}

    def memory(self, *, create: bool = False, must_exist: bool = False) -> "EpisodeManager":
        """Without `create`, a folder that does not exist is not made. It reads as empty, or is refused."""
        from extractor.manager import EpisodeManager

        settings = self.settings
        if settings.app:
            return self._cleanup.enter_context(self._app(settings.app))
        db = settings.db
        if not create and "://" not in db and not Path(db).expanduser().exists():
            if must_exist:
                raise InputError(f"There is no memory at {db}, so nothing was done. Check --db.")
            notice(f"There is no memory at {db} yet.")
            db = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        return self._cleanup.enter_context(EpisodeManager(db=db, **self.manager_options))

    def fall_back_to_local(self) -> bool:
        if self.settings.model or self.settings.app or os.environ.get("GROQ_API_KEY"):
            return False
        notice("GROQ_API_KEY is not set, so this uses the small local model (--model local).")
        self.settings.model = "local"
        return True

    def _app(self, name: str) -> "EpisodeManager":
        if clash := sorted(self.flags.keys() & {*RECIPE, *REDACTION} - {"concurrency"}):
            raise SetupError(f"--app brings its own settings; leave out --{clash[0].replace('_', '-')}.")
        memory = app_manager(name)
        from extractor.storage.catalog import database_at

        if "db" in self.flags and str(database_at(self.flags["db"])) != memory.components.catalog.location:
            raise SetupError(
                f"--app {name} uses the db at {memory.components.catalog.location}; leave out --db."
            )
        if self.settings.concurrency:
            memory.components.jobs.concurrency = self.settings.concurrency
        return memory


def command(*groups: dict[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the shared options; they reach it as its first argument, an `Invocation`."""
    shared = {name: kind for group in (*groups, _EVERYWHERE) for name, kind in group.items()}

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        def run(as_json: bool, **given: Any) -> None:
            flags = {name: value for name in shared if (value := given.pop(name)) is not None}
            with ExitStack() as cleanup:
                function(Invocation(flags, as_json, cleanup), **given)

        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = list(inspect.signature(function).parameters.values())[1:]
        parameters += [
            inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in shared.items()
        ]
        parameters.append(inspect.Parameter("as_json", keyword, default=False, annotation=_JSON))
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
