"""Which slots may hold which experts, and a first table that obeys that."""

from typing import NamedTuple

import numpy as np

from paddle_qb.placement.dispatch import EvenDispatch
from paddle_qb.placement.shape import Shape

EMPTY = -1
_ANY = -1


class Zones(NamedTuple):
    """Each expert has a slot in its own zone, and only slots of one zone swap their experts."""

    of_slot: np.ndarray  # [slots]; a slot in no zone holds a copy of any expert
    of_expert: np.ndarray  # [E]

    @property
    def may_swap(self) -> np.ndarray:
        """bool `[slots, slots]`"""
        return self.of_slot[:, None] == self.of_slot

    @property
    def may_copy(self) -> np.ndarray:
        """bool `[slots, E]`: whether the slot may be given to a copy of that expert."""
        is_any = self.of_slot[:, None] == _ANY
        return is_any | ((self.of_slot[:, None] == self.of_expert) & ~is_any.any())


def one_zone(shape: Shape) -> Zones:
    return Zones(np.zeros(shape.slots, int), np.zeros(shape.experts, int))


def node_zones(shape: Shape, groups: np.ndarray) -> Zones:
    """Each node holds whole groups. `groups` lists them node by node."""
    node_of_group = np.argsort(groups) * shape.nodes // shape.num_groups
    return Zones(shape.node_of_slot, node_of_group[shape.group_of_expert])


def run_zones(shape: Shape, groups: np.ndarray) -> Zones:
    """Each group is a run of slots, as a checkpoint needs. `groups` lists them in that order.

    Where a group has ranks of its own, their spare slots are the group's too, so that a token
    reaches no more nodes than before. Else a spare slot may hold a copy from any group.
    """
    first = groups[shape.group_of_expert].reshape(shape.ranks, -1)
    has_own_ranks = (
        shape.ranks % shape.num_groups == 0 and shape.size <= shape.experts // shape.num_groups
    )
    of_spare = first[:, :1] if has_own_ranks else np.full((shape.ranks, 1), _ANY)
    of_slot = np.hstack([first, of_spare.repeat(shape.spare, axis=1)]).ravel()
    return Zones(of_slot, shape.group_of_expert)


def completed(
    slots: np.ndarray, mean: np.ndarray, zones: Zones, dispatch: EvenDispatch
) -> np.ndarray:
    """A valid table that keeps what it can of `slots`, in which some may be `EMPTY`."""
    shape, slots = dispatch.shape, slots.copy()
    slots[(zones.of_slot != _ANY) & (zones.of_slot != zones.of_expert[slots])] = EMPTY
    by_rank = slots.reshape(shape.ranks, -1)
    by_rank[np.tril(by_rank[:, :, None] == by_rank[:, None], -1).any(axis=2)] = EMPTY
    slots[dispatch.wasted(slots)] = EMPTY
    _add_missing_experts(slots, zones, shape)
    slots[dispatch.wasted(slots)] = EMPTY
    _add_copies(slots, mean, zones, dispatch)
    return slots


def in_a_line(mean: np.ndarray, groups: np.ndarray, shape: Shape) -> np.ndarray:
    """The experts and their copies group after group, through one node after the other."""
    copies = _copies(mean, shape.ranks, shape.size)
    # A node's ranks take turns, so that neighbours in the line get different ranks.
    columns = np.arange(shape.slots) % shape.size
    free = np.lexsort((shape.rank_of_slot, columns, shape.node_of_slot))
    slots = np.full(shape.slots, EMPTY)
    # An expert with more copies than a node has ranks goes through the nodes instead.
    wide = np.flatnonzero(copies > shape.node_size)
    across = np.lexsort((shape.node_of_slot, shape.rank_of_slot % shape.node_size, columns))
    slots[across[: copies[wide].sum()]] = wide.repeat(copies[wide])
    free, waiting = free[slots[free] == EMPTY], []
    line = np.arange(shape.experts).reshape(shape.num_groups, -1)[groups].ravel()
    for expert in line[copies[line] <= shape.node_size]:
        waiting.append(expert)
        for each in waiting.copy():  # It waits for a node with room for all its copies.
            own = free[: copies[each]]
            if shape.node_of_slot[own[0]] == shape.node_of_slot[own[-1]]:
                slots[own], free = each, free[len(own) :]
                waiting.remove(each)
    slots[free] = np.repeat(waiting, copies[waiting])
    return slots


def by_mean_load(mean: np.ndarray, zones: Zones, dispatch: EvenDispatch) -> np.ndarray:
    """From the heaviest copy to the lightest, each goes to the lightest rank of its zone with room.

    Every rank must lie in one zone.
    """
    shape, zone_of_rank = dispatch.shape, zones.of_slot[:: dispatch.shape.size]
    copies = np.empty(shape.experts, int)
    for zone in np.unique(zone_of_rank):
        own = zones.of_expert == zone
        copies[own] = _copies(mean[own], int((zone_of_rank == zone).sum()), shape.size)
    slots = np.full((shape.ranks, shape.size), EMPTY)
    loads, counts = np.zeros(shape.ranks), np.zeros(shape.ranks, int)
    for expert in np.argsort(-mean / copies, kind="stable"):
        ranks = np.flatnonzero((counts < shape.size) & (zone_of_rank == zones.of_expert[expert]))
        ranks = dispatch.ranks_for(copies[expert], ranks[np.argsort(loads[ranks], kind="stable")])
        slots[ranks, counts[ranks]] = expert
        loads[ranks] += mean[expert] / copies[expert]
        counts[ranks] += 1
    return slots.ravel()


def _copies(mean: np.ndarray, ranks: int, size: int) -> np.ndarray:
    """How many slots each expert needs to minimise the load of the heaviest slot."""
    copies = np.ones(len(mean), int)
    for _ in range(ranks * size - len(mean)):
        copies[np.where(copies < ranks, mean / copies, -1).argmax()] += 1
    return copies


def _add_missing_experts(slots: np.ndarray, zones: Zones, shape: Shape) -> None:
    """An expert takes an empty slot of its zone, or else that of another expert's copy."""
    in_zone, rank_of = zones.of_slot != _ANY, shape.rank_of_slot
    for expert in np.setdiff1d(np.arange(shape.experts), slots[in_zone]):
        is_own = zones.of_slot == zones.of_expert[expert]
        free = is_own & (slots == EMPTY)
        if not free.any():
            free = is_own & (np.bincount(slots[is_own], minlength=shape.experts)[slots] > 1)
        slot = free.argmax()
        slots[(slots == expert) & (rank_of == rank_of[slot])] = EMPTY
        slots[slot] = expert


def _add_copies(slots: np.ndarray, mean: np.ndarray, zones: Zones, dispatch: EvenDispatch) -> None:
    """Fill each empty slot with the allowed expert that has the most tokens per copy."""
    shape, may_copy = dispatch.shape, zones.may_copy
    empty = np.flatnonzero(slots == EMPTY)
    empty = empty[np.argsort(empty % shape.size, kind="stable")]
    while len(empty):
        ranks = empty // shape.size
        allowed = may_copy[empty] & ~shape.holds(slots)[ranks]
        if (useful := allowed & dispatch.may_copy(slots)[ranks]).any():
            allowed = useful
        share = mean / np.bincount(slots[slots != EMPTY])
        expert = np.where(allowed.any(axis=0), share, -1).argmax()
        index = allowed[:, expert].argmax()
        slots[empty[index]] = expert
        empty = np.delete(empty, index)
