"""Tests the native end of a step on difficult layers, on the device where it is about to run.

The expected answer comes from NumPy, so a faulty device cannot corrupt both. The test uses no
collective and no global random state.
"""

from __future__ import annotations

import numpy as np
import paddle
from numpy.typing import ArrayLike

from paddle_qb._compat import Place
from paddle_qb.balance.bias import BiasRef, Mirrors
from paddle_qb.balance.update.batch import Batch, LayerInputs, LayerKind, Outputs, UpdatePath
from paddle_qb.balance.update.in_numpy import NumpyPath
from paddle_qb.balance.update.native import NativePath
from paddle_qb.kernels.abi import KernelError
from paddle_qb.kernels.counts import Counts
from paddle_qb.kernels.update_abi import Column

_TOKENS = 97
_MAX_REROUTED = 0.3  # which one of the layers reaches


def self_test(kind: LayerKind, place: Place) -> None:
    """Raises KernelError if the kernels cannot launch, or differ from NumPy in any bit."""
    cpu = paddle.CPUPlace()
    batch = _batch(kind, cpu)
    wanted = _answers(NumpyPath(cpu), batch)
    batch = _batch(kind, place)
    native = NativePath(kind, ["self-test"] * len(batch.layers))
    if not native.takes(batch, place):
        raise KernelError(f"the end of a step cannot use tensors made on {place}")
    got = _answers(native, batch)
    for name, values in wanted.items():
        if got[name].tobytes() != values.tobytes():
            raise KernelError(
                f"the end of a step failed its check on {place}: its {name} differs from "
                f"NumPy's, for {kind.routing}"
            )


def _answers(path: UpdatePath, batch: Batch) -> dict[str, np.ndarray]:
    coarse = path.round_one(batch)
    fine = path.round_two(coarse)
    answers = {"first message": coarse, "second message": fine, **path.finish(fine)._asdict()}
    for number, layer in enumerate(batch.layers):
        tensors = {**layer.counts._asdict(), **layer.state, **layer.mirrors._asdict()}
        answers |= {f"{name} of layer {number}": each for name, each in tensors.items()}
    return {name: each.numpy() for name, each in answers.items() if each is not None}


def _batch(kind: LayerKind, place: Place) -> Batch:
    """Layers far from balance and close to it, two whose control acts, and one that is frozen."""
    rng, experts = np.random.default_rng(0), kind.routing.num_experts
    layers = [
        _layer(kind, rng, place, spread=0.3),
        _layer(kind, rng, place, spread=0.01)._replace(max_change=1e-4),
        _layer(kind, rng, place, spread=0.3, control_spread=0.9),
        _layer(kind, rng, place, spread=0.3, control_spread=1.1, gain=-0.5),
        _layer(kind, rng, place, spread=0.3)._replace(frozen=True, sends_zeros=True),
    ]
    shapes = [(len(layers), experts), (len(layers), len(Column))]
    bias, summary = np.zeros(shapes[0], np.float32), rng.integers(0, 3, shapes[1]) / 8
    previous = Outputs(*(paddle.to_tensor(each, place=place) for each in (bias, bias, summary)))
    overflow = paddle.to_tensor([False], place=place)
    return Batch(kind, layers, overflow, 1, _MAX_REROUTED, previous)


def _layer(
    kind: LayerKind,
    rng: np.random.Generator,
    place: Place,
    spread: float,
    control_spread: float | None = None,
    gain: float = 0.7,
) -> LayerInputs:
    """`control_spread` is how uneven the control's load is, as a multiple of the layer's own."""
    routing = kind.routing
    experts, bins = routing.num_experts, routing.num_bins

    def tensor(values: ArrayLike, dtype: str) -> paddle.Tensor:
        return paddle.to_tensor(np.asarray(values).astype(dtype), place=place)

    # Each expert's tokens lie around the middle bin, with about a fair share of them before it.
    ranks = (np.arange(_TOKENS) + 0.5) / _TOKENS - routing.top_k / experts
    places = 0.5 + 0.4 * np.cbrt(ranks + rng.normal(0, spread, (experts, 1)))
    cells = (places * bins).astype(np.int64).clip(0, bins - 1)
    histogram = np.zeros((experts, bins), np.int32)
    np.add.at(histogram, (np.arange(experts)[:, None], cells), 1)
    load = histogram[:, : bins // 2].sum(1)
    control = 0 * load
    if control_spread is not None:
        moved = int((1 - control_spread) * (load.max() - load.mean()))
        control += load
        control[[load.argmax(), load.argmin()]] += -moved, moved
    counts = Counts(
        tensor(histogram, "int32") if kind.has_estimator else None,
        tensor(load, "int32"),
        tensor([3], "int32"),
        tensor([load, 0 * load], "int32"),
        tensor(control, "int32") if kind.has_estimator and routing.method == "margin" else None,
    )
    state = {"bias": tensor(rng.normal(0, 0.05, experts).round(2), "float32")}
    if not kind.has_estimator:
        return LayerInputs(counts, 1, BiasRef.to_item(state), {}, None, Mirrors(), False, False)
    state |= {
        "gain": tensor([gain], "float32"),
        "last_error": tensor(load / max(load.mean(), 1) - rng.normal(1, 0.1, experts), "float32"),
        "drift": tensor(rng.normal(0, 0.001, experts), "float32"),
        "steps": tensor([5], "int64"),
    }
    mirrors = Mirrors(tensor(load, "int64"), tensor([0], "float32"), tensor([0], "float32"))
    return LayerInputs(counts, 1, BiasRef.to_item(state), state, None, mirrors, False, False)
