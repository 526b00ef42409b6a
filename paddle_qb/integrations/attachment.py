"""Putting our kernel behind a host's routers, and taking it away again."""

from collections.abc import Mapping

import paddle

from paddle_qb.balance.counter import TokenCounter
from paddle_qb.balance.discovery import ATTACHED, Model, named_layers
from paddle_qb.integrations import fleet, formers
from paddle_qb.integrations.adapter import Adapter
from paddle_qb.integrations.fleet_adapter import FleetAdapter
from paddle_qb.integrations.host_bias import BIAS
from paddle_qb.integrations.patches import patch, unpatch
from paddle_qb.parallel.objects import from_each_stage

_NOTHING_FOUND = (
    f"found no router to attach to. Looked for layers with an {BIAS} and either "
    "num_experts_per_tok and a topk_method of 'quantile_balancing' or 'noaux_tc' (PaddleFleet), or "
    "get_topk_indices or _topk_noaux_tc (PaddleFormers' DeepSeek-V3 and GLM-4-MoE gates). For a "
    "gate of your own, use paddle_qb.Balancer"
)


def attach(model: Model, *, method: str = "margin", num_bins: int | None = None) -> list[str]:
    """Choose and count with our kernel in a PaddleFleet or PaddleFormers model.

    Returns the names of the routers taken. Their bias stays where it is, and the state dict keeps
    its keys. Under pipeline parallelism every stage must call this, and may get no names.

    Args:
        method: the estimator, `"margin"` or `"k3"`.
        num_bins: the size of `k3`'s histogram; by default the router's own, or 1000.
    """
    layers = dict(named_layers(model))
    # All are built before any is hooked, so that a refusal leaves the model as it was.
    adapters = {
        name: _adapter_for(name, layers, method, num_bins)
        for name, layer in layers.items()
        if _is_hosts(layer)
    }
    if not any(from_each_stage(len(adapters))):
        raise ValueError(_NOTHING_FOUND)
    for name, adapter in adapters.items():
        if adapter is not vars(layers[name]).get(ATTACHED):
            adapter.discard()  # what the host has counted so far is in other bins
    for layer in layers.values():
        unpatch(layer)
    for name, adapter in adapters.items():
        patch(layers[name], ATTACHED, adapter)
        adapter.hook(_ancestors(name, layers))
    fleet.fit_bin_ranges(adapters.values())
    return [name or type(layers[name]).__name__ for name in adapters]


def detach(model: Model) -> list[str]:
    """Give the routers back to the host, with the bias that they have now. Returns their names."""
    names = []
    for name, layer in named_layers(model):
        if (adapter := vars(layer).get(ATTACHED)) is not None:
            names.append(name or type(layer).__name__)
            fleet.fit_bin_ranges([adapter])
        unpatch(layer)
    TokenCounter.changes += 1
    return names


def has_unattached_routers(model: Model) -> bool:
    return any(_is_hosts(each) and ATTACHED not in vars(each) for _, each in named_layers(model))


def _is_hosts(layer: paddle.nn.Layer) -> bool:
    return fleet.is_router(layer) or formers.is_gate(layer)


def _adapter_for(
    name: str, layers: Mapping[str, paddle.nn.Layer], method: str, num_bins: int | None
) -> Adapter:
    router = layers[name]
    adapter: Adapter
    try:
        if fleet.is_router(router):
            adapter = FleetAdapter(router, method=method, num_bins=num_bins)
        else:
            ancestors = _ancestors(name, layers)
            adapter = formers.FormersAdapter(router, ancestors, method=method, num_bins=num_bins)
    except ValueError as error:
        raise ValueError(f"cannot attach to {name or type(router).__name__}: {error}") from None
    earlier = vars(router).get(ATTACHED)
    if earlier is None:
        return adapter
    adapter.bias.frozen = earlier.bias.frozen
    return earlier if earlier.layer.routing == adapter.layer.routing else adapter


def _ancestors(name: str, layers: Mapping[str, paddle.nn.Layer]) -> list[paddle.nn.Layer]:
    """Innermost first."""
    parts = name.split(".") if name else []
    prefixes = (".".join(parts[:depth]) for depth in reversed(range(len(parts))))
    return [layers[prefix] for prefix in prefixes if prefix in layers]
