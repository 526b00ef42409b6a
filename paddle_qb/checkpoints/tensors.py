"""A tensor as ranges of bytes in files, which can be read and written a few rows at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Piece:
    """One rank's part of a tensor.

    It holds the range `values`, in row-major order, of a box of `shape` that starts at `corner`.
    """

    file: Path
    start: int  # in bytes
    corner: Shape
    shape: Shape
    values: range
    # `paddle.save` stores a transposed tensor in column-major order. Such a piece is always whole.
    is_column_major: bool = False

    @classmethod
    def whole(cls, file: Path, start: int, shape: Shape, is_column_major: bool = False) -> "Piece":
        return cls(file, start, (0,) * len(shape), shape, range(math.prod(shape)), is_column_major)

    def read_into(self, array: np.ndarray, rows: slice) -> None:
        """`array` stands for `rows` of the piece's box.

        Fill in the values that this piece holds.
        """
        if self.is_column_major:
            array[...] = np.memmap(self.file, array.dtype, "r", self.start, self.shape, "F")[rows]
            return
        contiguous = np.ascontiguousarray(array)
        start, data = self._bytes_held(contiguous, rows)
        with self.file.open("rb") as stream:
            stream.seek(start)
            if stream.readinto(data) != len(data):
                raise ValueError(f"{self.file} is cut short")
        array[...] = contiguous

    def write(self, array: np.ndarray, rows: slice, copy: Path) -> int:
        if self.is_column_major:
            np.memmap(copy, array.dtype, "r+", self.start, self.shape, "F")[rows] = array
            return array.nbytes
        start, data = self._bytes_held(np.ascontiguousarray(array), rows)
        with copy.open("r+b") as stream:
            stream.seek(start)
            return stream.write(data)

    def _bytes_held(self, array: np.ndarray, rows: slice) -> tuple[int, memoryview]:
        """The bytes of `array` that fall within `values`, and where they start in the file."""
        before = rows.start * math.prod(self.shape[1:])
        first = max(before, self.values.start)
        held = array.reshape(-1)[first - before : max(self.values.stop - before, 0)]
        return self.start + (first - self.values.start) * array.itemsize, held.view(np.uint8).data


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """
    Attributes:
        name: the name of the parameter or buffer. Its optimizer state has the same name.
        dtype: what its bytes are read as; `uint8` for formats of 8 bits or fewer.
        stored_as: the format's name in safetensors, such as `BF16`.
        shape: `(1,)` for a scalar.
        state: empty for the weight itself, else the name of the state, such as `moment1_0`.
        has_hub_layout: whether matrices are `[out, in]`, as on Hugging Face, and not as in memory.
            None if the file does not say.
        is_flex: whether it is from a flex checkpoint.
    """

    name: str
    dtype: np.dtype
    stored_as: str
    shape: Shape
    pieces: tuple[Piece, ...]
    state: str = ""
    has_hub_layout: bool | None = False
    is_flex: bool = False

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
        for piece, box, own_rows in self._overlaps(rows):
            piece.read_into(array[box], own_rows)
        return array

    def write(self, array: np.ndarray, first_row: int, copies: Mapping[Path, Path]) -> int:
        """Write `array` from `first_row` on, into the files' copies. Returns the bytes written."""
        return sum(
            piece.write(array[box], own_rows, copies[piece.file])
            for piece, box, own_rows in self._overlaps(range(first_row, first_row + len(array)))
        )

    def _overlaps(self, rows: range) -> Iterator[tuple[Piece, tuple[slice, ...], slice]]:
        """Each piece that overlaps `rows`, with the overlap's place in `rows` and in the piece."""
        for piece in self.pieces:
            top = max(rows.start, piece.corner[0])
            bottom = min(rows.stop, piece.corner[0] + piece.shape[0])
            if top < bottom:
                others = zip(piece.corner[1:], piece.shape[1:], strict=True)
                box = (
                    slice(top - rows.start, bottom - rows.start),
                    *(slice(at, at + length) for at, length in others),
                )
                yield piece, box, slice(top - piece.corner[0], bottom - piece.corner[0])
