"""What the planners know of a job: who does what, and how fast."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Memory:
    """One rank's memory, in any one unit."""

    limit: float
    layer: float
    """A layer's weights, gradients and optimizer state."""
    activations: float
    """What a layer keeps of one micro-batch until its backward pass."""

    def __post_init__(self) -> None:
        if not (0 < self.limit < math.inf and self.layer > 0 and self.activations >= 0):
            raise ValueError(f"memory needs a positive limit and layer size: {self}")

    @classmethod
    def if_given(
        cls, limit: float | None, layer: float | None, activations: float
    ) -> "Memory | None":
        if limit is None and layer is None and not activations:
            return None
        if limit is None or layer is None:
            raise ValueError("give both the memory limit and a layer's memory, or neither")
        return cls(limit=limit, layer=layer, activations=activations)

    def max_layers(self, stages: int) -> np.ndarray:
        """The most layers that fit each stage.

        Under 1F1B, a stage holds one more micro-batch than the next.
        """
        per_layer = self.layer + self.activations * np.arange(stages, 0, -1)
        per_layer = np.maximum(per_layer, self.limit / 2**32)  # so that the count fits an integer
        return np.floor(self.limit / per_layer + 1e-9).astype(np.int64)

    def max_in_flight(self, layers: Sequence[int], micro_batches: int) -> list[int]:
        if self.activations == 0:
            return [micro_batches] * len(layers)
        room = [(self.limit / count - self.layer) / self.activations for count in layers]
        return [math.floor(min(fits + 1e-9, micro_batches)) for fits in room]


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """Replicas of a pipeline, whose stages each run on one TP group."""

    ranks: np.ndarray
    """[replicas, stages, TP ranks]."""
    slowness: Mapping[int, float]
    """By rank: 2 if it takes twice as long as it should. Ranks left out are healthy."""
    hosts: Mapping[int, str | None]
    """By rank. TP groups are regrouped only within a host, and only if the host is known."""
    stage_seconds: np.ndarray
    """[stages]: a healthy group's forward and backward pass over one micro-batch."""
    layers: Sequence[int]
    """[stages]. All layers cost the same. A stage's other work, such as the loss, never moves."""
    micro_batches: int
    """In the global batch."""
    memory: Memory | None = None
    forward_share: float = 1 / 3
    assigns_evenly: bool = False
    """True if the loop cannot give replicas different counts, as in a framework's Trainer."""

    def __post_init__(self) -> None:
        if self.micro_batches < self.replicas:
            raise ValueError(
                f"{self.micro_batches} micro-batches are too few for {self.replicas} replicas"
            )
        if len(self.layers) != self.stages or min(self.layers) < 1:
            raise ValueError(
                f"layers must give each of {self.stages} stages at least 1: {list(self.layers)}"
            )

    @property
    def even_share(self) -> int:
        """The most micro-batches that a replica has when they are shared evenly."""
        return math.ceil(self.micro_batches / self.replicas)

    @property
    def replicas(self) -> int:
        return self.ranks.shape[0]

    @property
    def stages(self) -> int:
        return self.ranks.shape[1]

    def group_slowness(self, groups: np.ndarray) -> np.ndarray:
        """ranks [..., TP ranks] -> [...]: a group is as slow as its slowest member."""
        each = [self.slowness.get(rank, 1.0) for rank in groups.ravel().tolist()]
        return np.reshape(each, groups.shape).max(axis=-1)

    def most_for_one(self, pace: np.ndarray) -> int:
        """An upper bound on one replica's micro-batches in the best assignment."""
        if self.assigns_evenly:
            return self.even_share
        within_an_even_step = math.ceil((self.even_share + self.stages) * pace.max() / pace.min())
        return min(within_an_even_step, self.micro_batches - self.replicas + 1)

    def seconds_with(self, layers: np.ndarray) -> np.ndarray:
        """layers [..., stages] -> what `stage_seconds` would then be [..., stages]."""
        per_layer = (self.stage_seconds / self.layers).min()
        return self.stage_seconds + (layers - self.layers) * per_layer


def replica_grid(stages: Sequence[int], tied: Iterable[Sequence[int]]) -> np.ndarray:
    """Each rank's stage -> ranks [replicas, stages, ranks of a stage].

    `tied` are the groups that sync in every pass, so that they must be in one replica.
    """
    replica = np.arange(len(stages))  # each replica is named by its lowest rank
    for group in map(list, tied):
        replica[np.isin(replica, replica[group])] = replica[group].min()
    shape = len(set(replica.tolist())), len(set(stages))
    sizes = Counter(zip(replica.tolist(), stages, strict=True))
    if len(sizes) < math.prod(shape) or len(set(sizes.values())) > 1:
        raise ValueError("a plan needs replicas of one size, but some ranks are missing")
    return np.lexsort([np.array(stages), replica]).reshape(*shape, -1)


def even_split(total: int, parts: int) -> list[int]:
    """As `PipelineLayer` splits by default: the last parts take what is left over."""
    return [total // parts + (part >= parts - total % parts) for part in range(parts)]


def lower_median(values: np.ndarray) -> float:
    """The normal value among peers. Of two values, it is the faster one."""
    return float(np.quantile(values, 0.5, method="lower"))
