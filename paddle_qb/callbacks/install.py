"""Balancing or observing a Trainer's model, from Python or from its YAML file."""

from pathlib import Path
from typing import Any

from paddle_qb._arguments import as_switch
from paddle_qb.balance.discovery import Model, routed_layers
from paddle_qb.callbacks.balancing import QuantileBalancingCallback
from paddle_qb.callbacks.hooks import TrainerHooks
from paddle_qb.callbacks.settings import read_install_settings
from paddle_qb.integrations import trainer as host
from paddle_qb.integrations.attachment import (
    attach,
    freeze_unless_asked_for,
    has_unbalanced_routers,
)
from paddle_qb.log import get_logger, warn_once
from paddle_qb.parallel.objects import from_each_stage

_OUTPUT_DIR = "{output_dir}"


def install(
    trainer: Any,
    *,
    method: str | None = None,
    num_bins: int | None = None,
    observe: bool = False,
    shadow: bool = False,
    stragglers: bool = False,
    **options: Any,
) -> QuantileBalancingCallback:
    """Attach to the Trainer's model, and put our callback in place of the host's. Returns ours.

    Args:
        method, num_bins, shadow: those of `attach`. Without them, a model whose routers are all
            balanced stays as it is, and any other gets `"margin"`.
        observe: only count. The host chooses the experts, and keeps its callbacks.
        stragglers: also add a `StragglerCallback`, with the same `log_dir`.
        **options: those of `QuantileBalancingCallback`. In `log_dir`, the text `{output_dir}`
            stands for the Trainer's `output_dir`.
    """
    stragglers = as_switch("stragglers", stragglers)
    replaced = host.bias_writers(trainer)
    if _OUTPUT_DIR in (log_dir := str(options.get("log_dir"))):
        options["log_dir"] = log_dir.replace(_OUTPUT_DIR, str(trainer.args.output_dir))
    callback = QuantileBalancingCallback(**options)
    model = trainer.model
    if observe or shadow or (method, num_bins) != (None, None) or not _is_ready(model):
        method = "margin" if method is None else method
        attach(model, method=method, num_bins=num_bins, observe=observe, shadow=shadow)
    if observe:
        replaced = [each for each in replaced if isinstance(each, QuantileBalancingCallback)]
    host.put_first(trainer, callback, without=replaced)
    if stragglers:
        _watch_for_stragglers(trainer, options.get("log_dir"))

    layers = routed_layers(model)
    get_logger().info(
        "%s %d routers%s.",
        "Observing" if observe else "Quantile balancing installed on",
        len(layers),
        "".join(f", in place of {type(each).__name__}" for each in replaced),
    )
    if any(host.has_rate_zero(each) for each in replaced):
        for bias in filter(None, (layer.bias for layer in layers.values())):
            bias.frozen = True
        _warn_of_rate_zero()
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
    """Whether every router is balanced already. Otherwise `install` must attach."""
    balances = any(layer.estimator for layer in routed_layers(model).values())
    here = balances, has_unbalanced_routers(model)
    has_some, lacks_some = zip(*from_each_stage(here), strict=True)
    return any(has_some) and not any(lacks_some)


def _watch_for_stragglers(trainer: Any, log_dir: str | Path | None) -> None:
    from paddle_qb.callbacks.stragglers import StragglerCallback  # Most jobs need none of this.

    if not any(isinstance(each, StragglerCallback) for each in host.callbacks_of(trainer)):
        trainer.add_callback(StragglerCallback(log_dir=log_dir))


def _warn_of_rate_zero() -> None:
    warn_once(
        "rate zero",
        "The job's bias update rate is 0, so the bias stays frozen and loads are only reported. "
        "To balance, set moe_router_bias_update_rate to any value above 0.",
    )


class _Installer(TrainerHooks):
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def on_init_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        caller = host.calling_trainer()
        if caller is None:
            raise ValueError("paddle_qb cannot find the Trainer: use paddle_qb.install(trainer)")
        # A workflow adds its bias callback, which tells the rate, only for some configs.
        is_frozen = host.is_yaml_job_at_rate_zero(args) and not host.bias_writers(caller.trainer)
        install(caller.trainer, **self._settings)
        if is_frozen and freeze_unless_asked_for(caller.trainer.model):
            _warn_of_rate_zero()
