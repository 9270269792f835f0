"""Choose which episodes get the places in a block, and read the viewer's copies of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from extractor.recall.ranking import Ranking
from extractor.records import Filters, StoredEpisode
from extractor.records.episode import Hit
from extractor.records.moments import Takeaway
from extractor.sharing import Sharer, Sharing
from extractor.storage.episodes import EPISODES
from extractor.storage.index import key
from extractor.storage.store import LangGraphStore
from extractor.text.words import keywords

CASES = 12
"""A block tells of up to this many cases: the examples, the warnings, and the takeaways of the rest."""
SAME_ADVICE = 0.7
"""Two takeaways that share this much of their words say the same."""
MOST_REFUSALS = 16
"""After this many episodes that may not be shown, no more of other users' are read in the hope of one."""

Reason = tuple[Literal["cut_off", "filter", "sharing", "duplicate", "budget"], str]
"""The `reason` and the `detail` of a `Miss`."""

_WITHHELD: Reason = ("sharing", "It is another user's, and sharing leaves nothing of it to show here.")
_NOT_STORED: Reason = ("filter", "The LangGraph store does not have it.")


class EpisodeCache:
    """The viewer's copies. Each is read once, from the store, so one that was deleted there is not shown."""

    def __init__(
        self,
        store: LangGraphStore,
        sharer: Sharer,
        sharing: Sharing,
        filters: Filters,
        viewer: str | None,
        said: Sequence[str],
    ) -> None:
        self._store = store
        self._sharer = sharer
        self._sharing = sharing
        self._filters = filters
        self._viewer = viewer
        self._said = said
        self._own = (key(None), key(viewer))
        self._records: dict[str, Hit | None] = {}
        self._whole: dict[str, Hit | None] = {}
        self._brief: dict[str, Hit | None] = {}
        self._words: dict[str, set[str]] = {}
        self._refusals = 0

    def load(self, whole: Iterable[str], brief: Sequence[str] = ()) -> bool:
        """Read those that are new, `brief` ones only for their takeaways. True if the choice stands."""
        whole = [name for name in dict.fromkeys(whole) if name not in self._whole]
        unread = [name for name in brief if name not in self._brief and name not in self._whole]
        if new := [name for name in dict.fromkeys([*whole, *unread]) if name not in self._records]:
            stored = map(Hit.model_validate, self._store.values(EPISODES, self._filters.scope or "", new))
            # The store may be a moment behind the index.
            self._records |= dict.fromkeys(new) | {hit.id: hit for hit in stored if self._filters.admit(hit)}
        self._whole |= self._copies(whole, steps=True)
        self._brief |= self._copies(unread, steps=False)
        return not whole and not unread

    def shown(self, episode_id: str) -> Hit | None:
        """The copy with its steps, or None if there is nothing to show."""
        self.load([episode_id])
        return self._whole[episode_id]

    def with_takeaway(self, episode_id: str) -> Hit | None:
        """Of one that has been read."""
        copy = self._brief.get(episode_id) or self._whole.get(episode_id)
        return copy if copy and copy.takeaway else None

    def refusal(self, episode_id: str, user: int, is_brief: bool) -> Reason | None:
        """Why it cannot be shown, as far as is known without reading it."""
        if episode_id not in self._records:
            return _WITHHELD if self._refusals >= MOST_REFUSALS and user not in self._own else None
        if self._records[episode_id] is None:
            return _NOT_STORED
        if is_brief:
            return None if self.with_takeaway(episode_id) else _WITHHELD
        return None if self._whole.get(episode_id, True) else _WITHHELD

    def says_the_same(self, first: str, second: str) -> bool:
        """Whether two episodes that have been read have one takeaway, in much the same words."""
        words, others = self._takeaway_words(first), self._takeaway_words(second)
        return len(words & others) > SAME_ADVICE * max(len(words), len(others))

    def _takeaway_words(self, episode_id: str) -> set[str]:
        if episode_id not in self._words and (copy := self.with_takeaway(episode_id)):
            self._words[episode_id] = keywords(copy.takeaway or "")
        return self._words.get(episode_id, set())

    def _copies(self, episode_ids: Sequence[str], steps: bool) -> dict[str, Hit | None]:
        copies: dict[str, Hit | None] = dict.fromkeys(episode_ids)
        if hits := [hit for name in episode_ids if (hit := self._records[name])]:
            shown = self._sharer.show(self._viewer, hits, (), self._sharing, self._said, steps=steps)
            for hit, copy in zip(hits, shown.episodes, strict=True):
                is_shown = copy is not None and (steps or bool(copy.takeaway))
                copies[hit.id] = copy if is_shown else None
                self._refusals += not is_shown
        return copies


@dataclass
class Selection:
    """The ids of the episodes that get a place, best first."""

    cache: EpisodeCache
    ranking: Ranking | None = None
    examples: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    takeaways: list[str] = field(default_factory=list)
    places: dict[str, int] = field(default_factory=dict)
    """Where each of those is in the ranking."""
    passed_over: dict[str, Reason] = field(default_factory=dict)
    """Those that ranked well enough for a place, and did not get one."""

    @property
    def shown_whole(self) -> list[str]:
        return [*self.examples, *self.warnings]

    def records(self) -> tuple[list[Hit], list[Hit], list[Takeaway]]:
        """The examples, the warnings and the takeaways, once all are in the cache."""
        examples = [self._hit(name) for name in self.examples]
        for at in range(1, len(examples)):
            # A copy scores no more than the hit before it, so that sorting by score keeps it behind.
            if examples[at].id in self.passed_over:
                score = min(examples[at].score or 0, examples[at - 1].score or 0)
                examples[at] = examples[at].model_copy(update={"score": score})
        takeaways = [
            takeaway.model_copy(update={"score": self.ranking.scores[self.places[name]]})
            for name in self.takeaways
            if self.ranking and (copy := self.cache.with_takeaway(name)) and (takeaway := Takeaway.of(copy))
        ]
        return examples, [self._hit(name) for name in self.warnings], takeaways

    def _hit(self, episode_id: str) -> Hit:
        copy = self.cache.shown(episode_id)
        assert copy is not None
        if self.ranking is None:
            return copy.model_copy(update={"why": "It is recent."})
        at = self.places[episode_id]
        return copy.model_copy(update={"score": self.ranking.scores[at], "why": self.ranking.why(at)})


def select(ranking: Ranking, cache: EpisodeCache, k: int, any_outcome: bool) -> Selection:
    """Up to `k` examples and half as many warnings, then further takeaways. Near-copies share one place.

    With `any_outcome` all are examples, and copies fill the places that distinct cases leave.
    """
    chosen = Selection(cache, ranking)
    ids = ranking.ids
    told: dict[int, str] = {}
    copies: list[int] = []
    for at in ranking.order:
        if ids[at] in chosen.places or ids[at] in chosen.passed_over:
            continue
        is_example = any_outcome or ranking.is_example[at]
        among = chosen.examples if is_example else chosen.warnings
        is_brief = len(among) >= (k if is_example else (k + 1) // 2)
        if is_brief and (not ranking.advice[at] or len(chosen.places) >= CASES):
            continue
        if is_brief and ranking.advice[at] in told:
            chosen.passed_over[ids[at]] = _repeats(told[ranking.advice[at]])
            continue
        kept = None
        for copy in ranking.copies(at):
            name = ids[copy]
            if name in chosen.places or name in chosen.passed_over or (is_brief and not ranking.advice[copy]):
                continue
            if kept is not None:
                chosen.passed_over[name] = ("duplicate", f"It is a near-copy of {kept}.")
                copies.append(copy)
            elif refusal := cache.refusal(name, ranking.users[copy], is_brief):
                chosen.passed_over[name] = refusal
            elif is_brief and (
                same := next((one for one in chosen.places if cache.says_the_same(name, one)), None)
            ):
                chosen.passed_over[name] = _repeats(kept := same)
            else:
                (chosen.takeaways if is_brief else among).append(kept := name)
                chosen.places[name] = copy
                told.setdefault(ranking.advice[copy], name)
    for at in copies if any_outcome else ():
        if len(chosen.examples) < k and not cache.refusal(ids[at], ranking.users[at], False):
            chosen.examples.append(ids[at])
            chosen.places[ids[at]] = at
    del chosen.takeaways[max(CASES - len(chosen.shown_whole), 0) :]
    return chosen


def select_recent(
    newest_first: Sequence[StoredEpisode], cache: EpisodeCache, k: int, any_outcome: bool
) -> Selection:
    chosen = Selection(cache)
    for episode in newest_first:
        is_example = any_outcome or episode.purpose == "example"
        among = chosen.examples if is_example else chosen.warnings
        has_room = len(among) < (k if is_example else (k + 1) // 2)
        if has_room and not cache.refusal(episode.id, key(episode.user), False):
            among.append(episode.id)
    return chosen


def _repeats(episode_id: str) -> Reason:
    return "duplicate", f"Its takeaway repeats that of {episode_id}."
