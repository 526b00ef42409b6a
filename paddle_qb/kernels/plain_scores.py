"""The score functions of csrc/qb.h in Paddle's own ops.

`exact_scores` matches the kernels bit for bit, and is used to choose experts. `scores_of` and
`weigh` are the usual formulas, which Paddle can differentiate.
"""

from __future__ import annotations

import math

import paddle
import paddle.nn.functional as F

from paddle_qb._compat import divide
from paddle_qb.kernels.routing import FLOAT32_MAX, Weighting

# These constants match csrc/rules.h.
_LEAST_EXPONENT = -78.0
_ROUNDER = 1.5 * 2**23
_LOG2_E, _LN2_HIGH, _LN2_LOW = 1.442695, 0.693359375, -0.00021219444
_EXP_SERIES = (1.0, 1.0, 0.4999923, 0.16667116, 0.041890297, 0.008312521)
_LOG_SERIES = (2.0, 0.6666642, 0.4002153, 0.28001764, 0.28012207)
_EXPONENTIAL_BELOW = -20.0
_PARTIAL_SUMS = 32


def fill(tensor: paddle.Tensor, where: paddle.Tensor, value: float) -> paddle.Tensor:
    return paddle.where(where, paddle.full_like(tensor, value), tensor)


def exact_scores(logits: paddle.Tensor, score: str | None) -> paddle.Tensor:
    """float32 `[T, E]`. Each op rounds once, so no device can fuse a multiply with an add."""
    if score is None:
        return logits
    if score == "softmax":
        e = _exp(logits - logits.max(axis=1, keepdim=True))
        return e * _reciprocal(_ordered_sum(e))
    e, is_negative = _exp(-logits.abs()), logits < 0
    if score == "sigmoid":
        r = _reciprocal(e + 1)
        return paddle.where(is_negative, e * r, r)
    u = divide(e, e + 2)
    softplus = fill(logits, is_negative, 0) + u * _series(u * u, _LOG_SERIES)
    # On the CPU, the root of a float32 is an approximation.
    return softplus.astype("float64").sqrt().astype("float32")


def _exp(x: paddle.Tensor) -> paddle.Tensor:
    n = (x * _LOG2_E + _ROUNDER) - _ROUNDER
    r = (x - n * _LN2_HIGH) - n * _LN2_LOW
    powers = paddle.full([120], 0.5, "float32").cumprod(0) * 2  # 2^0, 2^-1, ...
    places = fill(-n, ~(x >= _LEAST_EXPONENT), 0).astype("int32").flatten()
    power = paddle.gather(powers, places).reshape(x.shape)
    return fill(_series(r, _EXP_SERIES) * power, x < _LEAST_EXPONENT, 0)


def _series(x: paddle.Tensor, coefficients: tuple[float, ...]) -> paddle.Tensor:
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = x * total + coefficient
    return total


def _reciprocal(x: paddle.Tensor) -> paddle.Tensor:
    return divide(paddle.ones_like(x), x)


def _ordered_sum(values: paddle.Tensor) -> paddle.Tensor:
    """`[T, E]` -> `[T, 1]`. The order of Paddle's `sum` differs from device to device."""
    tokens, experts = values.shape
    if spare := -experts % _PARTIAL_SUMS:
        values = paddle.concat([values, paddle.zeros([tokens, spare], "float32")], axis=1)
    sums, *others = values.split(values.shape[1] // _PARTIAL_SUMS, axis=1)
    for other in others:
        sums = sums + other
    while sums.shape[1] > 1:
        sums = paddle.add(*sums.split(2, axis=1))
    return sums


def weigh(
    logits: paddle.Tensor,  # [T, E]
    indices: paddle.Tensor,  # [T, k]
    weighting: Weighting,
    mask: paddle.Tensor | None,  # bool [T, 1]
) -> paddle.Tensor:
    score, experts = weighting.score, logits.shape[1]
    is_absent = (indices < 0) | (indices >= experts)
    if mask is not None:
        is_absent = is_absent | ~mask
    if weighting.uses_whole_row:
        # Padding may hold NaN, which a weight of zero would not keep out of the gradient.
        is_unused = is_absent.all(axis=1, keepdim=True).expand(logits.shape)
        logits, score = scores_of(fill(logits, is_unused, 0), score), None
    chosen = paddle.index_sample(logits, fill(indices, is_absent, 0))
    if score and weighting.renormalize:
        chosen = _clear_of_underflow(fill(chosen, is_absent, -math.inf), score)
    chosen = fill(chosen, is_absent, 0)
    if score == "softmax":  # On the CPU, exp(-inf) is not quite zero.
        chosen, score = fill(chosen.exp(), chosen < _LEAST_EXPONENT, 0), None
    weights = fill(scores_of(chosen, score), is_absent, 0)
    if weighting.renormalize:
        total = weights.sum(axis=1, keepdim=True)
        weights = weights / fill(total, total.abs() <= 0, 1)  # On the CPU, `==` has a tolerance.
    return weights * weighting.scale


def _clear_of_underflow(chosen: paddle.Tensor, score: str) -> paddle.Tensor:
    top = chosen.detach().max(axis=1, keepdim=True)
    top = fill(top, top < -FLOAT32_MAX, -FLOAT32_MAX)
    if score == "softmax":
        return chosen - top
    is_low = (top < _EXPONENTIAL_BELOW).expand(chosen.shape)
    return paddle.where(is_low, (chosen - top) + _EXPONENTIAL_BELOW, chosen)


def scores_of(logits: paddle.Tensor, score: str | None) -> paddle.Tensor:
    if score is None:
        return logits
    if score == "softmax":
        # On the CPU, Paddle's softmax turns a row of NaN into numbers.
        e = (logits - logits.detach().max(axis=-1, keepdim=True)).exp()
        return e / e.sum(axis=-1, keepdim=True)
    # At zero the root's gradient is infinite.
    underflows = logits < _LEAST_EXPONENT
    z = fill(logits, underflows, 0)
    if score == "sigmoid":
        return fill(F.sigmoid(z), underflows, 0)
    softplus = fill(z, z < 0, 0) + paddle.where(z < 0, z, -z).exp().log1p()
    return fill(softplus.sqrt(), underflows, 0)
