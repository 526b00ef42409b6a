"""Each expert's quantile of the global histogram, without sending that histogram.

Ranks first sum coarse bins, then only the fine bins of the coarse bin that holds the quantile.
The result is exactly that of the whole histogram.
"""

from collections.abc import Sequence
from typing import NamedTuple

import paddle

from paddle_qb._compat import divide
from paddle_qb.balance.update.exact import take
from paddle_qb.kernels.update_abi import fine_bins


class Position(NamedTuple):
    """Where a running count first passes its target. All are int64 `[layers, experts]`."""

    bin: paddle.Tensor
    before: paddle.Tensor  # the count in earlier bins
    inside: paddle.Tensor  # the count in this bin

    def fraction(self, target: paddle.Tensor) -> paddle.Tensor:
        """How far into the bin the target lies, in float64."""
        missing = target.astype("float64") - self.before.astype("float64")
        return divide(missing, self.inside.astype("float64").clip(min=1)).clip(0, 1)


def coarse_counts(histograms: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """`[experts, bins]` for each layer -> int64 `[layers, experts, coarse bins]`."""
    experts, bins = histograms[0].shape
    shape = [experts, -1, fine_bins(bins)]
    return paddle.stack([each.reshape(shape).sum(-1, dtype="int64") for each in histograms])


def fine_counts(histograms: Sequence[paddle.Tensor], coarse: Position) -> paddle.Tensor:
    """The bins inside each expert's coarse bin, as int64 `[layers, experts, fine bins]`."""
    experts, bins = histograms[0].shape
    fine = fine_bins(bins)
    rows = coarse.bin + paddle.arange(experts, dtype="int64") * (bins // fine)
    picked = [
        paddle.gather(histogram.reshape([-1, fine]), layer_rows)
        for histogram, layer_rows in zip(histograms, rows.unbind(), strict=True)
    ]
    return paddle.stack(picked).astype("int64")


def locate(counts: paddle.Tensor, target: paddle.Tensor) -> Position:
    """The first bin of `counts [..., bins]` whose running count is > `target`, else the last."""
    running = counts.cumsum(-1)
    passed = paddle.searchsorted(running, target.unsqueeze(-1), right=True)
    at = paddle.minimum(passed, paddle.full([], counts.shape[-1] - 1, "int64"))
    inside, through = (take(tensor, at).squeeze(-1) for tensor in (counts, running))
    return Position(at.squeeze(-1), through - inside, inside)


def refine(coarse: Position, counts: paddle.Tensor, target: paddle.Tensor) -> Position:
    """The position in the whole histogram, from the summed `fine_counts`."""
    fine = locate(counts, target - coarse.before)
    return Position(
        coarse.bin * counts.shape[-1] + fine.bin, coarse.before + fine.before, fine.inside
    )
