"""Line a live conversation up with past cases, and count what agents did at moments like the present."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractor.recall.embedding import unit
from extractor.recall.fixes import SOURCES_TRIED, ways_past
from extractor.recall.trails import (
    CALL,
    COMMAND,
    LOOK,
    MOVE,
    Moves,
    Place,
    Present,
    Show,
    Trail,
    freshness,
    lately,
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

SAME_REQUEST = 0.4
"""A case needs this much of the second best score to have a say."""
SAME_OPENING = 0.75
"""The same, for a first move: there the request is all that two moments have in common."""
LEAST_RESEMBLANCE = 0.3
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
AS_GOOD_A_WORDING = 0.85

# Thinner evidence than this is not told.
LEAST_PEOPLE = 2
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
Indices = NDArray[np.intp]
Weights = NDArray[np.float64]


@dataclass(frozen=True)
class _Tally:
    """One thing that several people's cases did. Its sources are tried in order until one may be shown."""

    sources: list[tuple[str, Place]]
    support: int
    out_of: int
    last_seen: datetime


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

        offered = None if tools is None else set(map(tool_hash, tools))
        self._alignment = _Alignment(present, read(scores), scores, offered)
        self._ways = ways_past(present.error, read(with_error), offered) if present.error else []
        self._steps = _likely_steps(self._alignment, at_hand) if present.is_agents_turn else []
        self._failures = [] if self._ways else _likely_failures(self._alignment)

    @property
    def episode_ids(self) -> list[str]:
        tallies = (*self._steps, *self._failures)
        return [*(way.episode_id for way in self._ways), *(tally.sources[0][0] for tally in tallies)]

    def next_steps(self, show: Show) -> list[NextStep]:
        found: dict[str, NextStep] = {}
        for origin, step in _told(self._steps, show):
            deed = {"kind": step.kind, "text": step.text, "tool": step.tool, "arguments": step.arguments}
            # Two replies may have differed only in what was withheld.
            found.setdefault(str(deed), NextStep(**origin, **deed))
        return list(found.values())

    def fixes(self, show: Show) -> list[Fix]:
        return [fix for way in self._ways if (fix := way.as_fix(show))]

    def cautions(self, show: Show) -> list[Caution]:
        return [
            Caution(**origin, failed=step, error=step.error)
            for origin, step in _told(self._failures, show)
            if step.error and step.error != WITHHELD
        ]

    def reached(self, episode_id: str) -> int:
        """The number of the message with the episode's first step that is still to come, or 0."""
        alignment = self._alignment
        ids = [case.episode_id for case in alignment.cases]
        if episode_id not in ids or len(alignment.present.moves) == 1:
            return 0
        own = np.flatnonzero(alignment.case_of == ids.index(episode_id))
        if not len(own):
            return 0
        best = own[(alignment.fits[own] >= alignment.fits[own].max() - DOUBT).argmax()]
        return int(alignment.moves["message"][best]) if alignment.positions[best] else 0


class _Alignment:
    """The moves of some cases, end to end, beside the present."""

    def __init__(
        self, present: Present, cases: list[Trail], scores: Mapping[str, float], offered: set[int] | None
    ) -> None:
        self.present = present
        self.cases = cases
        self.moves = np.frombuffer(b"".join([case.moves.tobytes() for case in cases]), MOVE)
        lengths = np.array([len(case.moves) for case in cases], np.intp)
        self.case_of = np.repeat(np.arange(len(cases)), lengths)
        self.positions = np.arange(len(self.moves)) - (lengths.cumsum() - lengths)[self.case_of]
        self._scores = np.array([scores[case.episode_id] for case in cases], np.float64)[self.case_of]
        least = SAME_OPENING if len(present.moves) == 1 else SAME_REQUEST
        # Not the very best, since one case in the very same words would silence all its peers.
        runner_up = min(sorted(scores.values())[-LEAST_PEOPLE:], default=0)
        self.has_a_say = self._scores >= least * runner_up
        if offered is not None:
            self.has_a_say &= np.isin(self.moves["tool"], [*offered, 0])

    @cached_property
    def fits(self) -> Weights:
        """For each move, the log of how likely it is to be the next one, up to a constant."""
        now = self.present.moves
        did = np.ascontiguousarray(self.moves["did"])
        heard = np.ascontiguousarray(self.moves["heard"])
        just_did = np.roll(did, 1, axis=0)
        just_did[self.positions == 0] = 0
        # The last move is the empty one that is to come, and it stands in for a move before the first.
        just_did_now = now["did"][-2 if len(now) > 1 else -1]
        just_heard = _likeness(heard, now["heard"][-1])
        just_done = _likeness(just_did, just_did_now)
        fits = (
            JUST_HEARD * just_heard
            + ALL_HEARD * _likeness(self._so_far(heard), np.bitwise_or.reduce(now["heard"]))
            + JUST_DONE * just_done
            + CASE_SCORE * self._scores
            + DISTANCE * np.abs(np.log((self.positions + 1) / len(now)))
            + CALL_WAS_ANNOUNCED * _likeness(did, just_did_now) * (self.moves["kind"] == CALL)
        )
        both_begin = (self.positions == 0) & (len(now) == 1)
        return np.where(both_begin | (np.maximum(just_heard, just_done) >= LEAST_RESEMBLANCE), fits, -np.inf)

    def case(self, move: int) -> Trail:
        return self.cases[int(self.case_of[move])]

    def source(self, move: int) -> tuple[str, Place]:
        return self.case(move).episode_id, (int(self.moves["message"][move]), int(self.moves["nth"][move]))

    def votes(self, among: NDArray[np.bool_]) -> tuple[Indices, Weights]:
        """The recent moves that fit best, the best first, and their shares of the vote."""
        fitting = np.flatnonzero(among & self.has_a_say & np.isfinite(self.fits))
        fitting = fitting[(-self.fits[fitting]).argsort(kind="stable")]
        if not len(fitting):
            return fitting, np.zeros(0)
        # Only cases that really had this moment say what "lately" is, so an old and rare one keeps its say.
        close = fitting[self.fits[fitting] >= self.fits[fitting[0]] - 2 * DOUBT]
        like_this = [self.cases[at] for at in set(self.case_of[close].tolist())]
        since, latest = lately(like_this), max(case.occurred for case in like_this)
        # A person has one say, with the latest of their cases that had this moment.
        says = {case.person: case for case in reversed(self.cases)}
        says |= {case.person: case for case in sorted(like_this, key=lambda case: case.occurred)}
        case_weights = np.array(
            [
                freshness(case.occurred, latest) * (case.occurred >= since and says[case.person] is case)
                for case in self.cases
            ]
        )
        moments = fitting[case_weights[self.case_of[fitting]] > 0][:MOMENTS]
        weights = np.exp(self.fits[moments]) * case_weights[self.case_of[moments]]
        return moments, weights / weights.sum()

    def _so_far(self, sketches: Sketches) -> Sketches:
        """Each move gets the words of its own sketch and of all before it in its case."""
        united = sketches.copy()
        # The reach doubles in each round, which takes far fewer rounds than there are cases.
        reach = 1
        while len(later := np.flatnonzero(self.positions >= reach)):
            united[later] |= united[later - reach]
            reach *= 2
        return united


def _likely_steps(alignment: _Alignment, at_hand: Collection[str]) -> list[_Tally]:
    """The steps that sound cases took next, best first."""
    is_sound = np.array([case.is_sound for case in alignment.cases], bool)[alignment.case_of]
    moments, weights = alignment.votes(is_sound)
    moves = alignment.moves[moments]
    cases = alignment.case_of[moments].tolist()
    # A case whose step went wrong had such a moment, and backs nothing.
    weights[moves["is_wrong"]] = 0
    alike = _likeness_among(moves["did"])
    is_same = _are_the_same(moves, alike)
    agreement = is_same * (1 + alike)
    groups: list[tuple[int, list[int], float]] = []
    while len(groups) < NEXT_STEPS and weights.sum() >= LEAST_SHARE:
        leader = int((agreement @ weights * (weights > 0)).argmax())
        members = np.flatnonzero(is_same[leader] & (weights > 0)).tolist()
        share = float(weights[members].sum())
        weights[members] = 0
        # Telling an agent that others went on to read some file would not help it.
        is_telling = share >= LEAST_SHARE and moves["kind"][leader] != LOOK
        if is_telling and len({cases[at] for at in members}) >= LEAST_PEOPLE:
            groups.append((leader, members, share))
    # A case may have several such moments. It counts for one step, that of its best.
    listed = sorted((at for _, members, _ in groups for at in members), reverse=True)
    counted = set({cases[at]: at for at in listed}.values())
    tallies = []
    told_share = 0.0
    for leader, members, share in groups:
        backers = [alignment.case(moments[at]) for at in members if at in counted]
        if len(backers) >= LEAST_PEOPLE:
            sources = {alignment.source(moments[at]): float(alike[leader, at]) for at in members}
            last_seen = max(case.time for case in backers)
            tallies.append(_Tally(_by_wording(sources, at_hand), len(backers), len(set(cases)), last_seen))
            told_share += share
    is_backed = any(tally.support >= LEAST_AGREEMENT * tally.out_of for tally in tallies)
    return tallies if is_backed and told_share >= LEAST_SHARE_TOGETHER else []


def _likely_failures(alignment: _Alignment) -> list[_Tally]:
    """The call, if any, that is still to come and has lately most often failed in one way."""
    moves = alignment.moves
    present = alignment.present
    is_a_call = alignment.has_a_say & ((moves["kind"] == CALL) | (moves["kind"] == COMMAND))
    is_new = ~np.isin(moves["error"], [0, present.error, *present.moves["error"].tolist()])
    failures: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for at in np.flatnonzero(is_a_call & is_new).tolist():
        by_case = failures[int(moves["program"][at]), int(moves["error"][at])]
        by_case.setdefault(int(alignment.case_of[at]), at)
    for (program, _), by_case in sorted(failures.items(), key=lambda pair: -len(pair[1])):
        if len(by_case) < LEAST_PEOPLE:
            break
        callers = set(alignment.case_of[is_a_call & (moves["program"] == program)].tolist())
        recent = _latest_of_each_person(alignment.cases, callers)
        failing = [by_case[case] for case in recent if case in by_case]
        is_imminent = _is_imminent(alignment, program)
        least, share = FAILURES_IF_IMMINENT if is_imminent else FAILURES_OTHERWISE
        is_to_come = is_imminent or program not in present.moves["program"]
        if is_to_come and len(failing) >= max(least, share * len(recent)):
            sources = [alignment.source(at) for at in failing]
            return [_Tally(sources, len(failing), len(recent), alignment.case(failing[0]).time)]
    return []


def _latest_of_each_person(cases: Sequence[Trail], among: Iterable[int]) -> list[int]:
    """Those that are recent, newest first."""
    latest: dict[int, int] = {}
    for at in sorted(among, key=lambda at: -cases[at].occurred):
        latest.setdefault(cases[at].person, at)
    since = lately([cases[at] for at in latest.values()])
    return [at for at in latest.values() if cases[at].occurred >= since]


def _is_imminent(alignment: _Alignment, program: int) -> bool:
    if alignment.present.is_awaiting_a_result:
        return bool(alignment.present.moves["program"][-2] == program)
    moments, weights = alignment.votes(alignment.has_a_say)
    return bool(weights[alignment.moves["program"][moments] == program].sum() >= IMMINENT_SHARE)


def _told(tallies: Sequence[_Tally], show: Show) -> Iterator[tuple[dict[str, Any], Step]]:
    """For each tally that the viewer may be told of, the fields of a `Precedent` and its step."""
    for tally in tallies:
        for episode_id, place in tally.sources[:SOURCES_TRIED]:
            if (episode := show(episode_id)) and (steps := steps_at([place], episode)):
                counts = {"support": tally.support, "out_of": tally.out_of, "last_seen": tally.last_seen}
                origin = {"episode_id": episode.id, "conversation_id": episode.conversation_id}
                yield counts | origin | {"message": steps[0].message, "user": episode.user}, steps[0]
                break


def _by_wording(
    likenesses: Mapping[tuple[str, Place], float], at_hand: Collection[str]
) -> list[tuple[str, Place]]:
    """The most typical first, but one that is read anyway goes before others that are hardly better."""

    def merit(source: tuple[str, Place]) -> float:
        is_convenient = source[0] in at_hand and likenesses[source] >= AS_GOOD_A_WORDING
        return round(likenesses[source], 3) + is_convenient

    return sorted(likenesses, key=merit, reverse=True)


def _are_the_same(moves: Moves, alike: NDArray[np.float32]) -> NDArray[np.bool_]:
    is_long = _word_count(moves["did"]) >= LONG_REPLY
    bars = np.select([moves["kind"] >= COMMAND, is_long], [SAME_COMMAND, SAME_LONG_REPLY], SAME_WORDS)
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
    return words @ words.T


_ONES = np.ones(MOVE["did"].shape, np.float32)


def _word_count(sketches: Sketches) -> NDArray[np.float32]:
    # A product is several times quicker than `sum` over so short an axis.
    return np.asarray(np.bitwise_count(sketches).astype(np.float32) @ _ONES)
