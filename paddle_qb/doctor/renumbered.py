"""Whether a checkpoint's experts were renumbered, and whether an adapter's were too."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from paddle_qb.checkpoints.blocks import find_blocks
from paddle_qb.checkpoints.folders import weights_of
from paddle_qb.checkpoints.layer_names import layers_of, original_numbers
from paddle_qb.checkpoints.model_config import ModelConfig
from paddle_qb.checkpoints.numbering import Numbering


def inspect_numbering(checkpoint: Path, adapter: Path | None) -> tuple[list[str], bool]:
    """Lines for a user to read, and whether the adapter, if there is one, fits."""
    numbering = Numbering.load(checkpoint)
    if adapter is None:
        note = "its experts are renumbered: adapters and routes from before need translating"
        return [note] if numbering else [], True
    layers = layers_of(find_blocks(weights_of(adapter), ModelConfig()))
    if not layers:
        return ["the adapter changes no MoE block, so it fits any numbering"], True
    ours, theirs = (original_numbers(each, layers) for each in (numbering, Numbering.load(adapter)))
    differing = [name for name in ours if _moves(ours[name]) != _moves(theirs[name])]
    if not differing:
        return ["the adapter numbers the experts as the checkpoint does"], True
    remedy = shlex.join(["paddle-qb", "renumber", str(adapter), "--like", str(checkpoint)])
    return [
        f"the adapter numbers the experts of {len(differing)} layers otherwise, first in "
        f"{differing[0]}. Unless it was trained on this checkpoint: {remedy} --out DIR"
    ], False


def _moves(originals: Iterable[int]) -> dict[int, int]:
    return {number: original for number, original in enumerate(originals) if number != original}
