"""PaddleFleet's `StandardMoERouter`. Its module has moved before, so it is known by attributes."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import paddle

from paddle_qb.hosts.balancer import HostBalancer, has_bias
from paddle_qb.hosts.patches import patch

_EMPTY_RANGE = 1e-8
_FALLBACK_WIDTH = 2.0


def is_router(layer: paddle.nn.Layer) -> bool:
    is_biased = vars(layer).get("topk_method") in ("noaux_tc", "quantile_balancing")
    return is_biased and hasattr(layer, "_call_topk_method") and has_bias(layer)


def keeps_histogram(layer: paddle.nn.Layer) -> bool:
    return vars(layer).get("topk_method") == "quantile_balancing" and has_bias(layer)


class FleetBalancer(HostBalancer):
    """Chooses and counts for a router, in eager and fused routing alike."""

    def __init__(self, router: paddle.nn.Layer, *, method: str, num_bins: int | None) -> None:
        if method == "k3" and num_bins is None and keeps_histogram(router):
            num_bins = router.qb_histogram.shape[-1]
        super().__init__(
            router,
            router.num_experts_per_tok,
            method=method,
            num_bins=num_bins,
            sequence_parallel=_is_sequence_parallel(router),
        )
        hosts_call = inspect.signature(type(router)._call_topk_method)
        self._is_given_mask = "valid_mask" in hosts_call.parameters

    def hook(self, ancestors: Sequence[paddle.nn.Layer]) -> None:
        patch(self.router, "_call_topk_method", self._call_topk_method)
        if getattr(self.router.config, "moe_topk_fusion", False):
            patch(self.router, "config", _WithoutFusion(self.router.config))

    def _call_topk_method(
        self,
        topk_method: str,
        gates: paddle.Tensor,  # [tokens, experts]
        k: int,
        n_group: int | None = None,
        topk_group: int | None = None,
        valid_mask: paddle.Tensor | None = None,  # [tokens, 1]
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The host has zeroed the padding's scores, and will turn its indices to -1."""
        if not self._is_given_mask:
            valid_mask = gates.detach().astype("bool").any(-1)
        mask = None if valid_mask is None else valid_mask.flatten()
        return self.choose_and_weigh(gates, k, n_group, topk_group, mask)


class _WithoutFusion:
    """One router's view of the shared config. The fused branch has no seam, so it is not taken."""

    moe_topk_fusion = False

    def __init__(self, config: Any) -> None:
        vars(self)["_config"] = config

    def __getattr__(self, name: str) -> Any:
        if name == "_config" or name.startswith("__"):  # `deepcopy` asks an empty instance
            raise AttributeError(name)
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)


class HistogramReader(HostBalancer):
    """Takes a router that counts for itself through the same two all-reduces as any other."""

    def __init__(self, router: paddle.nn.Layer) -> None:
        super().__init__(
            router,
            router.num_experts_per_tok,
            method="k3",
            num_bins=router.qb_histogram.shape[-1],
            sequence_parallel=_is_sequence_parallel(router),
        )
        self._borrow_counts()

    def collect(self) -> None:
        """Before an update. Counts binned in a range that misses the bias are dropped."""
        self._borrow_counts()
        low, high = self._bin_range().astype("float32").unbind()
        fits = (low <= self.bias.min()) & (self.bias.max() <= high)
        self.counts.histogram.multiply_(fits.astype(self.counts.histogram.dtype))

    def discard(self) -> None:
        self._borrow_counts()
        self._clear_counts()

    def _borrow_counts(self) -> None:
        # The host rebinds both tensors at every micro-batch.
        router = self.router
        self.counts = self.counts._replace(histogram=router.qb_histogram, load=router.expert_usage)

    def _bin_range(self) -> paddle.Tensor:
        low, high = (_as_float64(end) for end in (self.router.qb_bin_min, self.router.qb_bin_max))
        high = paddle.where(high - low < _EMPTY_RANGE, low + _FALLBACK_WIDTH, high)
        return paddle.concat([low, high])


def fit_bin_ranges(balancers: Iterable[HostBalancer]) -> None:
    """Make each router's range reach one past its bias, in the form that its version keeps."""
    in_floats = []
    for balancer in balancers:
        router, bias = balancer.router, balancer.bias
        if not keeps_histogram(router):
            continue
        if isinstance(router.qb_bin_min, paddle.Tensor):
            _write(bias.min() - 1, router.qb_bin_min)
            _write(bias.max() + 1, router.qb_bin_max)
        else:
            in_floats.append((router, paddle.stack([bias.min(), bias.max()])))
    if in_floats:
        routers, ends = zip(*in_floats, strict=True)
        for router, (least, most) in zip(routers, paddle.stack(ends).tolist(), strict=True):
            router.qb_bin_min, router.qb_bin_max = least - 1, most + 1


def _write(value: paddle.Tensor, buffer: paddle.Tensor) -> None:
    paddle.assign(value.reshape(buffer.shape).astype(buffer.dtype), buffer.detach())


def _as_float64(end: float | paddle.Tensor) -> paddle.Tensor:
    if isinstance(end, paddle.Tensor):
        return end.astype("float64").reshape([1])
    return paddle.full([1], end, "float64")


def _is_sequence_parallel(router: paddle.nn.Layer) -> bool:
    # Without expert parallelism the MoE layer gathers the sequence before it routes.
    return bool(router.config.sequence_parallel and router.config.expert_model_parallel_size > 1)
