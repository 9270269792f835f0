"""A run of index rows in memory, laid out so that numpy can scan it quickly. It never changes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from extractor.recall.embedder import Vectors, unit
from extractor.recall.entries import LABEL
from extractor.recall.ranking import PASSING_MENTION, Ranker, length_discount
from extractor.recall.sheet import Sheet
from extractor.storage.index_rows import FACET_COLUMNS, SHEET_COLUMNS
from extractor.storage.index_search import RowFilter

_NARROW_FACETS = {"state": np.int8, "approved": np.bool_}
FACETS = {name: _NARROW_FACETS.get(name, np.int64) for name in FACET_COLUMNS}

SHORTLIST = 1000
"""Up to this many of a block's rows get their exact cosine. Their sign bits rule out the others."""
SHORTLIST_PER_CANDIDATE = 12
CHUNK = 4096

# A scan passes over a term that this many rows hold, if it weighs less than this much of a cosine.
# Such terms are most of the work, and the ranking still counts them for the rows that the scan finds.
LONG_LIST = 4096
NEGLIGIBLE = 0.01

Scores = NDArray[np.float32]


class Block:
    """Rows with a bit for each dimension of their vectors, and a list of holders for each term."""

    def __init__(self, rows: Sequence[Sequence[Any]], dimensions: int) -> None:
        """`rows` are what `MirrorRows.rows_after` gives."""
        self.sheet = Sheet.of(rows, dimensions)
        labels, *columns = list(zip(*rows, strict=True))[len(SHEET_COLUMNS) :]
        self.facets: dict[str, NDArray[Any]] = {
            name: np.array(column, kind) for (name, kind), column in zip(FACETS.items(), columns, strict=True)
        }
        self.facets["outcome"] = self.sheet.verdicts
        self._labels = np.frombuffer(b"".join(labels), LABEL)
        counts = [len(blob) // LABEL.itemsize for blob in labels]
        self._label_rows = np.repeat(np.arange(len(rows), dtype=np.int32), counts)
        self._discount = length_discount(self.sheet.lengths)
        self._encode_vectors()
        self._invert_terms()

    def __len__(self) -> int:
        return len(self.sheet)

    def admitted(self, chosen: RowFilter, alive: NDArray[np.bool_]) -> NDArray[np.bool_]:
        admitted = alive.copy()
        for name, values in chosen.among.items():
            is_among = np.zeros(len(self), bool)
            for value in values:
                is_among |= self.facets[name] == value
            admitted &= is_among
        if chosen.since is not None:
            admitted &= self.facets["occurred"] >= chosen.since
        if chosen.until is not None:
            admitted &= self.facets["occurred"] < chosen.until
        if chosen.not_conversation is not None:
            admitted &= self.facets["conversation"] != chosen.not_conversation
        for label in chosen.labels:
            has_label = np.zeros(len(self), bool)
            has_label[self._label_rows[self._labels == label]] = True
            admitted &= has_label
        return admitted

    def holding(self, term: int) -> NDArray[np.int32]:
        """The rows that have this term."""
        start, end = self._list_starts[self._list_keys.searchsorted([2 * term, 2 * term + 2])]
        return self._holders[start:end]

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
        words *= self._discount
        if len(self) <= SHORTLIST:
            return words, words
        estimates = self._estimate_cosines(ranker.direction)
        estimates *= ranker.cosine_weight
        estimates += words
        return words, estimates

    def best(
        self, ranker: Ranker, scanned: tuple[Scores, Scores], admitted: NDArray[np.bool_], count: int
    ) -> tuple[NDArray[np.intp], Scores]:
        """The `count` admitted rows of the highest merit, and those merits."""
        words, estimates = scanned
        length = SHORTLIST
        if len(self) > SHORTLIST:
            length = min(SHORTLIST, SHORTLIST_PER_CANDIDATE * (count + 10))
        rows = _shortlist(estimates, admitted, max(length, count))
        vectors = self.sheet.vectors.take(rows, axis=0).astype(np.float32)
        cosines = vectors @ ranker.direction * self._scales[rows]
        merits = (words[rows] + ranker.cosine_weight * cosines).astype(np.float32)
        kept = highest(merits, count)
        return rows[kept], merits[kept]

    def _encode_vectors(self) -> None:
        # Signs are taken around the block's own centre. Around zero, a scope about one subject would have
        # nearly the same signs in every row.
        stored = self.sheet.vectors
        self._centre = unit(stored[:: len(self) // CHUNK + 1]).mean(axis=0)
        self._scales, self._radii, self._leans = np.empty((3, len(self)), np.float32)
        codes = []
        for start in range(0, len(self), CHUNK):
            part = slice(start, start + CHUNK)
            offsets = stored[part].astype(np.float32)
            self._scales[part] = 1 / np.sqrt(np.einsum("ij,ij->i", offsets, offsets)).clip(1)
            offsets *= self._scales[part, None]
            offsets -= self._centre
            self._radii[part] = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
            self._leans[part] = np.einsum("ij,j->i", offsets, self._centre)
            codes.append(_signs(offsets))
        self._codes = np.ascontiguousarray(np.concatenate(codes).T)

    def _estimate_cosines(self, direction: Vectors) -> Scores:
        """Each row's cosine with the query, give or take a constant that is the same for all rows.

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
        sheet = self.sheet
        rows = np.repeat(np.arange(len(self), dtype=np.int32), sheet.lengths)
        is_leading = np.arange(len(rows)) < (sheet.starts[:-1] + sheet.leading)[rows]
        # With the list's key in the high bits and the row in the low ones, one sort orders both.
        packed = (2 * sheet.terms.astype(np.int64) + is_leading) << 31 | rows
        packed.sort()
        self._holders = (packed & (2**31 - 1)).astype(np.int32)
        packed >>= 31
        firsts = np.flatnonzero(np.diff(packed, prepend=packed[:1] - 1))
        self._list_keys = packed[firsts]
        self._list_starts = np.append(firsts, len(packed))


def highest(values: NDArray[Any], count: int) -> NDArray[np.intp]:
    """The places of the `count` highest values, in no order."""
    return np.arange(len(values)) if len(values) <= count else values.argpartition(-count)[-count:]


def _shortlist(estimates: Scores, admitted: NDArray[np.bool_], count: int) -> NDArray[np.intp]:
    """The `count` admitted rows with the highest estimates."""
    # Every sixteenth row suggests a floor, which spares sorting through the whole block.
    sampled = estimates[::16][admitted[::16]]
    rank = count // 12 + 1
    floor = np.partition(sampled, -rank)[-rank] if len(sampled) > rank else -np.inf
    rows = np.flatnonzero(admitted & (estimates >= floor))
    if len(rows) < count:
        rows = np.flatnonzero(admitted)
    return rows[highest(estimates[rows], count)]


def _signs(offsets: Vectors) -> NDArray[np.uint64]:
    rows, dimensions = offsets.shape
    signs = np.zeros((rows, dimensions + -dimensions % 64), bool)
    np.greater(offsets, 0, out=signs[:, :dimensions])
    return np.packbits(signs, axis=1).view(np.uint64)
