"""The MoE block of a model that is not in the table of layouts, read from its live layers.

A part whose role is unclear gets no role, and `renumber` then refuses it by name.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import paddle

from paddle_qb._compat import sublayers_of, tensors_of
from paddle_qb.balance.balancer import Balancer
from paddle_qb.balance.discovery import paths_above, routed_layers_of
from paddle_qb.balance.router import QuantileRouter
from paddle_qb.checkpoints.roles import Parts, Role

_OF_A_BALANCER = {
    "bias": Role.BIAS,
    "last_error": Role.BY_EXPERT,
    "drift": Role.BY_EXPERT,
    "gain": Role.SHARED,
    "steps": Role.SHARED,
}
_LISTS = (paddle.nn.LayerList, paddle.nn.ParameterList, paddle.nn.Sequential)
_NAMED_AS_SHARED = re.compile("shared|attn|attention|latent_proj")


class OwnBlock(NamedTuple):
    path: str
    parts: Parts
    gate_axis: int | None


def block_around(
    router: str, layers: Mapping[str, paddle.nn.Layer], experts: int
) -> OwnBlock | None:
    """The innermost layer that holds this router and everything that may be indexed by expert."""
    if not isinstance(layers.get(router), Balancer):
        return None
    above = [path for path in paths_above(router) if path in layers]
    # A value for each expert may also be kept further out, and then the block reaches that far.
    outermost = max((n for n, x in enumerate(above) if _has_axis(layers[x], experts)), default=0)
    for path in above[outermost:]:
        if _routers_in(layers[path]) > 1:
            break
        parts = dict(_parts_of(layers[path], "", experts))
        gates = _gates_in(layers[path], parts, experts)
        if {Role.LISTED, Role.STACKED} & set(parts.values()) and len(gates) == 1:
            ((gate, axis),) = gates.items()
            return OwnBlock(path, _without_doubts(parts) | {gate: Role.GATE}, axis)
    return None


def _routers_in(layer: paddle.nn.Layer) -> int:
    return sum(len(routed_layers_of("", each)) for each in layer.sublayers(include_self=True))


def _has_axis(layer: paddle.nn.Layer, experts: int) -> bool:
    return any(each is not None and experts in each.shape for each in tensors_of(layer).values())


def _parts_of(layer: paddle.nn.Layer, prefix: str, experts: int) -> Iterator[tuple[str, Role]]:
    """Yields each part and its role. Anything that is shaped like experts counts as experts."""
    if isinstance(layer, Balancer):
        yield from ((prefix + name, role) for name, role in _OF_A_BALANCER.items())
        return
    if isinstance(layer, QuantileRouter):
        yield f"{prefix}scale", Role.SHARED
    yield from ((prefix + name, Role.STACKED) for name in _stacks_in(layer, experts))
    for name, child in sublayers_of(layer).items():
        if child is None:
            continue
        # An EP rank's list has None for the other ranks' experts.
        is_list = isinstance(child, _LISTS) and len(child) == experts and not _routers_in(child)
        inside = [(prefix + name, Role.LISTED)] if is_list else []
        inside = inside or [*_parts_of(child, f"{prefix}{name}.", experts)]
        is_shared = _is_norm(child, experts) or _NAMED_AS_SHARED.search(name)
        yield from [(prefix + name, Role.SHARED)] if is_shared and not inside else inside


def _is_norm(layer: paddle.nn.Layer, experts: int) -> bool:
    """A user's own class with an axis of that length could hold one norm for each expert."""
    return type(layer).__name__.endswith("Norm") and (
        _is_stock(layer) or not _has_axis(layer, experts)
    )


def _is_stock(layer: paddle.nn.Layer) -> bool:
    return type(layer).__module__.startswith("paddle.nn.") and type(layer) is not paddle.nn.Layer


def _without_doubts(parts: dict[str, Role]) -> dict[str, Role]:
    """Drops doubtful parts. If only one part is shaped like experts, it must be the experts.

    If several are, one may have that length by chance, such as 8 heads beside 8 experts. The names
    then decide.
    """
    sets = {
        # A layer's stacks are one set.
        name: name if role is Role.LISTED else name.rpartition(".")[0]
        for name, role in parts.items()
        if role in (Role.LISTED, Role.STACKED)
    }
    if len(set(sets.values())) == 1:
        return parts
    is_named = {name: "expert" in name and "shared" not in name for name in sets}
    return {name: role for name, role in parts.items() if is_named.get(name, True)}


def _stacks_in(layer: paddle.nn.Layer, experts: int) -> list[str]:
    """Finds weights `[experts, in, out]` and their biases. No stock layer holds such weights."""
    if _is_stock(layer):
        return []
    shapes = {name: each.shape for name, each in tensors_of(layer).items() if each is not None}
    by_expert = {name: shape for name, shape in shapes.items() if shape[:1] == [experts]}
    widths = {width for shape in by_expert.values() if len(shape) > 2 for width in shape[1:]}
    has_plain_biases = widths and experts not in widths
    return [name for name, shape in by_expert.items() if len(shape) > 2 or has_plain_biases]


def _gates_in(block: paddle.nn.Layer, parts: Parts, experts: int) -> dict[str, int]:
    """The candidates for the gate, each with its axis of experts."""
    named = dict(block.named_sublayers(include_self=True))
    ours = [f"{path}.gate" for path, each in named.items() if isinstance(each, QuantileRouter)]
    if ours:
        return {ours[0]: 1}
    gates: dict[str, int] = {}
    for name, weight in block.named_parameters():
        path = name.rpartition(".")[0]
        if weight.ndim != 2 or not parts.keys().isdisjoint([name, *paths_above(name)]):
            continue
        if isinstance(named[path], paddle.nn.Linear):
            gates |= {path: 1} if weight.shape[1] == experts else {}
        elif weight.shape.count(experts) == 1:
            gates[name] = weight.shape.index(experts)
    return gates
