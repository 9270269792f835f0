"""What got past an error in the cases that met it, and how often it did not."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from extractor.recall.trails import Attempt, Show, Trail, freshness, recent, steps_at, stored_trail
from extractor.records import Step, StoredEpisode
from extractor.records.moments import Fix

FIXES = 2
LEAST_PEOPLE = 2
"""Behind a next step, a caution, a second way past an error, or a call that deletes something."""
SOURCES_TRIED = 4


class _Try(NamedTuple):
    """An attempt, in its case."""

    case: Trail
    attempt: Attempt

    @property
    def gists(self) -> frozenset[int]:
        """It is empty for a mere second try."""
        return frozenset(call.gist for call in self.attempt.calls if call.gist)


@dataclass(frozen=True)
class Way:
    """Some very calls, and how they have done lately against one error. A person's latest try counts."""

    sources: list[_Try]
    """The tries that made these calls and no others, newest first."""
    worked: list[Trail]
    failed: list[Trail]

    def merit(self, latest: Trail) -> float:
        good, bad = (sum(freshness(case, latest) for case in cases) for cases in (self.worked, self.failed))
        return good * good / (good + bad)

    def as_fix(self, show: Show) -> Fix | None:
        """None if the viewer may not see the calls."""
        counted = self.worked or self.failed
        for case, attempt in self.sources[:SOURCES_TRIED]:
            episode = show(case.episode_id)
            steps = episode and steps_at([attempt.failed, *(call.place for call in attempt.calls)], episode)
            if episode and steps:
                return Fix(
                    **precedent(counted, len(self.worked) + len(self.failed), episode, steps[0]),
                    error=steps[0].error or "",
                    failed=steps[0],
                    steps=steps[1:],
                    worked=bool(self.worked),
                    failed_since=bool(self.failed) and self.failed[0].time > counted[0].time,
                )
        return None


def precedent(cases: Sequence[Trail], out_of: int, episode: StoredEpisode, step: Step) -> dict[str, Any]:
    """The fields of a `Precedent` that happened in these cases, and is told by a step of one of them."""
    counts = {"support": len(cases), "out_of": out_of, "last_seen": max(case.time for case in cases)}
    origin = {"episode_id": episode.id, "conversation_id": episode.conversation_id, "user": episode.user}
    return {**counts, **origin, "message": step.message}


def ways_past(error: int, cases: Iterable[Trail], tools: Collection[int] | None = None) -> list[Way]:
    """The best ways past an error, or else the one most often tried in vain.

    `tools` are the hashes of those that the agent is offered, if that is known.
    """
    tries = [_Try(case, attempt) for case in cases for attempt in case.attempts() if attempt.error == error]
    if tools is not None:
        tries = [one for one in tries if all(call.tool in tools for call in one.attempt.calls)]
    return _best_ways(tries)


def scope_fixes(episodes: Iterable[StoredEpisode], show: Show) -> list[Fix]:
    """The best way past each error that these episodes got past, the best supported first."""
    tries: dict[int, list[_Try]] = defaultdict(list)
    for episode in episodes:
        if any(step.error for step in episode.steps) and (stored := stored_trail(episode)):
            case = Trail.read(episode.id, stored)
            for attempt in case.attempts():
                tries[attempt.error].append(_Try(case, attempt))
    ways = [way for some in tries.values() for way in _best_ways(some)[:1] if way.worked]
    fixes = filter(None, (way.as_fix(show) for way in ways))
    return sorted(fixes, key=lambda fix: (-fix.support, fix.error, fix.episode_id))


def _best_ways(tries: Sequence[_Try]) -> list[Way]:
    # Within a case too, the last try comes first.
    tries = sorted(_without_risks(tries), key=lambda one: (one.case.time, one.case.episode_id))[::-1]
    working = dict.fromkeys(one.gists for one in tries if one.attempt.worked)
    # If a case got by with fewer of the calls, the others only came between.
    least = [gists for gists in working if not any(other and other < gists for other in working)]
    ways = [way for gists in least if (way := _way(gists, tries, worked=True)).worked]
    if ways:
        best, *others = sorted(ways, key=lambda way: -way.merit(tries[0].case))[:FIXES]
        return [best, *(way for way in others if len(way.worked) >= LEAST_PEOPLE)]
    vain = dict.fromkeys(one.gists for one in tries if not one.attempt.worked)
    ways = [way for gists in vain if not (way := _way(gists, tries, worked=False)).worked]
    return sorted(ways, key=lambda way: (-len(way.failed), -len(way.sources[0].gists)))[:1]


def _way(gists: frozenset[int], tries: Sequence[_Try], *, worked: bool) -> Way:
    """`tries` come newest first."""
    made = [one for one in tries if gists <= one.gists and bool(gists) == bool(one.gists)]
    verdicts = {one.case: one.attempt.worked for one in reversed(made)}
    counted = recent(verdicts)
    return Way(
        sources=[one for one in made if one.gists == gists and one.attempt.worked == worked],
        worked=[case for case in counted if verdicts[case]],
        failed=[case for case in counted if not verdicts[case]],
    )


def _without_risks(tries: Sequence[_Try]) -> list[_Try]:
    """One case alone is no reason to tell an agent to throw work away."""
    made = {(gist, one.case.person) for one in tries if one.attempt.worked for gist in one.gists}
    people = Counter(gist for gist, _ in made)
    kept = []
    for case, attempt in tries:
        calls = [call for call in attempt.calls if not call.is_risky or people[call.gist] >= LEAST_PEOPLE]
        rest = _Try(case, attempt._replace(calls=calls))
        # With its only change gone, the try would claim that a second run was enough.
        if rest.gists or calls == attempt.calls:
            kept.append(rest)
    return kept
