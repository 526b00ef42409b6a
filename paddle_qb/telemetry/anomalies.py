"""What takes several steps to detect: spikes, and how long experts have been idle."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

DEAD_AFTER_STEPS = 10

_STEPS_OF_HISTORY = 40
_FEWEST_STEPS_OF_HISTORY = 3
_SMALLEST_RISE = 0.2  # so that a rise from 0.01 to 0.03 is not a spike
_TIMES_THE_SPREAD = 5  # so that the noise of a small batch is not a spike
_WORSE = 1.5
_SPIKES_KEPT_AT_ONCE = 8  # for each layer
_BUSY = np.iinfo(np.int64).max


class Spike(NamedTuple):
    layer: int
    usual: float
    keep_loads: bool


class SpikeDetector:
    """Finds steps whose MaxVio is over 2 to 4 times the layer's recent median, depending on noise.

    A run that spikes all the time must not fill the disk, so we keep the loads of only a few
    spikes: on average one for each layer in `refill_steps`. A spike that is far worse than the
    layer's earlier ones is always kept.
    """

    def __init__(self, layers: int, refill_steps: int) -> None:
        self._history: deque[np.ndarray] = deque(maxlen=_STEPS_OF_HISTORY)
        self._high_before = np.zeros(layers)
        self._worst_kept = np.zeros(layers)
        self._full_allowance = self._allowance = float(_SPIKES_KEPT_AT_ONCE * layers)
        self._refill = layers / refill_steps

    def update(self, max_vio: np.ndarray) -> list[Spike]:
        """The spikes that begin, or grow much worse, in this step. NaN stands for no tokens."""
        self._allowance = min(self._allowance + self._refill, self._full_allowance)
        low, usual, high = self._quartiles(len(max_vio))
        self._history.append(max_vio)
        limit = np.clip(usual + _TIMES_THE_SPREAD * (high - low), 2 * usual, 4 * usual)
        is_high = max_vio > np.maximum(limit, usual + _SMALLEST_RISE)
        layers = np.flatnonzero(is_high & (max_vio > _WORSE * self._high_before)).tolist()
        self._high_before = np.where(is_high, max_vio, 0)
        return [Spike(i, float(usual[i]), self._may_keep_loads(i, max_vio[i])) for i in layers]

    def _quartiles(self, layers: int) -> np.ndarray:
        if not self._history:
            return np.full((3, layers), np.nan)
        ordered = np.sort(np.array(self._history), axis=0)  # NaN goes last
        known = np.count_nonzero(~np.isnan(ordered), axis=0)
        quartiles = ordered[np.outer([1, 2, 3], known - 1) // 4, np.arange(layers)]
        return np.where(known >= _FEWEST_STEPS_OF_HISTORY, quartiles, np.nan)

    def _may_keep_loads(self, layer: int, max_vio: float) -> bool:
        if self._allowance < 1 and max_vio <= _WORSE * self._worst_kept[layer]:
            return False
        self._allowance = max(self._allowance - 1, 0)
        self._worst_kept[layer] = max(self._worst_kept[layer], max_vio)
        return True


class IdleTracker:
    """Since which step each expert has gone without a token."""

    def __init__(self, experts: Sequence[int]) -> None:
        self._since = [np.full(count, _BUSY) for count in experts]
        self._has_idle = np.zeros(len(experts), bool)
        self._first_step = _BUSY

    def update(
        self, step: int, loads: Sequence[np.ndarray], has_idle: np.ndarray, has_tokens: np.ndarray
    ) -> None:
        self._first_step = min(self._first_step, step)
        for layer in np.flatnonzero(has_tokens & (has_idle | self._has_idle)).tolist():
            since = np.minimum(self._since[layer], step)
            self._since[layer] = np.where(loads[layer] == 0, since, _BUSY)
            self._has_idle[layer] = has_idle[layer]

    def lasting(self, layer: int, step: int) -> list[list[int]]:
        """The experts that are dead at `step`, or may have been idle before this attempt began."""
        if not self._has_idle[layer]:
            return []
        return self.idle_since(layer, max(step + 1 - DEAD_AFTER_STEPS, self._first_step))

    def idle_since(self, layer: int, latest: int = _BUSY - 1) -> list[list[int]]:
        """[expert, step] for each expert that has been idle since step `latest` or before."""
        experts = np.flatnonzero(self._since[layer] <= latest)
        return np.column_stack([experts, self._since[layer][experts]]).tolist()
