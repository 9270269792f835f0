"""The index of a db folder: SQLite keeps the rows, and each process mirrors the scopes that it searches."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from extractor.forking import ForkSafeLock
from extractor.recall.block import Block, Scores, highest
from extractor.recall.entries import key
from extractor.recall.ranking import SAMPLE, Background, Ranker
from extractor.recall.sheet import Sheet
from extractor.recall.space import Space
from extractor.recent import Recent
from extractor.storage.catalog import Transaction
from extractor.storage.index_rows import MirrorRows
from extractor.storage.index_search import RowFilter

BLOCK_ROWS = 131_072
MIRRORED_SCOPES = 256

Part = tuple[Block, NDArray[np.bool_]]
"""A block, and which of its rows still exist."""


class Mirror:
    """A scope at one moment. A change makes a new mirror that shares the blocks, so readers need no lock."""

    def __init__(self, parts: Sequence[Part], dimensions: int) -> None:
        self.parts = parts
        self._dimensions = dimensions

    @cached_property
    def background(self) -> Background:
        rows = [np.flatnonzero(alive) for _, alive in self.parts]
        draws = [~block.facets["draw"][alive] for block, alive in self.parts]
        return Background.of(self.gather(rows, draws, SAMPLE))

    def gather(
        self, rows: Sequence[NDArray[np.intp]], values: Sequence[NDArray[np.generic]], count: int
    ) -> Sheet:
        """Of each block's `rows`, those with the `count` highest `values` over all blocks."""
        sheets = []
        start = 0
        kept = highest(np.concatenate(values), count) if values else np.arange(0)
        for (block, _), offered in zip(self.parts, rows, strict=True):
            mine = kept[(kept >= start) & (kept < start + len(offered))] - start
            if len(mine):
                sheets.append(block.sheet.take(offered[mine]))
            start += len(offered)
        return Sheet.join(sheets, self._dimensions)


class MirrorView:
    """A mirror for one search, which scans it once however many filters it tries."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._scans: list[tuple[Scores, Scores]] = []
        self.background = mirror.background

    def candidates(self, ranker: Ranker, chosen: RowFilter, count: int) -> Sheet:
        parts = self._mirror.parts
        self._scans = self._scans or [block.scan(ranker) for block, _ in parts]
        found = [
            block.best(ranker, scan, block.admitted(chosen, alive), count)
            for (block, alive), scan in zip(parts, self._scans, strict=True)
        ]
        return self._mirror.gather([rows for rows, _ in found], [merits for _, merits in found], count)

    def newest_holding(self, term: int, chosen: RowFilter, count: int) -> dict[str, int]:
        found: list[tuple[int, int, str, int]] = []
        for block, alive in self._mirror.parts:
            if len(rows := block.holding(term)):
                rows = rows[block.admitted(chosen, alive)[rows]]
                ages = -block.facets["occurred"][rows]
                draws = block.facets["draw"][rows]
                for at in np.lexsort((draws, ages))[:count]:
                    found.append(
                        (ages[at], draws[at], block.sheet.ids[rows[at]], block.sheet.verdicts[rows[at]])
                    )
        return {episode_id: int(verdict) for *_, episode_id, verdict in sorted(found)[:count]}


class _Follower:
    """Keeps one scope's mirror up to date. Rows are never changed in place, and `seq` only counts up."""

    def __init__(self, space: Space, scope: str) -> None:
        self._place = (space.number, key(scope))
        self._dimensions = space.dimensions
        self._mirror = Mirror([], space.dimensions)
        self._last_row = self._last_removal = 0
        self._lock = ForkSafeLock()

    def catch_up(self, index: MirrorRows) -> Mirror:
        last_row, last_removal = index.stamp(*self._place)
        with self._lock:
            if last_removal < self._last_removal:
                return self._mirror  # Another thread has seen a later moment.
            parts = self._mirror.parts
            if last_removal > self._last_removal and parts:
                parts = self._without_removed(index, parts)
            if last_row > self._last_row or (last_row and not parts):
                parts = self._with_new_rows(index, parts)
            if parts is not self._mirror.parts:
                self._mirror = Mirror(parts, self._dimensions)
            self._last_row = max(last_row, self._last_row)
            self._last_removal = max(last_removal, self._last_removal)
            return self._mirror

    def _without_removed(self, index: MirrorRows, parts: Sequence[Part]) -> Sequence[Part]:
        removed = index.removed_after(self._last_removal)
        if removed is None:
            return []  # The scope is then read again from its start.
        gone = [np.isin(block.facets["seq"], removed) for block, _ in parts]
        if not any(rows.any() for rows in gone):
            return parts
        left = [(block, alive & ~rows) for (block, alive), rows in zip(parts, gone, strict=True)]
        is_sparse = 2 * sum(int(alive.sum()) for _, alive in left) < sum(len(block) for block, _ in left)
        return [] if is_sparse else left

    def _with_new_rows(self, index: MirrorRows, parts: Sequence[Part]) -> Sequence[Part]:
        kept = list(parts)
        new = self._read_after(index, kept)
        # Blocks of a like size are merged: there stay few of them, and each row is read again only rarely.
        size = sum(len(block) for block, _ in new)
        before = len(kept)
        while kept and len(kept[-1][0]) <= size and size + len(kept[-1][0]) <= BLOCK_ROWS // 8:
            size += len(kept.pop()[0])
        return [*kept, *(new if len(kept) == before else self._read_after(index, kept))]

    def _read_after(self, index: MirrorRows, parts: Sequence[Part]) -> list[Part]:
        read: list[Part] = []
        while True:
            last = read or parts
            after = int(last[-1][0].facets["seq"][-1]) if last else 0
            rows = index.rows_after(*self._place, after, BLOCK_ROWS)
            if rows:
                read.append((Block(rows, self._dimensions), np.ones(len(rows), bool)))
            if len(rows) < BLOCK_ROWS:
                return read


class FolderBackend:
    """Keeps a mirror of each scope that was searched lately."""

    def __init__(self) -> None:
        self._followers: Recent[tuple[int, _Follower]] = Recent(MIRRORED_SCOPES)
        self._lock = ForkSafeLock()

    def view(self, transaction: Transaction, space: Space, scope: str) -> MirrorView:
        with self._lock:
            known = self._followers.get(scope)
            if known is None or known[0] != space.number:
                known = self._followers.put(scope, (space.number, _Follower(space, scope)))
        return MirrorView(known[1].catch_up(transaction.rows(MirrorRows)))
