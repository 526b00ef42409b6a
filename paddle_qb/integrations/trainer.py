"""The Trainer of PaddleFormers, and PaddleFleet's descendant of it."""

import importlib
import inspect
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from paddle_qb.parallel.groups import hybrid_group

_FRAMEWORKS = ("paddleformers", "paddlefleet")
_SIGN_RULE = "MoECorrectionBiasAdjustCallback"
# A sign rule moves the bias only inside layers of these classes, as its own module imports them.
_SIGN_RULE_REACHES = ("PretrainedMoEGate", "StandardMoERouter", "ErnieDecoderLayer")
# In this mode PaddleFleet's sign rule returns before it moves a bias.
_SIGN_RULE_IS_OFF = "use_dsv4_accuracy_compatible"
_YAML_ARGUMENTS = "FinetuningArguments"
_BIAS_WRITERS = {_SIGN_RULE, "MoEQuantileBalancingCallback", "QuantileBalancingCallback"}


class Caller(NamedTuple):
    trainer: Any
    resume_from_checkpoint: str | bool | None


def calling_trainer() -> Caller | None:
    """The Trainer whose hook is running. A callback is given neither it nor what it resumed."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        owner = frame.f_locals.get("self")
        if "callback_handler" in getattr(owner, "__dict__", {}):
            return Caller(owner, frame.f_locals.get("resume_from_checkpoint"))
    return None


def callbacks_of(trainer: Any) -> list[Any]:
    if not hasattr(getattr(trainer, "callback_handler", None), "callbacks"):
        raise ValueError(
            f"expected a PaddleFormers or PaddleFleet Trainer, not {type(trainer).__name__}; in "
            "a loop of your own, use paddle_qb.attach(model) and a QuantileBalancingCallback"
        )
    return list(trainer.callback_handler.callbacks)


def put_first(trainer: Any, callback: Any, *, without: Iterable[Any] = ()) -> None:
    """Reporters see only the keys that earlier callbacks have added to a log."""
    dropped = {id(each) for each in (callback, *without)}
    kept = [each for each in callbacks_of(trainer) if id(each) not in dropped]
    set_callbacks(trainer, [callback, *kept])


def set_callbacks(trainer: Any, callbacks: Iterable[Any]) -> None:
    # A new list, since the handler may be in the middle of the old one.
    trainer.callback_handler.callbacks = list(callbacks)


def writes_bias(callback: Any) -> bool:
    return bool(_class_names(callback) & _BIAS_WRITERS)


def rate_of(writer: Any, layers: Iterable[Any]) -> float:
    """How far a framework's callback moves a gate's bias in a step.

    `layers` are the gate and its ancestors.

    Being registered is not enough. The sign rule skips some gates, such as DeepSeek's without
    expert parallelism, and does nothing before `fleet.init`.
    """
    rule = next((each for each in type(writer).__mro__ if each.__name__ == _SIGN_RULE), None)
    if rule is None or hybrid_group() is None:
        return 0.0
    imported = vars(sys.modules[rule.__module__])
    if _SIGN_RULE_IS_OFF in imported and imported[_SIGN_RULE_IS_OFF]():
        return 0.0
    reached = tuple(imported[name] for name in _SIGN_RULE_REACHES if name in imported)
    is_reached = any(isinstance(layer, reached) for layer in layers)
    return max(float(writer.update_lr), 0.0) if is_reached else 0.0


def has_rate_zero(writer: Any) -> bool:
    """This is how the frameworks freeze the bias, as in DPO."""
    return _SIGN_RULE in _class_names(writer) and getattr(writer, "update_lr", None) == 0


def is_yaml_job_at_rate_zero(args: Any) -> bool:
    """Arguments made in Python have that rate too, but only by default."""
    rate = getattr(args, "moe_router_bias_update_rate", None)
    return _YAML_ARGUMENTS in _class_names(args) and rate == 0


def refuse_other_writers(trainer: Any, callback: Any) -> None:
    for writer in filter(writes_bias, callbacks_of(trainer)):
        if writer is not callback:
            raise ValueError(
                f"{type(writer).__module__}.{type(writer).__name__} is also registered, and "
                "writes the same bias. Remove it, or call paddle_qb.install(trainer) after "
                "adding the other callbacks."
            )


def default_callback_lists() -> list[list[Any]]:
    """The lists from which new Trainers copy their first callbacks, one per framework in use."""
    frameworks = [framework for framework in _FRAMEWORKS if f"{framework}.trainer" in sys.modules]
    if not frameworks:
        raise ValueError("neither paddleformers.trainer nor paddlefleet.trainer has been imported")
    return [importlib.import_module(f"{x}.trainer.trainer").DEFAULT_CALLBACKS for x in frameworks]


def checkpoint_folder(args: Any, state: Any) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


def resumed_folder(caller: Caller | None, args: Any, state: Any) -> Path:
    given = caller.resume_from_checkpoint if caller else None
    return Path(given) if isinstance(given, str | Path) else checkpoint_folder(args, state)


def learning_metrics(logs: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a Trainer's log that belongs beside the balance, in our run log."""
    return {name: value for name, value in logs.items() if name.endswith("loss")}


def _class_names(instance: Any) -> set[str]:
    return {each.__name__ for each in type(instance).__mro__}
