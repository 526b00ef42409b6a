"""The ranks, slots, groups and nodes that a placement is for."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from paddle_qb._arguments import is_integer

# The search prices every pair of slots, and no model has more than 4,096 experts.
MOST_SLOTS = 8192


@dataclass(frozen=True)
class Shape:
    """A placement's shape. Raises if it is impossible. The last node may have fewer ranks."""

    experts: int
    ranks: int
    spare: int = 0
    num_groups: int = 1
    ranks_per_node: int | None = None

    def __post_init__(self) -> None:
        whole_number("ranks", self.ranks, least=1)
        whole_number("spare", self.spare, least=0)
        whole_number("num_groups", self.num_groups, least=1)
        if self.ranks_per_node is not None:
            whole_number("ranks_per_node", self.ranks_per_node, least=1)
        if self.experts % self.num_groups:
            raise ValueError(
                f"{self.experts} experts do not divide evenly among {self.num_groups} groups"
            )
        if self.slots < self.experts:
            raise ValueError(
                f"{self.experts} experts do not divide evenly among {self.ranks} ranks: each rank "
                "needs a spare slot"
            )
        if self.size > self.experts:
            raise ValueError(
                f"with {self.spare} spare slots, a rank would hold two copies of one of "
                f"{self.experts} experts"
            )
        if self.slots > MOST_SLOTS:
            raise ValueError(f"{self.slots:,} slots are more than the limit of {MOST_SLOTS:,}")

    @property
    def size(self) -> int:
        """The slots of one rank."""
        return self.experts // self.ranks + self.spare

    @property
    def slots(self) -> int:
        return self.size * self.ranks

    @property
    def node_size(self) -> int:
        """The ranks of a full node. Without nodes, all ranks count as one."""
        return min(self.ranks_per_node or self.ranks, self.ranks)

    @property
    def nodes(self) -> int:
        return -(-self.ranks // self.node_size)

    @cached_property
    def rank_of_slot(self) -> np.ndarray:
        return np.arange(self.slots) // self.size

    @cached_property
    def node_of_rank(self) -> np.ndarray:
        return np.arange(self.ranks) // self.node_size

    @cached_property
    def node_of_slot(self) -> np.ndarray:
        return self.rank_of_slot // self.node_size

    @cached_property
    def group_of_expert(self) -> np.ndarray:
        return np.arange(self.experts) * self.num_groups // self.experts

    def plain(self) -> np.ndarray:
        """`[slots]`: each rank holds its own run of experts, and copies of the next ones."""
        starts = np.arange(self.ranks) * self.experts // self.ranks
        return (starts[:, None] + np.arange(self.size)).ravel() % self.experts

    def holds(self, slots: np.ndarray) -> np.ndarray:
        """bool `[ranks, experts]`. A slot that holds -1 is empty."""
        holds = np.zeros((self.ranks, self.experts + 1), bool)
        holds[self.rank_of_slot, slots] = True
        return holds[:, :-1]

    def moves(self, before: np.ndarray, after: np.ndarray) -> int:
        """How many experts, or copies, arrive on a rank that lacked them."""
        return int((self.holds(after) & ~self.holds(before)).sum())

    def groups_on_nodes(self, slots: np.ndarray) -> np.ndarray:
        """bool `[nodes, groups]`: whether the node holds an expert of the group."""
        holds = np.zeros((self.nodes, self.num_groups), bool)
        holds[self.node_of_slot, self.group_of_expert[slots]] = True
        return holds


def whole_number(name: str, value: Any, *, least: int) -> int:
    if not is_integer(value) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r:.80}")
    return int(value)
