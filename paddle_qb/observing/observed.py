"""What `observe` needs of a model, whichever library runs it."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from paddle_qb.telemetry.model_record import RouterRecord


class Observed(Protocol):
    tokenizer: Any
    routers: dict[str, RouterRecord]
    hash_layers: list[str]

    def step(self, token_ids: np.ndarray) -> Any:
        """Run `[sequences, length]` as one micro-batch. Returns `StepStats` or an equivalent."""


@dataclass(frozen=True)
class Counted:
    """One layer's loads in one micro-batch."""

    load: np.ndarray
    top_k: int
    bias: np.ndarray | None


class CountedStats:
    """What the run log reads of `StepStats`, for a model that Paddle does not run."""

    def __init__(
        self, layers: dict[str, Counted], ranks: int, groups: int, top_groups: int
    ) -> None:
        counted, count = list(layers.values()), len(layers)
        self.names = list(layers)
        self.load = [each.load for each in counted]
        self.micro_batches = [load[None] for load in self.load]
        self.tokens = np.array([each.load.sum() // each.top_k for each in counted])
        self.max_vio = np.array([_peak(load) - 1 if load.any() else 0 for load in self.load])
        self.idle_experts = np.array([(load == 0).sum() for load in self.load])
        self.bias = [np.zeros(len(x.load)) if x.bias is None else x.bias for x in counted]
        self.has_bias = np.array([each.bias is not None for each in counted])
        self.num_groups, self.top_groups = np.full(count, groups), np.full(count, top_groups)

        self.expert_parallel, self.expert_parallel_assumed = ranks, ranks > 1
        self.rank_peak, self.rank_peak_note = np.full(count, np.nan), None
        for layer, load in enumerate(self.load):
            if len(load) % ranks:
                self.rank_peak_note = f"{len(load)} experts do not divide among {ranks} EP ranks"
            elif ranks > 1 and load.any():
                self.rank_peak[layer] = _peak(load.reshape(ranks, -1).sum(axis=1))

        self.observed = self.trained = np.ones(count, bool)
        self.updated = self.skipped = np.zeros(count, bool)
        self.bad_rows = np.zeros(count, np.int64)
        self.gain = self.bias_change = np.zeros(count)
        self.rerouted = self.shadow_max_vio = self.unplaced_rank_peak = np.full(count, np.nan)
        self.slots = self.copies = [None] * count


def _peak(loads: np.ndarray) -> float:
    return float(loads.max() / loads.mean())
