"""Many rows of the index as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

TERM = np.dtype("<i4")


@dataclass(frozen=True)
class Sheet:
    """What ranking needs of some episodes. Their terms lie end to end, from `starts[i]` to `starts[i+1]`."""

    ids: NDArray[Any]
    vectors: NDArray[np.int8]
    terms: NDArray[np.int32]
    starts: NDArray[np.int64]
    leading: NDArray[np.int16]
    verdicts: NDArray[np.int8]
    usefulness: NDArray[np.float32]

    @classmethod
    def of(cls, rows: Sequence[Sequence[Any]], dimensions: int) -> "Sheet":
        """From rows that begin with `SHEET_COLUMNS`."""
        return cls(
            ids=np.array([row[0] for row in rows], np.dtypes.StringDType()),
            vectors=np.frombuffer(b"".join([row[1] for row in rows]), np.int8).reshape(-1, dimensions),
            terms=np.frombuffer(b"".join([row[2] for row in rows]), TERM),
            starts=np.cumsum([0, *(len(row[2]) // TERM.itemsize for row in rows)]),
            leading=np.array([row[3] for row in rows], np.int16),
            verdicts=np.array([row[4] for row in rows], np.int8),
            usefulness=np.array([row[5] for row in rows], np.float32),
        )

    @classmethod
    def join(cls, sheets: Sequence["Sheet"], dimensions: int) -> "Sheet":
        if len(sheets) < 2:
            return sheets[0] if sheets else cls.of([], dimensions)
        return cls(
            ids=np.concatenate([sheet.ids for sheet in sheets]),
            vectors=np.concatenate([sheet.vectors for sheet in sheets]),
            terms=np.concatenate([sheet.terms for sheet in sheets]),
            starts=np.concatenate([[0], *(sheet.lengths for sheet in sheets)]).cumsum(),
            leading=np.concatenate([sheet.leading for sheet in sheets]),
            verdicts=np.concatenate([sheet.verdicts for sheet in sheets]),
            usefulness=np.concatenate([sheet.usefulness for sheet in sheets]),
        )

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.starts)

    def take(self, rows: NDArray[np.intp]) -> "Sheet":
        lengths = self.starts[rows + 1] - self.starts[rows]
        starts = np.concatenate([[0], lengths.cumsum()])
        places = np.arange(starts[-1]) + np.repeat(self.starts[rows] - starts[:-1], lengths)
        return Sheet(
            ids=self.ids[rows],
            vectors=self.vectors[rows],
            terms=self.terms[places],
            starts=starts,
            leading=self.leading[rows],
            verdicts=self.verdicts[rows],
            usefulness=self.usefulness[rows],
        )
