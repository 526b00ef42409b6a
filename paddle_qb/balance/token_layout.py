"""Where the tokens of one call of a router lie in their micro-batch."""

from __future__ import annotations

from typing import NamedTuple

import paddle


class SubBatch(NamedTuple):
    """The columns from `start` to `stop` of a micro-batch whose tokens are `[rows, length]`."""

    rows: int
    length: int
    start: int
    stop: int

    def cut(self, whole: paddle.Tensor) -> paddle.Tensor:
        """`[the micro-batch's tokens, ...]` -> `[the sub-batch's tokens, ...]`."""
        rest = whole.shape[1:]
        columns = whole.reshape([self.rows, self.length, *rest])[:, self.start : self.stop]
        return columns.reshape([self.rows * (self.stop - self.start), *rest])

    def widen(self, mask: paddle.Tensor) -> paddle.Tensor:
        """Extends the sub-batch's mask to the micro-batch, with false for the other tokens."""
        whole = paddle.zeros([self.rows, self.length], "bool")
        whole[:, self.start : self.stop] = mask.reshape([self.rows, -1])
        return whole.flatten()


class TokenLayout(NamedTuple):
    sequences: int | None = None  # the size of the batch axis; None if the tokens came flat
    sub_batch: SubBatch | None = None  # None if the call has the whole micro-batch


FLAT = TokenLayout()
