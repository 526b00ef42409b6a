"""A copy of a checkpoint whose experts have other numbers, and which computes the same function.

Dispatchers give each expert-parallel (EP) rank a consecutive run of experts' numbers, so the copy
has its placement in any trainer or server.
"""

import glob
import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from paddle_qb.checkpoints import copying, folders, numbering
from paddle_qb.checkpoints.blocks import Block, find_blocks
from paddle_qb.checkpoints.layer_names import StoredLayer, layers_of, match_layers, original_numbers
from paddle_qb.checkpoints.numbering import Numbering
from paddle_qb.checkpoints.roles import Role
from paddle_qb.checkpoints.structure import Structure
from paddle_qb.checkpoints.tensor_files import json_object
from paddle_qb.checkpoints.tensors import StoredTensor
from paddle_qb.checkpoints.ties import tied_blocks
from paddle_qb.checkpoints.verify import Verifier
from paddle_qb.placement import renumber_orders
from paddle_qb.placement.renumber_block import BlockRenumbering, plain_axis
from paddle_qb.placement.renumber_orders import Orders
from paddle_qb.placement.slots import Placement
from paddle_qb.telemetry.model_record import ModelRecord
from paddle_qb.telemetry.stage_names import names_across_stages

_STATE_FILE = "paddle_qb_state.json"
_WITHOUT_A_CONFIG = (
    "The copy has no config.json to carry its numbering. If the job will run without paddle_qb, "
    "renumber the model that it starts from too, with {}."
)


@dataclass(frozen=True)
class Renumbered:
    numbering: Numbering
    moved: int  # experts that have a new number
    notes: list[str]


def renumber(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    target: Placement | Numbering,
    *,
    config: Path | None = None,
    model: ModelRecord | None = None,
    keep: Sequence[str] = (),
    by_expert: Sequence[str] = (),
    leave_out: Sequence[str] = (),
    gate_axis: int | None = None,
    num_groups: int | None = None,
    refitted: bool = False,
    verify: bool = False,
    trust_remote_code: bool = False,
) -> Renumbered:
    """Write the renumbered copy to the new folder `out`, completely or not at all.

    Args:
        checkpoint: a folder, or one file or index of weights.
        target: a placement that was fitted on a run of this checkpoint; or the numbering that the
            copy is to have, of which `Numbering()` is the original one.
        config: the `config.json` of the model that the checkpoint's job started from.
        model: what a run recorded of the model, if the target does not carry that.
        keep: patterns of tensors' names that are not in the layout and belong to no expert.
        by_expert: names of further lists or stacks of experts, within their block.
        leave_out: patterns of files and folders not to copy.
        gate_axis: the axis of experts in a square gate, if the checkpoint does not show it.
        num_groups: the groups of group-limited routing, if the config does not give them.
        refitted: confirms that the placement was fitted on this checkpoint's present numbers.
        verify: compare the logits of both checkpoints before `out` appears.
        trust_remote_code: let that comparison run the code that comes with the model.
    """
    source, out = Path(checkpoint), Path(out)
    recorded, root = numbering.recorded_in(source, config), folders.folder_of(source)
    copying.check_destination(source, out)
    files = copying.files_to_copy(source, [*leave_out, numbering.FILE_NAME])
    tensors = folders.all_tensors(files)
    is_adapter = folders.is_adapter(tensors)
    before = _numbering_before(source, recorded, target, is_adapter)
    told = _with_options(before, keep, by_expert, gate_axis)
    record = model or target.model or before.model
    structure = Structure(folders.config_of(source, config), record, told.by_expert)
    verifier = Verifier(source, structure.config, trust_remote_code) if verify else None
    # Undoing needs only the tensors' roles, and each of those is checked anyway.
    is_undoing = isinstance(target, Numbering) and not target
    if not (verify or is_undoing):
        _require_known(source, structure, num_groups)

    blocks = _blocks_of(source, tensors, structure, told.keep)
    ties = tied_blocks(blocks, structure)
    _require_whole(blocks, ties, _experts_in(target or before) if is_adapter else None)
    _require_use_of(gate_axis, blocks)
    layers = layers_of(blocks)
    present = original_numbers(before, layers)
    orders = renumber_orders.orders_of(target, present, layers, is_adapter)
    if isinstance(target, Placement):
        renumber_orders.require_fitted_on(before, target, orders, present, refitted)
    if not is_undoing:
        orders = renumber_orders.with_ties(orders, ties)
        for groups in _group_counts(structure, num_groups):
            renumber_orders.require_whole_groups(orders, layers, groups)

    changes = [change for block in blocks for change in _changes(block, orders, told.gate_axis)]
    after = _numbering_after(before, target, present, orders, structure)
    after = _with_options(after, told.keep, told.by_expert, told.gate_axis)
    contents = _records(source, files, after)
    if root / _STATE_FILE in files:
        contents[_STATE_FILE] = _estimator_state(root / _STATE_FILE, layers, orders)
    notes = _notes(target, [name for name in present if name not in orders], is_adapter)
    with copying.copy_of(root, files, changes, contents, out) as draft:
        notes += [verifier.compare(draft, blocks)] if verifier else []
    if after and numbering.CONFIG_NAME not in contents and structure.row and not is_adapter:
        notes.append(_WITHOUT_A_CONFIG.format(shlex.join(["--like", str(out)])))
    moved = sum(int((order != np.arange(len(order))).sum()) for order in orders.values())
    return Renumbered(after, moved, notes)


def numbering_to_follow(checkpoint: Path) -> Numbering:
    """The numbering of a checkpoint. Other folders are refused, as they would look original."""
    recorded = numbering.recorded_in(checkpoint)
    if not recorded:
        folders.weights_of(checkpoint)
    if recorded is None:
        raise ValueError(
            f"{checkpoint} does not say how its experts are numbered: it has neither "
            f"{numbering.FILE_NAME} nor a config. For the original numbers, give --undo"
        )
    return recorded


def _numbering_before(
    source: Path, recorded: Numbering | None, target: Placement | Numbering, is_adapter: bool
) -> Numbering:
    """The source's numbering. A model without a record counts as original; an adapter cannot."""
    if not (recorded or target):
        raise ValueError(f"{source} records no renumbering, so there is nothing to change")
    if is_adapter and recorded is None:
        raise ValueError(
            f"{source} does not say how the model that it was trained on numbers its experts: "
            "give that model's config.json as --config FILE"
        )
    return recorded or Numbering()


def _with_options(
    earlier: Numbering, keep: Sequence[str], by_expert: Sequence[str], gate_axis: int | None
) -> Numbering:
    return replace(
        earlier,
        keep=tuple(dict.fromkeys([*earlier.keep, *keep])),
        by_expert=tuple(dict.fromkeys([*earlier.by_expert, *by_expert])),
        gate_axis=earlier.gate_axis if gate_axis is None else gate_axis,
    )


def _require_known(source: Path, structure: Structure, num_groups: int | None) -> None:
    if why := structure.why_unknown:
        first = (
            "Give --verify, which loads the model and compares its logits; or, if it is stored and "
            "routed exactly as a known type, a --config that names that type"
            if structure.config
            else "Give the model's config as --config FILE"
        )
        raise ValueError(
            f"{source} {why}, so renumbering could change the model. {first}. For a model of "
            "your own, place from a run of it, or name such a run as --run RUN"
        )
    if (unknown := structure.config.unknown_groups) and not num_groups:
        raise ValueError(
            f"{unknown[0]!r:.80} in {structure.config.file} may limit routing to groups of "
            "experts, which a placement must keep whole. Give --verify; or give --num-groups N, "
            "which is 1 if a token may choose any experts"
        )


def _blocks_of(
    source: Path, tensors: list[StoredTensor], structure: Structure, keep: Sequence[str]
) -> list[Block]:
    """Find the MoE blocks. Raises for a tensor in them, or named like them, with no known role."""
    blocks, strays = find_blocks(tensors, structure)
    for tensor in [*(each for block in blocks for each in block.members[Role.UNKNOWN]), *strays]:
        if not any(fnmatchcase(tensor.name, pattern) for pattern in keep):
            raise ValueError(
                f"{tensor} is not part of this model's layout, so we do not know whether it must "
                "move with the experts. If it is in a list or a stack of experts, name that with "
                f"--by-expert. If it must not move: --keep {shlex.quote(glob.escape(tensor.name))}"
            )
    if not blocks:
        is_adapter = folders.is_adapter(tensors)
        why = "the adapter fits any numbering" if is_adapter else "there is nothing to renumber"
        raise ValueError(f"{source} holds no MoE block, so {why}")
    return blocks


def _experts_in(target: Placement | Numbering) -> int:
    if isinstance(target, Placement):
        return target.num_experts
    return max(map(len, target.layers.values()))


def _require_whole(blocks: list[Block], ties: list[list[Block]], of_adapter: int | None) -> None:
    """Experts must move with their gate. Only an adapter or a tied block may lack either."""
    owners = {block: tie[0] for tie in ties for block in tie[1:]}
    for block in blocks:
        gates = sorted({gate.name.removesuffix("_1") for gate in block.gates})
        has_gate = gates or block.members[Role.HASH_TABLE] or block.members[Role.PACKED_GATE]
        if len(gates) > 1:
            raise ValueError(f"{' and '.join(gates)} are in one MoE block, which can have one gate")
        if of_adapter and not gates:
            block.num_experts = of_adapter
            block.kinds = 2 if block.layout.has_two_kinds and block.listed > of_adapter else 1
        elif block in owners and not gates:
            block.num_experts = owners[block].num_experts
        elif not (block.has_experts or of_adapter or block in owners):
            raise ValueError(
                f"{block.name!r} has a gate but no experts: give the whole checkpoint, with the "
                "experts beside their router"
            )
        elif not has_gate:
            raise ValueError(f"{block.name!r} has experts but no gate: give the whole checkpoint")
        elif not block.num_experts:
            raise ValueError(
                f"{block.gates[0] if gates else block.name} does not fit the number of experts "
                "beside it: give the whole checkpoint"
            )


def _require_use_of(gate_axis: int | None, blocks: list[Block]) -> None:
    gates = [(gate, plain_axis(gate, each)) for each in blocks for gate in each.members[Role.GATE]]
    if gate_axis is not None and gates and not any(axis in (None, gate_axis) for _, axis in gates):
        raise ValueError(
            f"--gate-axis {gate_axis} contradicts the checkpoint: {gates[0][0]} has its experts "
            f"along axis {gates[0][1]}. Leave the option out"
        )


def _group_counts(structure: Structure, given: int | None) -> set[int]:
    counts = structure.group_counts
    if given is not None and given < 1:
        raise ValueError(f"--num-groups must be at least 1, not {given}")
    if given and counts - {given}:
        raise ValueError(f"the model has {max(counts - {given})} expert groups, not {given}")
    return {given} if given else counts


def _changes(block: Block, orders: Orders, gate_axis: int | None) -> list[copying.Change]:
    unchanged = np.arange(block.num_experts or 0)
    rows = np.array([orders.get(layer.name, unchanged) for layer in layers_of([block])])
    return (
        [] if (rows == unchanged).all() else [*BlockRenumbering(block, rows, gate_axis).changes()]
    )


def _numbering_after(
    before: Numbering,
    target: Placement | Numbering,
    present: Orders,
    orders: Orders,
    structure: Structure,
) -> Numbering:
    if isinstance(target, Numbering):
        return target  # It keeps layers that this checkpoint lacks, so that the digests match.
    return Numbering(
        {name: each[orders.get(name, slice(None))].tolist() for name, each in present.items()},
        model=structure.as_record(),
        placements=(*before.placements, renumber_orders.placement_digest(target)),
    )


def _records(source: Path, files: list[Path], after: Numbering) -> dict[str, bytes]:
    """The files that record the copy's numbering. Without a config, ours is always written."""
    config, contents = folders.folder_of(source) / numbering.CONFIG_NAME, {}
    if after or config not in files:
        contents[numbering.FILE_NAME] = f"{(after or Numbering()).to_json()}\n".encode()
    if config in files:
        contents[config.name] = numbering.config_with(config.read_bytes(), after)
    return contents


def _estimator_state(file: Path, layers: list[StoredLayer], orders: Orders) -> bytes:
    """The state file's new content, with every per-expert list in the new order."""
    saved = json_object(file)
    try:
        if saved["format"] != 1:
            raise ValueError(f"its format is {saved['format']!r}, and this paddle_qb reads 1")
        stages = saved["stages"]
        names = names_across_stages(dict(enumerate(stages)))
        states = {unique: stages[stage][name] for (stage, name), unique in names.items()}
        with_bias = [layer for layer in layers if not layer.block.members[Role.HASH_TABLE]]
        for name, layer in match_layers(states, with_bias).items():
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
    return f"{json.dumps(saved)}\n".encode()


def _notes(target: Placement | Numbering, unplaced: list[str], is_adapter: bool) -> list[str]:
    notes = []
    if isinstance(target, Placement) and unplaced:
        notes.append(f"Not in the placement, so numbered as before: {', '.join(unplaced)}.")
    if isinstance(target, Placement) and is_adapter:
        notes.append("This is an adapter: renumber its base model with the same placement.")
    return notes
