"""Which of a checkpoint's MoE blocks a job's routers are.

A job calls a router `model.layers.3.mlp.gate`, or in a pipeline `stage 1: 4.mlp.gate`, while its
checkpoint may call the block `language_model.layers.3.block_sparse_moe`.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from paddle_qb.checkpoints.blocks import Block, Role
from paddle_qb.checkpoints.numbering import Numbering

_LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers|mtp|mtp_block)\.(\d+)\.")
_KINDS = (":text", ":vision")


class StoredLayer(NamedTuple):
    """One kind of expert in one block: what a router routes to."""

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
    """A run lists routers stage by stage, and an interleaved pipeline's stages take turns.

    Names that do not count through one list of layers stay as they are given. MTP layers come last.
    """
    names = sorted(names, key=lambda name: "mtp" in name)
    if len({re.split(r"\d", name)[0] for name in names if "mtp" not in name}) > 1:
        return names
    return sorted(names, key=lambda name: ("mtp" in name, *map(int, re.findall(r"\d+", name))))


def match_layers(
    names: Iterable[str], layers: list[StoredLayer], *, partial: bool = False
) -> dict[str, StoredLayer]:
    """The layer of each name: by its path, else by its layer's number, else by its position.

    Args:
        partial: whether some names may have no layer, as in an adapter.
    """
    names = in_model_order(names)
    rules: list[Callable[[str, str], bool]] = [_is_inside, _has_same_number]
    for is_same in rules:
        found = {name: [each for each in layers if is_same(name, each.name)] for name in names}
        matched = {name: each[0] for name, each in found.items() if len(each) == 1}
        distinct = len({layer.name for layer in matched.values()})
        if distinct == len(matched) and (distinct == len(names) or (partial and distinct)):
            return matched
    if not all(map(_identity, names)):
        main = [layer for layer in layers if not layer.block.is_mtp]
        for candidates in (layers, _routed(layers), main, _routed(main)):
            if len(candidates) == len(names):
                return dict(zip(names, candidates, strict=True))
    raise ValueError(
        f"{_listed(names)} were given, which do not match the checkpoint's "
        f"{_listed([layer.name for layer in layers])}"
    )


def original_numbers(
    numbering: Numbering, layers: list[StoredLayer], *, partial: bool = True
) -> dict[str, np.ndarray]:
    """For each of `layers`, the original number of each expert under this numbering."""
    matched = match_layers(numbering.layers, layers, partial=partial) if numbering else {}
    found = {layer.name: np.array(numbering.layers[name]) for name, layer in matched.items()}
    return {
        layer.name: found.get(layer.name, np.arange(layer.block.num_experts or 0))
        for layer in layers
    }


def _is_inside(router: str, block: str) -> bool:
    path, _, kind = block.partition(":")
    has_kind = router.endswith(f":{kind}") if kind else not router.endswith(_KINDS[1])
    return has_kind and f"{router.removesuffix(f':{kind}')}.".startswith(f"{path}." if path else "")


def _has_same_number(router: str, block: str) -> bool:
    return _identity(router) is not None and _identity(router) == _identity(block)


def _identity(name: str) -> tuple[str, bool, bool] | None:
    """A placement's default names, as `layers.2`, are positions, as are numbers within a stage."""
    found = _LAYER_NUMBER.search(name)
    if not found or name.startswith("stage "):
        return None
    return found[1], "mtp" in name[: found.end()], "vision" in name[found.end() :]


def _routed(layers: list[StoredLayer]) -> list[StoredLayer]:
    """A hash layer has no router that counts."""
    return [layer for layer in layers if not layer.block.members[Role.HASH_TABLE]]


def _listed(names: list[str]) -> str:
    ends = f" ({' to '.join(dict.fromkeys([names[0], names[-1]]))})" if names else ""
    return f"{len(names)} MoE layers{ends}"
