"""A copy of a checkpoint whose experts have other numbers, and which computes the same function.

Dispatchers give each expert-parallel (EP) rank a consecutive run of experts' numbers, so the copy
has its placement in any trainer or server.
"""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from paddle_qb.checkpoints import copying, folders, numbering
from paddle_qb.checkpoints.blocks import Block, Role, find_blocks
from paddle_qb.checkpoints.layer_names import StoredLayer, layers_of, match_layers, original_numbers
from paddle_qb.checkpoints.model_config import ModelConfig
from paddle_qb.checkpoints.numbering import Numbering
from paddle_qb.checkpoints.tensor_files import json_object
from paddle_qb.placement.renumber_block import BlockRenumbering
from paddle_qb.placement.slots import Placement

_STATE_FILE = "paddle_qb_state.json"

Orders = dict[str, np.ndarray]  # by layer: the present number of the expert that gets each number


@dataclass(frozen=True)
class Renumbered:
    numbering: Numbering
    moved: int  # experts that have a new number
    notes: list[str]


def renumber(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    placement: Placement | Numbering,
    *,
    config: Path | None = None,
    keep: Sequence[str] = (),
    leave_out: Sequence[str] = (),
    gate_axis: int | None = None,
    num_groups: int | None = None,
    refitted: bool = False,
) -> Renumbered:
    """Write the new folder `out`, whole or not at all.

    Args:
        checkpoint: a folder, or one file or index of weights.
        placement: fitted on a run of this checkpoint; or the numbering that the copy is to have,
            of which `Numbering()` is the original one.
        config: the model's `config.json`, if it is not in the checkpoint.
        keep: patterns of tensors' names in MoE blocks that do not go by expert.
        leave_out: patterns of files and folders not to copy.
        gate_axis: the axis of experts in a square gate, for where the checkpoint does not tell.
        num_groups: the groups of group-limited routing, for a model that has no `config.json`.
        refitted: confirms that the placement was fitted on this checkpoint's present numbers.
    """
    source, out = Path(checkpoint), Path(out)
    before, root = Numbering.load(source), folders.folder_of(source)
    copying.check_destination(source, out)
    files = copying.files_to_copy(source, [*leave_out, numbering.FILE_NAME])
    model = folders.config_of(source, config)
    tensors = folders.all_tensors(files)
    is_adapter = any("lora_" in tensor.name for tensor in tensors)
    blocks = find_blocks(tensors, model)
    if not blocks:
        why = "the adapter fits any numbering" if is_adapter else "there is nothing to renumber"
        raise ValueError(f"{source} holds no MoE block, so {why}")
    if not before and not placement:
        raise ValueError(f"{source} has no {numbering.FILE_NAME}, so its numbers are the original")
    for block in blocks:
        _require_whole(block, _experts_in(placement or before) if is_adapter else None)

    layers = layers_of(blocks)
    present = original_numbers(before, layers)
    orders = _orders(placement, present, layers, is_adapter)
    after = Numbering(
        {name: each[orders.get(name, slice(None))].tolist() for name, each in present.items()},
        tuple(dict.fromkeys([*before.keep, *keep])),
        before.gate_axis if gate_axis is None else gate_axis,
    )
    groups = _expert_groups(model, num_groups)
    changes = [each for block in blocks for each in _changes(block, orders, model, groups, after)]
    if isinstance(placement, Placement):
        # An adapter only follows its base, whose own renumbering checks the groups.
        if not (model or num_groups or is_adapter):
            raise ValueError(
                f"{source} has no config.json to say whether its routing is limited to expert "
                "groups, which a placement must keep whole. Give the model's as --config FILE, "
                "or give --num-groups N: 1 if a token may choose any experts"
            )
        if before and not refitted:
            raise ValueError(
                f"{source} was renumbered before, so a placement from a run in the old numbers "
                "would lose its gain. If this one comes from a run since then, give --refitted; "
                "if not, apply it to the checkpoint that was observed"
            )
    texts = {numbering.FILE_NAME: after.to_json()} if after else {}
    if root / _STATE_FILE in files:
        texts[_STATE_FILE] = _estimator_state(root / _STATE_FILE, layers, orders)
    copying.write_copy(root, files, changes, texts, out)

    moved = sum(int((order != np.arange(len(order))).sum()) for order in orders.values())
    unplaced = [name for name in present if name not in orders]
    notes = list(_notes(placement, unplaced))
    if is_adapter and isinstance(placement, Placement):
        notes.append("This is an adapter: renumber its base model with the same placement.")
    return Renumbered(after, moved, notes)


def _experts_in(placement: Placement | Numbering) -> int:
    if isinstance(placement, Placement):
        return placement.num_experts
    return max(map(len, placement.layers.values()))


def _require_whole(block: Block, experts_of_adapter: int | None) -> None:
    """Experts must move with their gate. Only an adapter may hold one without the other."""
    members = block.members
    gates = sorted({gate.name.removesuffix("_1") for gate in members[Role.GATE]})
    if len(gates) > 1:
        raise ValueError(f"{' and '.join(gates)} are in one MoE block, which can have one gate")
    if experts_of_adapter and not members[Role.GATE]:
        block.num_experts = experts_of_adapter
        block.kinds = 2 if block.listed == 2 * experts_of_adapter else 1
    elif not block.num_experts or not (members[Role.GATE] or members[Role.HASH_TABLE]):
        raise ValueError(f"no gate fits the experts in {block.name!r}: give the whole checkpoint")
    elif not (experts_of_adapter or members[Role.EXPERT] or members[Role.STACKED]):
        raise ValueError(
            f"{block.name!r} has a gate but no experts: give the whole checkpoint, with the "
            "experts beside their router"
        )


def _orders(
    placement: Placement | Numbering, present: Orders, layers: list[StoredLayer], is_adapter: bool
) -> Orders:
    """For the layers that the placement covers. `present` has their experts' original numbers."""
    if isinstance(placement, Numbering):
        wanted = original_numbers(placement, layers, partial=is_adapter)
        _require_same_experts(wanted, present)
        return {name: np.argsort(present[name])[wanted[name]] for name in wanted}
    if placement.spare:
        raise ValueError(
            "the placement has spare slots, but a checkpoint holds each expert once. Place "
            "without --spare, or give a server the map that `paddle-qb place --format` writes"
        )
    slots = dict(zip(placement.layers, placement.slots, strict=True))
    matched = match_layers(slots, layers, partial=is_adapter)
    orders = {layer.name: slots[name] for name, layer in matched.items()}
    _require_same_experts(orders, present)
    is_repeated = all(np.array_equal(order, present[name]) for name, order in orders.items())
    if is_repeated and any((np.diff(order) < 0).any() for order in orders.values()):
        raise ValueError("the checkpoint has this placement already; twice would lose its gain")
    return orders


def _require_same_experts(orders: Orders, present: Orders) -> None:
    for name, order in orders.items():
        if len(order) != len(present[name]):
            raise ValueError(f"{name} has {len(present[name])} experts, not {len(order)}")


def _expert_groups(model: ModelConfig, given: int | None) -> int:
    if given is not None and given < 1:
        raise ValueError(f"--num-groups must be at least 1, not {given}")
    if given and model.num_groups not in (1, given):
        raise ValueError(f"{model.file} has {model.num_groups} expert groups, not {given}")
    return given or model.num_groups


def _changes(
    block: Block, orders: Orders, model: ModelConfig, groups: int, options: Numbering
) -> Iterator[copying.Change]:
    unchanged = np.arange(block.num_experts or 0)
    rows = np.array([orders.get(layer.name, unchanged) for layer in layers_of([block])])
    if (rows == unchanged).all():
        return
    if len(unchanged) % groups:
        raise ValueError(f"the {len(unchanged)} experts of {block.name} are not {groups} groups")
    group_of = rows * groups // len(unchanged)
    if any(np.ptp(group, axis=1).any() for group in np.array_split(group_of, groups, 1)):
        raise ValueError(
            f"the placement splits the {groups} expert groups of {block.name}, which would change "
            f"its routes: place with --num-groups {groups}, or fit with num_groups={groups}"
        )
    yield from BlockRenumbering(block, rows, model, options.keep, options.gate_axis).changes()


def _estimator_state(file: Path, layers: list[StoredLayer], orders: Orders) -> str:
    """The file's text, with each list that has a value for each expert in the new order."""
    saved = json_object(file)
    try:
        if saved["format"] != 1:
            raise ValueError(f"its format is {saved['format']!r}, and this paddle_qb reads 1")
        stages = saved["stages"]
        states = {name: stage[name] for stage in stages for name in stage}
        if len(states) < sum(map(len, stages)):
            states = {f"stage {n}: {name}": s[name] for n, s in enumerate(stages) for name in s}
        for name, layer in match_layers(states, layers).items():
            order = orders.get(layer.name, ())
            for field, values in states[name].items():
                if isinstance(values, list) and len(values) == len(order):
                    states[name][field] = [values[old] for old in order]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = error if isinstance(error, ValueError) else "it is not an estimator's state"
        raise ValueError(
            f"cannot renumber {file}: {cause}. With --leave-out {file.name}, training resumes "
            "from the bias alone"
        ) from None
    return json.dumps(saved) + "\n"


def _notes(placement: Placement | Numbering, unplaced: list[str]) -> Iterator[str]:
    if isinstance(placement, Placement) and unplaced:
        yield f"Not in the placement, so numbered as before: {', '.join(unplaced)}."
