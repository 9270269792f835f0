"""Narrow a scope down to the rows that are worth ranking: in memory for a folder, by SQL for Postgres."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractor.forking import ForkSafeLock
from extractor.recall.embedding import EmbeddingSpace, Vectors
from extractor.recall.ranking import (
    SAMPLE,
    TERM,
    Ranker,
    Rows,
    ScopeStatistics,
    as_rows,
    terms_of,
    vectors_of,
)
from extractor.storage.catalog import Transaction
from extractor.storage.index import RowFilter
from extractor.storage.index_scope import ROW, ScopeRows
from extractor.storage.index_search import ScopeState

RANKED_IN_FULL = 1000
"""Up to this many episodes are all ranked, so that the two kinds of db give the same answers."""
SHORTLISTED = 4
"""For each row that is wanted, so many are picked by their sign bits and get their exact cosine."""

Places = NDArray[np.intp]
Scores = NDArray[np.float32]
Mask = NDArray[np.bool_]
Scan = tuple[Scores, Scores]
"""For every row: the merit of its words, and an estimate of its whole merit."""


def find_candidates(
    search: Callable[[RowFilter, int], Rows],
    chosen: RowFilter,
    count: int,
    quotas: Sequence[tuple[RowFilter, int]],
) -> Rows:
    """The first rows of a search. A quota is a narrower filter, and how many of its rows are needed."""
    found = search(chosen, count)
    for narrower, needed in quotas if len(found) >= count else ():
        if np.count_nonzero(narrower.applied_to(found)) < needed:
            found = _union(found, search(narrower, needed))
    return found


def _union(rows: Rows, others: Rows) -> Rows:
    return np.concatenate([rows, others[(others["seq"][:, None] != rows["seq"]).all(axis=1)]])


# A folder: SQLite keeps the rows, and each process loads the scopes that it searches.

SEGMENT_ROWS = 131_072
CHUNK = 4096
STRIDE = 17
SIGN_BITS = 384
SLOPE = 2.8

# A scan passes over a term that this many rows hold, if it weighs less than this much of a cosine.
# Such terms are most of the work, and the ranking still counts them for the rows that the scan finds.
LONG_LIST = 4096
NEGLIGIBLE = 0.01


class Segment:
    """A run of rows, with sign bits for each vector and a list of holders for each term. It never changes."""

    def __init__(self, rows: Rows, dimensions: int) -> None:
        self.rows = rows
        self.alive = np.ones(len(rows), bool)
        self._dimensions = dimensions
        self._columns = {name: rows[name].copy() for name, kind in ROW.items() if kind != "O"}
        self._labels = np.frombuffer(b"".join(rows["labels"]), "<i8")
        self._label_rows = np.repeat(np.arange(len(rows)), [len(labels) // 8 for labels in rows["labels"]])
        self._encode_vectors()
        self._invert_terms()

    def without(self, removed: Sequence[int]) -> "Segment":
        rest = copy.copy(self)
        rest.alive = self.alive & ~np.isin(self._columns["seq"], removed)
        return rest

    def admitted(self, chosen: RowFilter) -> Mask:
        admitted: Mask = self.alive & chosen.applied_to(self._columns)
        for label in np.frombuffer(b"".join(chosen.labels), "<i8"):
            admitted &= np.bincount(self._label_rows[self._labels == label], minlength=len(admitted)) > 0
        return admitted

    def newest(self, chosen: RowFilter, count: int, term: int | None) -> Rows:
        places = np.arange(len(self.rows)) if term is None else self._holders[self._lists_of([term])[0]]
        places = places[self.admitted(chosen)[places]] if len(places) else places
        return self.rows[places[_highest(self._columns["occurred"][places], count)]]

    def scan(self, ranker: Ranker) -> Scan:
        words = np.zeros(len(self.rows), np.float32)
        for part, weight in zip(self._lists_of(ranker.keys), ranker.term_weights, strict=True):
            if part.stop - part.start <= LONG_LIST or weight >= NEGLIGIBLE * ranker.cosine_weight:
                np.add.at(words, self._holders[part], weight * self._strengths[part])
        estimates = self._estimate_cosines(ranker.direction)
        estimates *= ranker.cosine_weight
        return words, np.add(estimates, words, out=estimates)

    def best(self, ranker: Ranker, scan: Scan, admitted: Mask, count: int) -> tuple[Rows, Scores]:
        """The admitted rows with the highest merits, and those merits."""
        words, estimates = scan
        length = SHORTLISTED * count
        # A sample of the rows suggests a floor, which spares sorting them all.
        sampled = estimates[::STRIDE][admitted[::STRIDE]]
        floor = sampled[_highest(sampled, 2 * length // STRIDE + 1)].min(initial=np.inf)
        places = np.flatnonzero(admitted & (estimates >= floor))
        places = places if len(places) >= length else np.flatnonzero(admitted)
        places = places[_highest(estimates[places], length)]
        stored = np.frombuffer(b"".join(self.rows["vector"][places]), np.int8).astype(np.float32)
        stored = stored.reshape(-1, self._dimensions)
        cosines = stored @ ranker.direction / np.sqrt(np.vecdot(stored, stored)).clip(1)
        merits = words[places] + ranker.cosine_weight * cosines
        best = _highest(merits, count)
        return self.rows[places[best]], merits[best]

    def _encode_vectors(self) -> None:
        # Signs are taken around the segment's own centre. Around zero, a scope about one subject would have
        # nearly the same signs in every row.
        stored = self.rows["vector"]
        self._centre = vectors_of(stored[:: len(stored) // CHUNK + 1], self._dimensions).mean(axis=0)
        chunks = []
        for start in range(0, len(stored), CHUNK):
            offsets = vectors_of(stored[start : start + CHUNK], self._dimensions) - self._centre
            chunks.append(
                (_signs(offsets), np.linalg.norm(offsets, axis=1), np.vecdot(offsets, self._centre))
            )
        codes, self._radii, self._leans = map(np.concatenate, zip(*chunks, strict=True))
        self._codes = np.ascontiguousarray(codes.T)

    def _estimate_cosines(self, direction: Vectors) -> Scores:
        """Each row's cosine with the query, less a constant that is the same for the whole segment.

        With the centre c, q·x = q·c + c·(x - c) + (q - c)·(x - c). The second part is the row's "lean", and
        the share of differing signs gives the angle in the third.
        """
        offset = direction - self._centre
        differing = np.zeros(len(self.rows), np.uint16)
        scratch = np.empty(len(self.rows), np.uint64)
        for column, signs in zip(self._codes, _signs(offset[None])[0], strict=True):
            differing += np.bitwise_count(np.bitwise_xor(column, signs, out=scratch))
        # A straight line stands in for the cosine of that angle.
        estimates = differing.astype(np.float32)
        bits = min(len(offset), SIGN_BITS)
        estimates -= bits / 2
        estimates *= -SLOPE * np.linalg.norm(offset) / bits
        estimates *= self._radii
        estimates += self._leans
        return estimates

    def _invert_terms(self) -> None:
        keys, holders, strengths = terms_of(self.rows)
        # With the key in the high bits and its place in the low ones, a plain sort serves as a quick argsort.
        order = np.sort(keys.astype(np.int64) << 32 | np.arange(len(keys))).astype(np.uint32)
        self._holders, self._strengths = holders[order], strengths[order].astype(np.float16)
        self._keys, counts = np.unique(keys, return_counts=True)
        self._list_starts = np.append(0, counts.cumsum())

    def _lists_of(self, terms: Sequence[int] | NDArray[np.int32]) -> list[slice]:
        """Where in `_holders` each term's rows are."""
        keys = np.asarray(terms, TERM)  # With a wider type, numpy would first convert every key.
        starts, ends = (self._list_starts[self._keys.searchsorted(keys, side)] for side in ("left", "right"))
        return list(map(slice, starts.tolist(), ends.tolist()))


def _highest(values: NDArray[Any], count: int) -> Places:
    """The places of the `count` highest values, in no order."""
    return np.arange(len(values)) if len(values) <= count else values.argpartition(-count)[-count:]


def _signs(offsets: Vectors) -> NDArray[np.uint64]:
    signs = np.zeros((len(offsets), SIGN_BITS), bool)
    signs[:, : offsets.shape[1]] = offsets[:, :SIGN_BITS] > 0
    return np.packbits(signs, axis=1).view(np.uint64)


@dataclass
class FolderView:
    """A loaded scope for one query, which scans it once however many sets of rows it wants."""

    segments: Sequence[Segment]
    statistics: ScopeStatistics
    _scans: list[Scan] = field(default_factory=list)

    def best(self, ranker: Ranker, chosen: RowFilter, count: int) -> Rows:
        """Admitted rows, among them the best `count`."""
        masks = [segment.admitted(chosen) for segment in self.segments]
        if self.statistics.size <= RANKED_IN_FULL or sum(map(np.count_nonzero, masks)) <= count:
            return _joined([one.rows[mask] for one, mask in zip(self.segments, masks, strict=True)])
        self._scans = self._scans or [segment.scan(ranker) for segment in self.segments]
        parts = zip(self.segments, self._scans, masks, strict=True)
        rows, merits = zip(*(one.best(ranker, scan, mask, count) for one, scan, mask in parts), strict=True)
        return _joined(rows)[_highest(np.concatenate(merits), count)]

    def newest(self, chosen: RowFilter, count: int, term: int | None = None) -> Rows:
        """The latest admitted rows, of those that have the term if one is given."""
        rows = _joined([segment.newest(chosen, count, term) for segment in self.segments])
        return rows[_highest(rows["occurred"], count)]


def _joined(parts: Sequence[Rows]) -> Rows:
    return parts[0] if len(parts) == 1 else np.concatenate([as_rows([]), *parts])


# Postgres: a shortlist of the nearest bit codes, and of the holders of rare words.

SCAN_ROWS = 20_000
"""Up to this many admitted rows are scanned. HNSW filters afterwards, and would miss a small tenant."""
MOST_CODES = 1000  # The most that `hnsw.ef_search` allows.
SEARCHED_TERMS = 8
SEARCHED_HOLDERS = 1000
"""The rarest terms are looked up, as long as about so many rows hold them. The codes find the others."""


@dataclass
class PostgresView:
    """A scope within one transaction, with the methods of `FolderView`."""

    stored: ScopeRows
    statistics: ScopeStatistics

    def best(self, ranker: Ranker, chosen: RowFilter, count: int) -> Rows:
        code = ranker.space.code(ranker.direction)
        is_small = self.statistics.size <= RANKED_IN_FULL
        limit = RANKED_IN_FULL + 1 if is_small else min(SHORTLISTED * count, MOST_CODES)
        is_large = self.statistics.admitted(chosen) > SCAN_ROWS
        found = self.stored.nearest(code, chosen, limit, by_graph=True) if is_large else []
        rows = as_rows(found if len(found) == limit else self.stored.nearest(code, chosen, limit))
        holders = self.statistics.holders(ranker.keys) * self.statistics.estimated_episodes / SAMPLE
        rarest = holders.argsort(kind="stable")[:SEARCHED_TERMS]
        rarest = rarest[holders[rarest].cumsum() <= SEARCHED_HOLDERS]
        weights = dict(zip(ranker.keys[rarest].tolist(), ranker.term_weights[rarest].tolist(), strict=True))
        if weights and len(rows) == limit:
            return _union(rows, as_rows(self.stored.holding_terms(weights, chosen, count)))
        return rows

    def newest(self, chosen: RowFilter, count: int, term: int | None = None) -> Rows:
        return as_rows(self.stored.newest(chosen, count, term))


ScopeView = FolderView | PostgresView


class CachedScope:
    """What a process keeps of a scope between recalls: its statistics and, for a folder, its rows.

    A folder's rows are never changed in place and `seq` only counts up, so new and removed ones tell all.
    """

    def __init__(self, name: str, space: EmbeddingSpace) -> None:
        self._stored = partial(ScopeRows, scope=name)
        self._space = space
        self._segments: Sequence[Segment] = []
        self._last_removal = self._last_row = -1
        self._statistics = ScopeStatistics(as_rows([]), space)
        self._sample_stamp: object = None
        self._lock = ForkSafeLock()

    def view(self, transaction: Transaction, state: ScopeState, is_postgres: bool) -> ScopeView:
        """The scope as the transaction sees it, or for a folder as another thread has seen it since."""
        if is_postgres:
            stored = transaction.rows(self._stored)
            return PostgresView(stored, self._current_statistics(stored))
        with self._lock:
            if (state.last_removal, state.last_row) > (self._last_removal, self._last_row):
                stored = transaction.rows(self._stored)
                self._segments = self._with_new_rows(stored, self._without_removed(stored))
                self._current_statistics(stored)
                self._last_row, self._last_removal = state.last_row, state.last_removal
            return FolderView(self._segments, self._statistics)

    def _current_statistics(self, stored: ScopeRows) -> ScopeStatistics:
        if (stamp := stored.sample_stamp(SAMPLE)) != self._sample_stamp:
            self._statistics = ScopeStatistics(as_rows(stored.sample(SAMPLE)), self._space)
            self._sample_stamp = stamp
        return self._statistics

    def _without_removed(self, stored: ScopeRows) -> list[Segment]:
        """None are left if the scope is better read again from its start."""
        removed = stored.removed_after(self._last_removal) if self._segments else None
        if removed is None:
            return []
        left = [segment.without(removed) if removed else segment for segment in self._segments]
        is_sparse = 2 * sum(np.count_nonzero(one.alive) for one in left) < sum(len(one.rows) for one in left)
        return [] if is_sparse else left

    def _with_new_rows(self, stored: ScopeRows, kept: list[Segment]) -> list[Segment]:
        after = int(kept[-1].rows["seq"][-1]) if kept else 0
        while len(rows := as_rows(stored.rows_after(after, SEGMENT_ROWS))):
            after = int(rows["seq"][-1])
            # Segments of a like size are merged: there stay few of them, and a row is encoded again rarely.
            while kept and len(kept[-1].rows) <= len(rows) <= SEGMENT_ROWS // 16:
                last = kept.pop()
                rows = _joined([last.rows[last.alive], rows])
            kept.append(Segment(rows, self._space.dimensions))
        return kept
