"""Matching a job's routers to a checkpoint's MoE blocks.

A job calls a router `model.layers.3.mlp.gate`, or in a pipeline `stage 1: 4.mlp.gate`, while its
checkpoint may call the block `language_model.layers.3.block_sparse_moe`.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from paddle_qb.checkpoints.blocks import Block, says_mtp, shifted
from paddle_qb.checkpoints.numbering import Numbering
from paddle_qb.checkpoints.roles import Role
from paddle_qb.telemetry.stage_names import has_stage

_LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers|blocks|mtp|mtp_block)\.(\d+)\.")
_POSITION = re.compile(r"layers\.\d+")  # a placement's default names
_KINDS = (":text", ":vision")


class StoredLayer(NamedTuple):
    """The experts that one router chooses from: one kind of expert in one block."""

    name: str
    block: Block
    kind: int


def layers_of(blocks: list[Block]) -> list[StoredLayer]:
    return [
        StoredLayer(block.name + (_KINDS[kind] if block.kinds > 1 else ""), block, kind)
        for block in blocks
        for kind in range(block.kinds)
    ]


def in_model_order(names: Iterable[str]) -> list[str]:
    """Sort router names into the model's order.

    A run lists its routers stage by stage, and an interleaved pipeline's stages take turns. If the
    names do not belong to one numbered list of layers, they keep the given order. MTP layers come
    last, after a layer that is tied to them.
    """
    names = sorted(names, key=lambda name: (says_mtp(name), "mtp" in name))
    ordinary = [name for name in names if not says_mtp(name) and "mtp" not in name]
    if len({re.split(r"\d", name)[0] for name in ordinary}) > 1:
        return names
    ordinary.sort(key=lambda name: [*map(int, re.findall(r"\d+", name))])
    return ordinary + names[len(ordinary) :]


def match_layers(
    names: Iterable[str], layers: list[StoredLayer], *, partial: bool = False
) -> dict[str, StoredLayer]:
    """Match each name to a layer: by its path, else by its layer number, else by its position.

    Args:
        partial: whether some names may have no layer, as in an adapter. MTP layers always may.
    """
    names = in_model_order(names)
    for is_same in (_is_inside, _has_same_number):
        found = {name: [each for each in layers if is_same(name, each.name)] for name in names}
        matched = {name: each[0] for name, each in found.items() if len(each) == 1}
        if not matched or len({layer.name for layer in matched.values()}) < len(matched):
            continue
        rest = [name for name in names if name not in matched]
        if partial or all(map(says_mtp, rest)):
            return matched | _mtp_layers(rest, [x for x in layers if x not in matched.values()])
    ways = [] if all(map(_identity, names)) else _by_position(names, layers)
    if len(ways) == 1:
        return dict(zip(names, ways[0], strict=True))
    stored = _listed([layer.name for layer in layers])
    if ways:
        raise ValueError(
            f"the names of {_listed(names)} do not say which of the checkpoint's {stored} they "
            "are, as it has both hash layers and MTP layers. Observe the job again and place from "
            "that run, or give `fit` the checkpoint's names as layers="
        )
    raise ValueError(f"{_listed(names)} were given, which do not match the checkpoint's {stored}")


def original_numbers(numbering: Numbering, layers: list[StoredLayer]) -> dict[str, np.ndarray]:
    """For each of `layers`, the original number of each expert under this numbering."""
    # Release 0.2 wrote records without a model, and its layer numbers count the empty layers.
    shift = 0 if numbering.model else -layers[0].block.empty_layers
    rows = {shifted(f"{name}.", shift)[:-1]: row for name, row in numbering.layers.items()}
    matched = match_layers(rows, layers, partial=True) if numbering else {}
    found = {layer.name: np.array(rows[name]) for name, layer in matched.items()}
    return {
        layer.name: found.get(layer.name, np.arange(layer.block.num_experts or 0))
        for layer in layers
    }


def _is_inside(router: str, block: str) -> bool:
    path, _, kind = block.partition(":")
    has_kind = router.endswith(f":{kind}") if kind else not router.endswith(_KINDS[1])
    return has_kind and f"{router.removesuffix(f':{kind}')}.".startswith(f"{path}." if path else "")


def _has_same_number(router: str, block: str) -> bool:
    return _identity(router) is not None and _identity(router) == _identity(f"{block}.")


def _identity(name: str) -> tuple[str, bool, bool] | None:
    """The layer's number, and whether it is an MTP or a vision layer.

    None if the number is only a position, as in a placement's default names or within a stage.
    """
    found = _LAYER_NUMBER.search(f"{name}.")
    if not found or has_stage(name) or _POSITION.fullmatch(name):
        return None
    return found[1], "mtp" in name[: found.end()], "vision" in name[found.end() :]


def _mtp_layers(names: list[str], layers: list[StoredLayer]) -> dict[str, StoredLayer]:
    """Match MTP layers by order, since formats number them in different ways.

    Some number them after the other layers, and some in a list of their own.
    """
    names, layers = [*filter(says_mtp, names)], [each for each in layers if each.block.is_mtp]
    return dict(zip(names, layers, strict=True)) if len(names) == len(layers) else {}


def _by_position(names: list[str], layers: list[StoredLayer]) -> list[list[StoredLayer]]:
    """Every way to match the names to layers by position. A run may lack hash and MTP layers."""
    main = [layer for layer in layers if not layer.block.is_mtp]
    # If the checkpoint wraps its MTP layers, the job's names for them would say so too.
    wrapped = any(".transformer_layer." in layer.name for layer in layers)
    has_mtp = any(map(says_mtp, names))
    choices = [layers] * (has_mtp or not wrapped) + [main] * (not has_mtp)
    choices += [[x for x in each if not x.block.members[Role.HASH_TABLE]] for each in choices]
    distinct = {tuple(layer.name for layer in each): each for each in choices}
    return [each for each in distinct.values() if len(each) == len(names)]


def _listed(names: list[str]) -> str:
    ends = f" ({' to '.join(dict.fromkeys([names[0], names[-1]]))})" if names else ""
    return f"{len(names)} MoE layers{ends}"
