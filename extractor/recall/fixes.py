"""What got past an error in the cases that met it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from extractor.recall.next_steps import LEAST_CASES, Tally, origin, told
from extractor.recall.shelf import Shelf, Source
from extractor.recall.trails import CALL, LOOK, REPLY, Trail, likeness
from extractor.records.moments import Fix

CASES = 30
"""How many of the latest cases with an error are compared."""
FIXES = 2
REACH = 8
"""How many calls after an error may be its fix. Later ones are taken to be about something else."""
SAME_PURPOSE = 0.45
"""Commands this alike are two tries at one thing, as `bin/test a/b.py` and `pytest a/b.py` are."""
MOST_STEPS = 3


@dataclass(frozen=True)
class Recovery(Tally):
    """One way in which cases answered an error. Each source is the failed call and the calls after it."""

    worked: bool = True


@dataclass(frozen=True)
class _Sequel:
    """What one case did after the error, as places in its trail."""

    failed: int
    calls: list[int]
    worked: bool


def recoveries(error: int, trails: Mapping[str, Trail], is_proven: Mapping[str, bool]) -> list[Recovery]:
    """The commonest ways past the error, or else what was tried in vain. Earlier trails are preferred."""
    ways: dict[int, list[Source]] = {}
    in_vain = []
    for episode_id, trail in trails.items():
        if sequel := _best_sequel(error, trail, is_proven[episode_id]):
            source = Source(episode_id, tuple(trail["step"][[sequel.failed, *sequel.calls]].tolist()))
            if sequel.worked:
                ways.setdefault(int(trail["tool"][sequel.calls[-1]]), []).append(source)
            else:
                in_vain.append(source)
    if not ways:
        in_vain.sort(key=lambda source: -len(source.steps))
        return [Recovery(in_vain, len(in_vain), worked=False)] if in_vain else []
    commonest, *others = sorted(ways.values(), key=len, reverse=True)[:FIXES]
    return [
        Recovery(sorted(sources, key=lambda source: len(source.steps)), len(sources))
        for sources in [commonest, *(other for other in others if len(other) >= LEAST_CASES)]
    ]


def fixes(found: Sequence[Recovery], shelf: Shelf) -> list[Fix]:
    return [
        Fix(
            **origin(recovery, episode, failed),
            error=failed.error or "",
            failed=failed,
            steps=steps,
            worked=recovery.worked,
        )
        for recovery in found
        for _, episode, (failed, *steps) in told([recovery], shelf)
    ]


def _best_sequel(error: int, trail: Trail, is_success: bool) -> _Sequel | None:
    sequels = [_sequel(trail, at, is_success) for at in np.flatnonzero(trail["error"] == error).tolist()]
    return next((sequel for sequel in sequels if sequel.worked), sequels[0] if sequels else None)


def _sequel(trail: Trail, at: int, is_success: bool) -> _Sequel:
    failed = trail[at]
    later = np.arange(at + 1, len(trail))
    # Looking at files mends nothing, unless it was a look that failed.
    later = later[trail["kind"][later] != REPLY][:REACH]
    calls = [call for call in later.tolist() if trail["kind"][call] != LOOK or failed["kind"] == LOOK]
    helpful: list[int] = []
    for call in calls:
        move = trail[call]
        if move["error"] == failed["error"]:
            return _Sequel(at, [other for other in calls if other <= call][-MOST_STEPS:], worked=False)
        if move["failed"]:
            continue
        helpful.append(call)
        is_like_it = failed["kind"] != CALL and likeness(move["did"], failed["did"]) >= SAME_PURPOSE
        if move["tool"] == failed["tool"] or is_like_it:
            return _Sequel(at, helpful[-MOST_STEPS:], worked=True)
    # Without another try, a call of another kind counts only if the case then went well.
    if helpful and is_success and failed["error"] not in trail["error"][at + 1 :]:
        return _Sequel(at, helpful[:1], worked=True)
    return _Sequel(at, calls[:MOST_STEPS], worked=False)
