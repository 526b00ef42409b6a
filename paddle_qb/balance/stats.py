"""What a step's balancing saw."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import paddle


class StackStats(NamedTuple):
    """The device's side, for layers of one shape. Each tensor's first axis is the layer."""

    names: list[str]
    top_k: int
    tensors: dict[str, paddle.Tensor]


class StepStats:
    """One entry a layer, in the model's order. Counts are global: those of all ranks together.

    Nothing is read from the device until an attribute other than `names` is first used.
    """

    def __init__(self, names: Sequence[str], stacks: Sequence[StackStats]) -> None:
        self.names = list(names)
        self._stacks = stacks

    def __repr__(self) -> str:
        tokens, max_vio = self.tokens.tolist(), self.max_vio.round(4).tolist()
        return f"StepStats(names={self.names}, tokens={tokens}, max_vio={max_vio})"

    @cached_property
    def load(self) -> list[np.ndarray]:
        """How many tokens chose each expert."""
        return self._read("load")

    @cached_property
    def tokens(self) -> np.ndarray:
        """The real tokens that were routed."""
        return self._per_token([load.sum() for load in self.load])

    @cached_property
    def local_tokens(self) -> np.ndarray:
        """Those of `tokens` that this rank routed."""
        return self._per_token(self._read("local_choices"))

    @cached_property
    def max_vio(self) -> np.ndarray:
        """The busiest expert's load / the mean load - 1; zero without tokens."""
        return np.array([load.max() / load.mean() - 1 if load.any() else 0.0 for load in self.load])

    @cached_property
    def idle_experts(self) -> np.ndarray:
        """How many experts no token chose."""
        return np.array([np.count_nonzero(load == 0) for load in self.load], np.int64)

    @cached_property
    def bad_rows(self) -> np.ndarray:
        """Rows left out for NaN, +inf or too few finite scores."""
        return np.array(self._read("bad_rows"), np.int64)

    @cached_property
    def bias(self) -> list[np.ndarray]:
        """The bias that the update gave."""
        return self._read("bias")

    @cached_property
    def bias_change(self) -> np.ndarray:
        """The largest change of one expert's bias, less the shift that all have in common."""
        return np.array(self._read("bias_change"), np.float64)

    @cached_property
    def gain(self) -> np.ndarray:
        """The share of the balancing change that was applied; always one under `k3`."""
        return np.array(self._read("gain"), np.float64)

    @cached_property
    def updated(self) -> np.ndarray:
        """False where the layer was frozen or counted no token, or the step was skipped."""
        return np.array(self._read("updated"), bool)

    @cached_property
    def skipped(self) -> np.ndarray:
        """True where an overflow made the optimizer skip this step."""
        return np.array(self._read("skipped"), bool)

    def _read(self, field: str) -> list[Any]:
        rows: dict[str, Any] = {}
        for stack in self._stacks:
            rows.update(zip(stack.names, stack.tensors[field].numpy(), strict=True))
        return [rows[name] for name in self.names]

    def _per_token(self, choices: Sequence[Any]) -> np.ndarray:
        top_k = {name: stack.top_k for stack in self._stacks for name in stack.names}
        return np.array(choices, np.int64) // np.array([top_k[n] for n in self.names], np.int64)
