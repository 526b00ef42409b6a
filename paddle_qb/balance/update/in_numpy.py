"""The end of a step in NumPy, for devices without a kernel and for testing the kernels.

It follows csrc/update_stages.h. Unlike the kernels, it waits for the device.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import paddle

from paddle_qb._compat import Place
from paddle_qb.balance.estimator import STATE
from paddle_qb.balance.update import k3, margin, quantile, zero_mask
from paddle_qb.balance.update.batch import Batch, LayerInputs, Outputs
from paddle_qb.balance.update.limits import within_limits
from paddle_qb.balance.update.rule import Evidence, Rule, State, centred
from paddle_qb.kernels.plain import exactly_on
from paddle_qb.kernels.update_abi import Column

_RULES: dict[str, Rule] = {"margin": margin, "k3": k3}


class NumpyPath:
    """Takes each layer through the stages by itself, and stacks their rows on `place`."""

    def __init__(self, place: Place) -> None:
        self._place = place

    def round_one(self, batch: Batch) -> paddle.Tensor:
        self._batch, skipped = batch, bool(batch.skipped)
        with exactly_on(self._place):
            self._layers = [_Layer(each, batch) for each in batch.layers]
            return _stacked([layer.round_one(skipped) for layer in self._layers])

    def round_two(self, summed: paddle.Tensor) -> paddle.Tensor | None:
        for layer, row in zip(self._layers, summed.numpy(), strict=True):
            layer.receive(row)
        if not self._batch.kind.has_estimator:
            return None
        with exactly_on(self._place):
            return _stacked([layer.round_two() for layer in self._layers])

    def finish(self, summed: paddle.Tensor | None) -> Outputs:
        layers, previous = self._layers, self._batch.previous
        old_bias = np.stack([layer.bias for layer in layers])
        with exactly_on(self._place), np.errstate(all="ignore"):
            if summed is not None:
                for layer, fine in zip(layers, summed.numpy(), strict=True):
                    layer.update(fine)
            summary = np.stack([layer.finish() for layer in layers])
            if previous is not None:
                if summed is not None:  # Not `!=`, which would take a NaN for a change.
                    moved = abs(old_bias - previous.bias.numpy()) > 0
                    summary[:, Column.OUTSIDE_MOVES] = moved.any(1)
                _carry_on(summary, previous.summary.numpy())
            load, bias = [layer.sums.load for layer in layers], [layer.bias for layer in layers]
            return Outputs(_stacked(load), _stacked(bias), paddle.to_tensor(summary))


class _Sums(NamedTuple):
    """One layer's part of the first message. The last four are the values of QbTally."""

    coarse: np.ndarray  # [experts, coarse bins]; no bins without an estimator
    control: np.ndarray  # [experts] under `margin`, else empty
    load: np.ndarray  # [experts]
    bad_rows: int
    frozen: int
    skipped: int
    checksum: int


class _Layer:
    """One layer's tensors as arrays, through the three stages."""

    def __init__(self, inputs: LayerInputs, batch: Batch) -> None:
        self._inputs, self._batch, self._routing = inputs, batch, batch.kind.routing
        self._rule = _RULES[self._routing.method]
        self._state = {name: inputs.state[name].numpy() for name in STATE if inputs.state}
        self._summary = np.zeros(len(Column))
        self.bias = np.zeros(self._routing.num_experts, np.float32)
        if inputs.bias is not None:
            self.bias = inputs.bias.read().numpy().ravel()

    def round_one(self, skipped: bool) -> np.ndarray:
        counts, load = self._inputs.counts, self._inputs.counts.load.numpy()
        coarse, control, checksum = np.zeros((len(load), 0), np.int64), load[:0], 0
        if self._batch.kind.has_estimator:
            assert counts.histogram is not None
            self._histogram = counts.histogram.numpy()
            coarse = quantile.coarse_counts(self._histogram)
            control = control if counts.control is None else counts.control.numpy()
            checksum = _checksum(self.bias, self._state["steps"].item())
        # The flags are summed too, so that ranks that disagree still end with one bias.
        flags = int(self._inputs.frozen), int(skipped), checksum
        self._own = _Sums(coarse, control, load, counts.bad_rows.item(), *flags)
        counted = np.concatenate([coarse.ravel(), control, load, [self._own.bad_rows]])
        return np.concatenate([self._sent(counted), flags])

    def receive(self, row: np.ndarray) -> None:
        """Takes the first message, summed over the ranks."""
        shape, ends = self._own.coarse.shape, np.cumsum([each.size for each in self._own[:3]])
        coarse, control, load, tallies = np.split(row, ends)
        self.sums = _Sums(coarse.reshape(shape), control, load, *tallies.tolist())

    def round_two(self) -> np.ndarray:
        experts, top_k = self._routing.num_experts, self._routing.top_k
        self._target = self._rule.target(self.sums.coarse.sum(1) * top_k // experts)
        self._coarse_position = quantile.locate(self.sums.coarse, self._target)
        return self._sent(quantile.fine_counts(self._histogram, self._coarse_position).ravel())

    def update(self, fine: np.ndarray) -> None:
        """Set the bias, if it may move, and count the step."""
        sums, (_, low, high) = self.sums, self._inputs.mirrors
        if not (sums.frozen or sums.skipped) and sums.coarse.any() and np.isfinite(self.bias).all():
            self._move_bias(self._evidence(fine))
        self._summary[Column.GAIN] = min(1, max(0, self._state["gain"].item()))
        _assign(self._state["steps"] + 1, self._inputs.state["steps"])
        if low is not None and high is not None:
            for end, tensor in zip(_one_beyond(self.bias), (low, high), strict=True):
                _assign(end, tensor)

    def finish(self) -> np.ndarray:
        """Clear the counts. Returns this step's summary."""
        sums, summary = self.sums, self._summary
        is_mostly_bad = sums.bad_rows * self._routing.top_k > sums.load.sum()
        summary[Column.LOCAL_CHOICES] = self._own.load.sum(dtype=np.int64)
        summary[Column.BAD_ROWS] = sums.bad_rows
        summary[Column.SKIPPED] = sums.skipped > 0
        summary[Column.STEPS_MOSTLY_BAD] = is_mostly_bad and not sums.skipped
        summary[Column.STEPS_APART] = sums.checksum != self._own.checksum * self._batch.ranks
        self._inputs.counts.clear()
        if self._inputs.mirrors.counts is not None:
            self._inputs.mirrors.counts.zero_()
        return summary

    def _evidence(self, fine: np.ndarray) -> Evidence:
        routing, (coarse, control, load, *_) = self._routing, self.sums
        fine = fine.reshape(routing.num_experts, -1)
        if routing.method == "margin":  # Replayed tokens are in the loads, but not in these bins.
            load = coarse[:, : coarse.shape[1] // 2].sum(1)
        given = self._inputs.bin_range
        low, high = _one_beyond(self.bias) if given is None else given.numpy()
        return Evidence(
            position=quantile.refine(self._coarse_position, fine, self._target),
            target=self._target,
            load=load.astype(np.float64),
            fair_share=np.maximum(coarse.sum(1), 1.0) * routing.top_k / routing.num_experts,
            control_load=control.astype(np.float64),
            steps=self._state["steps"].item(),
            bin_range=(float(low), float(high)),
            routing=routing,
        )

    def _move_bias(self, evidence: Evidence) -> None:
        inputs, state, summary = self._inputs, self._state, self._summary
        kept = (state[name].astype(np.float64) for name in ("last_error", "drift"))
        old = State(self.bias.astype(np.float64), state["gain"].item(), *kept)
        proposal = self._rule.propose(old, evidence)
        limits = inputs.max_change, self._batch.max_rerouted
        proposal, rerouted = within_limits(old, proposal, evidence, *limits)

        new = {name: _stored(values) for name, values in proposal.state._asdict().items()}
        self.bias = new.pop("bias")
        if self._batch.kind.shifts_bias:
            self.bias = zero_mask.lift(self.bias, self._routing)
        assert inputs.bias is not None
        inputs.bias.write(paddle.to_tensor(self.bias))
        for name, values in new.items():
            state[name] = values
            _assign(values, inputs.state[name])
        summary[Column.UPDATED], summary[Column.STATUS] = 1, proposal.status
        summary[Column.REROUTED] = summary[Column.MOST_REROUTED] = rerouted
        summary[Column.BIAS_CHANGE] = abs(centred(self.bias - old.bias)).max()

    def _sent(self, counts: np.ndarray) -> np.ndarray:
        return np.zeros_like(counts) if self._inputs.sends_zeros else counts


def _carry_on(summary: np.ndarray, before: np.ndarray) -> None:
    """The last columns cover all steps so far."""
    most, added = Column.MOST_REROUTED, slice(Column.MOST_REROUTED + 1, None)
    summary[:, most] = np.maximum(summary[:, most], before[:, most])
    summary[:, added] += before[:, added]


def _checksum(bias: np.ndarray, steps: int) -> int:
    """A 31-bit checksum, which almost certainly differs if the bias or the step does."""
    fixed = (np.where(abs(bias) < 256, bias, 0).astype(np.float64) * 2**30).astype(np.int64)
    return (int(fixed @ np.arange(1, len(bias) + 1)) + steps) % 2**31


def _one_beyond(bias: np.ndarray) -> np.ndarray:
    return np.array([bias.min(), bias.max()]) + np.array([-1, 1], np.float32)


def _stored(values: np.ndarray | float) -> np.ndarray:
    """Converts to float32 without -0 and denormals, which devices treat differently."""
    return np.where(np.abs(values) > 1e-30, values, 0).astype(np.float32)


def _stacked(rows: list[np.ndarray]) -> paddle.Tensor:
    return paddle.to_tensor(np.stack(rows))


def _assign(values: np.ndarray, tensor: paddle.Tensor) -> None:
    """Writes in place, because CUDA graphs and zero-cost checkpoints hold the address."""
    paddle.assign(paddle.to_tensor(np.reshape(values, tensor.shape)), tensor.detach())
