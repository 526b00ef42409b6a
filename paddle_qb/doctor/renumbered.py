"""Whether a checkpoint's experts were renumbered, and whether an adapter matches them."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from paddle_qb.checkpoints import numbering
from paddle_qb.checkpoints.blocks import find_blocks
from paddle_qb.checkpoints.folders import config_of, folder_of, weights_of
from paddle_qb.checkpoints.layer_names import layers_of, original_numbers
from paddle_qb.checkpoints.structure import Structure
from paddle_qb.telemetry.model_record import ModelRecord


def inspect_numbering(
    checkpoint: Path,
    adapter: Path | None,
    config: Path | None = None,
    model: ModelRecord | None = None,
    trained_on: Path | None = None,
) -> tuple[list[str], bool | None]:
    """Return lines to print, and whether the adapter (if any) fits. None means unknown."""
    ours = numbering.recorded_in(checkpoint, config)
    if adapter is None:
        note = "its experts are renumbered: adapters and routes from before need translating"
        return [note] if ours else [], True
    structure = Structure(config_of(checkpoint, config), model or (ours.model if ours else None))
    blocks, strays = find_blocks(weights_of(adapter), structure)
    if not blocks and (strays or structure.why_unknown):
        return ["cannot tell whether the adapter changes an MoE block of this model"], None
    if not blocks:
        return ["the adapter changes no MoE block, so it fits any numbering"], True

    if ours is None:
        return [f"cannot tell how {checkpoint} numbers its experts: give --config FILE"], None
    remedy = ["paddle-qb", "renumber", str(adapter), "--like", str(checkpoint)]
    theirs = numbering.recorded_in(adapter)
    if ours and not theirs and not _is_in_config(checkpoint):
        theirs = None
    if theirs is None and trained_on:
        theirs = numbering.recorded_in(trained_on)
        remedy += ["--config", str(folder_of(trained_on) / numbering.CONFIG_NAME)]
    if theirs is None:
        return [
            "cannot tell how the adapter numbers the experts: name the model that it was trained "
            "on as --trained-on DIR"
        ], None
    layers = layers_of(blocks)
    mine, its = (original_numbers(each, layers) for each in (ours, theirs))
    differing = [name for name in mine if _moves(mine[name]) != _moves(its[name])]
    if not differing:
        return ["the adapter numbers the experts as the checkpoint does"], True
    return [
        f"the adapter numbers the experts of {len(differing)} layers differently, first in "
        f"{differing[0]}. For one that fits: {shlex.join(remedy)} --out DIR"
    ], False


def _is_in_config(checkpoint: Path) -> bool:
    """Whether the config holds the numbering. Only then does an adapter inherit it in training."""
    config = folder_of(checkpoint) / numbering.CONFIG_NAME
    return config.is_file() and bool(numbering.in_config(config))


def _moves(originals: Iterable[int]) -> dict[int, int]:
    return {number: original for number, original in enumerate(originals) if number != original}
