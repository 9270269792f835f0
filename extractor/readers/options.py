"""What a caller tells the readers, what they report back, and the sizes past which they refuse."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TextIO

from extractor.errors import InputError, SetupError, TooLargeError
from extractor.readers.times import DateOrder
from extractor.readers.values import pick
from extractor.records import Transcript
from extractor.text.strings import printable

MAX_RECORD_CHARACTERS = 32 * 2**20
"""One JSON record, one table row or one plain-text file."""
MAX_MESSAGES = 100_000
TOO_MANY = f"the conversation has over {MAX_MESSAGES:,} messages; split it"
MAX_GROUP_BYTES = 128 * 2**20
"""All the rows, spans or comments of one conversation."""

ENTRY_POINT_GROUP = "episode_extractor.readers"
BUILT_IN = (
    *("chat", "chatgpt", "claude-ai", "claude-code", "codex", "gemini-cli", "copilot-cli", "cursor"),
    *("openclaw", "opencode", "atif", "adk", "vapi", "langsmith", "langfuse", "otel", "zendesk", "intercom"),
    *("slack", "table", "text", "langgraph"),
)
_ALIASES = {
    **dict.fromkeys(("native", "openai", "anthropic", "langchain", "sharegpt", "swe-agent", "cline"), "chat"),
    **dict.fromkeys(("csv", "tsv", "xlsx"), "table"),
    "qwen-code": "claude-code",
    "whatsapp": "text",
}


def check_count(messages: int) -> None:
    if messages > MAX_MESSAGES:
        raise TooLargeError(TOO_MANY)


def too_large(what: str, limit: int = MAX_RECORD_CHARACTERS) -> str:
    return f"{what} is over the limit of {limit >> 20} MB; split it"


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Settles what cannot be detected. The defaults detect everything."""

    format: str | None = None
    """A reader's name, in place of detection."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """Which table column holds what, such as `{"text": "Body", "conversation": "Case"}`."""
    agents: Sequence[str] = ()
    """The speakers who are the agent. Other unrecognised speakers are then users."""
    date_order: DateOrder | None = None
    """How to read 03/04/2021: `dmy` or `mdy`."""


def typed_columns(texts: Iterable[str], field_name: str) -> dict[str, str]:
    """`ReadOptions.columns` from texts such as `text=Body, speaker=From`, typed into `field_name`."""
    columns = {}
    for text in texts:
        # A comma separates only where the next `part=` begins, so a heading may hold one.
        for entry in filter(None, re.split(r",(?=\s*\w+\s*=)", text.strip(", "))):
            part, _, heading = entry.partition("=")
            if not heading.strip():
                raise InputError(f"{field_name} takes part=heading pairs, like text=Body; got {entry!r}")
            columns[part.strip().lower()] = heading.strip()
    return columns


def typed_agents(texts: Iterable[str]) -> tuple[str, ...]:
    """`ReadOptions.agents` from lists of names. Each text also counts whole, for a name like "Lee, Sam"."""
    names = (name.strip() for text in texts for name in (text, *text.split(",")))
    return tuple(dict.fromkeys(filter(None, names)))


@dataclass(frozen=True)
class ReadProblem:
    """A part of the input that was not read, or a warning about a part that was."""

    place: str
    """`file:line`, or the file alone."""
    cause: str
    """What happened and what to do. It never quotes the conversation."""
    is_warning: bool = False
    """False if a conversation, or a whole file, was not read."""

    def __str__(self) -> str:
        return printable(f"{self.place}: {'warning: ' if self.is_warning else ''}{self.cause}")


ReadFunction = Callable[[TextIO, str], Iterable[Transcript | ReadProblem | Mapping[str, object]]]
AddedReader = tuple[ReadFunction, Callable[[str], bool] | None]
_added: dict[str, AddedReader] = {}


def register_reader(name: str, read: ReadFunction, *, detect: Callable[[str], bool] | None = None) -> None:
    """Add a text format. It takes the place of any other reader with that name.

    `read(text, file_name)` gets the unpacked and decoded file. It yields `Transcript`s, native records or
    `ReadProblem`s, and raises `InputError` to refuse the file. `detect(head)` gets the file's first part and
    is asked before the built-in readers; without it, the reader runs only when the format is named.
    """
    _added[name.lower()] = (read, detect)


def added_readers() -> Mapping[str, AddedReader]:
    """The `read` and `detect` of each registered reader, by its name."""
    _import_installed_readers()
    return _added


def format_named(name: str) -> str:
    names = _ALIASES | {known: known for known in (*BUILT_IN, *added_readers())}
    if found := pick(names, name.lower(), name.lower().replace("_", "-")):
        return str(found)
    raise InputError(f"there is no format {name!r}; choose one of {', '.join([*BUILT_IN, *_added])}")


@cache
def _import_installed_readers() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            cause = f"the reader plug-in {entry.value} cannot be imported ({error}); repair or uninstall it"
            raise SetupError(cause) from error
