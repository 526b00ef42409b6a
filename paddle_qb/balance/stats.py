"""The statistics of one balancing step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_qb.balance.ep_loads import MicroBatchLoads, rank_peak
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.balance.update.batch import Outputs
from paddle_qb.kernels.update_abi import Column


class StepRecord:
    """One step's results on the device. Each tensor is read at most once, when first used."""

    def __init__(
        self,
        outputs: Sequence[Outputs],
        places: Mapping[RoutedLayer, tuple[int, int]],
        on_first_read: Callable[[StepRecord], None],
    ) -> None:
        self._outputs = outputs
        self._places = places
        self._on_first_read = on_first_read
        self._read: dict[str, list[np.ndarray]] = {}

    def read(self, field: str) -> list[np.ndarray]:
        """One of the `Outputs`, for each batch of layers."""
        if field not in self._read:
            is_first = not self._read
            self._read[field] = [getattr(each, field).numpy() for each in self._outputs]
            if is_first:
                self._on_first_read(self)
        return self._read[field]

    def of(self, layer: RoutedLayer, field: str) -> np.ndarray:
        """Returns one layer's row of that field."""
        batch, row = self._places[layer]
        return self.read(field)[batch][row]


class ExpertParallel(NamedTuple):
    ranks: int
    is_assumed: bool


class StepStats:
    """One entry a layer, in the model's order. Counts are global: those of all ranks together.

    Nothing is read from the device until an attribute that needs it is first used.

    Attributes:
        names: the layers.
        slots: under `place`, the expert that each slot held in this step, rank by rank; else None.
        copies: under `spare`, the expert in each spare slot, `[ranks, spare]`; -1 in an empty one.
        expert_parallel: the number of EP ranks that `rank_peak` is for.
        expert_parallel_assumed: whether that is the callback's `expert_parallel`, not fleet's.
    """

    def __init__(
        self,
        layers: Mapping[str, RoutedLayer],
        record: StepRecord,
        micro_batches: MicroBatchLoads | None,
        expert_parallel: ExpertParallel,
    ) -> None:
        self.names = list(layers)
        self.expert_parallel, self.expert_parallel_assumed = expert_parallel
        self.slots = [layer.slots for layer in layers.values()]
        self.copies = [layer.copies for layer in layers.values()]
        self._layers = list(layers.values())
        self._record = record
        self._micro_batches = micro_batches
        # The record holds only float32 biases, but an observed job may have cast one to 16 bits.
        self._cast_biases = {
            layer: layer.bias.read().detach().astype("float32").flatten()
            for layer in self._layers
            if not layer.estimator and layer.bias and layer.bias.tensor().dtype != paddle.float32
        }

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle holds the values, but not the layers."""
        names = (name for name in vars(StepStats) | vars(self) if not name.startswith("_"))
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        tokens, max_vio = self.tokens.tolist(), self.max_vio.round(4).tolist()
        return f"StepStats(names={self.names}, tokens={tokens}, max_vio={max_vio})"

    @cached_property
    def load(self) -> list[np.ndarray]:
        """How many tokens chose each expert."""
        return [self._record.of(layer, "load") for layer in self._layers]

    @cached_property
    def tokens(self) -> np.ndarray:
        """The real tokens that were routed."""
        return self._per_token([load.sum() for load in self.load])

    @cached_property
    def local_tokens(self) -> np.ndarray:
        """The part of `tokens` that this rank routed."""
        return self._per_token(self._column(Column.LOCAL_CHOICES))

    @cached_property
    def max_vio(self) -> np.ndarray:
        """The busiest expert's load / the mean load - 1; zero without tokens."""
        return np.array([max_vio(load) for load in self.load])

    @cached_property
    def shadow_max_vio(self) -> np.ndarray:
        """The `max_vio` that an observed layer would have had under our bias; else NaN."""
        shadows = (layer.shadow for layer in self._layers)
        loads = (None if each is None else self._record.of(each, "load") for each in shadows)
        return np.array([np.nan if x is None or not x.any() else max_vio(x) for x in loads])

    @cached_property
    def micro_batches(self) -> list[np.ndarray] | None:
        """`[micro-batches, experts]`: the loads of this rank's EP group. None between log steps."""
        return self._micro_batches.by_layer if self._micro_batches else None

    @cached_property
    def rank_peak(self) -> np.ndarray:
        """The busiest EP rank's load / the mean rank's, each summed over the micro-batches.

        NaN between log steps, without tokens, without EP, and where `rank_peak_note` says why.
        """
        return self._peaks(placed=True)

    @cached_property
    def unplaced_rank_peak(self) -> np.ndarray:
        """What `rank_peak` would have been without `place`. NaN in a job that does not place."""
        is_placed = [slots is not None for slots in self.slots]
        return np.where(is_placed, self._peaks(placed=False), np.nan)

    @cached_property
    def rank_peak_note(self) -> str | None:
        """Why a job with EP has no `rank_peak` for some layer; None if it has one for all."""
        ranks = self.expert_parallel
        for layer in self._layers:
            if layer.why_no_rank_peak:
                return layer.why_no_rank_peak
            if layer.routing.num_experts % ranks:
                return f"{layer.routing.num_experts} experts do not divide among {ranks} EP ranks"
        return None

    @cached_property
    def idle_experts(self) -> np.ndarray:
        """How many experts no token chose."""
        return np.array([np.count_nonzero(load == 0) for load in self.load], np.int64)

    @cached_property
    def bad_rows(self) -> np.ndarray:
        """Rows left out for NaN, +inf or too few finite scores."""
        return self._column(Column.BAD_ROWS).astype(np.int64)

    @cached_property
    def bias(self) -> list[np.ndarray]:
        """The bias after the update. An observed layer gives its own, or zeros if it has none."""
        cast = {layer: bias.numpy() for layer, bias in self._cast_biases.items()}
        return [cast[x] if x in cast else self._record.of(x, "bias") for x in self._layers]

    @cached_property
    def bias_change(self) -> np.ndarray:
        """The largest change of one expert's bias, apart from the shift that all experts share."""
        return self._column(Column.BIAS_CHANGE)

    @cached_property
    def rerouted(self) -> np.ndarray:
        """The share of this step's choices that the update would change, estimated from loads."""
        return self._column(Column.REROUTED)

    @cached_property
    def gain(self) -> np.ndarray:
        """The share of the balancing change that was applied: 0 on probation, 1 under `k3`."""
        return self._column(Column.GAIN)

    @cached_property
    def updated(self) -> np.ndarray:
        """False where the layer was frozen, observed or given no token, or the step was skipped."""
        return self._column(Column.UPDATED).astype(bool)

    @cached_property
    def skipped(self) -> np.ndarray:
        """True where an overflow made the optimizer skip this step."""
        return self._column(Column.SKIPPED).astype(bool)

    @cached_property
    def observed(self) -> np.ndarray:
        """True where the framework chose the experts, and we only counted."""
        return np.array([layer.estimator is None for layer in self._layers], bool)

    @cached_property
    def has_bias(self) -> np.ndarray:
        """True where the gate has a bias that could balance it."""
        return np.array([layer.bias is not None for layer in self._layers], bool)

    @cached_property
    def trained(self) -> np.ndarray:
        """True where the gate is known to have come with trained weights."""
        return np.array([bool(layer.came_trained) for layer in self._layers], bool)

    @cached_property
    def num_groups(self) -> np.ndarray:
        return np.array([layer.routing.num_groups for layer in self._layers], np.int64)

    @cached_property
    def top_groups(self) -> np.ndarray:
        return np.array([layer.routing.top_groups for layer in self._layers], np.int64)

    def _peaks(self, *, placed: bool) -> np.ndarray:
        peaks = np.full(len(self.names), np.nan)
        for index, loads in enumerate((self.expert_parallel > 1 and self.micro_batches) or []):
            if not self._layers[index].why_no_rank_peak:
                tables = (self.slots[index], self.copies[index]) if placed else ()
                peaks[index] = rank_peak(loads, self.expert_parallel, *tables)
        return peaks

    def _column(self, column: Column) -> np.ndarray:
        return np.array([self._record.of(each, "summary")[column] for each in self._layers], float)

    def _per_token(self, choices: Sequence[int] | np.ndarray) -> np.ndarray:
        top_k = np.array([layer.routing.top_k for layer in self._layers], np.int64)
        return np.array(choices, np.int64) // top_k


def max_vio(load: np.ndarray) -> float:
    """The MaxVio of one layer's `load [experts]`."""
    return load.max() / load.mean() - 1 if load.any() else 0.0
