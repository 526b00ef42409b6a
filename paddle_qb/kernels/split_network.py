"""Turns a table of slots into the flow network that the split uses. It needs no Paddle.

An expert with copies has a branch for each node that holds it, and a branch has a holder for each
of its slots there. So a token flows from its expert along two edges to a rank:

    expert --branch--> (expert, node) --holder--> rank
"""

from itertools import groupby

import numpy as np

from paddle_qb._arguments import is_integer

EMPTY = -1
MOST_EXPERTS, MOST_RANKS, MOST_COPIES = 4096, 1024, 2048


class Network:
    """The flow network of `slots [ranks, slots a rank]`. An invalid table raises an error.

    The edges are numbered holders first, then branches. The vertices are the ranks, then the
    branches' ends, then the copied experts. An expert's first holder is its owner.

    Attributes:
        owners: `[experts]`, the flat slot of each expert's owner.
        copied: the experts that have copies.
        first_branch: copied expert `i` has the branches from `first_branch[i]` up to the next's.
        first_holder: likewise, each branch's holders.
        holders: the flat slot of each holder.
        arcs: for each vertex its `(arc, other vertex)`. Arc `2 * edge` leads along an edge, and
            the next one against it.
    """

    def __init__(self, slots: np.ndarray, experts: int, ranks_per_node: int | None = None) -> None:
        slots = _checked(slots, experts)
        if ranks_per_node is not None and not (is_integer(ranks_per_node) and ranks_per_node > 0):
            raise ValueError(f"ranks_per_node must be at least 1, not {ranks_per_node!r:.80}")
        self.experts, (self.ranks, self.width) = int(experts), slots.shape
        self.node_size = int(min(ranks_per_node or self.ranks, self.ranks))
        own, flat = experts // self.ranks, np.arange(slots.size).reshape(slots.shape)
        self.owners = flat[:, :own].ravel()[np.argsort(slots[:, :own], axis=None)]
        copies = flat[:, own:][slots[:, own:] != EMPTY].tolist()
        held, owners = slots.ravel().tolist(), self.owners.tolist()
        by_expert: dict[int, list[int]] = {}
        for slot in copies:
            by_expert.setdefault(held[slot], [owners[held[slot]]]).append(slot)
        self.copied = sorted(by_expert)
        self.first_branch, self.first_holder = [0], [0]
        self.holders: list[int] = []
        for expert in self.copied:
            self._add_expert(by_expert[expert])
        self.arcs = self._arcs()

    @property
    def branches(self) -> int:
        return len(self.first_holder) - 1

    def branches_of(self, copied: int) -> range:
        return range(self.first_branch[copied], self.first_branch[copied + 1])

    def holders_of(self, branch: int) -> range:
        return range(self.first_holder[branch], self.first_holder[branch + 1])

    def all_holders_of(self, copied: int) -> range:
        branches = self.branches_of(copied)
        return range(self.first_holder[branches.start], self.first_holder[branches.stop])

    def rank_of(self, holder: int) -> int:
        return self.holders[holder] // self.width

    def _node_of(self, slot: int) -> int:
        return slot // (self.width * self.node_size)

    def _add_expert(self, slots: list[int]) -> None:
        home = self._node_of(slots[0])
        at_home_first = sorted(slots, key=lambda slot: self._node_of(slot) != home)
        for _, on_node in groupby(at_home_first, self._node_of):
            self.holders += on_node
            self.first_holder.append(len(self.holders))
        self.first_branch.append(self.branches)

    def _arcs(self) -> list[list[tuple[int, int]]]:
        edges = [
            (holder, self.ranks + branch, self.rank_of(holder))
            for branch in range(self.branches)
            for holder in self.holders_of(branch)
        ] + [
            (len(self.holders) + branch, self.ranks + self.branches + copied, self.ranks + branch)
            for copied in range(len(self.copied))
            for branch in self.branches_of(copied)
            if len(self.branches_of(copied)) > 1  # A single branch's flow cannot change.
        ]
        vertices = self.ranks + self.branches + len(self.copied)
        arcs: list[list[tuple[int, int]]] = [[] for _ in range(vertices)]
        for edge, start, end in edges:
            arcs[start].append((2 * edge, end))
            arcs[end].append((2 * edge + 1, start))
        return arcs


def awkward_table(own: int = 2) -> Network:
    """A table for self-tests: ten ranks in unequal nodes, a ring of copies and a busy expert."""
    owners = np.arange(10 * own).reshape(own, 10).T
    busy = np.where(np.arange(10) % 3, 10, EMPTY)
    return Network(np.column_stack([owners, np.roll(owners[:, 0], 3), busy]), owners.size, 4)


def _checked(slots: np.ndarray, experts: int) -> np.ndarray:
    slots = np.asarray(slots)
    if slots.ndim != 2 or not slots.size or slots.dtype.kind not in "iu":
        raise ValueError(
            "slots must be integers of shape [ranks, slots a rank], "
            f"not {slots.dtype} of shape {list(slots.shape)}"
        )
    if not is_integer(experts) or experts < 1:
        raise ValueError(f"num_experts must be at least 1, not {experts!r:.80}")
    ranks, width = slots.shape
    own = experts // ranks
    for name, number, most in (
        ("experts", experts, MOST_EXPERTS),
        ("ranks", ranks, MOST_RANKS),
        ("spare slots in all", ranks * (width - own), MOST_COPIES),
    ):
        if number > most:
            raise ValueError(f"the split takes up to {most:,} {name}, not {number:,}")
    if experts % ranks:
        raise ValueError(f"{experts} experts do not divide evenly among {ranks} ranks")
    if slots.min() < EMPTY or slots.max() >= experts:
        raise ValueError(f"slots must hold experts below {experts}, or {EMPTY} where empty")
    slots = slots.astype(np.int64)
    if not np.array_equal(np.sort(slots[:, :own], axis=None), np.arange(experts)):
        raise ValueError(f"the first {own} slots of all ranks must hold each expert once")
    ordered = np.sort(slots, axis=1)
    twice = np.argwhere((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != EMPTY))
    if len(twice):
        raise ValueError(f"rank {twice[0, 0]} holds expert {ordered[tuple(twice[0])]} twice")
    return slots
