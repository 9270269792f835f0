"""The names of the formats, and readers that other code adds."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TextIO

from extractor.errors import InputError, SetupError
from extractor.readers.options import ReadProblem
from extractor.records import Transcript

ReadFunction = Callable[[TextIO, str], Iterable[Transcript | ReadProblem | Mapping[str, object]]]

ENTRY_POINT_GROUP = "episode_extractor.readers"
# Programs may have a reader of their own under one of these names. It is used in place of the built-in one.
_REPLACEABLE = (
    "gemini-cli",
    "copilot-cli",
    "qwen-code",
    "swe-agent",
    "atif",
    "adk",
    "vapi",
    "slack",
    "whatsapp",
)
BUILT_IN = (
    *("chat", "chatgpt", "claude-ai", "claude-code", "codex", "langsmith", "langfuse", "otel"),
    *("zendesk", "intercom", "table", "text", "langgraph", *_REPLACEABLE),
)
_ALIASES = {
    **dict.fromkeys(("native", "openai", "anthropic", "langchain", "sharegpt"), "chat"),
    **dict.fromkeys(("csv", "tsv", "xlsx"), "table"),
    "qwen-code": "claude-code",
    "swe-agent": "chat",
    "whatsapp": "text",
}


@dataclass(frozen=True)
class AddedReader:
    """What was passed to `register_reader`."""

    read: ReadFunction
    detect: Callable[[str], bool] | None


_added: dict[str, AddedReader] = {}


def register_reader(name: str, read: ReadFunction, *, detect: Callable[[str], bool] | None = None) -> None:
    """Add a text format, or replace one that was added under the same name.

    `read(text, file_name)` gets the unpacked and decoded file. It yields `Transcript`s, native records or
    `ReadProblem`s. `detect(head)` gets the file's first part and is asked before the built-in readers;
    without it, the reader runs only when the format is named.
    """
    if name.lower() in {*BUILT_IN, *_ALIASES}.difference(_REPLACEABLE):
        raise InputError(f"{name} is a built-in format; register the reader under another name")
    _added[name.lower()] = AddedReader(read, detect)


def added_readers() -> Mapping[str, AddedReader]:
    _import_installed_readers()
    return _added


def format_named(name: str) -> str:
    if name.lower() in added_readers():
        return name.lower()
    key = name.lower().replace("_", "-")
    key = _ALIASES.get(key, key)
    if key not in BUILT_IN and key not in _added:
        raise InputError(f"there is no format {name!r}; choose one of {', '.join([*BUILT_IN, *_added])}")
    return key


@cache
def _import_installed_readers() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise SetupError(
                f"the reader plug-in {entry.value} cannot be imported ({error}); repair or uninstall it"
            ) from error
