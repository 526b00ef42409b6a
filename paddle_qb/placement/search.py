"""Local search for the slots of one layer.

The cost is the mean over the scenarios of a soft maximum of the ranks' loads,
`log(sum(exp(beta * load))) / beta`, where Gaussian noise adds `beta * variance / 2` to a load.
A rank's `exp` is a product over its experts, so one matrix product prices every swap of two slots.
As `log` is concave, the price is an upper bound: a swap that looks better is better.
"""

from typing import NamedTuple

import numpy as np

from paddle_qb.placement.load_model import LoadModel

_LARGEST_EXPONENT = 300.0  # A product of two exponentials must fit float64.
_SMALLEST_GAIN = 1e-9
_RANDOM_MOVES = 2  # before each new descent


class Moves(NamedTuple):
    """What the expert groups allow."""

    may_swap: np.ndarray  # bool [slots, slots]
    may_copy: np.ndarray  # bool [slots, E]: may this slot be given to a copy of that expert?


def search(
    model: LoadModel, slots: np.ndarray, ranks: int, moves: Moves, rounds: int
) -> np.ndarray:
    """Improve `slots [slots]`. A round prices all moves once, so the clock decides nothing."""
    state = _Search(model, ranks, moves, rounds)
    for _ in range(2):  # The right beta is known only once the ranks are about even.
        state.set_beta(slots)
        slots, cost = state.descend(slots)
    random = np.random.default_rng(0)
    while state.rounds_left > 0:
        trial, trial_cost = state.descend(state.perturbed(slots, random))
        if trial_cost < cost - _SMALLEST_GAIN:
            slots, cost = trial, trial_cost
    return slots


class _Search:
    """Loads are in units of the mean rank's. N is the number of scenarios."""

    def __init__(self, model: LoadModel, ranks: int, moves: Moves, rounds: int) -> None:
        self.rounds_left = rounds
        self._loads = np.ascontiguousarray(model.scenarios.T) * ranks  # [E, N]
        self._noise = model.noise * ranks**2
        self._weights = model.weights
        self._moves = moves
        self._ranks = ranks
        self._size = len(moves.may_swap) // ranks
        self._rank_of = np.arange(len(moves.may_swap)) // self._size
        self._beta = 1.0

    def set_beta(self, slots: np.ndarray) -> None:
        """One over the spread of the ranks' loads. A sharper maximum did worse on new data."""
        copies = np.bincount(slots)[slots]
        by_rank = self._by_rank(self._loads[slots] / copies[:, None])
        variance = by_rank.var(axis=0) @ self._weights
        variance += (self._noise[slots] / copies**2).sum() / self._ranks
        self._beta = 1 / max(np.sqrt(variance), 2 * self._loads.max() / _LARGEST_EXPONENT)

    def descend(self, slots: np.ndarray) -> tuple[np.ndarray, float]:
        """Move until nothing helps, or the rounds are spent. Also gives the cost."""
        while True:
            exponents = self._exponents(np.bincount(slots))
            cost, softmax = self._cost(exponents, slots)
            if self.rounds_left <= 0:
                return slots, cost
            self.rounds_left -= 1
            moved = self._swapped(slots, exponents, softmax)
            if np.array_equal(moved, slots):
                moved = self._recopied(slots, exponents, softmax, cost)
            if np.array_equal(moved, slots):
                return slots, cost
            slots = moved

    def perturbed(self, slots: np.ndarray, random: np.random.Generator) -> np.ndarray:
        slots = slots.copy()
        for _ in range(_RANDOM_MOVES):
            holds = self._holds(slots)
            copies = np.argwhere(self._may_copy(slots, holds))
            if len(copies) and random.random() < 0.5:
                slot, expert = random.choice(copies)
                slots[slot] = expert
            elif len(swaps := np.argwhere(self._may_swap(slots, holds))):
                pair = random.choice(swaps)
                slots[pair] = slots[pair[::-1]]
        return slots

    def _exponents(self, copies: np.ndarray) -> np.ndarray:
        """[E, N]: what one copy of an expert adds to its rank's exponent."""
        beta = (self._beta / copies)[:, None]
        exponents = beta * self._loads + beta**2 * self._noise[:, None] / 2
        return np.minimum(exponents, _LARGEST_EXPONENT)

    def _cost(self, exponents: np.ndarray, slots: np.ndarray) -> tuple[float, np.ndarray]:
        """The cost, and each rank's weighted share of the soft maximum, `[ranks, N]`."""
        by_rank = self._by_rank(exponents[slots])
        top = by_rank.max(axis=0)
        terms = np.exp(np.maximum(by_rank - top, -_LARGEST_EXPONENT))  # Denormals are slow.
        total = terms.sum(axis=0)
        cost = (top + np.log(total)) @ self._weights / self._beta
        return float(cost), terms * (self._weights / total)

    def _swapped(self, slots: np.ndarray, exponents: np.ndarray, softmax: np.ndarray) -> np.ndarray:
        """After the best swaps that share no rank, whose prices therefore add up."""
        factors, own = np.exp(exponents[slots]), softmax[self._rank_of]
        # [i, j]: the change on the rank of slot i if it takes the expert of slot j.
        price = (own / factors) @ factors.T - own.sum(axis=1, keepdims=True)
        price = np.where(self._may_swap(slots, self._holds(slots)), price + price.T, 0)
        price = price.reshape(self._ranks, self._size, self._ranks, self._size)
        best = price.min(axis=1).min(axis=2)
        slots = slots.reshape(self._ranks, self._size).copy()
        while best.min() < -_SMALLEST_GAIN:
            a, b = divmod(best.argmin(), self._ranks)
            i, j = divmod(price[a, :, b].argmin(), self._size)
            slots[a, i], slots[b, j] = slots[b, j], slots[a, i]
            best[[a, b]] = best[:, [a, b]] = 0
        return slots.ravel()

    def _recopied(
        self, slots: np.ndarray, exponents: np.ndarray, softmax: np.ndarray, cost: float
    ) -> np.ndarray:
        """After giving one copy's slot to another expert, if that helps."""
        holds, copies = self._holds(slots), np.bincount(slots)
        allowed = self._may_copy(slots, holds)
        free = np.flatnonzero(allowed.any(axis=1))
        if not len(free):
            return slots
        more, fewer = self._exponents(copies + 1), self._exponents(np.maximum(copies - 1, 1))
        old, own, on_holders = slots[free], softmax[self._rank_of[free]], holds.T @ softmax
        # The changes on the slot's rank, on the old expert's other ranks, and on the new one's.
        price = (own / np.exp(exponents[old])) @ np.exp(more).T - own.sum(axis=1, keepdims=True)
        price += ((on_holders[old] - own) * np.expm1((fewer - exponents)[old])).sum(1)[:, None]
        price += (on_holders * np.expm1(more - exponents)).sum(axis=1)
        index, new = divmod(np.where(allowed[free], price, np.inf).argmin(), len(copies))
        trial = slots.copy()
        trial[free[index]] = new
        # The price is no bound where the two experts share a rank.
        trial_cost, _ = self._cost(self._exponents(np.bincount(trial)), trial)
        return trial if trial_cost < cost - _SMALLEST_GAIN else slots

    def _may_swap(self, slots: np.ndarray, holds: np.ndarray) -> np.ndarray:
        is_there = holds[:, slots][self._rank_of]
        return self._moves.may_swap & ~(is_there | is_there.T)

    def _may_copy(self, slots: np.ndarray, holds: np.ndarray) -> np.ndarray:
        has_another_copy = np.bincount(slots)[slots] > 1
        return self._moves.may_copy & has_another_copy[:, None] & ~holds[self._rank_of]

    def _holds(self, slots: np.ndarray) -> np.ndarray:
        """bool [ranks, E]"""
        holds = np.zeros((self._ranks, len(self._loads)), bool)
        holds[self._rank_of, slots] = True
        return holds

    def _by_rank(self, by_slot: np.ndarray) -> np.ndarray:
        return by_slot.reshape(self._ranks, self._size, -1).sum(axis=1)
