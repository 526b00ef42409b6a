"""The loads that a fit is given, whether they come from a run log or from a server's dump."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paddle_qb.telemetry.model_record import ModelRecord

MICRO_BATCHES, WHOLE_STEPS = "micro-batches", "whole steps"


class LayerLoads(NamedTuple):
    name: str
    num_groups: int
    loads: np.ndarray  # [samples, E], oldest first, each with tokens
    tie: str | None = None  # layers with the same tie share weights


@dataclass
class RunLoads:
    layers: list[LayerLoads]
    expert_parallel: int = 1
    missing_stages: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rank_peak_note: str | None = None  # why the run measured no busiest rank
    samples: str = MICRO_BATCHES
    model: ModelRecord | None = None
    num_layers: int | None = None  # of the model, dense ones too, if that is known
    is_dump: bool = False
    samples_a_step: float = 1.0

    @property
    def whole_steps(self) -> bool:
        return self.samples == WHOLE_STEPS


def summed(tables: list[np.ndarray]) -> np.ndarray:
    """Sum the loads of layers that share weights, over the latest samples that they all have."""
    tables = [table for table in tables if len(table)] or tables[:1]
    if len(tables) == 1:
        return tables[0]
    count = min(map(len, tables))
    return np.stack([table[-count:] for table in tables]).sum(axis=0, dtype=np.float64)
