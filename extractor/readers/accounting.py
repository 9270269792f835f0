"""No silent loss: whatever holds text or a call is read, is known bookkeeping, or gets a warning.

Errors become reports with their place, so that reading goes on.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeVarTuple

from pydantic import ValidationError

from extractor.errors import InputError, describe_invalid
from extractor.readers.options import ReadProblem
from extractor.readers.values import Fields, pick, snake_case, unwrap_json
from extractor.records import Message, Transcript
from extractor.records.base import MAX_NESTING

TOO_DEEP = f"it is nested too deeply; the limit is {MAX_NESTING} levels"
UNEXPECTED_SHAPE = "it does not have the shape that its format documents"

_Arguments = TypeVarTuple("_Arguments")

NO_AGENT_TURN = (
    "the conversation has no turn of the agent; if the source has one, check it with `episodes read`, "
    "and name the agent with --agent"
)
_NO_CALLS = (
    "the conversation has tool results but no calls, which may be written in the agent's text in an unknown "
    "way; check it with `episodes read --json`"
)
# Under these names one word is text, and an object is a call's arguments or its result.
_PAYLOAD_KEYS = frozenset("arguments args input output result response observation function_call".split())
_TOOL_KEYS = (
    "tool",
    "tool_name",
    "toolName",
    "function",
    "function_name",
    "functionName",
    "action",
    "method",
)
_ARGUMENTS = re.compile(r"(?:\w+_)?(?:arguments|args|kwargs|params|parameters|payload|input|output|result)s?")
_SPEECH_KEYS = _PAYLOAD_KEYS.union(
    "content contents text message parts body utterance prompt reply answer transcript command".split()
)
_PROSE = re.compile(r"[^\W\d]\S{0,40}(?:\s+\S{1,40}){2}\s+[^\W\d]|[\u0e00-\u0e7f\u3040-\u9fff]{6}")
# What describes a message, and was not said in it.
_DESCRIPTIONS = re.compile(
    r"(?:\w+_)?(?:tools|functions|tool_choice|definitions|schema|format|usage|tokens|metadata|extra|citations"
    r"|annotations|logprobs|signature|id|at|date|time|timestamp|name|title|path|cwd|url|model|attachments"
    r"|files|source|author|sender|speaker|from|user|chunks)"
)
_SAFE_NAME = re.compile(r"[A-Za-z$][\w.:/$-]{0,59}", re.ASCII)
# A byte that its file's encoding lacks, or UTF-8 or another alphabet that was taken for Windows-1252.
_GARBLED = re.compile("\ufffd|[ÂÃ][\xa0-¿]|â€|[À-ÿ]{5}")
_MAX_DEPTH = 8
_MAX_PLACES = 4


class UnknownFormatError(InputError):
    """The file holds nothing that a reader knows. Inside a folder or an archive, that is only a warning."""


@dataclass(frozen=True, slots=True)
class Origin:
    """A place in the input."""

    file: str
    line: int | None = None
    item: int | None = None
    """The position in a JSON array, which may be all on one line."""
    message: int | None = None
    """The position in the record's list of messages."""

    def __str__(self) -> str:
        return " ".join(self._parts())

    def problem(self, cause: str, *, is_warning: bool = False) -> ReadProblem:
        place, *positions = self._parts()
        return ReadProblem(place, ": ".join([*positions, cause]), is_warning)

    def warning(self, cause: str) -> ReadProblem:
        return self.problem(cause, is_warning=True)

    def _parts(self) -> list[str]:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return [place, *(f"{noun} {n}" for noun, n in (("item", self.item), ("message", self.message)) if n)]


class Doubt(NamedTuple):
    """Something that a reader guessed or left out. Those with one cause become one warning."""

    origin: Origin
    cause: str
    is_urgent: bool = False
    """True if the user would want to stop the run. It is then given at once, and not at the end."""


class Found(NamedTuple):
    """A conversation, with where it starts."""

    origin: Origin
    transcript: Transcript


Item = Transcript | Found | ReadProblem | Doubt
"""What readers yield. `reported` turns each `Transcript` into a `Found`."""
Items = Iterable[Item] | None


def reported(origin: Origin, read: Callable[[*_Arguments], Items], *args: *_Arguments) -> Iterator[Item]:
    """What `read(*args)` yields, and then a problem if the input made it fail."""
    try:
        for item in read(*args) or ():
            yield Found(origin, item) if isinstance(item, Transcript) else item
    except (ValueError, RecursionError) as error:
        yield origin.problem(cause_of(error))
    except (TypeError, AttributeError, LookupError) as error:
        # One odd record must not end a run over a million.
        yield origin.problem(f"{UNEXPECTED_SHAPE} ({type(error).__name__}); check it against the source")


def cause_of(error: ValueError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return describe_invalid(error) if isinstance(error, ValidationError) else str(error)


def unread_fields(fields: Fields, read: Iterable[Message], known: Container[str] = ()) -> Iterator[str]:
    """A warning for each field whose text or call is in none of the messages that were made from it.

    This goes by the values and not by a list of fields, so it also catches what no reader has heard of.
    `known` names the fields that a reader leaves out on purpose.
    """
    for path in {path[0]: path for path in _Comparison(read, known).unread(fields)}.values():
        yield f"the field {_shown('.'.join(path[:3]))} holds text or a call, and was left out"


def holds_speech(value: object) -> bool:
    """Whether there is text or a call anywhere in `value`, as opposed to ids, counts and settings."""
    return any(_Comparison((), ()).unread(value))


def unknown_kind(noun: str, kind: str) -> str:
    """The warning for a line, an event or the like that no reader knows."""
    return f"a {noun} of the unknown kind {_shown(kind)} holds text or a call, and was left out"


class _Comparison:
    """Compares the values of a source with the messages that were read from it, in linear time."""

    def __init__(self, messages: Iterable[Message], known: Container[str]) -> None:
        self._known = known
        self._texts: dict[str | None, None] = {}  # a set that keeps its order
        for message in messages:
            calls = (str(part) for call in message.tool_calls for part in (call.name, call.arguments))
            self._texts |= dict.fromkeys([message.content, message.reasoning, message.name, *calls])

    def unread(self, value: object, *path: str, is_description: bool = False) -> Iterator[tuple[str, ...]]:
        """The paths of what was not read. Within a description, only a call counts."""
        key = snake_case(path[-1]) if path else ""
        if key in self._known or len(path) > _MAX_DEPTH or (isinstance(value, str) and value in self._texts):
            return
        is_description = is_description or bool(_DESCRIPTIONS.fullmatch(key))
        if isinstance(value := unwrap_json(value), str) and not is_description:
            if (key in _SPEECH_KEYS or _PROSE.search(value[:500])) and not self._has(value):
                yield path
        elif isinstance(value, list | tuple):
            for member in value:
                yield from self.unread(member, *path, is_description=is_description)
        elif isinstance(value, dict) and not (_ARGUMENTS.fullmatch(key) and str(value) in self._texts):
            members = {str(name): member for name, member in value.items() if member}
            is_data = key in _PAYLOAD_KEYS and not any(isinstance(m, dict | list) for m in members.values())
            if call := self._unread_call(value, is_nested=bool(path), is_description=is_description):
                yield (*path, call)
            elif members and is_data and not (is_description or any(map(self._has, members.values()))):
                yield path
            else:
                for name, member in members.items():
                    yield from self.unread(member, *path, name, is_description=is_description)

    def _unread_call(self, fields: Fields, *, is_nested: bool, is_description: bool) -> str | None:
        """The field with the arguments or the result of a tool that no message calls."""
        tool = pick(fields, *_TOOL_KEYS) or (is_nested and fields.get("name"))
        # A model, and a tool's definition, also have a name and parameters.
        keys = (key for key in map(snake_case, map(str, fields)) if not (is_description and "param" in key))
        keys = (key for key in keys if _ARGUMENTS.fullmatch(key) and key not in self._known)
        return next(keys, None) if isinstance(tool, str) and tool not in self._texts else None

    @cached_property
    def _runs(self) -> set[int]:
        """The hashes of each word that was read, and of each run of three."""
        words = _words_of(" ".join(filter(None, self._texts)))
        return set(map(hash, chain(words, zip(words, words[1:], words[2:], strict=False))))

    def _has(self, value: object) -> bool:
        """Readers trim and unwrap text, so it is enough that most runs of three words are there."""
        words = _words_of(str(value)[:2000])
        runs: Sequence[object] = list(zip(words, words[1:], words[2:], strict=False)) or words
        return sum(hash(run) in self._runs for run in runs) > len(runs) / 2 or not words


def _words_of(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"\\+[nrt]|</?[\w-]+>", " ", text))


def _shown(name: str) -> str:
    """Only an identifier is quoted, so that a warning never holds a transcript's words."""
    return name if _SAFE_NAME.fullmatch(name) else "(unnamed)"


def with_warnings(items: Iterable[Item]) -> Iterator[Transcript | ReadProblem]:
    """The results of one `read` call, in which a thousand like doubts have become one warning."""
    counts: Counter[str] = Counter()
    places: defaultdict[str, list[Origin]] = defaultdict(list)
    for item in items:
        if doubt := item if isinstance(item, Doubt) else _sign_of_misreading(item):
            counts[doubt.cause] += 1
            if doubt.is_urgent and counts[doubt.cause] == 1:
                yield doubt.origin.warning(doubt.cause)
            elif not doubt.is_urgent and counts[doubt.cause] <= _MAX_PLACES:
                places[doubt.cause].append(doubt.origin)
        if not isinstance(item, Doubt):
            yield item.transcript if isinstance(item, Found) else item
    for cause, (first_place, *others) in places.items():
        unlisted = counts[cause] - _MAX_PLACES
        also = "; ".join(map(str, others)) + (f"; and {unlisted:,} more" if unlisted > 0 else "")
        yield first_place.warning(f"{cause} (also at {also})" if also else cause)


def _sign_of_misreading(item: Item) -> Doubt | None:
    """What usually shows that a file was misread, whatever its format."""
    if not isinstance(item, Found) or not (messages := item.transcript.messages):
        return None
    roles = {message.role for message in messages}
    if any(m.role != "tool" and not m.content.isascii() and _GARBLED.search(m.content) for m in messages):
        return Doubt(item.origin, "some of its letters look garbled; if they are, save the file as UTF-8")
    if "assistant" not in roles:
        return Doubt(item.origin, NO_AGENT_TURN)
    has_calls = any(message.tool_calls for message in messages)
    return Doubt(item.origin, _NO_CALLS) if "tool" in roles and not has_calls else None
