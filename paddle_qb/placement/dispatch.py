"""How a server shares an expert's tokens among its copies.

Every rule assumes that each rank sends the same mix of tokens.
"""

from itertools import pairwise

import numpy as np

from paddle_qb.placement.shape import Shape


class EvenDispatch:
    """The copies take turns, as in TensorRT-LLM. The subclasses override what differs."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def shares(self, slots: np.ndarray) -> np.ndarray:
        """`[slots]`: the share of its expert's tokens that each slot gets."""
        return 1 / np.bincount(slots)[slots]

    def may_move(self, slots: np.ndarray) -> np.ndarray:
        """bool `[slots, ranks]`: whether the slot's expert can go there and keep its share."""
        return np.ones((len(slots), self.shape.ranks), bool)

    def may_copy(self, slots: np.ndarray) -> np.ndarray:
        """bool `[ranks, experts]`: whether one more copy on that rank would be of use."""
        return np.ones((self.shape.ranks, self.shape.experts), bool)

    def wasted(self, slots: np.ndarray) -> np.ndarray:
        """bool `[slots]`: the copies that `may_copy` would not have allowed."""
        return np.zeros(len(slots), bool)

    def ranks_for(self, copies: int, ranks: np.ndarray) -> np.ndarray:
        """The first `ranks` that can hold this many copies of one expert; fewer if too few can."""
        return ranks[:copies]

    def rank_loads(self, loads: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """From `[micro-batches, experts]` to `[micro-batches, ranks]`."""
        by_slot = loads[:, slots] * self.shares(slots)
        return by_slot.reshape(len(loads), self.shape.ranks, -1).sum(axis=2)


class NearestDispatch(EvenDispatch):
    """SGLang's `dynamic` rule behind an all-to-all.

    A rank uses its own copy. If it has none, it uses the first copy in its node, unless the node
    has all copies or none. Only then does it choose at random. So the shares are even only if an
    expert's copies are all in one node, or all in different nodes. The fit keeps to these two
    cases.
    """

    def shares(self, slots: np.ndarray) -> np.ndarray:
        shape, node = self.shape, self.shape.node_of_slot
        on_nodes, copies = self._on_nodes(slots), np.bincount(slots)[slots]
        here, is_first = on_nodes[node, slots], _order_among(node * shape.experts + slots) == 0
        node_sizes = np.bincount(shape.node_of_rank)
        at_random = (node_sizes @ (on_nodes == 0))[slots] / copies
        senders = 1 + is_first * (node_sizes[node] - here) + at_random
        return np.where(here == copies, 1 / copies, senders / shape.ranks)

    def may_move(self, slots: np.ndarray) -> np.ndarray:
        on_nodes, copies = self._on_nodes(slots).T[slots], np.bincount(slots)[slots, None]
        are_apart = on_nodes.max(axis=1, keepdims=True) == 1
        stays = self.shape.node_of_slot[:, None] == np.arange(self.shape.nodes)
        return (stays | (copies <= 2) | (are_apart & (on_nodes == 0)))[:, self.shape.node_of_rank]

    def may_copy(self, slots: np.ndarray) -> np.ndarray:
        on_nodes = self._on_nodes(slots)
        stay_together = on_nodes == on_nodes.sum(axis=0)
        stay_apart = (on_nodes.max(axis=0) <= 1) & (on_nodes == 0)
        return (stay_together | stay_apart)[self.shape.node_of_rank]

    def wasted(self, slots: np.ndarray) -> np.ndarray:
        on_nodes = self._on_nodes(slots)
        is_elsewhere = self.shape.node_of_slot != on_nodes.argmax(axis=0)[slots]
        return (slots >= 0) & (on_nodes.max(axis=0)[slots] > 1) & is_elsewhere

    def ranks_for(self, copies: int, ranks: np.ndarray) -> np.ndarray:
        if copies <= 2:
            return ranks[:copies]
        nodes = self.shape.node_of_rank[ranks]
        apart, together = ranks[_order_among(nodes) == 0], ranks[nodes == nodes[:1]]
        return max(apart[:copies], together[:copies], key=len)

    def _on_nodes(self, slots: np.ndarray) -> np.ndarray:
        """`[nodes, experts]`: the number of copies. A slot that holds -1 is empty."""
        shape = self.shape
        places = (shape.node_of_slot * shape.experts + slots)[slots >= 0]
        return np.bincount(places, minlength=shape.nodes * shape.experts).reshape(shape.nodes, -1)


class ByRankDispatch(EvenDispatch):
    """vllm-ascend's rule: a rank sends all its tokens to one copy, chosen by the rank's number."""

    def __init__(self, shape: Shape, tensor_parallel: int = 1) -> None:
        super().__init__(shape)
        self._turns_with_expert = tensor_parallel > 1
        self._turns = np.sum(np.divmod(np.arange(shape.ranks), tensor_parallel), axis=0)

    def shares(self, slots: np.ndarray) -> np.ndarray:
        turns = self._turns + slots[:, None] * self._turns_with_expert
        chosen = turns % np.bincount(slots)[slots, None]
        return (chosen == _order_among(slots)[:, None]).mean(axis=1)

    def may_move(self, slots: np.ndarray) -> np.ndarray:
        """Copies with unequal shares keep their order, since that decides which gets more."""
        allowed, rank_of = super().may_move(slots), self.shape.rank_of_slot
        for expert in np.unique(slots[~np.isclose(self.shares(slots), super().shares(slots))]):
            own = np.flatnonzero(slots == expert)
            for slot, following in pairwise(own):
                allowed[slot, rank_of[following] :] = False
                allowed[following, : rank_of[slot]] = False
        return allowed


def _order_among(keys: np.ndarray) -> np.ndarray:
    """For each key, how many equal ones come before it."""
    order = np.argsort(keys, kind="stable")
    places = np.empty_like(keys)
    places[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return places
