"""Auxiliary-loss-free load balancing for mixture-of-experts (MoE) training in PaddlePaddle.

Quantile balancing sets each expert's routing bias from histograms of the scores. The package also
observes expert loads, places experts on expert-parallel (EP) ranks, and finds stragglers.
"""

from paddle_qb._lazy import lazy_exports

__version__ = "0.3.0"

_HOMES = {
    "Balancer": ".balance.balancer",
    "QuantileRouter": ".balance.router",
    "paused": ".integrations.pausing",
    "record_routes": ".balance.replay_recording",
    "replay_routes": ".balance.replay",
    "QuantileBalancingCallback": ".callbacks.balancing",
    "MoEQuantileBalancingCallback": ".callbacks.balancing",
    "StragglerCallback": ".callbacks.stragglers",
    "attach": ".integrations.attachment",
    "detach": ".integrations.attachment",
    "install": ".callbacks.install",
}
__all__ = list(_HOMES)
__getattr__ = lazy_exports(__name__, _HOMES)
