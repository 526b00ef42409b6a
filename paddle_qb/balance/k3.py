"""The published rule of Kimi K3, as PaddleFleet computes it.

An expert's histogram holds, for each token, the bias at which it would reach that token's cutoff.
The new bias is the one that wins it a fair share of them.
"""

import paddle

from paddle_qb.balance.quantile import Position

# How far an expert beyond the histogram's end may lead all the others.
_MAX_LEAD = 4.0


def bin_range(bias: paddle.Tensor) -> paddle.Tensor:
    return paddle.stack([bias.min() - 1, bias.max() + 1])


def target(fair_share: paddle.Tensor) -> paddle.Tensor:
    return paddle.maximum(fair_share, paddle.ones([], "int64"))


def new_bias(
    position: Position, target: paddle.Tensor, ranges: paddle.Tensor, num_bins: int
) -> paddle.Tensor:
    """`ranges [layers, 2]` -> float32 `[layers, experts]`, with a mean of zero."""
    low, high = ranges.astype("float64").split(2, axis=-1)
    place = position.bin.astype("float64") + position.fraction(target)
    bias = _hold_back(low + place * (high - low) / num_bins, position.bin == num_bins - 1)
    bias = bias.astype("float32")
    # The mean is taken in float64, so that the order of its sum does not show.
    return bias - bias.astype("float64").mean(-1, keepdim=True).astype("float32")


def _hold_back(bias: paddle.Tensor, out_of_range: paddle.Tensor) -> paddle.Tensor:
    """Under the rule alone an expert that scores -inf climbs by one each step, for ever."""
    lowest = bias.min(-1, keepdim=True).expand(bias.shape)
    leader = paddle.where(out_of_range, lowest, bias).max(-1, keepdim=True)
    return paddle.minimum(bias, leader + _MAX_LEAD)
