"""Choose which episodes get the places in a block, and read the viewer's copies of them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from extractor.recall.ranking import Match, Ranking
from extractor.recall.steps import missing_tools, without_tools
from extractor.recall.words import is_same_advice
from extractor.records import Filters
from extractor.records.episode import Hit
from extractor.records.moments import Takeaway
from extractor.sharing import Sharer, Sharing
from extractor.storage.episodes import EPISODES
from extractor.storage.index import key
from extractor.storage.store import LangGraphStore

CASES = 12
"""A block tells of up to this many cases: the examples, the warnings, and the takeaways of the rest."""
FAR_BEHIND = 0.66
"""A case with less of the first one's score is likely about another problem, and gives only its takeaway."""
MOST_REFUSALS = 16
"""After this many episodes that may not be shown, no more of other users' are read in the hope of one."""

Reason = tuple[Literal["cut_off", "filter", "sharing", "duplicate", "budget"], str]
"""The `reason` and the `detail` of a `Miss`."""

_WITHHELD: Reason = ("sharing", "It is another user's, and sharing leaves nothing of it to show here.")
_NOT_STORED: Reason = ("filter", "The LangGraph store does not have it.")


@dataclass
class EpisodeCache:
    """The viewer's copies for one recall. A brief copy has no steps, and serves only for its takeaway."""

    store: LangGraphStore
    filters: Filters
    sharer: Sharer
    sharing: Sharing
    viewer: str | None
    said: Sequence[str]
    """What the viewer has said or met in this conversation."""
    copies: dict[tuple[str, bool], Hit | None] = field(default_factory=dict)
    """By the id, and whether it is brief."""
    _records: dict[str, Hit | None] = field(default_factory=dict)
    _refusals: int = 0

    def load(self, whole: Iterable[str], brief: Iterable[Match] = ()) -> bool:
        """Read those that are new, all at once. True if all of them can be shown."""
        wanted = [*((name, False) for name in whole), *((match.id, True) for match in brief)]
        new = [one for one in dict.fromkeys(wanted) if one not in self.copies]
        if unread := list(dict.fromkeys(name for name, _ in new if name not in self._records)):
            # From the store, so that one which was deleted there is not shown. It may lag behind the index.
            stored = map(Hit.model_validate, self.store.values(EPISODES, self.filters.scope or "", unread))
            self._records |= dict.fromkeys(unread)
            self._records |= {hit.id: hit for hit in stored if self.filters.admit(hit)}
        self.copies |= dict.fromkeys(new)
        for is_brief in {kind for _, kind in new}:
            hits = [hit for name, kind in new if kind == is_brief and (hit := self._records[name])]
            shared = self.sharer.show(self.viewer, hits, (), self.sharing, self.said, steps=not is_brief)
            for hit, copy in zip(hits, shared.episodes, strict=True):
                if copy and (copy.takeaway or not is_brief):
                    self.copies[hit.id, is_brief] = copy
                else:
                    self._refusals += 1
        return all(self.copies[one] for one in new)

    def shown(self, episode_id: str) -> Hit | None:
        """The copy with its steps, or None if there is nothing to show."""
        self.load([episode_id])
        return self.copies[episode_id, False]

    def missing_tools(self, offered: Collection[str] | None) -> set[str]:
        """Of all the cases that were read, since a warning may name a tool that only others called."""
        return missing_tools(filter(None, self._records.values()), offered)

    def takeaway(self, match: Match, missing: Collection[str]) -> Takeaway | None:
        """Of one that is loaded. It names none of the `missing` tools."""
        if not (copy := self.copies[match.id, True]):
            return None
        text = without_tools(copy.takeaway or "", missing)
        return Takeaway.of(copy.model_copy(update={"takeaway": text, "score": match.score}))

    def refusal(self, match: Match, is_brief: bool) -> Reason | None:
        """Why it cannot be shown, as far as is known without reading it."""
        if match.id not in self._records:
            is_hopeless = self._refusals >= MOST_REFUSALS and match.user not in (key(None), key(self.viewer))
            return _WITHHELD if is_hopeless else None
        if self._records[match.id] is None:
            return _NOT_STORED
        return None if self.copies.get((match.id, is_brief), True) else _WITHHELD


@dataclass
class Selection:
    """The episodes that get a place, best first, and the reasons of those that were passed over."""

    examples: list[Match] = field(default_factory=list)
    warnings: list[Match] = field(default_factory=list)
    takeaways: list[Match] = field(default_factory=list)
    passed_over: dict[str, Reason] = field(default_factory=dict)

    @property
    def shown_whole(self) -> list[str]:
        return [match.id for match in (*self.examples, *self.warnings)]


def select(
    matches: Sequence[Match], ranking: Ranking | None, cache: EpisodeCache, k: int, any_outcome: bool
) -> Selection:
    """Up to `k` examples and half as many warnings, then further takeaways. Near-copies share one place.

    With `any_outcome` all are examples, and copies fill the places that distinct cases leave.
    """
    chosen = Selection()
    placed: dict[str, Match] = {}
    spare: list[Match] = []
    worth_telling_whole = 0.0
    for best in matches:
        is_example = any_outcome or best.is_example
        among = chosen.examples if is_example else chosen.warnings
        is_far = not any_outcome and bool(best.advice) and (best.score or 0) < worth_telling_whole
        is_brief = is_far or not best.is_relevant or len(among) >= (k if is_example else (k + 1) // 2)
        has_no_place = is_brief and (not best.advice or len(placed) >= CASES)
        if has_no_place or best.id in placed or best.id in chosen.passed_over:
            continue
        kept = None
        for match in ranking.copies(best) if ranking else [best]:
            if match.id in placed or match.id in chosen.passed_over or (is_brief and not match.advice):
                continue
            if kept:
                chosen.passed_over[match.id] = ("duplicate", f"It is a near-copy of {kept.id}.")
                spare.append(match)
            elif refusal := cache.refusal(match, is_brief):
                chosen.passed_over[match.id] = refusal
            elif is_brief and (same := _repeated_by(match, placed.values())):
                chosen.passed_over[match.id] = ("duplicate", f"Its takeaway repeats that of {same.id}.")
                kept = match
            else:
                kept = placed[match.id] = match
                worth_telling_whole = worth_telling_whole or FAR_BEHIND * (match.score or 0)
                (chosen.takeaways if is_brief else among).append(match)
    for match in spare if any_outcome else ():
        if len(chosen.examples) < k and match.is_relevant and not cache.refusal(match, False):
            # It scores no more than the hit before it, so that sorting by score keeps it behind.
            score = min(one.score or 0 for one in (match, *chosen.examples[-1:]))
            chosen.examples.append(match._replace(score=score))
    del chosen.takeaways[max(CASES - len(chosen.shown_whole), 0) :]
    return chosen


def _repeated_by(match: Match, placed: Iterable[Match]) -> Match | None:
    return next((one for one in placed if is_same_advice(match.advice, one.advice)), None)
