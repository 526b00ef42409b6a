"""Balancing or observing a Trainer's model, from Python or from its YAML file."""

from pathlib import Path
from typing import Any

from paddle_qb._arguments import as_switch
from paddle_qb.callbacks.balancing import QuantileBalancingCallback
from paddle_qb.callbacks.hooks import TrainerHooks
from paddle_qb.callbacks.installed import InstalledCallback
from paddle_qb.callbacks.settings import read_install_settings
from paddle_qb.integrations import trainer as framework
from paddle_qb.integrations.attachment import checked_options

_OUTPUT_DIR = "{output_dir}"


def install(
    trainer: Any,
    *,
    method: str | None = None,
    num_bins: int | None = None,
    observe: bool = False,
    balance: bool = False,
    shadow: bool = False,
    stragglers: bool = False,
    **options: Any,
) -> QuantileBalancingCallback:
    """Balance or observe the Trainer's model, as suits the job. Returns our callback.

    Fresh weights are balanced. The bias of a trained model moves no faster than the job's own rule
    would move it, and stays as it is if the job leaves it alone. Every rank must call this.

    Args:
        method, num_bins, shadow: those of `attach`. Without them, a model whose routers are all
            balanced stays as it is, and any other gets `"margin"`.
        observe: only count. The framework chooses the experts, and keeps its callbacks.
        balance: balance at full pace even a trained model, which can raise its loss.
        stragglers: also add a `StragglerCallback`, with the same `log_dir`.
        **options: those of `QuantileBalancingCallback`, such as `place`. In `log_dir`, the text
            `{output_dir}` stands for the Trainer's `output_dir`.
    """
    stragglers, balance = as_switch("stragglers", stragglers), as_switch("balance", balance)
    attachment = checked_options("margin" if method is None else method, num_bins, observe, shadow)
    if balance and attachment.observe:
        raise ValueError("balance=True and observe=True contradict each other: pass one of them")
    from_yaml = any(isinstance(each, _Installer) for each in framework.callbacks_of(trainer))
    if _OUTPUT_DIR in (log_dir := str(options.get("log_dir"))):
        options["log_dir"] = log_dir.replace(_OUTPUT_DIR, str(trainer.args.output_dir))
    is_given = attachment.observe or (method, num_bins) != (None, None)
    callback = InstalledCallback(
        attachment if is_given else None, balance=balance, from_yaml=from_yaml, **options
    )
    callback.join(trainer)
    if stragglers:
        _watch_for_stragglers(trainer, options.get("log_dir"))
    return callback


def install_from_yaml(path: str | Path) -> None:
    """Make every Trainer that is built from now on `install`, with the settings in a YAML file.

    Call it from the file that a job's `custom_register_path` names.
    """
    installer = _Installer(read_install_settings(path))
    for callbacks in framework.default_callback_lists():
        callbacks[:] = [
            *(each for each in callbacks if not isinstance(each, _Installer)),
            installer,
        ]


def _watch_for_stragglers(trainer: Any, log_dir: str | Path | None) -> None:
    from paddle_qb.callbacks.stragglers import StragglerCallback  # Most jobs need none of this.

    if not any(isinstance(each, StragglerCallback) for each in framework.callbacks_of(trainer)):
        trainer.add_callback(StragglerCallback(log_dir=log_dir))


class _Installer(TrainerHooks):
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def on_init_end(
        self, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
    ) -> None:
        caller = framework.calling_trainer()
        if caller is None:
            raise ValueError("paddle_qb cannot find the Trainer: use paddle_qb.install(trainer)")
        install(caller.trainer, **self._settings)
