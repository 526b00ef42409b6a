"""Each expert's quantile of the global histogram, without sending that histogram.

Ranks first sum coarse bins, then only the fine bins of the coarse bin that holds the quantile.
The result is exactly that of the whole histogram.
"""

from typing import NamedTuple

import numpy as np

from paddle_qb.kernels.update_abi import fine_bins


class Position(NamedTuple):
    """Where a running count first passes its target. All are int64 `[experts]`."""

    bin: np.ndarray
    before: np.ndarray  # the count in earlier bins
    inside: np.ndarray  # the count in this bin

    def fraction(self, target: np.ndarray) -> np.ndarray:
        """How far into the bin the target lies."""
        return ((target - self.before) / np.maximum(self.inside, 1)).clip(0, 1)


def coarse_counts(histogram: np.ndarray) -> np.ndarray:
    """`[experts, bins]` -> int64 `[experts, coarse bins]`."""
    return _by_coarse_bin(histogram).sum(2, dtype=np.int64)


def fine_counts(histogram: np.ndarray, coarse: Position) -> np.ndarray:
    """The bins inside each expert's coarse bin, as int64 `[experts, fine bins]`."""
    return _by_coarse_bin(histogram)[np.arange(len(histogram)), coarse.bin].astype(np.int64)


def locate(counts: np.ndarray, target: np.ndarray) -> Position:
    """Each row's first bin whose running count is > its `target`, or else its last bin."""
    running, rows = counts.cumsum(1), np.arange(len(counts))
    at = (running[:, :-1] <= target[:, None]).sum(1)
    return Position(at, running[rows, at] - counts[rows, at], counts[rows, at])


def refine(coarse: Position, counts: np.ndarray, target: np.ndarray) -> Position:
    """The position in the whole histogram, from the summed `fine_counts`."""
    fine = locate(counts, target - coarse.before)
    at = coarse.bin * counts.shape[1] + fine.bin
    return Position(at, coarse.before + fine.before, fine.inside)


def _by_coarse_bin(histogram: np.ndarray) -> np.ndarray:
    experts, bins = histogram.shape
    return histogram.reshape(experts, -1, fine_bins(bins))
