"""Local search for the slots of one layer.

A rank's `exp` is a product over its experts, so one matrix product gives the price (the change in
cost) of every swap of two slots. As `log` is concave, the price is an upper bound: a swap that
looks better is better.
"""

from functools import partial

import numpy as np

from paddle_qb.placement.dispatch import EvenDispatch
from paddle_qb.placement.load_model import LoadModel
from paddle_qb.placement.zones import Zones

_LARGEST_EXPONENT = 300.0  # A product of two exponentials must fit float64.
_LEAST_IMPROVEMENT = 1e-9
_SHARPNESS_FOR_TOTALS = 2.0  # Assumed scenarios have no sampling noise to overfit.
_COPIES_A_ROUND = 8
_RANDOM_MOVES = 2  # before each new descent


class Search:
    """Loads are in units of the mean rank's. N is the number of scenarios.

    Attributes:
        rounds_left: the budget. A round prices all moves once. We count rounds and not time, so
            that the result is the same on any machine.
        fees: `[ranks, E]`: what it adds to the cost if that rank holds that expert.
    """

    def __init__(self, model: LoadModel, zones: Zones, dispatch: EvenDispatch, rounds: int) -> None:
        self.shape = shape = dispatch.shape
        self.rounds_left = rounds
        self.fees = np.zeros((shape.ranks, shape.experts))
        self._loads = np.ascontiguousarray(model.scenarios.T) * shape.ranks  # [E, N]
        self._noise = model.noise.T * shape.ranks**2  # [E, N] or [E, 1]
        self._is_assumed = model.is_assumed
        self._weights = model.weights
        self._swappable, self._copyable = zones.may_swap, zones.may_copy
        self._dispatch = dispatch
        self._rank_of = shape.rank_of_slot
        self._beta = np.ones(1)  # [N] or [1]

    @property
    def spread(self) -> float:
        """The standard deviation of the ranks' loads, as `set_beta` last saw it."""
        return float(np.mean(1 / self._beta))

    def set_beta(self, slots: np.ndarray) -> None:
        """Set beta to 1 / the spread of the ranks' loads. A larger beta did worse on new data."""
        shares = self._dispatch.shares(slots)
        by_slot = self._loads[slots] * shares[:, None]
        variance = shares**2 @ self._noise[slots] / self.shape.ranks
        if self._is_assumed:
            variance /= _SHARPNESS_FOR_TOTALS**2
        else:
            variance += self._by_rank(by_slot).var(axis=0) @ self._weights
        self._beta = 1 / np.maximum(np.sqrt(variance), 2 * by_slot.max() / _LARGEST_EXPONENT)

    def cost(self, slots: np.ndarray) -> float:
        """Without the fees."""
        return self._cost(self._exponents(slots, self._dispatch.shares(slots)))[0]

    def settle(self, slots: np.ndarray) -> np.ndarray:
        """Descend twice, since the right beta is known only once the ranks are about even."""
        for _ in range(2):
            self.set_beta(slots)
            slots = self.descend(slots)
        return slots

    def descend(self, slots: np.ndarray, *, by_turns: bool = False) -> np.ndarray:
        """Move until nothing helps, or the rounds are spent.

        Copies change only when no swap helps. With `by_turns`, for a small budget, swaps and
        changes of copies alternate.
        """
        recopy = by_turns
        while self.rounds_left > 0:
            self.rounds_left -= 1
            exponents = self._exponents(slots, self._dispatch.shares(slots))
            cost, softmax = self._cost(exponents)
            swap = partial(self._swapped, slots, exponents, softmax)
            copy = partial(self._recopied, slots, softmax, cost + self._paid(slots))
            tried = (move() for move in ((copy, swap) if recopy else (swap, copy)))
            moved = next((each for each in tried if not np.array_equal(each, slots)), None)
            if moved is None:
                break
            slots, recopy = moved, by_turns and not recopy
        return slots

    def best_of_restarts(self, slots: np.ndarray) -> np.ndarray:
        """Spend the rounds that are left on descents from nearby tables."""
        random, cost = np.random.default_rng(0), self._cost_with_fees(slots)
        while self.rounds_left > 0:
            trial = self.descend(self._perturbed(slots, random))
            if (trial_cost := self._cost_with_fees(trial)) < cost - _LEAST_IMPROVEMENT:
                slots, cost = trial, trial_cost
        return slots

    def _perturbed(self, slots: np.ndarray, random: np.random.Generator) -> np.ndarray:
        slots = slots.copy()
        for _ in range(_RANDOM_MOVES):
            copies = np.argwhere(self._may_copy(slots))
            if len(copies) and random.random() < 0.5:
                slot, expert = random.choice(copies)
                slots[slot] = expert
            elif len(swaps := np.argwhere(self._may_swap(slots))):
                pair = random.choice(swaps)
                slots[pair] = slots[pair[::-1]]
        return slots

    def _paid(self, slots: np.ndarray) -> float:
        return float(self.fees[self._rank_of, slots].sum())

    def _cost_with_fees(self, slots: np.ndarray) -> float:
        return self.cost(slots) + self._paid(slots)

    def _exponents(self, experts: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """`[len(experts), N]`: what that share of each expert adds to its rank's exponent."""
        beta = shares[:, None] * self._beta
        exponents = beta * self._loads[experts]
        exponents += beta**2 * self._noise[experts] / 2
        return np.minimum(exponents, _LARGEST_EXPONENT, out=exponents)

    def _cost(self, exponents: np.ndarray) -> tuple[float, np.ndarray]:
        """The cost, and each rank's weighted share of the soft maximum, `[ranks, N]`."""
        by_rank = self._by_rank(exponents)
        top = by_rank.max(axis=0)
        terms = np.exp(np.maximum(by_rank - top, -_LARGEST_EXPONENT))  # Denormals are slow.
        total = terms.sum(axis=0)
        weights = self._weights / self._beta
        return float((top + np.log(total)) @ weights), terms * (weights / total)

    def _swapped(self, slots: np.ndarray, exponents: np.ndarray, softmax: np.ndarray) -> np.ndarray:
        """Apply the best swaps that share no rank and no expert, so that their prices add up."""
        ranks, size = self.shape.ranks, self.shape.size
        factors, own = np.exp(exponents), softmax[self._rank_of]
        # [i, j]: the change on the rank of slot i if it takes the expert of slot j.
        price = (own / factors) @ factors.T
        price -= own.sum(axis=1, keepdims=True)
        if self.fees.any():
            price += self._change_in_fees(slots, np.arange(len(slots)), slots)
        price = price + price.T
        price *= self._may_swap(slots)
        price = price.reshape(ranks, size, ranks, size)
        best = price.min(axis=1).min(axis=2)
        slots, moved = slots.reshape(ranks, size).copy(), set[int]()
        while best.min() < -_LEAST_IMPROVEMENT:
            a, b = divmod(best.argmin(), ranks)
            i, j = divmod(price[a, :, b].argmin(), size)
            if moved.isdisjoint(pair := (slots[a, i], slots[b, j])):
                slots[b, j], slots[a, i] = pair
                moved.update(pair)
            best[[a, b]] = best[:, [a, b]] = 0
        return slots.ravel()

    def _recopied(self, slots: np.ndarray, softmax: np.ndarray, cost: float) -> np.ndarray:
        """Give a few copies' slots to other experts, as long as that helps."""
        if len(slots) == self.shape.experts:
            return slots
        allowed, copies = self._may_copy(slots), np.bincount(slots)
        free = np.flatnonzero(allowed.any(axis=1))
        if not len(free):
            return slots
        now, more, fewer = (
            self._exponents(np.arange(len(copies)), 1 / count)
            for count in (copies, copies + 1, np.maximum(copies - 1, 1))
        )
        old, own = slots[free], softmax[self._rank_of[free]]
        on_holders = self.shape.holds(slots).T @ softmax
        # The changes on the slot's rank, on the old expert's other ranks, and on the new one's.
        price = (own / np.exp(now[old])) @ np.exp(more).T - own.sum(axis=1, keepdims=True)
        price += ((on_holders[old] - own) * np.expm1((fewer - now)[old])).sum(1)[:, None]
        price += (on_holders * np.expm1(more - now)).sum(axis=1)
        price += self._change_in_fees(slots, free, np.arange(len(copies)))
        price, trial = np.where(allowed[free], price, np.inf), slots.copy()
        for _ in range(_COPIES_A_ROUND):
            index, new = divmod(price.argmin(), len(copies))
            if price[index, new] == np.inf:
                break
            # Check the real cost: the price is not a bound if the experts share a rank, or if the
            # shares are uneven.
            trial[free[index]] = new
            if (trial_cost := self._cost_with_fees(trial)) >= cost - _LEAST_IMPROVEMENT:
                break
            slots, cost = trial.copy(), trial_cost
            both, rank = [old[index], new], self._rank_of[free[index]]
            price[np.isin(old, both) | (self._rank_of[free] == rank)] = price[:, both] = np.inf
        return slots

    def _change_in_fees(self, slots: np.ndarray, given: np.ndarray, to: np.ndarray) -> np.ndarray:
        """`[len(given), len(to)]`: the change in fees if that slot is given to that expert."""
        ranks = self._rank_of[given]
        change = self.fees[:, to][ranks]
        change -= self.fees[ranks, slots[given], None]
        return change

    def _may_swap(self, slots: np.ndarray) -> np.ndarray:
        may_go = self._dispatch.may_move(slots).T & ~self.shape.holds(slots)[:, slots]
        may_take = may_go[self._rank_of]
        return self._swappable & may_take & may_take.T

    def _may_copy(self, slots: np.ndarray) -> np.ndarray:
        has_another_copy = np.bincount(slots)[slots] > 1
        may_take = self._dispatch.may_copy(slots) & ~self.shape.holds(slots)
        return self._copyable & has_another_copy[:, None] & may_take[self._rank_of]

    def _by_rank(self, by_slot: np.ndarray) -> np.ndarray:
        return by_slot.reshape(self.shape.ranks, self.shape.size, -1).sum(axis=1)
