"""The histogram that a PaddleFleet router fills by itself: reading it, and setting its range."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import paddle

from paddle_qb._compat import untraced
from paddle_qb.balance.backward import in_backward, in_non_reentrant_recompute, recompute_contexts
from paddle_qb.balance.discovery import ATTACHED
from paddle_qb.integrations.adapter import FRAMEWORK_COUNTS, Adapter, Options, groups_of
from paddle_qb.integrations.fleet import is_sequence_parallel, keeps_histogram
from paddle_qb.integrations.framework_bias import FrameworkBias
from paddle_qb.integrations.patches import after_forward, before_forward, patch

# If the range is narrower than the first value, PaddleFleet uses the second as its width.
_EMPTY_RANGE = 1e-8
_FALLBACK_WIDTH = 2.0
# Not under ATTACHED: a reader does not choose the experts, so replay must not find it.
_READER = "_qb_reader"
# Set on a reentrant recompute's context: for each reader, whether the first pass was paused.
_PAUSES = "_qb_pauses"


class HistogramReader(Adapter):
    """For a router that is not attached: the end of a step uses the histogram that it fills.

    The router counts whenever grad is enabled. Two hooks undo any pass that must not count.
    """

    def __init__(self, router: paddle.nn.Layer) -> None:
        experts, bins = router.qb_histogram.shape
        super().__init__(router, (), Options("k3", bins))
        self._add_layer(
            experts,
            router.num_experts_per_tok,
            FrameworkBias(router, uses_quantiles=True),
            groups=groups_of(router),
            sequence_parallel=is_sequence_parallel(router),
        )
        self.layer.why_no_rank_peak = (
            "routers that are not attached count whole steps only: call paddle_qb.attach(model)"
        )
        self._counts_before_pass: dict[str, paddle.Tensor] = {}
        self._drop_if_doubled()
        before_forward(router, self._begin_pass)
        after_forward(router, self._end_pass)

    def fits_router(self) -> bool:
        routing = self.layer.routing
        sizes = self.gate.num_experts_per_tok, *self.gate.qb_histogram.shape
        return sizes == (routing.top_k, routing.num_experts, routing.num_bins)

    def begin_training(self) -> None:
        super().begin_training()
        self.discard()

    def before_update(self, name: str) -> None:
        """Use the router's counts. A histogram whose range does not cover the bias is dropped."""
        router, counter, estimator = self.gate, self.layer.counter, self.layer.estimator
        assert estimator is not None
        low, high = (_as_float64(end) for end in (router.qb_bin_min, router.qb_bin_max))
        high = paddle.where(high - low < _EMPTY_RANGE, low + _FALLBACK_WIDTH, high)
        estimator.bin_range = paddle.concat([low, high])
        bias = self.biases[0].read().detach()
        fits = (low.astype("float32") <= bias.min()) & (bias.max() <= high.astype("float32"))
        # The router rebinds its tensors at every micro-batch.
        histogram = router.qb_histogram.multiply_(fits.astype(router.qb_histogram.dtype))
        counter.counts = counter.counts._replace(histogram=histogram)
        if (usage := getattr(router, "expert_usage", None)) is not None:
            paddle.assign(usage.astype("int32"), counter.counts.load)

    def _framework_counts(self) -> dict[str, paddle.Tensor]:
        return {
            name: getattr(self.gate, name) for name in FRAMEWORK_COUNTS if hasattr(self.gate, name)
        }

    def _drop_if_doubled(self) -> None:
        """We did not see the earlier passes. If recompute repeated them, every count is even."""
        has_odd = (self.gate.qb_histogram % 2).astype("bool").any()
        for counts in self._framework_counts().values():
            counts.multiply_(has_odd.astype(counts.dtype))

    @untraced
    def _begin_pass(self, *_: Any) -> None:
        counts = (
            {} if self._counts_pass() or not paddle.is_grad_enabled() else self._framework_counts()
        )
        self._counts_before_pass = {name: each.clone() for name, each in counts.items()}

    @untraced
    def _end_pass(self, *_: Any) -> None:
        for name, counts in self._counts_before_pass.items():
            paddle.assign(counts, getattr(self.gate, name))
        self._counts_before_pass = {}

    def _counts_pass(self) -> bool:
        """Reentrant recompute has grad only in its second pass, which counts for the first."""
        is_paused = bool(self.layer.counter.pauses)
        if not in_backward():
            if not paddle.is_grad_enabled():
                for context in recompute_contexts(second_pass=False):
                    vars(context).setdefault(_PAUSES, {})[self] = is_paused
        elif in_non_reentrant_recompute():
            return False
        else:
            notes = (getattr(each, _PAUSES, {}) for each in recompute_contexts(second_pass=True))
            is_paused = next((each[self] for each in notes if self in each), is_paused)
        return self.gate.training and not is_paused


def reader_of(path: str, router: paddle.nn.Layer) -> HistogramReader | None:
    """None unless the layer fills a histogram, and is not attached."""
    attributes = vars(router)
    if attributes.get(ATTACHED) or not keeps_histogram(router):
        return None
    if _READER not in attributes or not attributes[_READER].fits_router():
        try:
            patch(router, _READER, HistogramReader(router))
        except ValueError as error:
            raise ValueError(f"cannot balance {path or type(router).__name__}: {error}") from None
    return attributes[_READER]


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
    """The update kernel writes a range that is kept in tensors. One in floats costs a sync."""
    return keeps_histogram(router) and not isinstance(router.qb_bin_min, paddle.Tensor)


def _write(value: paddle.Tensor, buffer: paddle.Tensor) -> None:
    paddle.assign(value.reshape(buffer.shape).astype(buffer.dtype), buffer.detach())


def _as_float64(end: float | paddle.Tensor) -> paddle.Tensor:
    if isinstance(end, paddle.Tensor):
        return end.astype("float64").reshape([1])
    return paddle.full([1], end, "float64")
