"""No silent loss: whatever holds text or a call is read, is known bookkeeping, or gets a warning."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from extractor.readers.content import Content
from extractor.readers.envelopes import CONTENT_KEYS
from extractor.readers.options import ReadProblem
from extractor.readers.problems import Doubt, Found, Origin
from extractor.readers.values import Fields, snake_case

NO_AGENT_TURN = (
    "the conversation has no turn of the agent; if the source has one, check it with `episodes read`, "
    "and name the agent with --agent"
)

_SPEECH_KEYS = frozenset(
    """content contents text message parts body utterance prompt reply answer output result response
    observation transcript arguments args input command function function_call tool_calls""".split()
)
_LIKE_STEPS = re.compile(r"tool|function|calls?$|observation|children|replies")
# These fields look like steps, but are read, repeat what is read, or only list the tools on offer.
_KNOWN_TOOL_FIELDS = frozenset(
    """tool_calls invalid_tool_calls tool_call_chunks function_call tool_invocations
    tools functions tool_choice tool_definitions""".split()
)
_SAFE_NAME = re.compile(r"[A-Za-z$][\w.:/$-]{0,59}", re.ASCII)
_MAX_DEPTH = 6
_MAX_OTHER_PLACES = 3


def holds_speech(value: object, key: str = "", depth: int = 0) -> bool:
    """Whether there is text or a call anywhere in `value`, as opposed to ids, counts and settings."""
    if isinstance(value, str):
        return key in _SPEECH_KEYS and bool(value.strip())
    if depth >= _MAX_DEPTH:
        return False
    if isinstance(value, list):
        return any(holds_speech(member, key, depth + 1) for member in value)
    if not isinstance(value, dict) or not value:
        return False
    is_call = key in ("arguments", "args", "function", "function_call", "tool_calls")
    return is_call or any(holds_speech(v, snake_case(str(k)), depth + 1) for k, v in value.items())


def unknown_kind(noun: str, kind: str) -> str:
    """The warning for a line, a block or the like that no reader knows."""
    return f"a {noun} of the unknown kind {_shown(kind)} holds text or a call, and was left out"


def unread_in_message(fields: Fields, pieces: Sequence[Content]) -> Iterator[str]:
    """A warning for each block or field of a message that holds text or calls and is not in `pieces`."""
    for piece in pieces:
        yield from (unknown_kind("block", kind) for kind, block in piece.unknown if holds_speech(block))
    is_empty = not any(piece.text or piece.calls or piece.results or piece.reasoning for piece in pieces)
    for key, value in fields.items():
        is_suspect = _may_hold_steps(key) or (is_empty and key not in CONTENT_KEYS and key != "extra")
        if is_suspect and holds_speech(value, snake_case(str(key))):
            yield f"the field {_shown(str(key))} of a message holds text or a call, and was left out"


@lru_cache(maxsize=1024)
def _may_hold_steps(key: object) -> bool:
    name = snake_case(str(key))
    return name not in _KNOWN_TOOL_FIELDS and bool(_LIKE_STEPS.search(name))


def _shown(name: str) -> str:
    """Only an identifier is quoted, so that a warning never holds a transcript's words."""
    return name if _SAFE_NAME.fullmatch(name) else "(unnamed)"


@dataclass
class _Places:
    shown: list[Origin] = field(default_factory=list)
    count: int = 0


class Ledger:
    """Gathers the doubts of one `read` call, so that a thousand alike become one warning."""

    def __init__(self) -> None:
        self._places: dict[str, _Places] = {}

    def note(self, doubt: Doubt) -> None:
        places = self._places.setdefault(doubt.cause, _Places())
        places.count += 1
        if len(places.shown) <= _MAX_OTHER_PLACES:
            places.shown.append(doubt.origin)

    def inspect(self, found: Found) -> None:
        """A conversation in which the agent never speaks is the usual sign of a misread file."""
        messages = found.transcript.messages
        if messages and all(message.role != "assistant" for message in messages):
            self.note(Doubt(found.origin, NO_AGENT_TURN))

    def warnings(self) -> Iterator[ReadProblem]:
        for cause, places in self._places.items():
            first_place, *others = places.shown
            unlisted = places.count - len(places.shown)
            also = "; ".join(map(str, others))
            if unlisted:
                also += f"; and {unlisted:,} more"
            yield first_place.warning(f"{cause} (also at {also})" if also else cause)
