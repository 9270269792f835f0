"""The relevant episodes in order, and the choice of the first few."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Match:
    """An episode that was chosen, and why."""

    episode_id: str
    score: float | None
    """From 0 to 1, and comparable among the matches of one conversation in one scope."""
    why: str
    copy_of: str | None = None
    """The better match that this one nearly repeats. Copies come after all distinct matches."""


@dataclass(frozen=True)
class Ranking:
    """The relevant episodes, best first. `why` and `copies_of` take a place in this order."""

    ids: Sequence[str] = ()
    scores: Sequence[float] = ()
    """Empty when the order is not by similarity."""
    proven: Collection[str] = ()
    """The neighbours that are successes, and were reached in a sound way."""
    neighbours: Mapping[str, float] = field(default_factory=dict)
    """The scores of the matches, and of the candidates that missed the cut-off but score nearly as well."""
    may_go_on: bool = False
    """Whether a wider search could find more."""
    why: Callable[[int], str] = lambda at: ""
    copies_of: Callable[[int], Sequence[int]] = lambda at: ()

    def places(self, count: int, accept: Callable[[str], bool] = bool) -> tuple[list[int], dict[int, int]]:
        """The first `count` accepted episodes that repeat no other, and the originals of those that do."""
        distinct: list[int] = []
        originals: dict[int, int] = {}
        for at, episode_id in enumerate(self.ids):
            if len(distinct) >= count:
                break
            if at not in originals and accept(episode_id):
                distinct.append(at)
                originals = {copy: at for copy in self.copies_of(at) if copy > at} | originals
        return distinct, originals

    def first(
        self, count: int, accept: Callable[[str], bool] = bool, *, keeps_copies: bool = False
    ) -> list[Match]:
        """With `keeps_copies`, near-copies fill the places that distinct matches leave."""
        distinct, originals = self.places(count, accept)
        matches = [
            Match(self.ids[at], self.scores[at] if self.scores else None, self.why(at)) for at in distinct
        ]
        for at in sorted(originals) if keeps_copies else ():
            if len(matches) < count and accept(self.ids[at]):
                # A copy scores no more than the match before it, so that sorting by score keeps it behind.
                score = min(self.scores[at], matches[-1].score or 0)
                matches.append(Match(self.ids[at], score, self.why(at), self.ids[originals[at]]))
        return matches
