"""Chooses the copies for a running job's spare slots, assuming the exact split of micro-batches.

Under that split, a copy is a channel between two ranks. A rank stays busy only if no chain of
channels leads to a less busy rank. So we fill the slots one by one, each with the copy that would
level the ranks most, and then empty and refill a few at a time. An approximate levelling proposes
the copies, and the exact split scores the tables.
"""

import copy

import numpy as np

from paddle_qb.kernels.split_network import EMPTY
from paddle_qb.kernels.split_peaks import cpu_library, least_peaks

_MOST_SAMPLES = 64
# The search multiplies each load's distance from its mean by this, to leave room for new data.
_EXAGGERATION = 1.5
# A share of the mean rank's load. Traffic is never free, so a copy that saves less is left out.
_LEAST_COST_OF_A_COPY = 0.002
_EVEN_ENOUGH = 0.0005

_LIMITS_TRIED = 3
_ROUNDS, _EMPTIED = 48, 3
# A round's time grows with the ranks, and the exact split is far slower in Python.
_ROUNDS_TIMES_RANKS, _FEWER_WITHOUT_KERNEL = 1536, 6
_SHARPNESS = (1.0, 3.0)  # the extra weight of the busiest ranks; rounds alternate between these
_EXPERTS_PRICED = 8
_LEVELLING_STEPS, _MOMENTUM = 8, 0.6


def choose_copies(
    loads: np.ndarray,
    owners: np.ndarray,
    spare: int,
    rows_a_copy: float = 0.0,
    node_size: int | None = None,
    start: np.ndarray | None = None,
) -> np.ndarray:
    """Chooses the copies for `loads [micro-batches, E]` and `owners [ranks, own]`.

    Every micro-batch must have tokens. The result is `[ranks, spare]`. All its slots are empty if
    the copies would not pay for their traffic.

    Args:
        rows_a_copy: what a copy costs its sender and its receiver, in rows of a micro-batch.
        node_size: if given, a copy stays on its owner's node.
        start: copies for these owners, to improve on.
    """
    none = np.full((len(owners), spare), EMPTY)
    loads = loads[np.random.default_rng(0).permutation(len(loads))[:_MOST_SAMPLES]]
    if not spare:
        return none
    without, even = least_peaks(loads, owners).mean(), loads.sum(axis=1).mean() / len(owners)
    if without - even <= _cost_of_a_copy(loads, len(owners), rows_a_copy):
        return none
    search = _Search(_exaggerated(loads), owners, spare, rows_a_copy, node_size)
    copies = search.improved(search.first_table(start)).copies
    with_them = rows_with_traffic(loads, owners, copies, rows_a_copy).mean()
    return copies if with_them < without else none


def traffic(owners: np.ndarray, copies: np.ndarray) -> int:
    """The most copies that any rank sends or receives.

    All ranks transfer at once, so the busiest one sets the time.
    """
    senders = _homes(owners)[copies[copies != EMPTY]]
    return int(max(np.bincount(senders).max(initial=0), (copies != EMPTY).sum(axis=1).max()))


def rows_with_traffic(
    loads: np.ndarray, owners: np.ndarray, copies: np.ndarray, rows_a_copy: float
) -> np.ndarray:
    """For each micro-batch: the busiest rank's rows, plus the copies' traffic counted in rows."""
    cost = _cost_of_a_copy(loads, len(owners), rows_a_copy) * traffic(owners, copies)
    return least_peaks(loads, np.hstack([owners, copies])) + cost


def _homes(owners: np.ndarray) -> np.ndarray:
    return np.argsort(owners, axis=None) // owners.shape[1]


def _cost_of_a_copy(loads: np.ndarray, ranks: int, rows_a_copy: float) -> float:
    return max(rows_a_copy, _LEAST_COST_OF_A_COPY * loads.sum(axis=1).mean() / ranks)


def _is_even(peaks: np.ndarray, loads: np.ndarray, ranks: int) -> bool:
    return bool(peaks.sum() <= (1 + _EVEN_ENOUGH) * np.ceil(loads.sum(axis=1) / ranks).sum())


def _exaggerated(loads: np.ndarray) -> np.ndarray:
    totals = loads.sum(axis=1, keepdims=True)
    usual = loads.sum(axis=0) / totals.sum() * totals
    further = (usual + _EXAGGERATION * (loads - usual)).clip(0)
    return np.ceil(further * totals / further.sum(axis=1, keepdims=True)).astype(np.int64)


class _Table:
    """Copies, and the load that each takes from its owner in each micro-batch.

    Loads are in units of the mean rank's load.
    """

    def __init__(self, copies: np.ndarray, samples: int, limit: int) -> None:
        self.copies = copies.copy()
        self.taken = np.zeros((*copies.shape, samples), np.float32)
        self.limit = limit  # the most traffic that it may have
        self.peaks = np.zeros(samples, np.int64)  # under the exact split, once it is filled


class _Search:
    def __init__(
        self,
        loads: np.ndarray,
        owners: np.ndarray,
        spare: int,
        rows_a_copy: float,
        node_size: int | None,
    ) -> None:
        self._loads, self._owners = loads, owners
        self._cost_of_a_copy = _cost_of_a_copy(loads, len(owners), rows_a_copy)
        self._ranks, self._spare, self._homes = len(owners), spare, _homes(owners)
        shares = loads.T / loads.sum(axis=1) * self._ranks
        self._shares = np.ascontiguousarray(shares, np.float32)  # [E, micro-batches]
        self._totals = self._shares[owners].sum(axis=1)  # without copies
        ranks, size = np.arange(self._ranks), node_size or self._ranks
        homes = self._homes[:, None]
        self._may_go = (homes // size == ranks // size) & (homes != ranks)  # [E, ranks]

    def first_table(self, start: np.ndarray | None) -> _Table:
        """Sets the limit on traffic, by filling a table for each of the most promising limits."""
        mean = self._loads.sum(axis=1) / self._ranks
        limits = np.arange(1, max(self._ranks, self._spare) + 1)
        # With a limit of n, a rank can share its busiest expert with at most n other ranks.
        bounds = np.maximum(self._loads.max(axis=1) / (limits[:, None] + 1), mean).mean(axis=1)
        bounds += limits * self._cost_of_a_copy
        tables = []
        if start is not None and (limit := traffic(self._owners, start)):
            tables.append(self._filled(start, limit))
        least = min(map(self._cost, tables), default=np.inf)
        # The bound is loose, as other experts need room too. So each try doubles the limit.
        for limit in limits[bounds.argmin()] * 2 ** np.arange(_LIMITS_TRIED):
            if limit > limits[-1] * 2 or bounds[min(limit, limits[-1]) - 1] >= least:
                break
            tables.append(self._filled(np.full((self._ranks, self._spare), EMPTY), limit))
            least = min(least, self._cost(tables[-1]))
            if traffic(self._owners, tables[-1].copies) < limit:
                break
        return min(tables, key=self._cost)

    def improved(self, table: _Table) -> _Table:
        random = np.random.default_rng(0)
        rounds = min(_ROUNDS, _ROUNDS_TIMES_RANKS // self._ranks)
        for index in range(rounds if cpu_library() else rounds // _FEWER_WITHOUT_KERNEL):
            if _is_even(table.peaks, self._loads, self._ranks):
                break
            other, used = copy.deepcopy(table), np.flatnonzero(table.copies != EMPTY)
            other.copies.flat[random.permutation(used)[:_EMPTIED]] = EMPTY
            self._fill(other, _SHARPNESS[index % len(_SHARPNESS)])
            table = min(table, other, key=self._cost)
        return table

    def _cost(self, table: _Table) -> float:
        return table.peaks.mean() + self._cost_of_a_copy * traffic(self._owners, table.copies)

    def _filled(self, copies: np.ndarray, limit: int) -> _Table:
        table = _Table(copies, len(self._loads), limit)
        self._fill(table, _SHARPNESS[0])
        return table

    def _fill(self, table: _Table, sharpness: float) -> None:
        while (allowed := self._allowed(table)).any():
            expert, rank = self._best_copy(table, allowed, sharpness)
            column = table.copies[rank].argmin()
            table.copies[rank, column], table.taken[rank, column] = expert, 0
        table.peaks = least_peaks(self._loads, np.hstack([self._owners, table.copies]))

    def _allowed(self, table: _Table) -> np.ndarray:
        """bool `[E, ranks]`: the copies that may be added."""
        is_used = table.copies != EMPTY
        experts, ranks = table.copies[is_used], np.nonzero(is_used)[0]
        may_send = np.bincount(self._homes[experts], minlength=self._ranks) < table.limit
        has_room = is_used.sum(axis=1) < min(table.limit, self._spare)
        allowed = self._may_go & has_room & (may_send[self._homes] & self._shares.any(1))[:, None]
        allowed[experts, ranks] = False
        return allowed

    def _best_copy(self, table: _Table, allowed: np.ndarray, sharpness: float) -> tuple[int, int]:
        totals, is_used = self._level(table), table.copies != EMPTY
        experts, ranks = table.copies[is_used], np.nonzero(is_used)[0]
        # A new copy relieves the busiest of the ranks that compute some of its expert's tokens.
        high = totals[self._homes]
        np.maximum.at(high, experts, totals[ranks] * (table.taken[is_used] > 0))
        holders = 1 + np.bincount(experts, minlength=len(high)).astype(np.float32)
        pieces, peaks = self._shares / holders[:, None], totals.max(axis=0)
        scale = max(float(peaks.mean()) - 1, 0.005) / sharpness
        high, totals, pieces = (high - peaks) / scale, (totals - peaks) / scale, pieces / scale

        free, able = np.flatnonzero(allowed.any(axis=0)), np.flatnonzero(allowed.any(axis=1))
        needs = _relief(high[able], totals[free].mean(axis=0) - 1, pieces[able])
        first = np.argsort(-needs)[:_EXPERTS_PRICED]
        priced = able[first]
        reliefs = _relief(high[priced, None], totals[free], pieces[priced, None])
        reliefs += needs[first, None] / 1000  # Where no rank is lighter, the need decides.
        best = np.where(allowed[np.ix_(priced, free)], reliefs, -np.inf).argmax()
        return priced[best // len(free)], free[best % len(free)]

    def _level(self, table: _Table) -> np.ndarray:
        """Shifts load to each copy while its owner is busier. Returns `[ranks, micro-batches]`."""
        is_used = table.copies != EMPTY
        experts, ranks = table.copies[is_used], np.nonzero(is_used)[0]
        each_rank = np.eye(self._ranks, dtype=np.float32)
        effect = each_rank[:, ranks] - each_rank[:, self._homes[experts]]  # [ranks, copies]
        touched = np.abs(effect)
        step = (effect / (touched.sum(axis=1) @ touched)).T
        is_same, whole = (experts[:, None] == experts).astype(np.float32), self._shares[experts]
        taken = ahead = table.taken[is_used]
        for _ in range(_LEVELLING_STEPS):
            new = np.maximum(ahead - step @ (self._totals + effect @ ahead), 0)
            # The copies cannot take more than the expert's whole load.
            new *= whole / (np.maximum(is_same @ new, whole) + 1e-9)
            taken, ahead = new, new + _MOMENTUM * (new - taken)
        table.taken[is_used] = taken
        return self._totals + effect @ taken


def _relief(high: np.ndarray, low: np.ndarray, most: np.ndarray) -> np.ndarray:
    """How far the sum of exp(load) falls if up to `most` goes from `high` to `low`."""
    moved = np.minimum(np.maximum(high - low, 0) / 2, most)
    return (np.exp(high) - np.exp(high - moved) + np.exp(low) - np.exp(low + moved)).sum(axis=-1)
