"""The hooks of PaddleFormers' and PaddleFleet's Trainer, without importing either."""

from typing import Any


def _ignore(
    self: Any, args: Any = None, state: Any = None, control: Any = None, **kwargs: Any
) -> None:
    pass


class TrainerHooks:
    """A Trainer calls every hook by plain `getattr`, so a callback needs them all."""

    on_init_end = _ignore
    on_train_begin = _ignore
    on_train_end = _ignore
    on_epoch_begin = _ignore
    on_epoch_end = _ignore
    on_step_begin = _ignore
    on_load_data_end = _ignore
    on_optimizer_begin = _ignore
    on_optimizer_end = _ignore
    on_substep_end = _ignore
    on_step_end = _ignore
    on_evaluate = _ignore
    on_save = _ignore
    on_save_hf = _ignore
    on_log = _ignore
    on_prediction_step = _ignore
