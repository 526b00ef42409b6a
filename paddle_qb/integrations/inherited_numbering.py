"""A job that starts from renumbered experts passes their numbering on to all that it saves."""

import functools
import inspect
from pathlib import Path
from typing import Any

from paddle_qb.balance.discovery import Model, named_layers, paths_above, roots_of, routed_layers
from paddle_qb.checkpoints.model_config import LANGUAGE_MODEL
from paddle_qb.checkpoints.numbering import CONFIG_KEY, FILE_NAME, Numbering, parse, recorded_in
from paddle_qb.integrations.checkpoint_files import write_files
from paddle_qb.log import rank
from paddle_qb.parallel.objects import from_each_stage, on_rank_0

# A model that has no config keeps its numbering under this key of its `__dict__`.
_KEPT = "_qb_numbering"


def configs_of(model: Model) -> list[Any]:
    """Its configs, outermost first. PaddleFleet builds from one and saves another."""
    found = (
        vars(layer).get(name)
        for _, layer in named_layers(model)
        for name in ("config_to_save", "config")
    )
    return list({id(each): each for each in found if each is not None}.values())


def setting_of(config: Any, name: str) -> Any:
    """None if it has none. A user's config may raise anything for a name that it lacks."""
    return inspect.getattr_static(config, name, None)


def of_model(model: Model) -> Numbering | None:
    """What the model's config or its last checkpoint said. None if it is unknown."""
    kept = (vars(layer)[_KEPT] for _, layer in named_layers(model) if _KEPT in vars(layer))
    in_config = _in_config(model)
    return next(kept, None) if in_config is None else in_config


def at_start(model: Model, resumed: Path | None, source: str | None = None) -> None:
    """Note the numbering of what was loaded, in the config too. Every rank must call this.

    Args:
        source: the folder or hub name that the model was built from, if the job says.
    """
    lora = getattr(model, "lora_config", None)
    source = getattr(lora, "base_model_name_or_path", source)
    of_source, of_resumed = on_rank_0(lambda: [_load(each) for each in (source, resumed)])
    base = in_config = _in_config(model)
    if of_source and not in_config:  # Release 0.2 wrote only our own file, beside the weights.
        base = of_source
    numbering = base if of_resumed is None else of_resumed
    if lora is not None and resumed:
        is_other = _contradict(of_resumed or Numbering(), base or Numbering())
        if is_other and any(from_each_stage(_trains_moe_blocks(model))):
            raise ValueError(
                f"{resumed} and its base {source} number their experts differently, so the adapter "
                "would change the wrong experts. Make it follow its base with `paddle-qb renumber "
                f"--like`. If it was trained on this very base, give it the base's {FILE_NAME}"
            )
        numbering = base
    vars(roots_of(model)[0]).pop(_KEPT, None)
    if in_config is None and numbering is not None:
        vars(roots_of(model)[0])[_KEPT] = numbering
    elif in_config is not None and numbering != in_config:
        _write_into_config(model, numbering)


def files(model: Model, only_if_renumbered: bool = False) -> dict[str, str]:
    """What this rank adds to a checkpoint. Without a record, a numbering is unknown."""
    numbering = of_model(model)
    if numbering is None or rank() > 0 or (only_if_renumbered and not numbering):
        return {}
    return {FILE_NAME: f"{numbering.to_json()}\n"}


def add_to_saved_models(trainer: Any) -> None:
    """In the flex format `save_model` writes no config, and it tells no callback."""
    save = getattr(trainer, "save_model", None)
    if save and of_model(trainer.model) and getattr(save, "func", None) is not _save_with_numbering:
        trainer.save_model = functools.partial(_save_with_numbering, trainer, save)


def _save_with_numbering(
    trainer: Any, save: Any, output_dir: str | None = None, *args: Any, **kwargs: Any
) -> None:
    save(output_dir, *args, **kwargs)
    if (folder := Path(output_dir or trainer.args.output_dir)).is_dir():
        write_files(folder, files(trainer.model))


def _saved_configs(model: Model) -> list[Any]:
    return [each for each in configs_of(model) if setting_of(each, "save_pretrained")]


def _in_config(model: Model) -> Numbering | None:
    configs = _saved_configs(model)
    text = next(filter(None, (setting_of(each, CONFIG_KEY) for each in configs)), None)
    if text is None:
        return Numbering() if configs else None
    return parse(text, f"{CONFIG_KEY} in the model's config")


def _write_into_config(model: Model, numbering: Numbering | None) -> None:
    configs = _saved_configs(model)
    for config in configs:
        vars(config).pop(CONFIG_KEY, None)
    if numbering:
        sections = [setting_of(configs[0], name) for name in LANGUAGE_MODEL]
        for config in (configs[0], *(x for x in sections if setting_of(x, "save_pretrained"))):
            vars(config)[CONFIG_KEY] = numbering.to_json()


def _load(folder: str | Path | None) -> Numbering | None:
    try:
        return recorded_in(Path(folder)) if folder and Path(folder).is_dir() else None
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{error}. This job's checkpoints would lose the numbering of their experts: restore "
            "the file, or delete it to go on without"
        ) from None


def _contradict(adapter: Numbering, base: Numbering) -> bool:
    """An adapter may lack some layers, and call the others by other names."""
    if not adapter or not base:
        return bool(adapter) != bool(base)
    return any(numbers not in base.layers.values() for numbers in adapter.layers.values())


def _trains_moe_blocks(model: Model) -> bool:
    """An adapter of other layers, such as attention, fits any numbering."""
    layers = dict(named_layers(model))
    blocks = (layers[path] for name in routed_layers(model) for path in paths_above(name)[:1])
    tensors = (each for block in blocks for each in (*block.parameters(), *block.buffers()))
    return any(not each.stop_gradient for each in tensors)
