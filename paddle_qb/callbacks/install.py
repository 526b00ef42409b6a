"""Taking over a Trainer's balancing, from Python or from its YAML file."""

from pathlib import Path
from typing import Any

from paddle_qb.balance.discovery import Model, routed_layers
from paddle_qb.callbacks.balancing import QuantileBalancingCallback
from paddle_qb.callbacks.hooks import TrainerHooks
from paddle_qb.callbacks.settings import read_install_settings
from paddle_qb.integrations import trainer as host
from paddle_qb.integrations.attachment import attach, has_unattached_routers
from paddle_qb.log import get_logger, warn_once
from paddle_qb.parallel.objects import from_each_stage


def install(
    trainer: Any, *, method: str | None = None, num_bins: int | None = None, **options: Any
) -> QuantileBalancingCallback:
    """Attach to the Trainer's model, and put our callback in place of the host's. Returns ours.

    Args:
        method, num_bins: those of `attach`. Without them, a model whose routers all have
            balancers keeps them as they are, and any other gets `"margin"`.
        **options: those of `QuantileBalancingCallback`.
    """
    writers = host.bias_writers(trainer)
    callback = QuantileBalancingCallback(**options)
    model = trainer.model
    if not _is_ready(model) or method is not None or num_bins is not None:
        attach(model, method="margin" if method is None else method, num_bins=num_bins)
    host.put_first(trainer, callback, without=writers)

    layers = routed_layers(model)
    replaced = "".join(f", in place of {type(writer).__name__}" for writer in writers)
    get_logger().info("Quantile balancing installed on %d routers%s.", len(layers), replaced)
    if any(host.has_rate_zero(writer) for writer in writers):
        for bias in filter(None, (layer.bias for layer in layers.values())):
            bias.frozen = True
        warn_once(
            "rate zero",
            "The host's bias callback had a rate of 0, so every bias stays frozen and loads are "
            "only reported. To balance, set moe_router_bias_update_rate to any value above 0.",
        )
    return callback


def install_from_yaml(path: str | Path) -> None:
    """Make every Trainer that is built from now on `install`, with the settings in a YAML file.

    Call it from the file that a job's `custom_register_path` names.
    """
    installer = _Installer(read_install_settings(path))
    for callbacks in host.default_callback_lists():
        callbacks[:] = [
            *(each for each in callbacks if not isinstance(each, _Installer)),
            installer,
        ]


def _is_ready(model: Model) -> bool:
    """A router left out would never be balanced, once the host's callback is gone."""
    here = bool(routed_layers(model)), has_unattached_routers(model)
    has_some, lacks_some = zip(*from_each_stage(here), strict=True)
    return any(has_some) and not any(lacks_some)


class _Installer(TrainerHooks):
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def on_init_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        caller = host.calling_trainer()
        if caller is None:
            raise ValueError("paddle_qb cannot find the Trainer: use paddle_qb.install(trainer)")
        install(caller.trainer, **self._settings)
