"""A job that starts from renumbered experts passes their numbering on to its checkpoints.

Rank 0 alone touches the files, and nothing here stops a job: training needs no such record.
"""

from pathlib import Path
from typing import Any

from paddle_qb._writing import write_whole
from paddle_qb.checkpoints.numbering import FILE_NAME, Numbering
from paddle_qb.log import rank, warn_once


def at_start(model: Any, resumed: Path | None) -> Numbering:
    """The numbering of the checkpoint that is resumed, else of a LoRA adapter's base model.

    Only a LoRA model remembers the folder that it was loaded from.
    """
    base = getattr(getattr(model, "lora_config", None), "base_model_name_or_path", None)
    folders = [Path(each) for each in (resumed, base) if each and Path(each).is_dir()]
    try:
        numberings = [Numbering.load(folder) for folder in folders] if rank() == 0 else []
    except (OSError, ValueError) as error:
        warn_once("numbering", f"{error}. This job's checkpoints will not record their numbering.")
        return Numbering()
    if len(numberings) == 2 and _contradict(*numberings):
        warn_once(
            "adapter's numbering",
            f"{resumed} and its base {base} number their experts differently. An adapter of the "
            "experts or their gates must follow its base: see `paddle-qb renumber --like`.",
        )
    return numberings[0] if numberings else Numbering()


def save(numbering: Numbering, folder: Path) -> None:
    if numbering and folder.is_dir():
        with write_whole(folder / FILE_NAME) as draft:
            draft.write_text(numbering.to_json(), encoding="utf-8")


def _contradict(adapter: Numbering, base: Numbering) -> bool:
    """An adapter may lack some layers, and call the others by other names."""
    if not adapter or not base:
        return bool(adapter) != bool(base)
    return any(numbers not in base.layers.values() for numbers in adapter.layers.values())
