"""Narrow a scope down to the rows that are worth ranking: in memory for a folder, by SQL for Postgres."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from extractor.forking import ForkSafeLock
from extractor.recall.embedding import EmbeddingSpace, Vectors, unit
from extractor.recall.ranking import PASSING_MENTION, SAMPLE, Ranker, RowArrays, ScopeStatistics
from extractor.recent import Recent
from extractor.storage.catalog import Transaction
from extractor.storage.index import PINNED_LESSON, RowFilter, key
from extractor.storage.index_search import FolderRows, Found, PostgresRows, ScopeState

CACHED_SCOPES = 256
RANKED_IN_FULL = 1000
"""Up to this many episodes are all ranked, so that the two kinds of db give the same answers."""

MOST_LATEST = 2000

Places = NDArray[np.intp]
Scores = NDArray[np.float32]


class ScopeView(Protocol):
    """One scope, as one read transaction sees it. It serves one query."""

    @property
    def statistics(self) -> ScopeStatistics: ...

    def best(self, ranker: Ranker, chosen: RowFilter, count: int) -> RowArrays:
        """Admitted rows, among them the best `count` and the newest that come close to those."""

    def newest_holding(self, term: int, chosen: RowFilter, count: int) -> list[str]:
        """The ids of the latest admitted rows that have this term."""


def find_candidates(
    view: ScopeView,
    ranker: Ranker,
    chosen: RowFilter,
    count: int,
    quotas: Sequence[tuple[str, Sequence[int], int]],
) -> RowArrays:
    """The best rows. A quota is a column, some values, and how many rows with one of them are needed."""
    found = view.best(ranker, chosen, count)
    for column, values, needed in quotas if len(found) >= count else ():
        if np.count_nonzero(_is_among(found.numbers[column], values)) < needed:
            more = view.best(ranker, chosen.narrowed(column, values), needed)
            is_new = ~np.isin(more.numbers["seq"], found.numbers["seq"])
            found = RowArrays.join([found, more.take(np.flatnonzero(is_new))])
    return found


def _latest_rows(statistics: ScopeStatistics) -> int:
    """The best of so many rows are ranked too, or thousands of old cases would hide new ones like them."""
    return min(statistics.estimated_episodes // 20 + 1, MOST_LATEST)


def _is_among(column: NDArray[Any], values: Sequence[int]) -> NDArray[np.bool_]:
    # Several times quicker than `np.isin` for a few values.
    return np.asarray((np.array(values)[:, None] == column).any(axis=0))


# A folder: SQLite keeps the rows, and each process loads the scopes that it searches.

SEGMENT_ROWS = 131_072
CHUNK = 4096
SHORTLIST = 600
"""So many rows of a segment get their exact cosine. Their sign bits rule out the others."""

# A scan passes over a term that this many rows hold, if it weighs less than this much of a cosine.
# Such terms are most of the work, and the ranking still counts them for the rows that the scan finds.
LONG_LIST = 4096
NEGLIGIBLE = 0.01


class Segment:
    """A run of rows, with a bit for each dimension and a list of holders for each term. It never changes."""

    def __init__(self, found: Found, dimensions: int) -> None:
        self.rows = RowArrays.of(found, dimensions)
        self._labels = np.frombuffer(b"".join([row[3] for row in found]), "<i8")
        self._label_rows = np.repeat(np.arange(len(found)), [len(row[3]) // 8 for row in found])
        outcomes = self.rows.numbers["outcome"]
        self._by_outcome = [np.flatnonzero(outcomes == outcome) for outcome in range(PINNED_LESSON + 1)]
        self._discounts = self.rows.length_discounts
        self._encode_vectors()
        self._invert_terms()

    def __len__(self) -> int:
        return len(self.rows)

    def admitted(self, places: Places, chosen: RowFilter) -> Places:
        numbers = self.rows.numbers.take(places)
        admits = np.ones(len(places), bool)
        for name, values in chosen.among.items():
            admits &= _is_among(numbers[name], values)
        if chosen.since is not None:
            admits &= numbers["occurred"] >= chosen.since
        if chosen.until is not None:
            admits &= numbers["occurred"] < chosen.until
        if chosen.not_conversation is not None:
            admits &= numbers["conversation"] != chosen.not_conversation
        for label in chosen.labels:
            admits &= np.isin(places, self._label_rows[self._labels == label], kind="table")
        return places[admits]

    def holding(self, term: int) -> Places:
        start, end = self._list_starts[self._list_keys.searchsorted([2 * term, 2 * term + 2])]
        return self._holders[start:end].astype(np.intp)

    def scan(self, ranker: Ranker) -> tuple[Scores, Scores]:
        """For every row: the merit of its words, and an estimate of its whole merit."""
        words = np.zeros(len(self), np.float32)
        # A term's two lists have the keys 2t and 2t + 1, so 2t + 2 marks the end of the second.
        wanted = 2 * ranker.keys.astype(np.int64)[:, None] + np.arange(3)
        bounds = self._list_starts[self._list_keys.searchsorted(wanted)].tolist()
        for (start, middle, end), weight in zip(bounds, ranker.term_weights, strict=True):
            if end - start > LONG_LIST and weight < NEGLIGIBLE * ranker.cosine_weight:
                continue
            np.add.at(words, self._holders[start:middle], weight * np.float32(PASSING_MENTION))
            np.add.at(words, self._holders[middle:end], weight)
        words *= self._discounts
        estimates = self._estimate_cosines(ranker.direction)
        estimates *= ranker.cosine_weight
        estimates += words
        return words, estimates

    def shortlist(self, estimates: Scores, alive: NDArray[np.bool_], chosen: RowFilter, count: int) -> Places:
        """Admitted rows with the highest estimates: `count` at least, if there are so many."""
        of_the_outcomes = [self._by_outcome[outcome] for outcome in chosen.among["outcome"]]
        is_large = sum(map(len, of_the_outcomes)) > 2 * SHORTLIST
        # A sample of the rows suggests a floor, which spares sorting and filtering them all.
        for length in (SHORTLIST, 8 * SHORTLIST) if is_large else ():
            sampled = estimates[::16]
            rank = min(length // 16, len(sampled))
            places = np.flatnonzero(estimates >= np.partition(sampled, -rank)[-rank])
            if len(places := self.admitted(places[alive[places]], chosen)) >= count:
                break
        else:
            places = np.concatenate([np.arange(0), *of_the_outcomes])
            places = self.admitted(places[alive[places]], chosen)
        return places[_highest(estimates[places], max(SHORTLIST, count))]

    def merits(self, ranker: Ranker, words: Scores, places: Places) -> Scores:
        cosines = self.rows.vectors.take(places, axis=0).astype(np.float32) @ ranker.direction
        return np.asarray(words[places] + ranker.cosine_weight * cosines * self._scales[places])

    def _encode_vectors(self) -> None:
        # Signs are taken around the segment's own centre. Around zero, a scope about one subject would have
        # nearly the same signs in every row.
        stored = self.rows.vectors
        self._centre = unit(stored[:: len(self) // CHUNK + 1]).mean(axis=0)
        self._scales, self._radii, self._leans = np.empty((3, len(self)), np.float32)
        codes = []
        for start in range(0, len(self), CHUNK):
            part = slice(start, start + CHUNK)
            offsets = stored[part].astype(np.float32)
            self._scales[part] = 1 / np.sqrt(np.vecdot(offsets, offsets)).clip(1)
            offsets *= self._scales[part, None]
            offsets -= self._centre
            self._radii[part] = np.sqrt(np.vecdot(offsets, offsets))
            self._leans[part] = np.vecdot(offsets, self._centre)
            codes.append(_signs(offsets))
        self._codes = np.ascontiguousarray(np.concatenate(codes).T)

    def _estimate_cosines(self, direction: Vectors) -> Scores:
        """Each row's cosine with the query, less a constant that is the same for the whole segment.

        With the centre c, q·x = q·c + c·(x - c) + (q - c)·(x - c). The second part is the row's "lean", and
        the share of differing signs gives the angle in the third.
        """
        offset = direction - self._centre
        differing = np.zeros(len(self), np.uint16)
        scratch = np.empty(len(self), np.uint64)
        for column, signs in zip(self._codes, _signs(offset[None])[0], strict=True):
            differing += np.bitwise_count(np.bitwise_xor(column, signs, out=scratch))
        estimates = differing * np.float32(np.pi / len(offset))
        np.cos(estimates, out=estimates)
        estimates *= self._radii
        estimates *= np.linalg.norm(offset)
        estimates += self._leans
        return np.asarray(estimates)

    def _invert_terms(self) -> None:
        """List the rows that hold each term: first those that mention it, then those that lead with it."""
        rows = self.rows
        places = np.repeat(np.arange(len(self), dtype=np.int32), rows.lengths)
        is_leading = np.arange(len(places)) < (rows.starts[:-1] + rows.numbers["leading"])[places]
        # With the list's key in the high bits and the row in the low ones, one sort orders both.
        packed = (2 * rows.terms.astype(np.int64) + is_leading) << 31 | places
        packed.sort()
        self._holders = (packed & (2**31 - 1)).astype(np.int32)
        packed >>= 31
        firsts = np.flatnonzero(np.diff(packed, prepend=packed[:1] - 1))
        self._list_keys = packed[firsts]
        self._list_starts = np.append(firsts, len(packed))


def _highest(values: NDArray[Any], count: int) -> Places:
    """The places of the `count` highest values, in no order."""
    return np.arange(len(values)) if len(values) <= count else values.argpartition(-count)[-count:]


def _signs(offsets: Vectors) -> NDArray[np.uint64]:
    rows, dimensions = offsets.shape
    signs = np.zeros((rows, dimensions + -dimensions % 64), bool)
    np.greater(offsets, 0, out=signs[:, :dimensions])
    return np.packbits(signs, axis=1).view(np.uint64)


Part = tuple[Segment, NDArray[np.bool_]]
"""A segment, and which of its rows still exist."""


class LoadedScope:
    """A scope at one moment. A change makes a new one that shares the segments, so readers need no lock."""

    def __init__(self, parts: Sequence[Part], space: EmbeddingSpace) -> None:
        self.parts = parts
        self.size = sum(np.count_nonzero(alive) for _, alive in parts)
        self._space = space

    @cached_property
    def statistics(self) -> ScopeStatistics:
        return ScopeStatistics(self.gather(self._first_by("draw", SAMPLE, is_highest=False)), self._space)

    @cached_property
    def latest(self) -> list[Places]:
        return self._first_by("occurred", _latest_rows(self.statistics), is_highest=True)

    def gather(self, places: Sequence[Places]) -> RowArrays:
        """Of each segment, the rows at these places."""
        parts = [part[0].rows.take(some) for part, some in zip(self.parts, places, strict=True) if len(some)]
        return RowArrays.join(parts or [RowArrays.of([], self._space.dimensions)])

    def _first_by(self, column: str, count: int, is_highest: bool) -> list[Places]:
        values = [segment.rows.numbers[column][alive] for segment, alive in self.parts]
        offered = [np.flatnonzero(alive) for _, alive in self.parts]
        return _highest_of_all(offered, [some if is_highest else ~some for some in values], count)


def _highest_of_all(offered: Sequence[Places], values: Sequence[NDArray[Any]], count: int) -> list[Places]:
    """Of the places that each segment offers, those with the `count` highest values over all segments."""
    is_kept = np.zeros(sum(map(len, offered)), bool)
    is_kept[_highest(np.concatenate(values or [is_kept]), count)] = True
    ends = accumulate(map(len, offered))
    return [places[is_kept[end - len(places) : end]] for places, end in zip(offered, ends, strict=True)]


class FolderView:
    """A loaded scope for one query, which scans it once however many sets of rows it wants."""

    def __init__(self, scope: LoadedScope) -> None:
        self._scope = scope
        self._scans: list[tuple[Scores, Scores]] = []
        self.statistics = scope.statistics

    def best(self, ranker: Ranker, chosen: RowFilter, count: int) -> RowArrays:
        scope = self._scope
        if scope.size <= RANKED_IN_FULL:
            return scope.gather(
                [segment.admitted(np.flatnonzero(alive), chosen) for segment, alive in scope.parts]
            )
        self._scans = self._scans or [segment.scan(ranker) for segment, _ in scope.parts]
        shortlists, latest = [], []
        for (segment, alive), (_, estimates), new in zip(scope.parts, self._scans, scope.latest, strict=True):
            shortlists.append(
                segment.shortlist(estimates, alive, chosen, count * len(segment) // scope.size + 1)
            )
            new = segment.admitted(new, chosen)
            latest.append(new[_highest(estimates[new], count // 2)])
        found = (self._highest(ranker, shortlists, count), self._highest(ranker, latest, count // 4))
        return scope.gather(list(map(np.union1d, *found)))

    def _highest(self, ranker: Ranker, offered: Sequence[Places], count: int) -> list[Places]:
        parts = zip(self._scope.parts, self._scans, offered, strict=True)
        merits = [segment.merits(ranker, words, places) for (segment, _), (words, _), places in parts]
        return _highest_of_all(offered, merits, count)

    def newest_holding(self, term: int, chosen: RowFilter, count: int) -> list[str]:
        found: list[tuple[int, int, str]] = []
        for segment, alive in self._scope.parts:
            if len(places := segment.holding(term)):
                places = segment.admitted(places[alive[places]], chosen)
                ages, draws = -segment.rows.numbers["occurred"][places], segment.rows.numbers["draw"][places]
                first = np.lexsort((draws, ages))[:count]
                found += zip(ages[first], draws[first], segment.rows.ids[places[first]], strict=True)
        return [episode_id for *_, episode_id in sorted(found)[:count]]


class _Follower:
    """Keeps one loaded scope up to date. Rows are never changed in place, and `seq` only counts up."""

    def __init__(self, space: EmbeddingSpace, scope: str) -> None:
        self.space = space
        self._name = scope
        self._scope = LoadedScope([], space)
        self._last_row = self._last_removal = 0
        self._lock = ForkSafeLock()

    def catch_up(self, index: FolderRows, state: ScopeState) -> LoadedScope:
        with self._lock:
            if state.last_removal < self._last_removal:
                return self._scope  # Another thread has seen a later moment.
            parts = self._scope.parts
            if state.last_removal > self._last_removal and parts:
                parts = self._without_removed(index, parts)
            if state.last_row > self._last_row or (state.last_row and not parts):
                parts = self._with_new_rows(index, parts)
            if parts is not self._scope.parts:
                self._scope = LoadedScope(parts, self.space)
            self._last_row = max(state.last_row, self._last_row)
            self._last_removal = state.last_removal
            return self._scope

    def _without_removed(self, index: FolderRows, parts: Sequence[Part]) -> Sequence[Part]:
        removed = index.removed_after(self._last_removal)
        if removed is None:
            return []  # The scope is then read again from its start.
        gone = [np.isin(segment.rows.numbers["seq"], removed) for segment, _ in parts]
        if not any(rows.any() for rows in gone):
            return parts
        left = [(segment, alive & ~rows) for (segment, alive), rows in zip(parts, gone, strict=True)]
        is_sparse = 2 * sum(int(alive.sum()) for _, alive in left) < sum(len(alive) for _, alive in left)
        return [] if is_sparse else left

    def _with_new_rows(self, index: FolderRows, parts: Sequence[Part]) -> Sequence[Part]:
        kept = list(parts)
        new = self._read_after(index, kept)
        # Segments of a like size are merged: there stay few of them, and a row is read again only rarely.
        size = sum(len(segment) for segment, _ in new)
        before = len(kept)
        while kept and len(kept[-1][0]) <= size and size + len(kept[-1][0]) <= SEGMENT_ROWS // 8:
            size += len(kept.pop()[0])
        return [*kept, *(new if len(kept) == before else self._read_after(index, kept))]

    def _read_after(self, index: FolderRows, parts: Sequence[Part]) -> list[Part]:
        read: list[Part] = []
        while True:
            last = read or parts
            after = int(last[-1][0].rows.numbers["seq"][-1]) if last else 0
            rows = index.rows_after(self._name, after, SEGMENT_ROWS)
            if rows:
                read.append((Segment(rows, self.space.dimensions), np.ones(len(rows), bool)))
            if len(rows) < SEGMENT_ROWS:
                return read


class FolderScopes:
    """Keeps the scopes that were searched lately in memory."""

    def __init__(self) -> None:
        self._followers: Recent[_Follower] = Recent(CACHED_SCOPES)
        self._lock = ForkSafeLock()

    def view(
        self, transaction: Transaction, space: EmbeddingSpace, scope: str, state: ScopeState
    ) -> ScopeView:
        with self._lock:
            follower = self._followers.get(scope)
            if follower is None or follower.space.number != space.number:
                follower = self._followers.put(scope, _Follower(space, scope))
        return FolderView(follower.catch_up(transaction.rows(FolderRows), state))


# Postgres: a shortlist of the nearest bit codes, of the latest rows, and of the holders of rare words.

SCAN_ROWS = 20_000
"""Up to this many admitted rows are scanned. HNSW filters afterwards, and would miss a small tenant."""
CODES_FOR_EACH_ROW = 4
MOST_CODES = 1000
"""The most that `hnsw.ef_search` allows."""
SEARCHED_TERMS = 8
SEARCHED_RARITY = 4.0
"""About one episode in fifty. A commoner word is slow to look up, and the nearest codes have it too."""


@dataclass(frozen=True)
class PostgresView:
    """A scope within one transaction."""

    rows: PostgresRows
    space: EmbeddingSpace
    in_scope: RowFilter
    statistics: ScopeStatistics

    def best(self, ranker: Ranker, chosen: RowFilter, count: int) -> RowArrays:
        chosen = self._within_scope(chosen)
        code = self.space.code(ranker.direction)
        is_small = self.statistics.size <= RANKED_IN_FULL
        limit = RANKED_IN_FULL + 1 if is_small else min(CODES_FOR_EACH_ROW * count, MOST_CODES)
        found: Found = []
        if self.statistics.estimated_episodes > SCAN_ROWS and self.rows.has_more_than(SCAN_ROWS, chosen):
            found = self.rows.nearest_by_graph(code, chosen, limit)
        if len(found) < limit:
            found = self.rows.nearest_by_scan(code, chosen, limit)
        if len(found) == limit:
            latest = self.rows.nearest_among_latest(code, chosen, _latest_rows(self.statistics), count // 4)
            found = [*found, *latest, *self._holding_rare_terms(ranker, chosen, count)]
        return RowArrays.of(list({row[0]: row for row in found}.values()), self.space.dimensions)

    def newest_holding(self, term: int, chosen: RowFilter, count: int) -> list[str]:
        return self.rows.newest_holding(term, self._within_scope(chosen), count)

    def _within_scope(self, chosen: RowFilter) -> RowFilter:
        return replace(chosen, among={**self.in_scope.among, **chosen.among})

    def _holding_rare_terms(self, ranker: Ranker, chosen: RowFilter, count: int) -> Found:
        rare = [at for at in ranker.heaviest_first if ranker.rarity[at] >= SEARCHED_RARITY]
        weights = {int(ranker.keys[at]): float(ranker.term_weights[at]) for at in rare[:SEARCHED_TERMS]}
        return self.rows.holding_terms(weights, chosen, count) if weights else []


class PostgresScopes:
    """Keeps only each scope's statistics in memory."""

    def __init__(self) -> None:
        self._statistics: Recent[tuple[object, ScopeStatistics]] = Recent(CACHED_SCOPES)

    def view(
        self, transaction: Transaction, space: EmbeddingSpace, scope: str, state: ScopeState
    ) -> ScopeView:
        rows = transaction.rows(PostgresRows)
        rows.plan_for_each_scope()
        in_scope = RowFilter({"space": [space.number], "scope": [key(scope)]})
        stamp = (space.number, *rows.sample_stamp(in_scope, SAMPLE))
        known = self._statistics.get(scope)
        if known is None or known[0] != stamp:
            sample = RowArrays.of(rows.sample(in_scope, SAMPLE), space.dimensions)
            known = self._statistics.put(scope, (stamp, ScopeStatistics(sample, space)))
        return PostgresView(rows, space, in_scope, known[1])
