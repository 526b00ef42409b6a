"""Runs a small awkward batch through a native kernel, on the device where it is about to work.

The right answer comes from plain ops on the CPU, so a fault of the device cannot spoil both.
Nothing here is collective, and no global random state is touched.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import paddle

from paddle_qb._compat import Place, same_place
from paddle_qb.kernels import native, plain
from paddle_qb.kernels.abi import KernelError
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.routing import Routing

_TOKENS = 139  # more than the CPU's tile, and a multiple of nothing that a kernel likes


def prove(routing: Routing, dtype: paddle.dtype, place: Place) -> None:
    """Raises KernelError if the kernel is missing, cannot launch or differs from plain ops."""
    native.library_for(place)
    native.thread_count()  # A bad setting is the user's to mend, and no fault of the kernel.
    wanted = _answers(plain.route, routing, dtype, paddle.CPUPlace())
    try:
        got = _answers(native.route, routing, dtype, place)
    except Exception as error:  # Paddle's too: a release may lack a call that finds the stream.
        cause = error if isinstance(error, KernelError) else repr(error)
        raise KernelError(f"the kernel cannot run on {place}: {cause}") from error
    for name in wanted:
        if differences := np.count_nonzero(got[name] != wanted[name]):
            raise KernelError(
                f"the kernel failed its check on {place}: {differences} of {wanted[name].size} "
                f"values of `{name}` differ from plain ops', for {native.DTYPE_NAMES[dtype]} "
                f"scores and {routing}"
            )


def _answers(
    route: Callable[..., paddle.Tensor],
    routing: Routing,
    dtype: paddle.dtype,
    place: Place,
) -> dict[str, np.ndarray]:
    with plain.exactly_on(place):
        scores, bias, mask, step = (paddle.to_tensor(x, place=place) for x in _batch(routing))
        scores, counts = scores.astype(dtype), Counts.zeros(routing)
        # A tensor on another device would be a memory fault.
        assert all(same_place(each.place, scores.place) for each in counts), (
            "or it is a memory fault"
        )
        answers = {
            "indices": route(scores, bias, routing, mask, counts, None),
            "jittered indices": route(scores, bias, routing, None, counts, step),
            "uncounted indices": route(scores, bias, routing, None, None, None),
            **counts._asdict(),
        }
        return {name: tensor.numpy() for name, tensor in answers.items()}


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
