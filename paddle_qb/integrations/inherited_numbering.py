"""A job that starts from renumbered experts passes their numbering on to its checkpoints."""

from pathlib import Path
from typing import Any

from paddle_qb.balance.discovery import named_layers, paths_above, routed_layers
from paddle_qb.checkpoints.numbering import FILE_NAME, Numbering
from paddle_qb.log import rank
from paddle_qb.parallel.objects import from_each_stage, on_rank_0


def at_start(model: Any, resumed: Path | None) -> Numbering:
    """The numbering of the checkpoint that is resumed, else of a LoRA adapter's base model.

    Only a LoRA model remembers the folder that it was loaded from. Every rank must call this.
    """
    base = getattr(getattr(model, "lora_config", None), "base_model_name_or_path", None)
    numberings = on_rank_0(lambda: _load([Path(each) for each in (resumed, base) if each]))
    if len(numberings) == 2 and _contradict(*numberings):
        if any(from_each_stage(_trains_moe_blocks(model))):
            raise ValueError(
                f"{resumed} and its base {base} number their experts differently, so the adapter "
                "would change the wrong experts. Make it follow its base with `paddle-qb renumber "
                f"--like`. If it was trained on this very base, give it the base's {FILE_NAME}"
            )
        return numberings[1]
    return numberings[0] if numberings else Numbering()


def files(numbering: Numbering) -> dict[str, str]:
    """What this rank adds to a checkpoint."""
    return {FILE_NAME: numbering.to_json()} if numbering and rank() == 0 else {}


def _load(folders: list[Path]) -> list[Numbering]:
    try:
        return [Numbering.load(folder) for folder in folders if folder.is_dir()]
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


def _trains_moe_blocks(model: Any) -> bool:
    """An adapter of other layers, such as attention, fits any numbering."""
    layers = dict(named_layers(model))
    blocks = (layers[path] for name in routed_layers(model) for path in paths_above(name)[:1])
    tensors = (each for block in blocks for each in (*block.parameters(), *block.buffers()))
    return any(not each.stop_gradient for each in tensors)
