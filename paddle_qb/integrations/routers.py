"""What a host's routers need around an update, whether attached or left as they are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import paddle

from paddle_qb.balance.balancer import Balancer
from paddle_qb.balance.discovery import ATTACHED, Model, named_layers
from paddle_qb.integrations import fleet
from paddle_qb.integrations.balancer import BIAS, HostBalancer
from paddle_qb.integrations.watch import BiasWatch
from paddle_qb.log import warn_once

# Not under ATTACHED: a reader sees no forward pass, so `paused` and replay must not take it up.
_READER = "_qb_reader"


def find_balancers(model: Model) -> dict[str, Balancer]:
    """A model's own balancers, the attached ones, and a reader for each other PaddleFleet one."""
    found = {}
    is_adapter = False
    for name, layer in named_layers(model):
        is_adapter = is_adapter or hasattr(type(layer), "get_trainable_state_dict")
        balancer = layer if isinstance(layer, Balancer) else _host_balancer(name, layer)
        if isinstance(balancer, HostBalancer):
            balancer.left_out_of_checkpoints = is_adapter and getattr(layer, BIAS).stop_gradient
        if balancer is not None:
            found[name or type(layer).__name__] = balancer
    return found


def of_hosts(balancers: Mapping[str, Balancer]) -> dict[str, HostBalancer]:
    return {name: each for name, each in balancers.items() if isinstance(each, HostBalancer)}


def begin_training(balancers: Mapping[str, HostBalancer]) -> None:
    """A checkpoint may just have been loaded, with a bias that nothing else fits yet."""
    for balancer in balancers.values():
        balancer.host_misroutes = None
        if isinstance(balancer, fleet.HistogramReader):
            balancer.discard()
    fleet.fit_bin_ranges(balancers.values())
    _warn_of_frozen(balancers)


@contextmanager
def updating(balancers: Mapping[str, HostBalancer], watch: BiasWatch) -> Iterator[None]:
    watch.before_update(balancers)
    for name, balancer in balancers.items():
        balancer.collect()
        if balancer.was_bypassed:
            warn_once(
                "router bypassed",
                f"{name} chose its experts by a path that paddle_qb does not know, such as a fused "
                "kernel, so nothing was counted and its bias cannot move. Turn that path off.",
            )
    yield
    fleet.fit_bin_ranges(balancers.values())
    watch.after_update(balancers)


def follow_job(balancers: Mapping[str, HostBalancer], *, is_frozen: bool) -> None:
    for balancer in balancers.values():
        balancer.job_is_frozen = is_frozen


def follow_optimizer(balancers: Mapping[str, HostBalancer], optimizer: Any) -> None:
    """Freeze the gates whose `lr_ratio` is zero, as the hosts' callbacks do."""
    ratio = _lr_ratio(optimizer)
    for balancer in balancers.values():
        weight = None if ratio is None else balancer.gate_weight
        balancer.gate_has_no_rate = weight is not None and not float(ratio(weight))


def _lr_ratio(optimizer: Any) -> Any:
    while optimizer is not None:
        attributes = getattr(optimizer, "__dict__", {})
        if attributes.get("_lr_ratio") is not None:
            return attributes["_lr_ratio"]
        optimizer = attributes.get("_inner_opt", attributes.get("_optim"))
    return None


def _host_balancer(name: str, layer: paddle.nn.Layer) -> HostBalancer | None:
    attributes = vars(layer)
    if ATTACHED in attributes or not fleet.keeps_histogram(layer):
        return attributes.get(ATTACHED)
    if _READER not in attributes or not attributes[_READER].fits_router():
        try:
            attributes[_READER] = fleet.HistogramReader(layer)
        except ValueError as error:
            raise ValueError(f"cannot balance {name or type(layer).__name__}: {error}") from None
    return attributes[_READER]


def _warn_of_frozen(balancers: Mapping[str, HostBalancer]) -> None:
    for name, balancer in balancers.items():
        if balancer.left_out_of_checkpoints and balancer.gate_trains:
            warn_once(
                "bias not in adapter",
                f"{name} trains, but its bias stays frozen, since the adapter would not save it. "
                f"To balance it, add '.*{BIAS}' to LoRA's trainable_modules.",
            )
