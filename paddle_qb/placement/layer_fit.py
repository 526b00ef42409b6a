"""The fit of one layer: first its groups, and then its experts.

A step waits for the busiest rank of each micro-batch, so the cost is the mean of that peak, and not
the peak of the mean. Experts that are busy at different times then end up on the same rank.
"""

import math

import numpy as np

from paddle_qb.placement.dispatch import EvenDispatch
from paddle_qb.placement.load_model import LoadModel, model_of
from paddle_qb.placement.search import Search
from paddle_qb.placement.shape import Shape
from paddle_qb.placement.zones import (
    EMPTY,
    Zones,
    by_mean_load,
    completed,
    in_a_line,
    node_zones,
    one_zone,
    run_zones,
)

# With few slots, more descents help and are fast. With many slots, only the first one helps.
_ROUNDS_TIMES_SLOTS = 16_000
_FEWEST_ROUNDS = 50
_ROUNDS_TO_GATHER = 400
_GATHERING_MAY_COST = 0.25  # as a share of a free fit's improvement over packing by mean load

# A running job fits from a start and must be quick. A round's time grows with the scenarios.
_WORK_FROM_A_START = 1_600_000  # rounds x slots x (slots + scenarios)
_ROUNDS_FROM_A_START = (12, 200)
_ROUNDS_TO_SEE_THE_SAVING = 4
# The fee for moving all experts, in units of the mean rank's load. The larger of the two applies.
_LEAST_FEE = 0.02
_FEE_AS_SHARE_OF_THE_SAVING = 0.12


def fit_layer(
    loads: np.ndarray, dispatch: EvenDispatch, start: np.ndarray | None = None
) -> np.ndarray:
    """From `[micro-batches, E]` to `[slots]`. A layer without tokens stays as it is."""
    shape, loads = dispatch.shape, loads[loads.any(axis=1)].astype(np.float64)
    zones = _zones(loads, shape, start)
    must_spread = zones is None
    zones = zones or one_zone(shape)
    if start is None and shape.ranks_per_node:
        loads = _with_equal_zones(loads, zones)
    model = model_of(loads if len(loads) else np.ones((1, shape.experts)), shape.num_groups)
    if start is not None:
        slots = start
    elif not len(loads):
        slots = shape.plain()
    elif shape.ranks_per_node or shape.experts % shape.ranks:
        slots = by_mean_load(model.mean, zones, dispatch)
    else:
        slots = _in_runs(zones, shape)
    slots = completed(slots, model.mean, zones, dispatch)
    if not len(loads):
        return slots
    rounds = max(_ROUNDS_TIMES_SLOTS // max(shape.slots, 32), _FEWEST_ROUNDS)
    search = Search(model, zones, dispatch, rounds)
    if start is not None:
        slots = _with_few_moves(search, slots, start, model, must_spread)
        return _in_their_old_slots(slots, start, zones, shape)
    if must_spread:
        line = in_a_line(model.mean, _heavy_beside_light(model.mean, shape), shape)
        return _gathered(search, completed(line, model.mean, zones, dispatch), slots)
    return search.best_of_restarts(search.settle(slots))


def keeps_groups_in_nodes(shape: Shape) -> bool:
    """Whether every node can hold as many whole groups as every other, and nothing else."""
    return (
        shape.ranks % shape.node_size == 0
        and shape.num_groups % shape.nodes == 0
        and shape.size <= shape.experts // shape.nodes
    )


def _zones(loads: np.ndarray, shape: Shape, start: np.ndarray | None) -> Zones | None:
    """None if the groups must be spread over the nodes."""
    if shape.num_groups == 1:
        return one_zone(shape)
    if shape.ranks_per_node is None:
        in_runs = None
        if start is not None:
            in_runs = start.reshape(shape.ranks, -1)[:, : shape.experts // shape.ranks]
        return run_zones(shape, _order_of_groups(loads, shape, shape.ranks, in_runs))
    if keeps_groups_in_nodes(shape):
        return node_zones(shape, _order_of_groups(loads, shape, shape.nodes, start))
    return None


def _order_of_groups(
    loads: np.ndarray, shape: Shape, holders: int, start: np.ndarray | None
) -> np.ndarray:
    """Place whole groups on their `holders` (ranks or nodes), as experts are placed on ranks."""
    groups, order = shape.num_groups, None
    if start is not None:
        stretches = groups if shape.ranks_per_node is None else holders
        order = _present_order(shape.group_of_expert[start].reshape(stretches, -1), groups)
    if groups <= holders or groups % holders or holders == 1:
        return np.arange(groups) if order is None else order
    by_group = loads.reshape(len(loads), groups, shape.experts // groups).sum(axis=2)
    return fit_layer(by_group, EvenDispatch(Shape(groups, holders)), order)


def _present_order(held: np.ndarray, groups: int) -> np.ndarray:
    """The present order of the groups.

    Each row of `held` lists the group of each slot in one stretch. A stretch keeps the groups that
    fill most of it.
    """
    counts = np.array([np.bincount(row, minlength=groups) for row in held])
    counts = counts.repeat(groups // len(held), axis=0)
    order = np.empty(groups, int)
    for _ in range(groups):
        place, group = divmod(counts.argmax(), groups)
        order[place] = group
        counts[place] = counts[:, group] = -1
    return order


def _with_equal_zones(loads: np.ndarray, zones: Zones) -> np.ndarray:
    """Scale all zones to the same total load.

    No swap can even out two nodes, and a light node may be the busiest one on other data.
    """
    totals = np.bincount(zones.of_expert, loads.sum(axis=0))
    return loads / np.where(totals > 0, totals, 1)[zones.of_expert]


def _in_runs(zones: Zones, shape: Shape) -> np.ndarray:
    """Each group's experts in the order of their numbers, and the spare slots empty."""
    used = np.flatnonzero(np.arange(shape.slots) % shape.size < shape.experts // shape.ranks)
    slots = np.full(shape.slots, EMPTY)
    slots[used[np.argsort(zones.of_slot[used], kind="stable")]] = np.arange(shape.experts)
    return slots


def _heavy_beside_light(mean: np.ndarray, shape: Shape) -> np.ndarray:
    """The groups in an order in which neighbours together have about the mean load."""
    order = np.argsort(mean.reshape(shape.num_groups, -1).sum(axis=1), kind="stable")
    return np.stack([order, order[::-1]], axis=1).ravel()[: shape.num_groups]


def _is_new_to_node(slots: np.ndarray, shape: Shape) -> np.ndarray:
    """bool `[ranks, E]`: whether that expert would bring its group to one more node."""
    return ~shape.groups_on_nodes(slots)[shape.node_of_rank][:, shape.group_of_expert]


def _gathered(search: Search, line: np.ndarray, packed: np.ndarray) -> np.ndarray:
    """Keep groups on few nodes, by a fee for each further node.

    The fee is lowered until the balance is close to that of a free fit.
    """
    free = search.settle(packed)
    goal = search.cost(free) + _GATHERING_MAY_COST * (search.cost(packed) - search.cost(free))
    slots, fee = line, search.cost(line) - search.cost(free)
    search.rounds_left = _ROUNDS_TO_GATHER
    while search.rounds_left > 0:
        search.fees = fee * _is_new_to_node(slots, search.shape)
        slots, fee = search.descend(slots), fee / 2
        if search.cost(slots) <= goal:
            return slots
    return free


def _with_few_moves(
    search: Search, slots: np.ndarray, start: np.ndarray, model: LoadModel, must_spread: bool
) -> np.ndarray:
    """Charge a fee for each expert that leaves its rank, so that noise alone moves nothing."""
    shape, search.rounds_left = search.shape, _ROUNDS_TO_SEE_THE_SAVING
    search.set_beta(slots)
    free = search.descend(slots)
    search.set_beta(free)
    saving = search.cost(slots) - search.cost(free)
    by_chance = 0 if model.is_assumed else search.spread / math.sqrt(model.samples)
    fee = max(_LEAST_FEE + by_chance, _FEE_AS_SHARE_OF_THE_SAVING * saving) / shape.slots
    search.fees = fee * ~shape.holds(start)
    if must_spread:
        search.fees += fee * _is_new_to_node(start, shape)
    rounds = _WORK_FROM_A_START // (shape.slots * (shape.slots + len(model.weights)))
    search.rounds_left = int(np.clip(rounds, *_ROUNDS_FROM_A_START))
    moved = search.descend(slots, by_turns=True)
    return moved if np.array_equal(moved, slots) else search.best_of_restarts(moved)


def _in_their_old_slots(
    slots: np.ndarray, start: np.ndarray, zones: Zones, shape: Shape
) -> np.ndarray:
    """An expert that stays on its rank keeps its slot, so that nothing is copied for it."""
    slots = slots.copy()
    for slot in np.flatnonzero(slots != start):
        is_near = (shape.rank_of_slot == slot // shape.size) & (
            zones.of_slot == zones.of_slot[slot]
        )
        for other in np.flatnonzero(is_near & (slots == start[slot])):
            slots[[slot, other]] = slots[[other, slot]]
    return slots
