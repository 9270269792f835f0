"""Fill the places for examples or for warnings from a ranking."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from extractor.recall.entries import USUAL_VERDICTS, row_filter
from extractor.recall.matches import Ranking
from extractor.recall.ranking import POOL
from extractor.recall.searching import Search
from extractor.recall.shelf import Shelf
from extractor.records import Filters
from extractor.records.episode import Hit, Purpose

Owners = Collection[str | None]
"""The users whose episodes may be found. None stands for no user, and an empty collection for anyone."""


@dataclass(frozen=True)
class Places:
    """Room for some episodes of one kind."""

    count: int
    filters: Filters
    purposes: tuple[Purpose, ...]
    judged: int = 0
    """How many candidates are ranked at least. Those that get no place still tell what comes next."""
    is_search: bool = False
    """A search ranks all outcomes alike, and keeps near-copies."""

    def most_similar(self, search: Search, owners: Owners, is_wide: bool) -> Ranking:
        if not self.purposes:
            return Ranking()
        chosen = row_filter(self.filters, self.purposes, owners)
        judged = POOL if is_wide else self.judged
        return search.ranking(chosen, self.count, judged, prefers_proven=not self.is_search)

    def most_recent(self, search: Search, owners: Owners, is_wide: bool) -> Ranking:
        usual = [outcome for outcome, purpose in USUAL_VERDICTS if purpose in self.purposes]
        outcomes = tuple(outcome for outcome in usual if outcome in (self.filters.outcomes or usual))
        if not outcomes or not self.count:
            return Ranking()
        limit = 2 * self.count + (POOL if is_wide else 2)
        recent = search.transaction.episodes.listing(
            self.filters.model_copy(update={"outcomes": outcomes}), limit
        )
        ids = [
            one.id for one in recent if one.purpose in self.purposes and one.user in (owners or [one.user])
        ]
        return Ranking(ids, may_go_on=len(recent) == limit, why=lambda at: "It is recent.")

    def likely_ids(self, ranking: Ranking) -> list[str]:
        """Those that get the places unless one turns out to be missing or withheld."""
        return [ranking.ids[at] for at in ranking.places(self.count)[0]]

    def filled(
        self, hits: list[Hit], ranking: Ranking, shelf: Shelf, accept: Callable[[str], bool]
    ) -> list[Hit]:
        """`hits`, and then the best accepted episodes for the places that are left."""
        if len(hits) >= self.count:
            return hits
        taken = {hit.id for hit in hits}
        more = [
            episode.model_copy(update={"score": match.score, "why": match.why})
            for match in ranking.first(self.count, accept, keeps_copies=self.is_search)
            if match.episode_id not in taken
            and (episode := shelf.episode(match.episode_id))
            and episode.purpose in self.purposes
        ]
        return [*hits, *more][: self.count]
