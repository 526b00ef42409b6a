"""The split of a micro-batch in Python: the kernel's fallback, and the reference for its tests.

The split is a minimum-cost flow. A rank above the peak passes tokens along copies to a rank below
it. If it cannot reach such a rank, the ranks that it did reach hold only tokens that cannot leave
them. Their mean is then a lower bound, and becomes the new peak. The first pass finds the lowest
peak in this way. The second pass starts with every token as close to its source as possible, and
reaches that peak by the cheapest paths.

csrc/split_rule.h takes the same steps in the same order, so both break ties in the same way.
"""

import numpy as np

from paddle_qb.kernels.split_network import EMPTY, Network

_ENDLESS = 1 << 62


def count(ids: np.ndarray, experts: int) -> np.ndarray:
    return np.bincount(ids[(ids >= 0) & (ids < experts)], minlength=experts).astype(np.int32)


def least_peak(network: Network, loads: np.ndarray) -> int:
    """The busiest rank's rows, for one micro-batch's `loads [experts]`."""
    flow = _Flow(network, loads, [0] * (len(network.holders) + network.branches))
    return flow.level(-(-int(loads.sum()) // network.ranks))


def shares(network: Network, counts: np.ndarray) -> list[int]:
    """Each holder's rows, for the group's `counts [ranks, experts]`."""
    near, of_nodes = [], []
    for copied, expert in enumerate(network.copied):
        for branch in network.branches_of(copied):
            ranks = [network.rank_of(holder) for holder in network.holders_of(branch)]
            near += counts[ranks, expert].tolist()
            of_nodes.append(int(counts[_around(ranks[0], network.node_size), expert].sum()))
    loads = counts.sum(axis=0)
    flow = _Flow(network, loads, near + of_nodes)
    flow.level(least_peak(network, loads))
    return flow.flows[: len(network.holders)]


def assign(network: Network, ids: np.ndarray, counts: np.ndarray, rank: int) -> np.ndarray:
    """The flat slot for each of this rank's `ids`, or -1 for an id of no expert."""
    counts = counts.astype(np.int64).clip(0)
    rows, flat = shares(network, counts), ids.ravel()
    is_expert = (flat >= 0) & (flat < network.experts)
    slots = np.where(is_expert, network.owners[np.where(is_expert, flat, 0)], EMPTY)
    for copied, expert in enumerate(network.copied):
        holders, at = network.all_holders_of(copied), np.flatnonzero(flat == expert)
        sent = _sent(network, holders, [rows[each] for each in holders], counts[:, expert])
        # The last holder takes any tokens that the counts did not include.
        turns = np.searchsorted(sent[:-1, rank].cumsum(), np.arange(len(at)), side="right")
        slots[at] = np.take(network.holders[holders.start : holders.stop], turns)
    return slots.reshape(ids.shape).astype(ids.dtype)


def _sent(network: Network, holders: range, room: list[int], counts: np.ndarray) -> np.ndarray:
    """The tokens that each holder gets from each rank, as `[holders, ranks]`.

    A holder takes tokens from its own rank first, then from its node, then from all ranks.
    """
    sent, waiting = np.zeros((len(holders), network.ranks), np.int64), counts.copy()
    for reach in (1, network.node_size, network.ranks):
        for index, holder in enumerate(holders):
            ranks = _around(network.rank_of(holder), reach)
            taken = np.diff(np.minimum(waiting[ranks].cumsum(), room[index]), prepend=0)
            sent[index, ranks] += taken
            waiting[ranks] -= taken
            room[index] -= taken.sum()
    return sent


def _around(rank: int, size: int) -> slice:
    return slice(rank - rank % size, rank - rank % size + size)


class _Flow:
    """The first `near[edge]` tokens on an edge come from the rank, or node, that it leads to."""

    def __init__(self, network: Network, loads: np.ndarray, near: list[int]) -> None:
        self._network, self._near = network, near
        self.flows = flows = near.copy()
        self._prices = [0] * len(network.arcs)
        totals, holders = np.zeros(network.ranks, np.int64), len(network.holders)
        alone = np.delete(np.arange(network.experts), network.copied)
        np.add.at(totals, network.owners[alone] // network.width, loads[alone])
        self._totals: list[int] = totals.tolist()
        for copied, expert in enumerate(network.copied):
            branches = network.branches_of(copied)
            far = int(loads[expert]) - sum(near[holders + branch] for branch in branches)
            flows[holders + branches[0]] += far
            for branch in branches:
                on_node = network.holders_of(branch)
                flows[on_node[0]] += flows[holders + branch] - sum(near[each] for each in on_node)
        for holder in range(holders):
            self._totals[network.rank_of(holder)] += flows[holder]

    def level(self, peak: int) -> int:
        """Lowers every rank's load to `peak`, or raises `peak` if it must. Returns the peak."""
        totals = self._totals
        for start in range(len(totals)):
            while totals[start] > peak:
                reached, end = self._search(start, peak)
                if end is not None:
                    self._send(reached, start, end, peak)
                elif not self._raise_prices(reached):
                    stuck = [totals[vertex] for vertex in reached if vertex < len(totals)]
                    peak = -(-sum(stuck) // len(stuck))
        return peak

    def _step(self, arc: int) -> tuple[int, int]:
        """The cost for each token that takes the arc, and how many can take it at that cost."""
        edge, is_back = divmod(arc, 2)
        flow, near = self.flows[edge], self._near[edge]
        # A path has fewer hops than there are ranks. With these weights, keeping a token on its
        # rank is therefore always worth more than keeping tokens on their nodes.
        worth = self._network.ranks + 1 if edge < len(self._network.holders) else 1
        if is_back:
            return (0, flow - near) if flow > near else (worth, flow)
        return (-worth, near - flow) if flow < near else (0, _ENDLESS)

    def _slack(self, vertex: int, arc: int, other: int) -> int:
        """What the arc costs beyond the difference in price. It is never negative."""
        cost, room = self._step(arc)
        return cost + self._prices[other] - self._prices[vertex] if room else _ENDLESS

    def _search(self, start: int, peak: int) -> tuple[dict[int, tuple[int, int]], int | None]:
        """Searches breadth first, along arcs without slack, for a rank below the peak.

        Returns the vertices reached, each with the arc and vertex that led to it, and that rank.
        """
        reached, queue = {start: (0, start)}, [start]
        for vertex in queue:
            for arc, other in self._network.arcs[vertex]:
                if other not in reached and self._slack(vertex, arc, other) == 0:
                    reached[other] = arc, vertex
                    if other < len(self._totals) and self._totals[other] < peak:
                        return reached, other
                    queue.append(other)
        return reached, None

    def _send(self, reached: dict[int, tuple[int, int]], start: int, end: int, peak: int) -> None:
        path, vertex = [], end
        while vertex != start:
            arc, vertex = reached[vertex]
            path.append(arc)
        rooms = (self._step(arc)[1] for arc in path)
        tokens = min(self._totals[start] - peak, peak - self._totals[end], *rooms)
        for arc in path:
            self.flows[arc // 2] += -tokens if arc % 2 else tokens
        self._totals[start] -= tokens
        self._totals[end] += tokens

    def _raise_prices(self, reached: dict[int, tuple[int, int]]) -> bool:
        """Opens the cheapest way out of the vertices reached, if there is one."""
        slacks = (
            self._slack(vertex, arc, other)
            for vertex in reached
            for arc, other in self._network.arcs[vertex]
            if other not in reached
        )
        if (least := min(slacks, default=_ENDLESS)) == _ENDLESS:
            return False
        for vertex in reached:
            self._prices[vertex] += least
        return True
