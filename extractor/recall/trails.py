"""A trail: what the index keeps of an episode's steps, so that cases can be compared without reading any.

It has a row for each move, with sketches of what the agent had just heard and of what it did, and a note
of each attempt to get past an error. It holds only hashes and places. After a change to its format, or to
how it is worked out, a migration must have the index rebuilt.
"""

import re
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import pairwise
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

LATELY = timedelta(days=30)
FEWEST_RECENT = 10
HALF_LIFE_DAYS = 14

# The kinds of move. An action is a step of a recorded task, and a look is a command that only reads.
REPLY, CALL, ACTION, COMMAND, LOOK = range(5)

MOVE = np.dtype(
    [
        ("heard", "<u8", SKETCH_BITS // 64),
        ("did", "<u8", SKETCH_BITS // 64),
        ("place", "<i8", 2),
        ("kind", "<u2"),
        # It failed, or it was a detour.
        ("is_wrong", "<u2"),
        # Hashes of the tool's name, and of that or else a command's program. They are 0 for other moves.
        ("tool", "<u4"),
        ("program", "<u4"),
        # The key of the error, or 0.
        ("error", "<i4"),
    ]
)
_HEADER = struct.Struct("<qI?I")

_TOKEN = re.compile(r"[^\W_]+|\?")
_GAP = re.compile(r"\d+ more steps, \d+ of them failed")
_SUGGESTS_A_WAY = re.compile(r"\b(?:try|retry|again|instead|go (?:on|ahead)|continue|proceed)\b", re.I)
_ID_OR_PATH = re.compile(r"[\d/@]|\.\w")
_RUNS_TESTS = re.compile(r"(?<!la)(?<!at)(?<!con)test|\b(?:tox|nox|jest|mocha|r?spec)\b")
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


@dataclass(eq=False, slots=True)
class Trail:
    """One past case, as read from the index."""

    episode_id: str
    time: datetime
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
        time = EPOCH + timedelta(microseconds=occurred)
        return cls(episode_id, time, person, is_sound, moves, stored[_HEADER.size + moves.nbytes :])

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
    # Unless the mistake is marked, it may be the very call that got past an error, such as an override.
    is_suspect = episode.conduct == "mistaken" and not unwanted
    attempts = [
        attempt
        for at, step in enumerate(steps)
        if step.error
        and (attempt := _attempt(steps, at, _sequel(steps, at, said_before, unwanted), is_proven))
        and not (attempt.worked and is_suspect)
    ]
    return header + moves.tobytes() + orjson.dumps(attempts, default=list)


def error_keys(episode: StoredEpisode) -> list[int]:
    """The keys under which the index finds the episode by its errors."""
    keys = dict.fromkeys(map(_key_of, standing_steps(episode)))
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


def recent(cases: Iterable[Trail], since: datetime | None = None) -> list[Trail]:
    """The cases that count, newest first: each person's latest, if it is no older than `since`.

    That is by default a month before the latest of all, or earlier if so short a time holds few.
    """
    latest: dict[int, Trail] = {}
    for case in sorted(cases, key=lambda case: case.time, reverse=True):
        latest.setdefault(case.person, case)
    kept = list(latest.values())
    if kept and not since:
        since = min(kept[0].time - LATELY, kept[:FEWEST_RECENT][-1].time)
    return [case for case in kept if since and case.time >= since]


def freshness(case: Trail, latest: Trail) -> float:
    """The weight of a case beside the latest one. Cases of one day weigh the same."""
    return float(0.5 ** (min(max((latest.time - case.time).days, 0), 365) / HALF_LIFE_DAYS))


def tool_hash(tool: str | None) -> int:
    return _hash(tool_name(tool))


def _sequel(steps: Sequence[Step], at: int, said_before: Mapping[int, str], unwanted: set[int]) -> list[int]:
    """The places of the calls that may answer an error: the next few, until the user wants something else."""
    failed = steps[at]
    matter = keywords(f"{failed.error} {failed.tool} {unquoted(failed.arguments)}")
    calls: list[int] = []
    for later, (before, step) in enumerate(pairwise(steps[at:]), at + 1):
        said = said_before.get(step.message) if step.message != before.message else None
        if len(calls) == REACH or (said and not _stays_on(matter, said, before.text)):
            break
        # A call that was made side by side with the failed one was no answer to its error.
        if step.kind != "reply" and step.message != failed.message and later not in unwanted:
            calls.append(later)
    return calls


def _stays_on(matter: set[str], said: str, replied: str) -> bool:
    """Whether a user's turn is still about the call that failed."""
    change = phrases.topic_change(said, replied)
    if change == "announced" or phrases.GIVING_UP.search(said):
        return False
    words = keywords(plain_words(said))
    return change == "none" or not words or bool(words & matter or _SUGGESTS_A_WAY.search(said))


def _attempt(steps: Sequence[Step], at: int, sequel: list[int], is_proven: bool) -> Attempt | None:
    """What was done about the error at a place, or None if the steps prove nothing either way."""
    failed = steps[at]
    error = _key_of(failed)
    if not error:
        return None

    def verdict(calls: list[int], *, worked: bool) -> Attempt:
        places = _places_of(steps)
        told = []
        for one in calls[-MOST_CALLS:]:
            step = steps[one]
            told.append(Call(places[one], tool_hash(step.tool), _news(step, failed), _is_risky(step, failed)))
        return Attempt(error, places[at], told, worked)

    def mending(calls: list[int]) -> list[int]:
        """Less those that only came between: all but any that name what the error names, else Git's."""
        bearing = [one for one in calls if _bears_on(steps[one], failed)]
        git = [one for one in calls if _is_risky(steps[one], failed) and _runs_git(steps[one])]
        return bearing or [one for one in calls if one not in git] or calls

    between: list[int] = []
    for later in sequel:
        step = steps[later]
        if _key_of(step) == error:
            tried = [one for one in between if not _is_a_passing_run(steps[one], failed)]
            return verdict([*tried, later], worked=False)
        if step.error:
            # The very same call now fails for another reason, so this error is behind it.
            if between and _key_of(step) and _is_a_retry(step, failed) and not _news(step, failed):
                return verdict(mending(between), worked=True)
        elif _is_a_retry(step, failed) or (step.result and _takes_the_place(step, failed)):
            return verdict([*mending(between), later], worked=True)
        elif not shell.only_reads(step.tool, step.arguments):
            between.append(later)
    if error in map(_key_of, steps[at + 1 :]):
        return None
    for count, one in enumerate(between):
        if _takes_the_place(steps[one], failed):
            return verdict([*mending(between[:count]), one], worked=True)
    # With no second try, only a good end shows that the next call was the way round. A shell is used for so
    # much else that a command must also have to do with the error.
    ways = [one for one in between if not command_of(steps[one]) or _bears_on(steps[one], failed)]
    return verdict(ways[:1], worked=True) if ways and is_proven else None


def _key_of(step: Step) -> int:
    return error_key(step.error) if step.error else 0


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
    # With the same program, other tests that pass say nothing about those that failed.
    if shell.program_of(command) == shell.program_of(first) or shell.edits_a_file(step.tool, step.arguments):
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


def _runs_git(*steps: Step) -> bool:
    return all("git " in (command_of(step) or "") for step in steps)


def _is_risky(step: Step, failed: Step) -> bool:
    is_related = _runs_git(step, failed) or _is_a_retry(step, failed) or _bears_on(step, failed)
    return shell.puts_work_away(command_of(step) or "") and not is_related


def _news(step: Step, failed: Step) -> int:
    """A hash that two cases share if they made the very same call. It is 0 for a mere second try."""
    if (gist := _gist(step, failed)) != _gist(failed, failed):
        return _hash(gist)
    # Only ids, amounts or paths differ, if anything does.
    changed = [name for name, value in step.arguments.items() if value != failed.arguments.get(name)]
    return 0 if command_of(step) else _hash(" ".join(sorted(changed)))


def _gist(step: Step, failed: Step) -> str:
    """A call's words, less its ids and paths. A command keeps those that the failed one did not name."""
    if not (command := command_of(step)):
        words = f"{step.tool or step.text} {unquoted(dict(sorted(step.arguments.items())))}".split()
        return " ".join(word for word in words if not _ID_OR_PATH.search(word))
    words = [*shell.without_prelude(command).split()[1:], *re.findall(r"\b[A-Z_]+=\S*", command)]
    named = {*(command_of(failed) or "").split(), *(failed.error or "").split()}
    kept = [word for word in words if not (word in named and _ID_OR_PATH.search(word))]
    return re.sub(r"(?<!\S)[/~]\S*/|\d{4,}", "", " ".join([shell.program_of(command), *kept]))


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
        keys = (tool_hash(step.tool), program, _key_of(step))
        rows.append((_sketch(heard), _sketch(deed), place, kind, bool(error) or at in unwanted, *keys))
    return np.array(rows, MOVE)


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


def _sketch(text: str) -> NDArray[np.uint64]:
    """A text's words as a set of bits. Small words such as "yes" count too."""
    tokens = _TOKEN.findall(plain_words(text).lower())[:SKETCHED_WORDS]
    return np.frombuffer(sum(set(map(_bit, tokens))).to_bytes(SKETCH_BITS // 8, "little"), "<u8")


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
