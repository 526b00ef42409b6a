"""Where each token of a packed batch goes. This needs only the lengths, and runs on the CPU."""

import math
from typing import NamedTuple

import numpy as np

from paddle_qb._arguments import is_integer

LAYOUTS = ("zigzag", "dual_chunk", "contiguous")
_MAX_TOKENS = 2**31 - 1  # cu_seqlens is int32, as attention kernels want it


class Chunks(NamedTuple):
    """One rank's rows, in order, as slices of padded sequences. Each field is `[chunks]`."""

    sequence: np.ndarray
    first: np.ndarray  # the position in that sequence
    rows: np.ndarray

    def tokens(self, lengths: np.ndarray) -> np.ndarray:
        """How many rows of each chunk are real tokens. They come before the padding."""
        return (lengths[self.sequence] - self.first).clip(0, self.rows)


class ChunkLayout:
    def __init__(
        self, name: str, lengths: np.ndarray, cp_size: int, tp_size: int, multiple: int
    ) -> None:
        if name not in LAYOUTS:
            raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {name!r}")
        for argument, value in [("cp_size", cp_size), ("tp_size", tp_size), ("multiple", multiple)]:
            if not is_integer(value) or not 1 <= value <= _MAX_TOKENS:
                raise ValueError(f"{argument} must be a positive integer, not {value!r}")
        self.name, self.lengths, self.cp_size = name, lengths, cp_size
        self._num_chunks = cp_size if cp_size == 1 or name == "contiguous" else 2 * cp_size

        unit = self._num_chunks * tp_size
        self.padded = lengths + (-lengths % unit if name == "zigzag" else 0)
        unpadded = sum(self.padded.tolist())
        self.total = unpadded + -unpadded % math.lcm(unit, multiple)
        if self.total > _MAX_TOKENS:
            raise ValueError(f"{self.total:,} packed tokens are more than int32 cu_seqlens hold")
        # The last sequence takes the remaining padding, so that cu_seqlens_padded covers every row.
        self.padded[-1] += self.total - unpadded

    def chunks(self, rank: int) -> Chunks:
        is_paired = self._num_chunks > self.cp_size
        # Causal attention costs more for later chunks, so each rank gets an early and a late one.
        taken = np.array([rank, self._num_chunks - 1 - rank] if is_paired else [rank])
        sequences = np.arange(len(self.padded))
        if self.name == "zigzag":
            size = self.padded // self._num_chunks
            first = np.outer(size, taken).ravel()
            return Chunks(sequences.repeat(len(taken)), first, size.repeat(len(taken)))
        size = self.total // self._num_chunks
        begin = taken[:, None] * size - starts(self.padded)
        first, stop = begin.clip(0, self.padded), (begin + size).clip(0, self.padded)
        return Chunks(np.tile(sequences, len(taken)), first.ravel(), (stop - first).ravel())


def starts(sizes: np.ndarray) -> np.ndarray:
    """Where each of `sizes` begins, when they are laid end to end."""
    return sizes.cumsum() - sizes


def ranges(first: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The concatenation of `range(first[i], first[i] + sizes[i])` for all i."""
    numbers = (first - starts(sizes)).repeat(sizes)
    numbers += np.arange(len(numbers))
    return numbers
