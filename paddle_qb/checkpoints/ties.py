"""Which MoE blocks share their weights, and so must number their experts in the same way."""

from collections import defaultdict

from paddle_qb.checkpoints.blocks import Block
from paddle_qb.checkpoints.layer_names import layers_of, match_layers
from paddle_qb.checkpoints.structure import Structure


def tied_blocks(blocks: list[Block], structure: Structure) -> list[list[Block]]:
    """Sets of two or more blocks, each in the model's order."""
    last = [block for block in blocks if not block.is_mtp][-1:]
    mtp = [block for block in blocks if block.is_mtp]
    ties = []
    if structure.config.is_on("mtp_shared_last_layer"):
        ties.append(last + mtp)
    if structure.config.is_on("mtp_shared_weights"):
        ties.append(mtp)
    recorded = _recorded(blocks, structure)
    ties += [members for tie, members in recorded.items() if tie]
    # A job's YAML file can tie them too. Then the checkpoint holds the same gate under both names.
    seen_by_run = [block for members in recorded.values() for block in members]
    if any(block not in seen_by_run for block in mtp):
        ties += _with_equal_gates(last + mtp)

    merged: list[set[Block]] = []
    for tie in map(set, ties):
        joined = tie.union(*(each for each in merged if each & tie))
        merged = [*(each for each in merged if not each & tie), joined]
    return [[block for block in blocks if block in tie] for tie in merged if len(tie) > 1]


def _recorded(blocks: list[Block], structure: Structure) -> dict[str | None, list[Block]]:
    routers = structure.record.routers if structure.record else {}
    by_tie = defaultdict(list)
    if routers:
        for name, layer in match_layers(routers, layers_of(blocks), partial=True).items():
            by_tie[routers[name].tie].append(layer.block)
    return by_tie


def _with_equal_gates(blocks: list[Block]) -> list[list[Block]]:
    by_gate = defaultdict(list)
    for block in blocks:
        if block.gates:
            by_gate[block.gates[0].read().tobytes()].append(block)
    return list(by_gate.values())
