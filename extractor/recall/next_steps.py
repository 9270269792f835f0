"""Line a live conversation up with past cases, and count what agents did at moments like the present."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from extractor.recall.embedding import dot_products, unit
from extractor.recall.fixes import LEAST_PEOPLE, SOURCES_TRIED, precedent, ways_past
from extractor.recall.trails import (
    CALL,
    COMMAND,
    LATELY,
    LOOK,
    MOVE,
    Moves,
    Present,
    Show,
    Trail,
    freshness,
    recent,
    steps_at,
    tool_hash,
)
from extractor.records import Step
from extractor.records.moments import Caution, Fix, NextStep
from extractor.sharing import WITHHELD

# What makes two moments alike. `benchmarks/recall_moments.py` shows what a change to these does.
JUST_HEARD = 4.0
ALL_HEARD = 6.0
JUST_DONE = 3.0
CASE_SCORE = 6.0
DISTANCE = -1.3
CALL_WAS_ANNOUNCED = 3.5
"""The agent's last words name the tool, as in "Shall I cancel the reservation?"."""

SAME_REQUEST = 2.5
"""By `ALL_HEARD` and `CASE_SCORE`, a case that fits this much worse than the second best has no say."""
LEAST_RESEMBLANCE = 0.2
"""Unless what was just heard or just done is this alike, a past moment is no such moment at all."""
DOUBT = 2.0
"""A moment that fits within this much of the best may as well be the best."""

NEXT_STEPS = 3
MOMENTS = 80
"""How many of the most similar moments vote."""

# How alike the words of two moves are when they are one step. Calls other than commands go by their tool.
SAME_WORDS = 0.62
SAME_COMMAND = 0.9
SAME_LONG_REPLY = 0.45
LONG_REPLY = 16
"""In words. A longer reply leaves more room to say the same in other ways."""
RARITY_PRIOR = 30
"""It keeps a word from counting for nothing just because the few sketches at hand all have it."""
AS_GOOD = 0.85

# Thinner evidence than this is not told.
LEAST_SHARE = 0.01
LEAST_SHARE_TOGETHER = 0.15
LEAST_AGREEMENT = 0.12
"""At least one of the steps must have been taken in this share of the cases."""

# In how many cases, and in what share of them, a call must have failed in one way to be warned of.
# Less is needed when the call is about to be made.
FAILURES_IF_IMMINENT = (2, 0.3)
FAILURES_OTHERWISE = (3, 0.5)
IMMINENT_SHARE = 0.15

Sketches = NDArray[np.uint64]


class _Tally(NamedTuple):
    """One thing that several people's cases did."""

    moves: list[int]
    """They are tried in this order until the viewer may be shown one."""
    backers: list[Trail]
    out_of: int


class Precedents:
    """What past cases say about the present moment: next steps, fixes and cautions.

    It works on `trails` alone, so that only the few episodes in `episode_ids` need to be read. `scores` has
    the similar cases and `with_error` those that met the present error. `tools` are those that the agent is
    offered, if that is known, and `at_hand` the episodes that are read anyway.
    """

    def __init__(
        self,
        present: Present,
        trails: Mapping[str, bytes],
        scores: Mapping[str, float],
        with_error: Iterable[str] = (),
        *,
        tools: Collection[str] | None = None,
        at_hand: Collection[str] = (),
    ) -> None:
        def read(ids: Iterable[str]) -> list[Trail]:
            return [Trail.read(name, trails[name]) for name in ids if trails.get(name)]

        # A reply, or an action of a recorded task, needs no tool.
        offered = None if tools is None else [0, *map(tool_hash, tools)]
        self._present = present
        self._cases = read(scores)
        # The moves of all the cases, end to end.
        self._moves = np.frombuffer(b"".join([case.moves.tobytes() for case in self._cases]), MOVE)
        lengths = np.array([len(case.moves) for case in self._cases], np.intp)
        self._case_of = np.repeat(np.arange(len(lengths)), lengths)
        self._positions = np.arange(len(self._moves)) - (lengths.cumsum() - lengths)[self._case_of]
        of_moves = np.array([scores[case.episode_id] for case in self._cases], np.float64)[self._case_of]
        self._heard = _heard_so_far(self._moves, self._positions)
        heard_now = np.bitwise_or.reduce(present.moves["heard"])
        request = CASE_SCORE * of_moves + ALL_HEARD * _likeness(self._heard, heard_now)
        self._unsaid = ~(heard_now | np.bitwise_or.reduce(present.moves["did"]))
        self._fits = request + _fits(present.moves, self._moves, self._positions)
        requests = np.zeros(len(lengths))
        np.maximum.at(requests, self._case_of, request)
        # Not the very best, since one case in the very same words would silence all its peers.
        runner_up = min(np.sort(requests)[-LEAST_PEOPLE:], default=0)
        self._has_a_say = (requests >= runner_up - SAME_REQUEST)[self._case_of]
        if offered is not None:
            self._has_a_say &= np.isin(self._moves["tool"], offered)

        self._ways = ways_past(present.error, read(with_error), offered) if present.error else []
        self._steps = self._likely_steps(at_hand) if present.is_agents_turn else []
        self._failures = [] if self._ways else self._likely_failures()

    @property
    def episode_ids(self) -> list[str]:
        cases = [self._case(tally.moves[0]) for tally in (*self._steps, *self._failures)]
        return [case.episode_id for case in (*cases, *(way.sources[0].case for way in self._ways))]

    def next_steps(self, show: Show) -> list[NextStep]:
        found: dict[str, NextStep] = {}
        for origin, step in self._told(self._steps, show):
            deed = step.model_dump(include={"kind", "text", "tool", "arguments"})
            # Two replies may have differed only in what was withheld.
            found.setdefault(str(deed), NextStep(**origin, **deed))
        return list(found.values())

    def fixes(self, show: Show) -> list[Fix]:
        return [fix for way in self._ways if (fix := way.as_fix(show))]

    def cautions(self, show: Show) -> list[Caution]:
        return [
            Caution(**origin, failed=step, error=step.error)
            for origin, step in self._told(self._failures, show)
            if step.error and step.error != WITHHELD
        ]

    def reached(self, episode_id: str) -> int:
        """The number of the message with the episode's first step that is still to come, or 0."""
        own = np.flatnonzero(self._moves_of(case.episode_id == episode_id for case in self._cases))
        if not len(own) or len(self._present.moves) == 1:
            return 0
        best = own[(self._fits[own] >= self._fits[own].max() - DOUBT).argmax()]
        return int(self._moves["place"][best][0]) if self._positions[best] else 0

    def _case(self, move: int) -> Trail:
        return self._cases[int(self._case_of[move])]

    def _cases_of(self, moves: NDArray[Any]) -> list[Trail]:
        return [self._cases[at] for at in dict.fromkeys(self._case_of[moves].tolist())]

    def _moves_of(self, of_cases: Iterable[float]) -> NDArray[Any]:
        """Each move gets the value of its case."""
        return np.array(list(of_cases))[self._case_of]

    def _told(self, tallies: Sequence[_Tally], show: Show) -> Iterator[tuple[dict[str, Any], Step]]:
        for tally in tallies:
            for move in tally.moves[:SOURCES_TRIED]:
                episode = show(self._case(move).episode_id)
                if episode and (steps := steps_at([tuple(self._moves["place"][move].tolist())], episode)):
                    yield precedent(tally.backers, tally.out_of, episode, steps[0]), steps[0]
                    break

    def _votes(self, *, only_sound: bool) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The recent moves that fit best, the best first, and their shares of the vote."""
        is_fit = self._moves_of(case.is_sound or not only_sound for case in self._cases).astype(bool)
        fitting = np.flatnonzero(is_fit & self._has_a_say & np.isfinite(self._fits))
        fitting = fitting[(-self._fits[fitting]).argsort(kind="stable")]
        if not len(fitting):
            return fitting, np.zeros(0)
        # Only cases that really had this moment say what "lately" is, so an old and rare one keeps its say.
        close = recent(self._cases_of(fitting[self._fits[fitting] >= self._fits[fitting[0]] - 2 * DOUBT]))
        people = {case.person for case in close}
        others = (case for case in self._cases_of(fitting) if case.person not in people)
        voters = {*close, *recent(others, since=min(close[0].time - LATELY, close[-1].time))}
        says = self._moves_of(freshness(case, close[0]) * (case in voters) for case in self._cases)
        moments = fitting[says[fitting] > 0][:MOMENTS]
        weights = np.exp(self._fits[moments]) * says[moments]
        return moments, weights / weights.sum()

    def _likely_steps(self, at_hand: Collection[str]) -> list[_Tally]:
        """The steps that sound cases took next, best first."""
        moments, weights = self._votes(only_sound=True)
        moves = self._moves[moments]
        cases = [self._case(move) for move in moments.tolist()]
        # A case whose step went wrong had such a moment, and backs nothing.
        weights[moves["is_wrong"] > 0] = 0
        alike = _likeness_among(moves["did"])
        is_same = _are_the_same(moves, alike)
        agreement = is_same * (1 + alike)
        groups: list[tuple[list[int], float]] = []
        while len(groups) < NEXT_STEPS and weights.sum() >= LEAST_SHARE:
            leader = int((agreement @ weights * (weights > 0)).argmax())
            members = np.flatnonzero(is_same[leader] & (weights > 0)).tolist()
            share = float(weights[members].sum())
            weights[members] = 0
            # The most typical wording first, but one that is read anyway before others hardly better.
            typical = alike[leader].round(3).tolist()
            handy = {at for at in members if cases[at].episode_id in at_hand and typical[at] >= AS_GOOD}
            members.sort(key=lambda at: -typical[at] - (at in handy))
            # Telling an agent that others went on to read some file would not help it.
            is_telling = share >= LEAST_SHARE and moves["kind"][leader] != LOOK
            is_telling = is_telling and not self._was_asked_for_only_then(moments[members])
            if is_telling and len({cases[at] for at in members}) >= LEAST_PEOPLE:
                groups.append((members, share))
        # A case may have several such moments. It counts for one step, that of its best.
        listed = sorted((at for members, _ in groups for at in members), reverse=True)
        counted = set({cases[at]: at for at in listed}.values())
        tallies = []
        told_share = 0.0
        for members, share in groups:
            if len(backers := [cases[at] for at in members if at in counted]) >= LEAST_PEOPLE:
                tallies.append(_Tally(moments[members].tolist(), backers, len(set(cases))))
                told_share += share
        is_backed = any(len(tally.backers) >= LEAST_AGREEMENT * tally.out_of for tally in tallies)
        return tallies if is_backed and told_share >= LEAST_SHARE_TOGETHER else []

    def _was_asked_for_only_then(self, calls: NDArray[np.intp]) -> bool:
        """Whether all those users said a word of the tool's name, such as "cancel", and nobody has here."""
        first = self._moves[calls[0]]
        asked = first["did"] & np.bitwise_and.reduce(self._heard[calls])
        return bool(first["kind"] == CALL and (asked & self._unsaid).any())

    def _likely_failures(self) -> list[_Tally]:
        """The call, if any, that is still to come and has lately most often failed in one way."""
        moves, present = self._moves, self._present
        is_a_call = self._has_a_say & ((moves["kind"] == CALL) | (moves["kind"] == COMMAND))
        met = {0, present.error, *present.moves["error"].tolist()}
        failures: dict[tuple[int, int], dict[Trail, int]] = defaultdict(dict)
        for at in np.flatnonzero(is_a_call & (moves["error"] != 0)).tolist():
            if (error := int(moves["error"][at])) not in met:
                failures[int(moves["program"][at]), error].setdefault(self._case(at), at)
        for (program, _), by_case in sorted(failures.items(), key=lambda pair: -len(pair[1])):
            callers = recent(self._cases_of(is_a_call & (moves["program"] == program)))
            failing = [case for case in callers if case in by_case]
            is_imminent = len(failing) >= LEAST_PEOPLE and self._is_imminent(program)
            least, share = FAILURES_IF_IMMINENT if is_imminent else FAILURES_OTHERWISE
            is_to_come = is_imminent or program not in present.moves["program"]
            failed, called = (sum(freshness(one, callers[0]) for one in some) for some in (failing, callers))
            if is_to_come and len(failing) >= least and failed >= share * called:
                return [_Tally([by_case[case] for case in failing], failing, len(callers))]
        return []

    def _is_imminent(self, program: int) -> bool:
        if self._present.is_awaiting_a_result:
            return bool(self._present.moves["program"][-2] == program)
        moments, weights = self._votes(only_sound=False)
        return bool(weights[self._moves["program"][moments] == program].sum() >= IMMINENT_SHARE)


def _heard_so_far(moves: Moves, positions: NDArray[np.intp]) -> Sketches:
    """All that the user had said, up to each move."""
    heard = moves["heard"].copy()
    # The reach doubles in each round, which takes far fewer rounds than there are cases.
    reach = 1
    while len(later := np.flatnonzero(positions >= reach)):
        heard[later] |= heard[later - reach]
        reach *= 2
    return heard


def _fits(now: Moves, moves: Moves, positions: NDArray[np.intp]) -> NDArray[np.float64]:
    """How like the present the moment before each past move is, as the log of its weight in a vote."""
    # The last move is the empty one that is to come, and it stands in for a move before the first.
    just_did_now = now["did"][-2 if len(now) > 1 else -1]
    just_heard = _likeness(moves["heard"], now["heard"][-1])
    alike = _likeness(moves["did"], just_did_now)
    just_done = alike[np.arange(len(moves)) - 1] * (positions > 0)
    fits = (
        JUST_HEARD * just_heard
        + JUST_DONE * just_done
        + DISTANCE * np.abs(np.log((positions + 1) / len(now)))
        + CALL_WAS_ANNOUNCED * alike * (moves["kind"] == CALL)
    )
    both_begin = (positions == 0) & (len(now) == 1)
    return np.where(both_begin | (np.maximum(just_heard, just_done) >= LEAST_RESEMBLANCE), fits, -np.inf)


def _are_the_same(moves: Moves, alike: NDArray[np.float32]) -> NDArray[np.bool_]:
    bars = np.where(_word_count(moves["did"]) >= LONG_REPLY, SAME_LONG_REPLY, SAME_WORDS)
    bars[moves["kind"] >= COMMAND] = SAME_COMMAND
    is_same = (moves["program"][:, None] == moves["program"]) & (alike >= np.maximum(bars[:, None], bars))
    return np.asarray(is_same | np.eye(len(moves), dtype=bool))


def _likeness(sketches: Sketches, other: Sketches) -> NDArray[np.float32]:
    """The cosine of sets of words, from 0 to 1. The last axis holds a sketch, and the others broadcast."""
    scale = np.sqrt(_word_count(sketches) * _word_count(other)).clip(1)
    return np.asarray(_word_count(sketches & other) / scale, np.float32)


def _likeness_among(sketches: Sketches) -> NDArray[np.float32]:
    """Of each with each. A word counts for less the more of them have it."""
    words = np.unpackbits(np.ascontiguousarray(sketches).view(np.uint8), axis=1).astype(np.float32)
    words = unit(words * np.log((len(words) + RARITY_PRIOR) / (words.sum(axis=0) + 0.5)))
    return dot_products(words, words)


def _word_count(sketches: Sketches) -> NDArray[np.float32]:
    return np.asarray(np.bitwise_count(sketches) @ np.ones(sketches.shape[-1], np.float32))
