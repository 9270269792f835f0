"""Command lines that the page suggests. They must reach the server's own db, from any shell."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from extractor.records import DEFAULT_SCOPE

_PLACE = ("app", "db")
_RECIPE = (*_PLACE, "model", "schema", "instructions", "keep_system", "preferences", "embeddings")
# The settings that each suggested command has a flag for. It would refuse any other.
_TAKEN = {
    "extract": (*_RECIPE, "redact"),
    "reprocess": _RECIPE,
    "collect": _RECIPE,
    "worker": _RECIPE,
    "consolidate": (*_PLACE, "model"),
    "sharing": _PLACE,
}


@dataclass(frozen=True)
class Commands:
    """Writes command lines with the settings that the server was started with, such as `db` and `model`."""

    settings: Mapping[str, str | bool]

    def line(self, name: str, *arguments: str, scope: str = DEFAULT_SCOPE) -> str:
        words = ["episodes", name, *arguments]
        for setting, value in self.settings.items():
            if setting in _TAKEN[name]:
                words += _option(setting.replace("_", "-"), value)
        if scope != DEFAULT_SCOPE:
            words += ["--scope", scope]
        return shlex.join(words)


def _option(flag: str, value: str | bool) -> list[str]:
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    return [f"--{flag}", value]
