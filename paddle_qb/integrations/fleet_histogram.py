"""The histogram that a PaddleFleet router fills by itself: reading it, and setting its range."""

from __future__ import annotations

from collections.abc import Iterable

import paddle

from paddle_qb.integrations.adapter import Adapter, Options, groups_of
from paddle_qb.integrations.fleet import is_sequence_parallel, keeps_histogram
from paddle_qb.integrations.host_bias import HostBias

# PaddleFleet takes a range below the first to be as wide as the second.
_EMPTY_RANGE = 1e-8
_FALLBACK_WIDTH = 2.0


class HistogramReader(Adapter):
    """For a router that is not attached: the end of a step uses the histogram that it fills."""

    def __init__(self, router: paddle.nn.Layer) -> None:
        experts, bins = router.qb_histogram.shape
        super().__init__(router, (), Options("k3", bins))
        self._add_layer(
            experts,
            router.num_experts_per_tok,
            HostBias(router, keeps_bin_range=True),
            groups=groups_of(router),
            sequence_parallel=is_sequence_parallel(router),
        )
        self.layer.why_no_rank_peak = (
            "routers that are not attached count whole steps only: call paddle_qb.attach(model)"
        )

    def fits_router(self) -> bool:
        routing = self.layer.routing
        sizes = self.gate.num_experts_per_tok, *self.gate.qb_histogram.shape
        return sizes == (routing.top_k, routing.num_experts, routing.num_bins)

    def begin_training(self) -> None:
        super().begin_training()
        self.discard()

    def before_update(self, name: str) -> None:
        """Use the host's counts. A histogram whose range does not cover the bias is dropped."""
        router, counter, estimator = self.gate, self.layer.counter, self.layer.estimator
        assert estimator is not None
        low, high = (_as_float64(end) for end in (router.qb_bin_min, router.qb_bin_max))
        high = paddle.where(high - low < _EMPTY_RANGE, low + _FALLBACK_WIDTH, high)
        estimator.bin_range = paddle.concat([low, high])
        bias = self.biases[0].read().detach()
        fits = (low.astype("float32") <= bias.min()) & (bias.max() <= high.astype("float32"))
        # The host rebinds its tensors at every micro-batch.
        histogram = router.qb_histogram.multiply_(fits.astype(router.qb_histogram.dtype))
        counter.counts = counter.counts._replace(histogram=histogram)
        if (usage := getattr(router, "expert_usage", None)) is not None:
            paddle.assign(usage.astype("int32"), counter.counts.load)


def fit_bin_ranges(adapters: Iterable[Adapter]) -> None:
    """Set each router's bin range to min(bias) - 1 and max(bias) + 1, as tensors or as floats."""
    in_floats = []
    for adapter in adapters:
        router = adapter.gate
        if adapter.observes or not keeps_histogram(router):
            continue
        bias = adapter.biases[0].read().detach()
        if isinstance(router.qb_bin_min, paddle.Tensor):
            _write(bias.min() - 1, router.qb_bin_min)
            _write(bias.max() + 1, router.qb_bin_max)
        else:
            in_floats.append((router, paddle.stack([bias.min(), bias.max()])))
    if in_floats:
        routers, ends = zip(*in_floats, strict=True)
        for router, (least, most) in zip(routers, paddle.stack(ends).tolist(), strict=True):
            router.qb_bin_min, router.qb_bin_max = least - 1, most + 1


def keeps_range_in_floats(router: paddle.nn.Layer) -> bool:
    """The end of a step writes a range that is kept in tensors. This one costs a host sync."""
    return keeps_histogram(router) and not isinstance(router.qb_bin_min, paddle.Tensor)


def _write(value: paddle.Tensor, buffer: paddle.Tensor) -> None:
    paddle.assign(value.reshape(buffer.shape).astype(buffer.dtype), buffer.detach())


def _as_float64(end: float | paddle.Tensor) -> paddle.Tensor:
    if isinstance(end, paddle.Tensor):
        return end.astype("float64").reshape([1])
    return paddle.full([1], end, "float64")
