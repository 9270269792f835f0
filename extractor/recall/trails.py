"""A trail: what the index keeps of an episode's steps, so that cases can be compared without reading any.

It has a row for each move, with sketches of what the agent had just heard and of what it did, and a note
of each attempt to get past an error. It holds only hashes and places. After a change to its format, or to
how it is worked out, a migration must have the index rebuilt.
"""

import re
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from extractor.recall.steps import command_of, detours, other_messages_before, standing_steps, tool_name
from extractor.records import Message, Step, StoredEpisode
from extractor.records.base import EPOCH, microseconds
from extractor.sharing import WITHHELD
from extractor.text import facts, phrases, shell
from extractor.text.strings import unquoted
from extractor.text.tools import error_key, error_line, error_text, is_error
from extractor.text.words import keywords, plain_words

SKETCH_BITS = 512
SKETCHED_WORDS = 60
MOST_ERRORS = 64
REACH = 8
"""How many calls after an error may be its fix. Later ones are taken to be about something else."""
MOST_CALLS = 4
"""Of a fix. With more changes than this between two tries, nobody can say which of them mattered."""

DAY = 86_400_000_000
LATELY_DAYS = 30
FEWEST_RECENT = 10
HALF_LIFE_DAYS = 14

# The kinds of move. An action is a step of a recorded task, and a look is a command that only reads.
REPLY, CALL, ACTION, COMMAND, LOOK = range(5)

_FIELDS = [
    # With `nth`, a `Place`.
    ("message", "<u4"),
    ("nth", "<u2"),
    ("kind", "<u1"),
    # It failed, or it was a detour.
    ("is_wrong", "?"),
    # Hashes of the tool's name, and of that with the program for a command. They are 0 for other moves.
    ("tool", "<u4"),
    ("program", "<u4"),
    # The key of the error, or 0.
    ("error", "<i4"),
]
MOVE = np.dtype([("heard", "<u8", SKETCH_BITS // 64), ("did", "<u8", SKETCH_BITS // 64), *_FIELDS])
_PACKED_MOVE = np.dtype([("heard", f"S{SKETCH_BITS // 8}"), ("did", f"S{SKETCH_BITS // 8}"), *_FIELDS])
_HEADER = struct.Struct("<qI?I")

_TOKEN = re.compile(r"[^\W_]+|\?")
_GAP = re.compile(r"\d+ more steps, \d+ of them failed")
_SUGGESTS_A_WAY = re.compile(r"\b(?:try|retry|again|instead|go (?:on|ahead)|continue|proceed)\b", re.I)
_RUNS_TESTS = re.compile(r"test|\b(?:tox|nox|jest|mocha|r?spec)\b")
_END_OF_PROGRAM = re.compile(r"\s\d?[|>]|[;\n]|&&")

Moves = NDArray[np.void]
Show = Callable[[str], StoredEpisode | None]
"""Gives the episode with an id as the viewer may see it, or None."""
Place = tuple[int, int]
"""A step's message, and its rank among that message's calls from 1 (0 for a reply). It holds in any copy."""


class Call(NamedTuple):
    """One call of an attempt."""

    place: Place
    tool: int
    gist: int
    """A hash of the call without its ids and paths, or 0 if it only repeats the call that failed."""
    is_risky: bool
    """It throws work away or hands it on, and nothing ties it to the error."""


class Attempt(NamedTuple):
    """What one case did about an error, up to the next try of the call that failed."""

    error: int
    failed: Place
    calls: list[Call]
    worked: bool


@dataclass(frozen=True)
class Trail:
    """One past case, as read from the index."""

    episode_id: str
    occurred: int
    """In microseconds since 1970."""
    person: int
    """A hash of the user, or of the conversation if it has none."""
    is_sound: bool
    """It went well without a mistake, or the agent was right to refuse."""
    moves: Moves
    _attempts: bytes

    @classmethod
    def read(cls, episode_id: str, stored: bytes) -> "Trail":
        occurred, person, is_sound, count = _HEADER.unpack_from(stored)
        moves = np.frombuffer(stored, MOVE, count, _HEADER.size)
        return cls(episode_id, occurred, person, is_sound, moves, stored[_HEADER.size + moves.nbytes :])

    @property
    def time(self) -> datetime:
        return EPOCH + timedelta(microseconds=self.occurred)

    def attempts(self) -> list[Attempt]:
        return [
            Attempt(error, tuple(failed), [Call(tuple(place), *rest) for place, *rest in calls], worked)
            for error, failed, calls, worked in orjson.loads(self._attempts)
        ]


@dataclass(frozen=True)
class Present:
    """Where a live conversation stands, in the form in which past cases are stored."""

    moves: Moves
    """Its moves, and then an empty one for the move that is to come."""
    error: int
    """The key of the error that it ends on, or 0."""
    is_agents_turn: bool
    is_awaiting_a_result: bool

    @classmethod
    def of(cls, conversation: Sequence[Message], redact: Callable[[str], str]) -> "Present":
        messages = [message for message in conversation if message.role != "system"]
        said_before: dict[int, str] = {}
        said = ""
        for number, message in enumerate([*messages, Message(role="assistant", content="…")], 1):
            if message.role == "user":
                said = f"{said} {message.content}"
            elif message.role == "assistant" and (message.content.strip() or message.tool_calls) and said:
                said_before[number] = said
                said = ""
        steps = [*facts.steps(messages, 1, len(messages)), Step(message=len(messages) + 1, kind="reply")]
        return cls(
            moves=_moves(steps, said_before, set()),
            error=_error_at_the_end(messages, redact),
            is_agents_turn=bool(messages) and messages[-1].role != "assistant",
            is_awaiting_a_result=bool(messages and messages[-1].tool_calls),
        )


def stored_trail(episode: StoredEpisode) -> bytes:
    """What the index stores, and `Trail.read` reads. It is empty for an episode without steps."""
    steps = standing_steps(episode)
    if not steps:
        return b""
    said_before = _turns_before_steps(episode)
    unwanted = detours(episode)
    moves = _moves(steps, said_before, unwanted)
    is_proven = episode.purpose == "example" and episode.outcome == "success"
    person = _hash(f"user {episode.user}" if episode.user else f"conversation {episode.conversation_id}")
    is_sound = is_proven or episode.purpose == "limit"
    header = _HEADER.pack(microseconds(episode.occurred_at), person, is_sound, len(moves))
    attempts = list(_Attempts(steps, said_before, unwanted, is_proven))
    return header + moves.tobytes() + orjson.dumps(attempts, default=list)


def error_keys(episode: StoredEpisode) -> list[int]:
    """The keys under which the index finds the episode by its errors."""
    keys = dict.fromkeys(error_key(step.error) for step in standing_steps(episode) if step.error)
    return [key for key in keys if key][:MOST_ERRORS]


def _places_of(steps: Sequence[Step]) -> list[Place]:
    calls: Counter[int] = Counter()
    places = []
    for step in steps:
        calls[step.message] += step.kind == "tool"
        places.append((step.message, calls[step.message] if step.kind == "tool" else 0))
    return places


def steps_at(places: Sequence[Place], shown: StoredEpisode) -> list[Step] | None:
    """The steps at these places in a viewer's copy of an episode, or None if any is withheld."""
    steps = standing_steps(shown)
    by_place = dict(zip(_places_of(steps), steps, strict=True))
    found = [by_place[place] for place in places if place in by_place]
    # That a shell was given some command says nothing.
    return found if len(found) == len(places) and WITHHELD not in map(command_of, found) else None


def lately(cases: Sequence[Trail]) -> int:
    """The time from which these cases count: a month before the latest, or earlier if that leaves few."""
    times = sorted((case.occurred for case in cases), reverse=True)
    return min(times[0] - LATELY_DAYS * DAY, times[:FEWEST_RECENT][-1]) if times else 0


def freshness(occurred: int, latest: int) -> float:
    """The weight of a case beside the latest one. Cases of one day weigh the same."""
    return float(0.5 ** (min(max(latest - occurred, 0) // DAY, 365) / HALF_LIFE_DAYS))


def tool_hash(tool: str | None) -> int:
    return _hash(tool_name(tool))


class _Attempts:
    """Reads from an episode's steps what was done about each error, and whether that got past it."""

    def __init__(
        self, steps: Sequence[Step], said_before: Mapping[int, str], unwanted: set[int], is_proven: bool
    ) -> None:
        self._steps = steps
        self._places = _places_of(steps)
        self._errors = [error_key(step.error) if step.error else 0 for step in steps]
        self._said_before = said_before
        self._unwanted = unwanted
        self._is_proven = is_proven

    def __iter__(self) -> Iterator[Attempt]:
        for at, error in enumerate(self._errors):
            if error and (ending := self._ending(at)):
                calls, worked = ending
                yield Attempt(error, self._places[at], [self._call(at, call) for call in calls], worked)

    def _ending(self, at: int) -> tuple[list[int], bool] | None:
        """The calls and their verdict, or None if the steps prove nothing either way."""
        steps = self._steps
        failed = steps[at]
        between: list[int] = []
        for later in self._sequel(at):
            step = steps[later]
            is_retry = _is_a_retry(step, failed)
            if self._errors[later] == self._errors[at]:
                # A run that passed was not in vain, whatever came after it.
                tried = [one for one in between if not _is_a_passing_run(steps[one], failed)]
                return [*tried, later][-MOST_CALLS:], False
            if step.error:
                # The very same call now fails for another reason, so this error is behind it.
                if is_retry and self._errors[later] and _gist(step) == _gist(failed) and between:
                    return self._mending(at, between)[-MOST_CALLS:], True
            elif later in self._unwanted:
                continue
            elif is_retry or (step.result and _takes_the_place(step, failed)):
                return [*self._mending(at, between), later][-MOST_CALLS:], True
            elif _takes_the_place(step, failed) or not shell.only_reads(step.tool, step.arguments):
                between.append(later)
        if self._errors[at] in self._errors[at + 1 :]:
            return None
        if other_ways := [one for one in between if _takes_the_place(steps[one], failed)]:
            return [*self._mending(at, between[: between.index(other_ways[0])]), other_ways[0]], True
        # With no second try, only a good end shows that the next call was the way round. A shell is used
        # for so much else that a command must also have to do with the error.
        ways = [one for one in between if not command_of(steps[one]) or _bears_on(steps[one], failed)]
        return (ways[:1], True) if ways and self._is_proven else None

    def _sequel(self, at: int) -> Iterator[int]:
        """The next calls, until the user asks for something else."""
        failed = self._steps[at]
        matter = keywords(f"{failed.error} {failed.tool} {unquoted(failed.arguments)}")
        calls = 0
        for later, step in enumerate(self._steps[at + 1 :], at + 1):
            before = self._steps[later - 1]
            said = self._said_before.get(step.message) if step.message != before.message else None
            if calls == REACH or (said and not _stays_on(matter, said, before.text)):
                return
            # A call that was made side by side with the failed one was no answer to its error.
            if step.kind != "reply" and step.message != failed.message:
                calls += 1
                yield later

    def _mending(self, at: int, between: list[int]) -> list[int]:
        """Less those that only came between: all but any that name what the error names, else Git's."""
        steps = self._steps
        bearing = [one for one in between if _bears_on(steps[one], steps[at])]
        risky = [one for one in between if _is_risky(steps[one], steps[at])]
        others = [one for one in between if one not in risky or "git " not in (command_of(steps[one]) or "")]
        return bearing or others or between

    def _call(self, at: int, call: int) -> Call:
        step, failed = self._steps[call], self._steps[at]
        gist = 0 if _gist(step) == _gist(failed) and _is_a_retry(step, failed) else _hash(_gist(step))
        if not gist and not command_of(step):
            # Only ids or amounts differ, if anything does.
            changed = [name for name, value in step.arguments.items() if value != failed.arguments.get(name)]
            gist = _hash(" ".join(sorted(changed)))
        return Call(self._places[call], tool_hash(step.tool), gist, _is_risky(step, failed))


def _stays_on(matter: set[str], said: str, replied: str) -> bool:
    """Whether a user's turn is still about the call that failed."""
    change = phrases.topic_change(said, replied)
    if change == "announced" or phrases.GIVING_UP.search(said):
        return False
    words = keywords(plain_words(said))
    return change == "none" or not words or bool(words & matter or _SUGGESTS_A_WAY.search(said))


def _targets(command: str) -> set[str]:
    """What a command works on: its words but for the program and the flags."""
    words = _END_OF_PROGRAM.split(shell.without_prelude(command), 1)[0].split()[1:]
    return {word for word in words if not word.startswith("-")} - set(shell.program_of(command).split())


def _is_a_retry(step: Step, failed: Step) -> bool:
    """The same tool, or the same program on the same things or on everything."""
    command, first = command_of(step), command_of(failed)
    if not command or not first:
        return step.tool == failed.tool
    if shell.program_of(command) != shell.program_of(first):
        return False
    targets = _targets(command)
    # `pip install pyyaml` after `pip install yaml` corrects a word that the error itself names.
    return not targets or all(word in targets or word in (failed.error or "") for word in _targets(first))


def _takes_the_place(step: Step, failed: Step) -> bool:
    """Whether another program does the failed command's job, as `bin/test a.py` does for `pytest a.py`."""
    command, first = command_of(step), command_of(failed)
    if not command or not first or shell.puts_work_away(command):
        return False
    if shell.only_reads(step.tool, step.arguments) or shell.edits_a_file(step.tool, step.arguments):
        return False
    if shell.program_of(command) == shell.program_of(first):
        # Other tests that pass say nothing about those that failed.
        return False
    if step.result and _RUNS_TESTS.search(first):
        return True
    wanted = _targets(first) or set(shell.program_of(first).split()[1:])
    is_test_run = _RUNS_TESTS.search(first) and _RUNS_TESTS.search(shell.program_of(command))
    return bool(is_test_run or (wanted and "install" not in command and wanted <= set(command.split())))


def _is_a_passing_run(step: Step, failed: Step) -> bool:
    program = shell.program_of(command_of(step) or "")
    return bool((program and step.result) or _RUNS_TESTS.search(program) or _takes_the_place(step, failed))


def _bears_on(step: Step, failed: Step) -> bool:
    """Whether a call names something that the error names, as `pip install pyyaml` does for `yaml`."""
    call = (command_of(step) or f"{step.tool or step.text} {unquoted(step.arguments)}").lower()
    named = keywords(failed.error or "") - {"error", "failed", "command", "file", "found", "line"}
    return any(len(word) > 3 and word in call for word in named)


def _is_risky(step: Step, failed: Step) -> bool:
    command = command_of(step) or ""
    both_are_git = all("git " in one for one in (command, command_of(failed) or ""))
    is_related = both_are_git or _is_a_retry(step, failed) or _bears_on(step, failed)
    return shell.puts_work_away(command) and not is_related


def _gist(step: Step) -> str:
    """What makes two cases' calls the very same: their words, but for ids, numbers and paths."""
    if command := command_of(step):
        words = [shell.program_of(command), *shell.without_prelude(command).split()[1:]]
        words += re.findall(r"\b[A-Z_]+=\S*", command)
    else:
        words = f"{step.tool or step.text} {unquoted(dict(sorted(step.arguments.items())))}".split()
    return " ".join(word for word in words if not re.search(r"[\d/@]|\.\w", word))


def _moves(steps: Sequence[Step], said_before: Mapping[int, str], unwanted: set[int]) -> Moves:
    """`said_before` has what the user said just before the message with each number."""
    with_calls = {step.message for step in steps if step.kind == "tool"}
    said_before = dict(said_before)
    rows = []
    error = ""
    for at, (step, place) in enumerate(zip(steps, _places_of(steps), strict=True)):
        is_narration = step.kind == "reply" and step.message in with_calls
        if is_narration or (step.kind == "action" and _GAP.fullmatch(step.text)):
            continue
        kind, program, deed = _described(step)
        heard = said_before.pop(step.message, error)
        error = step.error or ""
        is_wrong = bool(error) or at in unwanted
        # A person may give a step any number.
        where = (place[0] % 2**32, place[1] % 2**16)
        keys = (tool_hash(step.tool), program, error_key(error) if error else 0)
        rows.append((_sketch(heard), _sketch(deed), *where, kind, is_wrong, *keys))
    return np.array(rows, _PACKED_MOVE).view(MOVE)


def _described(step: Step) -> tuple[int, int, str]:
    """The kind of move, the hash of its program, and the words of what it did."""
    if step.kind != "tool":
        return REPLY if step.kind == "reply" else ACTION, 0, step.text
    if command := command_of(step):
        kind = LOOK if shell.only_reads(step.tool, step.arguments) else COMMAND
        return kind, _hash(f"$ {shell.program_of(command)}"), command
    return CALL, _hash(step.tool or ""), step.tool or ""


def _hash(text: str) -> int:
    return zlib.crc32(text.encode())


def _sketch(text: str) -> bytes:
    """A text's words as a set of bits. Small words such as "yes" count too."""
    tokens = _TOKEN.findall(plain_words(text).lower())[:SKETCHED_WORDS]
    return reduce(or_, map(_bit, tokens), 0).to_bytes(SKETCH_BITS // 8, "little")


@lru_cache(maxsize=50_000)
def _bit(token: str) -> int:
    # Numbers and ids of one length are alike, and so are words that begin alike.
    shape = f"#{min(len(token), 6)}" if any(map(str.isdigit, token)) else token[:5]
    return 1 << _hash(shape) % SKETCH_BITS


def _turns_before_steps(episode: StoredEpisode) -> dict[int, str]:
    """The user's turns have no numbers, so they are dealt into the gaps between the steps' messages."""
    end = Step.model_construct(message=episode.last_message + 1, kind="reply")
    gaps = other_messages_before([*episode.steps, end], episode.first_message)
    # Any surplus of gaps is most likely the system messages at the start.
    surplus = sum(gaps.values()) - len(episode.user_turns)
    said: dict[int, str] = {}
    taken = 0
    for number, gap in gaps.items():
        if gap > 1 and not taken:
            gap = max(gap - max(surplus, 0), 1)
        if turns := episode.user_turns[taken : taken + gap]:
            said[number] = " ".join(turns)
        taken += gap
    return said


def _error_at_the_end(messages: Sequence[Message], redact: Callable[[str], str]) -> int:
    """Of the results that came back together, the last that failed. A user may also paste an error."""
    if messages and messages[-1].role == "user":
        return error_key(error_line(messages[-1].content[-4000:], facts.ERROR_LENGTH))
    for message in reversed(messages):
        if message.role != "tool":
            break
        if is_error(message):
            return error_key(redact(error_line(error_text(message), facts.ERROR_LENGTH)))
    return 0
