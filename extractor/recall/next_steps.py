"""Count what agents did at moments like the present, and which of those calls often failed."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractor.recall.alignment import Alignment
from extractor.recall.shelf import Shelf, Source
from extractor.recall.trails import CALL, COMMAND, LOOK, Trail, likeness_among, word_count
from extractor.records import Step
from extractor.records.episode import Hit
from extractor.records.moments import Caution, NextStep
from extractor.sharing.strict import WITHHELD

NEXT_STEPS = 3
MOMENTS = 50
"""How many of the most similar moments vote."""

# How alike the words of two moves are when they are one step. Calls other than commands go by their tool.
SAME_WORDS = 0.62
SAME_COMMAND = 0.9
SAME_LONG_REPLY = 0.45
LONG_REPLY = 16
"""In words. A longer reply leaves more room to say the same in other ways."""

AS_GOOD_A_WORDING = 0.85
SOURCES_TRIED = 4

# Thinner evidence than this is not told.
LEAST_CASES = 2
LEAST_SHARE = 0.01
LEAST_SHARE_TOGETHER = 0.15
LEAST_AGREEMENT = 0.12
"""At least one of the steps must have been taken in this share of the cases."""

# In how many cases, and in what share of them, a call must have failed in one way to be warned of.
# Less is needed when the call is about to be made.
FAILURES_IF_IMMINENT = (2, 0.3)
FAILURES_OTHERWISE = (3, 0.5)
IMMINENT_SHARE = 0.15


@dataclass(frozen=True)
class Tally:
    """One thing that several cases did. Its sources are tried in order until one may be shown."""

    sources: list[Source]
    support: int
    out_of: int = 0


def likely_steps(alignment: Alignment, voters: Collection[str], at_hand: Collection[str]) -> list[Tally]:
    """The steps that the `voters` took next, best first. `at_hand` are the episodes that are read anyway."""
    if not alignment.present.is_agents_turn:
        return []
    may_vote = np.array([name in voters for name in alignment.ids], bool)[alignment.cases]
    moments, weights = _moments(alignment, may_vote & (alignment.moves["failed"] == 0))
    moves = alignment.moves[moments]
    cases = alignment.cases[moments]
    alike = likeness_among(moves["did"])
    is_same = _are_the_same(moves, alike)
    agreement = is_same * (1 + alike)
    tallies: list[Tally] = []
    told_share = 0.0
    while len(tallies) < NEXT_STEPS and weights.sum() >= LEAST_SHARE:
        leader = (agreement @ weights * (weights > 0)).argmax()
        members = np.flatnonzero(is_same[leader] & (weights > 0))
        support = len(set(cases[members].tolist()))
        share = weights[members].sum()
        weights[members] = 0
        # Telling an agent that others went on to read some file would not help it.
        if support >= LEAST_CASES and share >= LEAST_SHARE and moves["kind"][leader] != LOOK:
            sources = {alignment.source(moments[at]): float(alike[leader, at]) for at in members}
            tallies.append(Tally(_by_wording(sources, at_hand), support, len(set(cases.tolist()))))
            told_share += share
    is_backed = any(tally.support >= LEAST_AGREEMENT * tally.out_of for tally in tallies)
    return tallies if is_backed and told_share >= LEAST_SHARE_TOGETHER else []


def likely_failures(alignment: Alignment) -> list[Tally]:
    """The call, if any, that is still to come and has most often failed in one way."""
    moves = alignment.moves
    present = alignment.present
    failing = np.flatnonzero((moves["error"] != 0) & ((moves["kind"] == CALL) | (moves["kind"] == COMMAND)))
    occurrences = {
        (int(moves["tool"][at]), int(moves["error"][at]), int(alignment.cases[at])): int(at)
        for at in failing[::-1]
    }
    met = {present.error, *present.trail["error"].tolist()}
    for (tool, error), support in Counter(found[:2] for found in occurrences).most_common():
        if support < LEAST_CASES or error in met:
            continue
        out_of = len(set(alignment.cases[moves["tool"] == tool].tolist()))
        is_imminent = _is_imminent(alignment, tool)
        least, share = FAILURES_IF_IMMINENT if is_imminent else FAILURES_OTHERWISE
        if support >= max(least, share * out_of) and (is_imminent or tool not in present.trail["tool"]):
            places = sorted(at for found, at in occurrences.items() if found[:2] == (tool, error))
            return [Tally([alignment.source(at) for at in places], support, out_of)]
    return []


def next_steps(tallies: Sequence[Tally], shelf: Shelf) -> list[NextStep]:
    found: dict[str, NextStep] = {}
    for tally, episode, (step, *_) in told(tallies, shelf):
        deed = step.model_dump(include={"kind", "text", "tool", "arguments"})
        # Two replies may have differed only in what was withheld.
        found.setdefault(str(deed), NextStep(**origin(tally, episode, step), **deed, out_of=tally.out_of))
    return list(found.values())


def cautions(tallies: Sequence[Tally], shelf: Shelf) -> list[Caution]:
    return [
        Caution(**origin(tally, episode, step), failed=step, error=step.error or "", out_of=tally.out_of)
        for tally, episode, (step, *_) in told(tallies, shelf)
        if step.error != WITHHELD
    ]


def told(tallies: Sequence[Tally], shelf: Shelf) -> Iterator[tuple[Tally, Hit, list[Step]]]:
    """Each tally that the viewer may be told of, with the episode and the steps that tell it."""
    for tally in tallies:
        if shown := next(filter(None, map(shelf.shown_steps, tally.sources[:SOURCES_TRIED])), None):
            yield tally, *shown


def origin(tally: Tally, episode: Hit, step: Step) -> dict[str, Any]:
    """The fields of a `Precedent`."""
    return {
        "support": tally.support,
        "episode_id": episode.id,
        "conversation_id": episode.conversation_id,
        "message": step.message,
        "user": episode.user,
    }


def _are_the_same(moves: Trail, alike: NDArray[np.float32]) -> NDArray[np.bool_]:
    is_long = word_count(moves["did"]) >= LONG_REPLY
    bars = np.select([moves["kind"] >= COMMAND, is_long], [SAME_COMMAND, SAME_LONG_REPLY], SAME_WORDS)
    is_same = (moves["tool"][:, None] == moves["tool"]) & (alike >= np.maximum(bars[:, None], bars))
    return np.asarray(is_same | np.eye(len(moves), dtype=bool))


def _by_wording(likenesses: Mapping[Source, float], at_hand: Collection[str]) -> list[Source]:
    """The most typical first, but one that is read anyway goes before others that are hardly better."""

    def merit(source: Source) -> float:
        is_convenient = source.episode_id in at_hand and likenesses[source] >= AS_GOOD_A_WORDING
        return round(likenesses[source], 3) + is_convenient

    return sorted(likenesses, key=merit, reverse=True)


def _moments(alignment: Alignment, among: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The moves that fit best, and their shares of the vote."""
    fitting = np.flatnonzero(among & np.isfinite(alignment.fits))
    moments = fitting[(-alignment.fits[fitting]).argsort(kind="stable")[:MOMENTS]]
    weights = np.exp(alignment.fits[moments])
    return moments, weights / (weights.sum() or 1)


def _is_imminent(alignment: Alignment, tool: int) -> bool:
    if alignment.present.is_awaiting_a_result:
        return bool(alignment.present.trail["tool"][-2] == tool)
    moments, weights = _moments(alignment, np.ones(len(alignment.moves), bool))
    return bool(weights[alignment.moves["tool"][moments] == tool].sum() >= IMMINENT_SHARE)
