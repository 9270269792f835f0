"""Line a live conversation up with past cases: how like the present is the moment before each past move?"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from extractor.recall.shelf import Source
from extractor.recall.trails import CALL, MOVE, Trail, likeness, moves
from extractor.recall.words import error_key
from extractor.records import Message, Step, StoredEpisode
from extractor.text import facts
from extractor.text.logs import error_line
from extractor.text.tools import error_text, is_error

# What makes two moments alike. `benchmarks/recall_moments.py` shows what a change to these does.
JUST_HEARD = 4.0
JUST_DONE = 2.4
DONE_BEFORE_THAT = 1.5
ALL_HEARD = 6.5
ALL_DONE = 3.0
CASE_SCORE = 0.9
DISTANCE = -1.3
# What makes a move fit, whatever moment it came from.
ANSWERS_THE_WORDS = 1.3
CALL_WAS_ANNOUNCED = 2.5
CALL_WAS_MADE = -0.6

LEAST_RESEMBLANCE = 0.3
"""Unless what was just heard or just done is this alike, a past moment is no such moment at all."""
DOUBT = 2.0
"""An example is shown from its first moment that fits within this much of its best."""

Sketches = NDArray[np.uint64]


@dataclass(frozen=True)
class Present:
    """Where a live conversation stands, in the form in which past cases are stored."""

    trail: Trail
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
            trail=moves(steps, said_before),
            error=_error_at_the_end(messages, redact),
            is_agents_turn=bool(messages) and messages[-1].role != "assistant",
            is_awaiting_a_result=bool(messages and messages[-1].tool_calls),
        )


class Alignment:
    """The moves of some cases, end to end, beside the present."""

    def __init__(self, present: Present, trails: Mapping[str, Trail], scores: Mapping[str, float]) -> None:
        self.present = present
        self.ids = list(trails)
        self.moves = np.frombuffer(b"".join([trail.tobytes() for trail in trails.values()]), MOVE)
        lengths = np.array([len(trail) for trail in trails.values()], np.intp)
        self.cases = np.repeat(np.arange(len(lengths)), lengths)
        self._positions = np.arange(len(self.moves)) - (lengths.cumsum() - lengths)[self.cases]
        self._case_scores = np.array([scores.get(name, 0.0) for name in trails])

    @cached_property
    def fits(self) -> NDArray[np.float64]:
        """For each move, the log of how likely it is to be the next one, up to a constant."""
        now = self.present.trail
        did = np.ascontiguousarray(self.moves["did"])
        heard = np.ascontiguousarray(self.moves["heard"])
        just_did = self._earlier(did)
        # The last move is the empty one that is to come, and it stands in for moves before the first.
        just_did_now = now["did"][-2 if len(now) > 1 else -1]
        did_before_that = now["did"][-3 if len(now) > 2 else -1]
        just_heard = likeness(heard, now["heard"][-1])
        just_done = likeness(just_did, just_did_now)
        was_made = (self.moves["tool"][:, None] == now["tool"]).any(axis=1)
        is_a_call = self.moves["kind"] == CALL
        call_fits = CALL_WAS_ANNOUNCED * likeness(did, just_did_now) + CALL_WAS_MADE * was_made
        fits = (
            JUST_HEARD * just_heard
            + JUST_DONE * just_done
            + DONE_BEFORE_THAT * likeness(self._earlier(just_did), did_before_that)
            + ALL_HEARD * likeness(self._so_far(heard), np.bitwise_or.reduce(now["heard"]))
            + ALL_DONE * likeness(self._so_far(just_did), np.bitwise_or.reduce(now["did"]))
            + CASE_SCORE * self._case_scores[self.cases]
            + DISTANCE * np.abs(np.log((self._positions + 1) / len(now)))
            + ANSWERS_THE_WORDS * likeness(did, now["heard"][-1])
            + is_a_call * call_fits
        )
        both_begin = (self._positions == 0) & (len(now) == 1)
        return np.where(both_begin | (np.maximum(just_heard, just_done) >= LEAST_RESEMBLANCE), fits, -np.inf)

    def source(self, move: int) -> Source:
        return Source(self.ids[self.cases[move]], (int(self.moves["step"][move]),))

    def reached(self, episode: StoredEpisode) -> int:
        """The number of the message with the episode's first step that is still to come, or 0."""
        if episode.id not in self.ids or len(self.present.trail) == 1:
            return 0
        own = np.flatnonzero(self.cases == self.ids.index(episode.id))
        fits_well = self.fits[own] >= self.fits[own].max() - DOUBT
        best = own[fits_well.argmax()]
        place = self.moves["step"][best]
        return episode.steps[place].message if self._positions[best] and place < len(episode.steps) else 0

    def _earlier(self, sketches: Sketches) -> Sketches:
        """Each move gets the sketch of the move before it in its case."""
        shifted = np.roll(sketches, 1, axis=0)
        shifted[self._positions == 0] = 0
        return shifted

    def _so_far(self, sketches: Sketches) -> Sketches:
        """Each move gets the words of its own sketch and of all before it in its case."""
        united = sketches.copy()
        # The reach doubles in each round, which takes far fewer rounds than there are cases.
        reach = 1
        while len(later := np.flatnonzero(self._positions >= reach)):
            united[later] |= united[later - reach]
            reach *= 2
        return united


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
