"""Layers of one shape, taken through the end of a step as one batch."""

from collections.abc import Mapping

import paddle

from paddle_qb.balance import k3, margin, quantile
from paddle_qb.balance._ops import flags
from paddle_qb.balance.balancer import Balancer
from paddle_qb.balance.stats import StackStats


class Stack:
    """Each stage takes the sums of what the one before returned. None reads from the device.

    `repeats` names the layers whose tokens another rank of the sum counts too: they send zeros.
    """

    def __init__(self, balancers: Mapping[str, Balancer], repeats: set[str]) -> None:
        self._names = list(balancers)
        self._balancers = list(balancers.values())
        self._routing = self._balancers[0].routing
        self._counts = [balancer.counts for balancer in self._balancers]
        self._histograms = [counts.histogram for counts in self._counts]
        self._repeats = [name in repeats for name in self._names]

    def round_one(self, skipped: paddle.Tensor, frozen: bool) -> list[paddle.Tensor]:
        """The coarse counts, and a row for each layer: its load, bad rows and two flags."""
        load = paddle.stack([counts.load.astype("int64") for counts in self._counts])
        bad_rows = paddle.stack([counts.bad_rows for counts in self._counts]).astype("int64")
        self._local_choices = load.sum(-1)
        # The flags are summed too, so that ranks that disagree still end with one bias.
        tallies = [
            self._sent(load),
            self._sent(bad_rows),
            flags([frozen or balancer.frozen for balancer in self._balancers]),
            skipped.expand([len(self._names), 1]),
        ]
        return [self._sent(quantile.coarse_counts(self._histograms)), paddle.concat(tallies, -1)]

    def round_two(self, coarse: paddle.Tensor, tallies: paddle.Tensor) -> paddle.Tensor:
        """The fine counts around each expert's quantile."""
        self._coarse, self._tallies = coarse, tallies
        self._tokens = coarse.sum(-1)
        # Scalar arithmetic would go through float32.
        top_k, experts = (
            paddle.full([], number, "int64")
            for number in (self._routing.top_k, self._routing.num_experts)
        )
        fair_share = paddle.floor_divide(self._tokens * top_k, experts)
        self._target = k3.target(fair_share) if self._routing.method == "k3" else fair_share
        self._coarse_position = quantile.locate(coarse, self._target)
        return self._sent(quantile.fine_counts(self._histograms, self._coarse_position))

    def finish(self, fine: paddle.Tensor) -> StackStats:
        """Write the new state, and clear the counts."""
        load, bad_rows, frozen, skipped = self._tallies.split([-1, 1, 1, 1], axis=-1)
        updated = (self._tokens.max(-1, keepdim=True) > 0) & (frozen + skipped == 0)
        old = self._read_state()
        proposed = self._estimate(old, quantile.refine(self._coarse_position, fine, self._target))
        proposed = proposed._replace(bias=self._balancers[0]._shifted(proposed.bias))
        new = margin.State(
            *(
                paddle.where(updated.expand(after.shape), after, before)
                for after, before in zip(proposed, old, strict=True)
            )
        )
        self._write_state(new)
        change = new.bias - old.bias
        tensors = {
            "load": load,
            "local_choices": self._local_choices,
            "bad_rows": bad_rows.flatten(),
            "bias": new.bias,
            "bias_change": (change - change.mean(-1, keepdim=True)).abs().max(-1),
            "gain": new.gain.clip(max=1).flatten(),
            "updated": updated.flatten(),
            "skipped": skipped.flatten(),
        }
        return StackStats(self._names, self._routing.top_k, tensors)

    def _estimate(self, state: margin.State, position: quantile.Position) -> margin.State:
        if self._routing.method == "margin":
            return margin.new_state(state, position, self._coarse, self._routing.top_k)
        ranges = paddle.stack([each._bin_range().astype("float64") for each in self._balancers])
        bias = k3.new_bias(position, self._target, ranges, self._routing.num_bins)
        zeros = paddle.zeros_like(bias)
        return margin.State(bias, paddle.ones_like(state.gain), zeros, zeros)

    def _read_state(self) -> margin.State:
        states = [(each.bias, each.gain, each.last_error, each.drift) for each in self._balancers]
        return margin.State(*(paddle.stack(tensors) for tensors in zip(*states, strict=True)))

    def _write_state(self, state: margin.State) -> None:
        one = paddle.ones([1], "int64")
        rows = zip(self._balancers, *(tensor.unbind() for tensor in state), strict=True)
        for balancer, bias, gain, last_error, drift in rows:
            balancer._set_bias(bias)
            paddle.assign(gain, balancer.gain)
            paddle.assign(last_error, balancer.last_error)
            paddle.assign(drift, balancer.drift)
            balancer.steps.add_(one)
            balancer._clear_counts()

    def _sent(self, counts: paddle.Tensor) -> paddle.Tensor:
        if not any(self._repeats):
            return counts
        is_sent = flags([not repeat for repeat in self._repeats])
        return counts * is_sent.reshape([-1] + [1] * (counts.ndim - 1))
