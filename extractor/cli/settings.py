"""Settings: flags first, then `EPISODES_*` variables, then `episodes.toml` in the current folder."""

import tomllib
import warnings
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, ValidationError
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    TomlConfigSettingsSource,
)

from extractor.errors import SetupError, describe_invalid

FILE = Path("episodes.toml")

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

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, TomlConfigSettingsSource(settings_cls, FILE)


def load_settings(flags: dict[str, Any]) -> Settings:
    try:
        return Settings(**flags)
    except ValidationError as error:
        raise SetupError(
            f"A setting in the flags, EPISODES_* or {FILE} is wrong. {describe_invalid(error)}."
        ) from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, OSError) as error:
        raise SetupError(f"{FILE} cannot be read: {error}.") from None
