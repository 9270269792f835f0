"""Settings: flags first, then `EPISODES_*` variables, then `episodes.toml` in the current folder."""

import importlib
import re
import sys
import tomllib
import warnings
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from extractor.errors import InputError, SetupError, describe_invalid

if TYPE_CHECKING:
    from extractor.manager import EpisodeManager

FILE = Path("episodes.toml")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}

# Pydantic still has a deprecated method of that name, which nothing here calls.
warnings.filterwarnings("ignore", message='Field name "schema" in "Settings"')


class Settings(BaseSettings):
    """The options that commands share. Each can also be an `EPISODES_*` variable or a line in the file."""

    model_config = SettingsConfigDict(env_prefix="EPISODES_", env_ignore_empty=True, extra="forbid")

    db: str = ".episodes"
    app: str | None = None
    scope: str | None = None
    model: str | None = None
    schema: str | None = None  # type: ignore[assignment]
    instructions: str | None = None
    embeddings: str | None = None
    redact: bool = True
    keep_system: bool = False
    preferences: bool = False
    concurrency: PositiveInt | None = None
    rpm: PositiveInt | None = None
    tpm: PositiveInt | None = None
    keep_transcripts: str | None = None
    keep_episodes: str | None = None


def load_settings(flags: dict[str, Any]) -> Settings:
    try:
        in_file = tomllib.loads(FILE.read_text(encoding="utf-8-sig")) if FILE.is_file() else {}
        return Settings(**in_file | Settings(**flags).model_dump(exclude_unset=True))
    except ValidationError as error:
        raise SetupError(
            f"A setting in the flags, EPISODES_* or {FILE} is wrong. {describe_invalid(error)}."
        ) from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, OSError) as error:
        raise SetupError(f"{FILE} cannot be read: {error}.") from None


def period(text: str | None) -> timedelta | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,5}(?:\.\d+)?) ?([smhdw]?)", text.strip().lower())):
        raise InputError(f"{text!r} is not a period. Write one like 90s, 10m, 12h, 7d or 4w.")
    if not found[2] and float(found[1]):
        raise InputError(f"{text!r} needs a unit: s, m, h, d or w.")
    return timedelta(seconds=float(found[1]) * _SECONDS[found[2] or "s"])


def app_manager(name: str) -> "EpisodeManager":
    """The manager that `--app package.module:name` stands for. The name may be left out if it is `memory`."""
    from extractor.manager import EpisodeManager

    module, _, attribute = name.partition(":")
    memory = imported(f"{module}:{attribute or 'memory'}", "--app")
    if not isinstance(memory, EpisodeManager):
        raise SetupError(f"--app {name} is a {type(memory).__name__}, not an EpisodeManager.")
    return memory


def imported(name: str, what: str) -> object:
    """The object that `package.module:name` stands for. The current folder is searched first."""
    module, _, attribute = name.partition(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise SetupError(f"Cannot load {what} {name}: {error}.") from error
