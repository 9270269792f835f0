"""The few episodes that one recall reads whole, each with the copy that its viewer may see."""

from collections.abc import Iterable
from typing import NamedTuple

from extractor.recall.blocks import has_something_to_show
from extractor.recall.steps import command_of
from extractor.recall.trails import standing_steps
from extractor.records import Filters, Step
from extractor.records.episode import Hit
from extractor.sharing import Sharer, Sharing
from extractor.sharing.strict import WITHHELD
from extractor.storage.episodes import EPISODES
from extractor.storage.store import LangGraphStore

MOST_REFUSALS = 16
"""After this many episodes that may not be shown, no more are read in the hope of one that may."""


class Source(NamedTuple):
    """Some steps of one episode, by their places."""

    episode_id: str
    steps: tuple[int, ...]


class Shelf:
    """Reads each episode once, from the store. One that was deleted there is therefore not recalled."""

    def __init__(
        self, store: LangGraphStore, sharer: Sharer, sharing: Sharing, filters: Filters, viewer: str | None
    ) -> None:
        self._store = store
        self._sharer = sharer
        self._sharing = sharing
        self._filters = filters
        self._viewer = viewer
        self._episodes: dict[str, Hit | None] = {}
        self._shown: dict[str, Hit | None] = {}

    @property
    def refusals(self) -> int:
        return sum(shown is None for shown in self._shown.values())

    @property
    def has_given_up(self) -> bool:
        return self.refusals >= MOST_REFUSALS

    @property
    def has_gaps(self) -> bool:
        """Whether the store lacks an episode that the index has."""
        return any(episode is None for episode in self._episodes.values())

    def load(self, episode_ids: Iterable[str]) -> None:
        """Reading many at once is quicker than leaving each to be read when it is asked for."""
        new = [name for name in dict.fromkeys(episode_ids) if name not in self._episodes]
        if not new:
            return
        stored = map(Hit.model_validate, self._store.values(EPISODES, self._filters.scope or "", new))
        # The store may be a moment behind the index.
        admitted = [hit for hit in stored if self._filters.admit(hit)]
        self._episodes |= dict.fromkeys(new) | {hit.id: hit for hit in admitted}
        copies = self._sharer.show(self._viewer, admitted, sharing=self._sharing).episodes
        for hit, copy in zip(admitted, copies, strict=True):
            self._shown[hit.id] = copy if copy is hit or (copy and has_something_to_show(copy)) else None

    def episode(self, episode_id: str) -> Hit | None:
        self.load([episode_id])
        return self._episodes[episode_id]

    def shown(self, episode_id: str) -> Hit | None:
        self.load([episode_id])
        return self._shown.get(episode_id)

    def has(self, episode_id: str) -> bool:
        return self.episode(episode_id) is not None

    def can_show(self, episode_id: str) -> bool:
        is_worth_reading = episode_id in self._episodes or not self.has_given_up
        return is_worth_reading and self.shown(episode_id) is not None

    def shown_steps(self, source: Source) -> tuple[Hit, list[Step]] | None:
        """The episode and the steps as the viewer may see them, or None if any is withheld."""
        episode = self.episode(source.episode_id)
        shown = self.shown(source.episode_id)
        if episode is None or shown is None or max(source.steps) >= len(standing_steps(episode)):
            return None
        steps = [step for place in source.steps if (step := _counterpart(episode, place, shown))]
        # That a shell was given some command says nothing.
        is_whole = len(steps) == len(source.steps) and WITHHELD not in map(command_of, steps)
        return (shown, steps) if is_whole else None


def _counterpart(episode: Hit, place: int, shown: Hit) -> Step | None:
    """A copy lacks the replies that could not be shown, so its steps have other places."""
    step = episode.steps[place]
    origin = (step.message, step.kind)
    siblings_before = sum((other.message, other.kind) == origin for other in episode.steps[:place])
    siblings = [other for other in shown.steps if (other.message, other.kind) == origin]
    return siblings[siblings_before] if siblings_before < len(siblings) else None
