"""Tests a native kernel on a small, difficult batch, on the device where it is about to run.

The expected answer comes from plain ops on the CPU, so a faulty device cannot corrupt both. The
test uses no collective and no global random state. It avoids autograd too, because the first call
may come inside recompute, which counts the saved tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import paddle

from paddle_qb._compat import Place, same_place
from paddle_qb.kernels.abi import KernelError
from paddle_qb.kernels.counts import ControlState, Counts
from paddle_qb.kernels.native import DTYPE_NAMES, NativeRouter
from paddle_qb.kernels.plain import PlainRouter, exactly_on
from paddle_qb.kernels.plain_scores import weigh
from paddle_qb.kernels.routing import CONTROL_PERIOD, Routing, Weighting

_TOKENS = 139  # more than the CPU's tile, and a prime, so that every kernel has a remainder
_ROWS, _ROW = 3, 1

_Answers = dict[str, np.ndarray]
_Prepare = Callable[..., NativeRouter | PlainRouter]  # takes the counts and the control


def check_route(
    routing: Routing, weighting: Weighting | None, dtype: paddle.dtype, place: Place
) -> None:
    """Raises KernelError if the kernels cannot launch, or differ from plain ops."""
    native = functools.partial(NativeRouter, routing, weighting, dtype, place)
    plain = functools.partial(PlainRouter, routing, weighting)
    wanted = _routed(plain, routing, dtype, paddle.CPUPlace())
    _compare(native(), _routed(native, routing, dtype, place), wanted)
    if weighting:
        _check_weights(native(), weighting)


def check_count(
    routing: Routing, weighting: Weighting | None, dtype: paddle.dtype, place: Place
) -> None:
    native = functools.partial(NativeRouter, routing, weighting, dtype, place)
    plain = functools.partial(PlainRouter, routing, weighting)
    wanted = _counted(plain, routing, paddle.CPUPlace())
    _compare(native(), _counted(native, routing, place), wanted)


def _routed(prepare: _Prepare, routing: Routing, dtype: paddle.dtype, place: Place) -> _Answers:
    with exactly_on(place):
        scores, bias, mask, step = (paddle.to_tensor(x, place=place) for x in _batch(routing))
        scores, counts = scores.astype(dtype), _zeros_beside(scores, routing)
        # The control counts under no bias in the first call, and under a candidate in the second.
        usual, on_probation = (
            ControlState(paddle.full([1], steps, "int64"), paddle.full([1], gain, "float32"), -bias)
            for steps, gain in ((CONTROL_PERIOD - 1, 1), (CONTROL_PERIOD, -1))
        )
        first, second = prepare(counts, usual), prepare(counts, on_probation)
        answers = {
            "indices": first.route(scores, bias, mask, _ROW)[1],
            "jittered indices": second.route(scores, bias, mask, None, step, False)[1],
            "uncounted indices": prepare().route(scores, bias)[1],
            **counts._asdict(),
        }
        return _as_arrays(answers)


def _counted(prepare: _Prepare, routing: Routing, place: Place) -> _Answers:
    rng = np.random.default_rng(0)
    indices = rng.integers(-2, routing.num_experts + 2, (_TOKENS, 5))
    with exactly_on(place):
        mask = paddle.to_tensor(rng.random(_TOKENS) < 0.8, place=place)
        wide, short = (paddle.to_tensor(indices.astype(x), place=place) for x in ("i8", "i4"))
        counts = _zeros_beside(mask, routing)
        router = prepare(counts)
        router.count(wide, mask, _ROW)
        router.count(short, None, None)
        router.count(wide, mask, _ROW + 1, padding=True)
        return _as_arrays(counts._asdict())


def _as_arrays(tensors: dict[str, paddle.Tensor | None]) -> _Answers:
    return {name: tensor.numpy() for name, tensor in tensors.items() if tensor is not None}


def _check_weights(native: NativeRouter, weighting: Weighting) -> None:
    """Checks the gradient against each row's float64 change along a random direction."""
    rng, routing, place = np.random.default_rng(0), native.routing, native.place
    size = _TOKENS, routing.num_experts
    logits = rng.integers(-255 if weighting.score else 16, 256, size) / 32
    bias, mask = np.zeros(size[1], np.float32), rng.random(_TOKENS) < 0.8
    upstream, direction = rng.normal(size=(_TOKENS, routing.top_k)), rng.normal(size=size)
    with exactly_on(place):
        arrays = logits.astype(np.float32), bias, mask, upstream.astype(np.float32)
        on_device, zeros, is_real, weights_grad = (paddle.to_tensor(x, place=place) for x in arrays)
        on_device, saved = on_device.astype(native.dtype), native.empty_saved([_TOKENS])
        weights, indices = native.route(on_device, zeros, is_real, saved=saved)
        gradient = native.backward(
            weights_grad, saved, on_device if native.uses_whole_row else None
        )
        again, _ = native.route(on_device, zeros, is_real, given=indices)
    with exactly_on(paddle.CPUPlace()):
        chosen, real = paddle.to_tensor(indices.numpy()), paddle.to_tensor(mask[:, None])
        behind, wanted, ahead = (
            weigh(paddle.to_tensor(logits + step * direction), chosen, weighting, real).numpy()
            for step in (-1e-5, 0, 1e-5)
        )
    got = {"weights": weights, "weights of given indices": again, "gradient": gradient}
    got = {name: np.array(tensor) for name, tensor in got.items()}
    got["gradient"] = (got["gradient"] * direction).sum(1)
    change = ((ahead - behind) / 2e-5 * upstream).sum(1)
    tolerance = 1e-4 * abs(weighting.scale)
    _compare(native, got, dict(zip(got, (wanted, wanted, change), strict=True)), tolerance)


def _compare(native: NativeRouter, got: _Answers, wanted: _Answers, tolerance: float = 0) -> None:
    for name, right in wanted.items():
        if differences := np.count_nonzero(~(np.abs(got[name] - right) <= tolerance)):
            raise KernelError(
                f"the kernel failed its check on {native.place}: {differences} of {right.size} "
                f"values of `{name}` differ from plain ops', for {DTYPE_NAMES[native.dtype]} "
                f"scores and {native.routing}"
            )


def _zeros_beside(tensor: paddle.Tensor, routing: Routing) -> Counts:
    counts = Counts.zeros(routing, rows=_ROWS)
    assert same_place(counts.load.place, tensor.place), "or counting would be a memory fault"
    return counts


def _batch(routing: Routing) -> tuple[np.ndarray, ...]:
    """Scores [T, E], bias [E], mask [T] and a jitter step [1].

    Every score is exact in all three dtypes, so devices that round casts differently agree. None is
    denormal, as plain ops flush those in a process that has loaded a library built with fast math.
    """
    rng, experts = np.random.default_rng(0), routing.num_experts
    bias = np.where(rng.random(experts) < 0.5, -0.0, rng.normal(0, 0.05, experts))
    levels = rng.choice([2, 5, 256, 256], (_TOKENS, 1))  # few levels make many ties
    scales = rng.choice([2.0**-8, 2.0**-8, -(2.0**-8), 2.0**-14, 8], (_TOKENS, 1))
    scores = rng.integers(0, levels, (_TOKENS, experts)) * scales
    scores[0] = rng.choice([0.0, -0.0], experts)
    scores[1, -1], scores[2, 0], scores[3], scores[4] = np.nan, np.inf, np.nan, -np.inf
    scores[5, ::3] = scores[6, routing.top_k :] = scores[7, routing.top_k + 1 :] = -np.inf
    mask = np.arange(_TOKENS) % 5 != 3
    return scores.astype(np.float32), bias.astype(np.float32), mask, np.array([2**33 + 7])
