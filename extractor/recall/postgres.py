"""The index in Postgres: a shortlist of the nearest codes, and of the holders of rare words."""

from dataclasses import dataclass, replace

from extractor.recall.entries import key
from extractor.recall.ranking import SAMPLE, Background, Ranker
from extractor.recall.sheet import Sheet
from extractor.recall.space import Space
from extractor.recent import Recent
from extractor.storage.catalog import Transaction
from extractor.storage.index_search import Found, IndexSearchRows, RowFilter

SHORTLIST = 1000
"""Up to this many admitted episodes are all ranked. It is also the most that `hnsw.ef_search` allows."""
SCAN_ROWS = 20_000
"""Up to this many admitted episodes are scanned. HNSW filters afterwards, and would miss a small tenant."""
WORD_SHORTLIST = 300
SEARCHED_TERMS = 8
SEARCHED_RARITY = 4.0
"""About one episode in fifty. A commoner word is slow to look up, and the nearest codes have it too."""


@dataclass(frozen=True)
class PostgresView:
    """A scope within one transaction."""

    rows: IndexSearchRows
    space: Space
    in_scope: RowFilter
    background: Background

    def candidates(self, ranker: Ranker, chosen: RowFilter, count: int) -> Sheet:
        admitted = self._within_scope(chosen)
        wanted = max(SHORTLIST, count)
        found = self._nearest(ranker, admitted, wanted)
        if len(found) == wanted:
            found = [*found, *self._holding_rare_terms(ranker, admitted)]
        return Sheet.of(list({row[0]: row for row in found}.values()), self.space.dimensions)

    def newest_holding(self, term: int, chosen: RowFilter, count: int) -> dict[str, int]:
        return self.rows.newest_holding(term, self._within_scope(chosen), count)

    def _within_scope(self, chosen: RowFilter) -> RowFilter:
        return replace(chosen, among={**self.in_scope.among, **chosen.among})

    def _nearest(self, ranker: Ranker, admitted: RowFilter, wanted: int) -> Found:
        code = self.space.code(ranker.direction)
        if self.background.size >= min(SAMPLE, SCAN_ROWS) and self.rows.has_more_than(SCAN_ROWS, admitted):
            found = self.rows.nearest_by_graph(code, admitted, wanted, SHORTLIST)
            if len(found) == wanted:
                return found
        return self.rows.nearest_by_scan(code, admitted, wanted)

    def _holding_rare_terms(self, ranker: Ranker, admitted: RowFilter) -> Found:
        rare = [at for at in ranker.heaviest_first if ranker.rarity[at] >= SEARCHED_RARITY]
        weights = {int(ranker.keys[at]): float(ranker.term_weights[at]) for at in rare[:SEARCHED_TERMS]}
        return self.rows.holding_terms(weights, admitted, WORD_SHORTLIST) if weights else []


class PostgresBackend:
    """Keeps only each scope's statistics in memory."""

    def __init__(self) -> None:
        self._backgrounds: Recent[tuple[object, Background]] = Recent(256)

    def view(self, transaction: Transaction, space: Space, scope: str) -> PostgresView:
        rows = transaction.rows(IndexSearchRows)
        rows.plan_for_each_scope()
        in_scope = RowFilter({"space": [space.number], "scope": [key(scope)]})
        stamp = (space.number, *rows.sample_stamp(in_scope, SAMPLE))
        known = self._backgrounds.get(scope)
        if known is None or known[0] != stamp:
            sample = Sheet.of(rows.sample(in_scope, SAMPLE), space.dimensions)
            known = self._backgrounds.put(scope, (stamp, Background.of(sample)))
        return PostgresView(rows, space, in_scope, known[1])
