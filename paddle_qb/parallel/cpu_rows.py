"""Access to the rows of contiguous CPU tensors by their address.

On the CPU, one Paddle op costs more than copying a sequence's rows.
"""

import ctypes
import math
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import paddle


def view(tensor: paddle.Tensor) -> np.ndarray:
    """A `[rows]` array that shares the memory of `tensor`, with one opaque item for each row.

    `tensor` must not be empty.
    """
    rows, *trailing = tensor.shape
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": (rows,),
        "typestr": f"|V{math.prod(trailing) * tensor.element_size()}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


def copy_runs(
    pieces: Sequence[paddle.Tensor],
    start: np.ndarray,
    count: np.ndarray,
    rows: np.ndarray,
    target: np.ndarray,
) -> None:
    """For each i, copy a run of `count[i]` rows from `start[i]` to `rows[target[i]:]`.

    `start` counts rows as if the pieces were concatenated. Really concatenating them would copy the
    rows of all ranks. A run must lie within one piece.
    """
    sizes = [piece.shape[0] for piece in pieces]
    stops = np.cumsum([0, *sizes])
    used = count > 0
    start, count, target = start[used], count[used], target[used]
    piece = stops.searchsorted(start, side="right") - 1
    assert (start >= 0).all() and (start + count <= stops[piece + 1]).all()
    assert (target >= 0).all() and (target + count <= len(rows)).all()

    addresses = [each.data_ptr() if size else 0 for each, size in zip(pieces, sizes, strict=True)]
    width = rows.itemsize
    sources = np.array(addresses)[piece] + (start - stops[piece]) * width
    targets = rows.ctypes.data + target * width
    for run in zip(targets.tolist(), sources.tolist(), (count * width).tolist(), strict=True):
        ctypes.memmove(*run)
