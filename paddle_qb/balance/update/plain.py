"""The end of a step in Paddle's own ops: where there is no kernel, and to check where there is."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import paddle

from paddle_qb._compat import Place, divide
from paddle_qb.balance.update import k3, margin, quantile, zero_mask
from paddle_qb.balance.update.batch import Batch, LayerInputs, Outputs
from paddle_qb.balance.update.exact import centred, choose, clip, number, total
from paddle_qb.balance.update.margin.control import ON_THE_WAY
from paddle_qb.balance.update.rule import Evidence, Proposal, Rule, State
from paddle_qb.kernels.plain import exactly_on
from paddle_qb.kernels.update_abi import TALLIES, Column, Status, fine_bins

_RULES: dict[str, Rule] = {"margin": margin, "k3": k3}
_STATE = State._fields[1:]
# The loads cannot predict the effect of a change beyond this many times the needed one.
_MOST_OVERSHOOT = 2.0


def _exactly(stage: Callable[..., Any]) -> Callable[..., Any]:
    """On the layers' device, without gradients, AMP or the check for NaN."""

    @functools.wraps(stage)
    def run(self: PlainPath, given: Any) -> Any:
        with exactly_on(self.place):
            return stage(self, given)

    return run


class PlainPath:
    def __init__(self, place: Place) -> None:
        self.place = place

    @_exactly
    def round_one(self, batch: Batch) -> paddle.Tensor:
        self._batch, layers = batch, batch.layers
        self._bias = paddle.stack([self._read_bias(each) for each in layers])
        load = paddle.stack([each.counts.load for each in layers]).astype("int64")
        self._local_choices = load.sum(-1, keepdim=True)
        counts = [load, paddle.stack([each.counts.bad_rows for each in layers]).astype("int64")]
        if batch.kind.has_estimator:
            self._histograms = [each.counts.histogram for each in layers]
            if batch.kind.routing.method == "margin":
                counts.insert(0, paddle.stack([x.counts.control for x in layers]).astype("int64"))
            counts.insert(0, quantile.coarse_counts(self._histograms).flatten(1))
            self._steps = paddle.stack([each.state["steps"] for each in layers])
            self._checksum = _checksum(self._bias, self._steps)
        else:
            self._checksum = paddle.zeros([len(layers), 1], "int64")
        skipped = batch.skipped
        if not isinstance(skipped, paddle.Tensor):
            skipped = number(bool(skipped), "int64")
        # The flags are summed too, so that ranks that disagree still end with one bias.
        flags = [
            _flags([each.frozen for each in layers]),
            skipped.astype("int64").reshape([1, 1]).expand([len(layers), 1]),
            self._checksum,
        ]
        return paddle.concat([self._sent(paddle.concat(counts, -1)), *flags], -1)

    @_exactly
    def round_two(self, summed: paddle.Tensor) -> paddle.Tensor | None:
        routing = self._batch.kind.routing
        experts = routing.num_experts
        self._tallies = summed[:, -TALLIES:]
        self._load = summed[:, -TALLIES - experts : -TALLIES].clone()
        if not self._batch.kind.has_estimator:
            return None
        cells = experts * (routing.num_bins // fine_bins(routing.num_bins))
        self._coarse = summed[:, :cells].reshape([len(summed), experts, -1])
        self._control_load = summed[:, cells : cells + experts]
        self._tokens = self._coarse.sum(-1)
        choices = self._tokens * number(routing.top_k, "int64")
        fair_share = paddle.floor_divide(choices, number(experts, "int64"))
        self._target = _RULES[routing.method].target(fair_share)
        self._position = quantile.locate(self._coarse, self._target)
        return self._sent(quantile.fine_counts(self._histograms, self._position).flatten(1))

    @_exactly
    def finish(self, summed: paddle.Tensor | None) -> Outputs:
        batch, old = self._batch, self._bias
        bad_rows, frozen, skipped, checksums = self._tallies.split(TALLIES, -1)
        choices = self._load.sum(-1, keepdim=True)
        mostly_bad = bad_rows * number(batch.kind.routing.top_k, "int64") > choices
        columns = {
            Column.LOCAL_CHOICES: self._local_choices,
            Column.BAD_ROWS: bad_rows,
            Column.SKIPPED: skipped > 0,
            Column.STEPS_MOSTLY_BAD: mostly_bad & (skipped == 0),
            Column.STEPS_APART: checksums != self._checksum * number(batch.ranks, "int64"),
        }
        bias = old
        if summed is not None:
            bias = self._update(summed, frozen + skipped == 0, columns)
        for layer in batch.layers:
            layer.counts.clear()
            if layer.mirrors.counts is not None:
                layer.mirrors.counts.zero_()
        return Outputs(self._load, bias, self._summary(columns))

    def _update(
        self, fine: paddle.Tensor, may_move: paddle.Tensor, columns: dict[Column, paddle.Tensor]
    ) -> paddle.Tensor:
        batch, routing = self._batch, self._batch.kind.routing
        saved = (paddle.stack([each.state[name] for each in batch.layers]) for name in _STATE)
        old = State(self._bias, *saved)
        wide = State(*(tensor.astype("float64") for tensor in old))
        evidence = self._evidence(fine)
        proposal = _RULES[routing.method].propose(wide, evidence)
        limits = paddle.stack([number(each.max_change) for each in batch.layers]).unsqueeze(1)
        proposal, rerouted = _capped(wide, proposal, evidence, limits, batch.max_rerouted)
        new = State(*(_stored(tensor) for tensor in proposal.state))
        if batch.kind.lifts:
            new = new._replace(bias=zero_mask.lift(new.bias, routing))

        is_finite = (self._bias.abs() < math.inf).all(-1, keepdim=True)
        updated = may_move & is_finite & (self._tokens.max(-1, keepdim=True) > 0)
        new = State(*(choose(updated, *pair) for pair in zip(new, old, strict=True)))
        for layer, *rows in zip(batch.layers, *(tensor.unbind() for tensor in new), strict=True):
            _write(layer, State(*rows))
        change = centred(new.bias.astype("float64") - wide.bias).abs().max(-1, keepdim=True)
        columns[Column.UPDATED] = updated
        columns[Column.BIAS_CHANGE] = choose(updated, change, 0)
        columns[Column.GAIN] = clip(new.gain.astype("float64"), 0, 1)
        columns[Column.REROUTED] = choose(updated, rerouted, 0)
        columns[Column.STATUS] = choose(updated, proposal.status, 0)
        if batch.previous is not None:
            # Not `!=`, which has a tolerance on the CPU, and takes a NaN for a change.
            has_moved = (self._bias - batch.previous.bias).abs() > 0
            columns[Column.OUTSIDE_MOVES] = has_moved.any(-1, keepdim=True)
        return new.bias

    def _evidence(self, fine: paddle.Tensor) -> Evidence:
        layers, routing = self._batch.layers, self._batch.kind.routing
        fine = fine.reshape([*self._target.shape, -1])
        position = quantile.refine(self._position, fine, self._target)
        if routing.method == "margin":  # Replayed tokens are in the loads, but not in these bins.
            load = self._coarse[..., : self._coarse.shape[-1] // 2].sum(-1)
        else:
            load = self._load
        tokens = clip(self._tokens.astype("float64"), 1, math.inf)
        fair_share = tokens * number(routing.top_k) / number(routing.num_experts)
        ours = paddle.stack([self._bias.min(-1) - 1, self._bias.max(-1) + 1], -1).astype("float64")
        if any(each.bin_range is not None for each in layers):
            pairs = zip(layers, ours.unbind(), strict=True)
            ours = paddle.stack([a.bin_range if a.bin_range is not None else b for a, b in pairs])
        load, control_load = load.astype("float64"), self._control_load.astype("float64")
        return Evidence(
            position, self._target, self._steps, load, fair_share, control_load, ours, routing
        )

    def _summary(self, columns: dict[Column, paddle.Tensor]) -> paddle.Tensor:
        zeros = paddle.zeros([len(self._bias), 1], "float64")
        now = [columns.get(column, zeros).astype("float64") for column in Column]
        now[Column.MOST_REROUTED] = now[Column.REROUTED]
        if self._batch.previous is not None:
            before = self._batch.previous.summary.split(len(Column), -1)
            for column in range(Column.MOST_REROUTED, len(Column)):
                combine = paddle.maximum if column == Column.MOST_REROUTED else paddle.add
                now[column] = combine(now[column], before[column])
        return paddle.concat(now, -1)

    def _read_bias(self, layer: LayerInputs) -> paddle.Tensor:
        if layer.bias is None:
            return paddle.zeros([self._batch.kind.routing.num_experts], "float32")
        return layer.bias.read().detach().flatten()

    def _sent(self, counts: paddle.Tensor) -> paddle.Tensor:
        layers = self._batch.layers
        if not any(each.silent for each in layers):
            return counts
        return counts * _flags([not each.silent for each in layers])


def _capped(
    old: State, proposal: Proposal, evidence: Evidence, max_change: paddle.Tensor, most: float
) -> tuple[Proposal, paddle.Tensor]:
    """The proposal within its limits, and the share of the choices that it reroutes.

    No expert moves by more than `max_change [layers, 1]`, and at most `most` of the choices do.
    The needed change would give an expert its fair load. A smaller one moves load in proportion.
    """
    new, needed = proposal.state, proposal.needed.abs()
    # Only differences matter. Under a limit they are taken from the experts that hold the tokens,
    # so that all idle ones rise at the full rate, as they do under a sign rule.
    weights = choose(max_change < math.inf, evidence.load, 1).expand(old.bias.shape)
    proposed = new.bias - old.bias
    proposed = proposed - divide(total(weights * proposed), clip(total(weights), 1, math.inf))
    change = paddle.minimum(paddle.maximum(proposed, -max_change), max_change)
    is_cut = proposed.abs().max(-1, keepdim=True) > max_change
    part = choose(needed > 0, clip(divide(change.abs(), needed), 0, _MOST_OVERSHOOT), 0)
    moved = total((evidence.fair_share - evidence.load).abs() * part)
    share = clip(divide(moved, 2 * total(evidence.fair_share)), 0, 1)
    is_over = share > number(most)
    factor = choose(is_over, number(most) / share, 1)
    # Centring the bias is a change too, so under a limit its mean stays where it is. But no bias
    # must be exactly zero, since adding even a constant rounds tiny scores into ties.
    keeps_mean = (max_change < math.inf) & (new.bias.abs().max(-1, keepdim=True) > 0)
    is_short = is_cut | is_over
    bias = choose(is_short | keeps_mean, old.bias + factor * change, new.bias)
    # On `margin`'s probation the drift holds a candidate, which moves no token.
    drift = choose(new.gain < 0, new.drift, choose(is_cut, 0, factor * new.drift))
    # A bias that the control chose and a limit held back stays the goal of the next steps.
    is_on_the_way = is_short & (new.gain < 0)
    drift = choose(is_on_the_way, new.bias, drift)
    gain = new.gain - choose(is_on_the_way, ON_THE_WAY, 0)
    # Then it is the limit that keeps the layer unbalanced, and not ties.
    status = choose(is_short & (proposal.status == Status.TIED), Status.FINE, proposal.status)
    state = new._replace(bias=bias, gain=gain, drift=drift)
    return proposal._replace(state=state, status=status), choose(is_over, most, share)


def _stored(values: paddle.Tensor) -> paddle.Tensor:
    """With no -0 and no denormal, on which devices differ."""
    return choose(values.abs() > number(1e-30), values, 0).astype("float32")


def _write(layer: LayerInputs, state: State) -> None:
    assert layer.bias is not None
    layer.bias.write(state.bias)
    for name in _STATE:
        paddle.assign(getattr(state, name), layer.state[name])
    layer.state["steps"].add_(paddle.ones([1], "int64"))
    _, low, high = layer.mirrors
    if low is not None and high is not None:
        paddle.assign((state.bias.min() - 1).reshape(low.shape), low.detach())
        paddle.assign((state.bias.max() + 1).reshape(high.shape), high.detach())


def _checksum(bias: paddle.Tensor, steps: paddle.Tensor) -> paddle.Tensor:
    """int64 `[layers, 1]`, of 31 bits. It almost surely differs where the bias or the step does."""
    bias = bias.astype("float64")
    fixed = (choose(bias.abs() < 256, bias, 0) * number(2**30)).astype("int64")
    weights = paddle.arange(1, bias.shape[-1] + 1, dtype="int64")
    return ((fixed * weights).sum(-1, keepdim=True) + steps) & paddle.full([1], 2**31 - 1, "int64")


def _flags(values: list[bool]) -> paddle.Tensor:
    """int64 `[len(values), 1]`, made on the device, since an upload waits for it."""
    no, yes = paddle.zeros([1], "int64"), paddle.ones([1], "int64")
    return paddle.stack([yes if value else no for value in values])
