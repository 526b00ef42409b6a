"""A tensor as ranges of bytes in files, which can be read and written a few rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Piece:
    """One rank's part of a tensor: `values` of the box `shape` at `corner`, in row-major order."""

    file: Path
    start: int  # in bytes
    corner: Shape
    shape: Shape
    values: range

    @classmethod
    def whole(cls, file: Path, start: int, shape: Shape) -> "Piece":
        return cls(file, start, (0,) * len(shape), shape, range(math.prod(shape)))


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """
    Attributes:
        name: the parameter's or buffer's, also for its optimizer state.
        dtype: what its bytes are read as; `uint8` for formats of 8 bits or fewer.
        stored_as: the format's name in safetensors, such as `BF16`.
        shape: `(1,)` for a scalar.
        state: empty for the weight itself, else which of its states this is, as `moment1_0`.
        has_hub_layout: whether matrices are `[out, in]`, as on Hugging Face, and not as in memory.
    """

    name: str
    dtype: np.dtype
    stored_as: str
    shape: Shape
    pieces: tuple[Piece, ...]
    state: str = ""
    has_hub_layout: bool = False

    def __str__(self) -> str:
        state = f" ({self.state})" if self.state else ""
        return f"{self.name}{state} {list(self.shape)} in {self.pieces[0].file.name}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_complete(self) -> bool:
        distinct = {(piece.corner, piece.shape, piece.values) for piece in self.pieces}
        return sum(len(values) for _, _, values in distinct) == self.size

    def read(self, rows: range | None = None) -> np.ndarray:
        """These rows of the first axis; all of them by default."""
        rows = range(self.shape[0]) if rows is None else rows
        array = np.zeros((len(rows), *self.shape[1:]), self.dtype)
        for file, start, box, values in self._overlaps(rows):
            part = np.ascontiguousarray(array[box])
            with file.open("rb") as stream:
                stream.seek(start)
                wanted = part.reshape(-1)[values].view(np.uint8)
                if stream.readinto(wanted.data) != len(wanted):
                    raise ValueError(f"{file} is cut short: it ends before {self.name!r} does")
            array[box] = part
        return array

    def bytes_of(self, array: np.ndarray, first_row: int) -> Iterator[tuple[Path, int, memoryview]]:
        """What to write, and where, for `array` to become the rows from `first_row` on."""
        for file, start, box, values in self._overlaps(range(first_row, first_row + len(array))):
            part = np.ascontiguousarray(array[box])
            yield file, start, part.reshape(-1)[values].view(np.uint8).data

    def _overlaps(self, rows: range) -> Iterator[tuple[Path, int, tuple[slice, ...], slice]]:
        """For each piece with values in `rows`: where they are in its file, and in those rows."""
        for piece in self.pieces:
            top = max(rows.start, piece.corner[0])
            bottom = min(rows.stop, piece.corner[0] + piece.shape[0])
            width = math.prod(piece.shape[1:])
            before = (top - piece.corner[0]) * width
            first = max(before, piece.values.start)
            last = min(before + (bottom - top) * width, piece.values.stop)
            if first < last:
                start = piece.start + (first - piece.values.start) * self.dtype.itemsize
                others = zip(piece.corner[1:], piece.shape[1:], strict=True)
                box = (
                    slice(top - rows.start, bottom - rows.start),
                    *(slice(at, at + length) for at, length in others),
                )
                yield piece.file, start, box, slice(first - before, last - before)
