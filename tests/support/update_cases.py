"""Layers for the end-of-step kernels, and a way to run them on any library. Needs no Paddle."""

import math
from dataclasses import dataclass

import numpy as np

from paddle_qb.kernels.routing import DEFAULT_BINS, Routing
from paddle_qb.kernels.update_abi import LAYER_FIELDS, VECTORS, Column, UpdateArgs
from tests.support import margin_branches
from tests.support.library_calls import CpuMemory, address_of

STAGES = ("qb_round_one", "qb_round_two", "qb_finish")
_GARBAGE = 0xA5
_MOVE = np.array([-1, 1], np.int32)


@dataclass(frozen=True)
class UpdateCase:
    routing: Routing
    layers: int = 3
    has_estimator: bool = True
    max_rerouted: float = 1.0
    max_change: float = math.inf
    seed: int = 0

    @property
    def shifts_bias(self):
        return self.has_estimator and self.routing.top_groups < self.routing.num_groups

    def inputs(self):
        """For each layer, its arrays and numbers by the names of QbLayer's fields."""
        rng = np.random.default_rng(self.seed)
        return [self._layer(rng, number) for number in range(self.layers)]

    def _layer(self, rng, number):
        experts, bins = self.routing.num_experts, self.routing.num_bins
        scale = 10.0 ** rng.integers(-4, 2)
        layer = {
            "load": rng.integers(0, 50, experts).astype(np.int32),
            "bad_rows": np.array([rng.choice([0, 1, 5000])], np.int32),
            "micro_batches": rng.integers(0, 9, (2, experts)).astype(np.int32),
            "bias": (rng.normal(0, 1, experts).round(1) * scale).astype(np.float32),
            "micro_batch_rows": 2,
            "frozen": number % 5 == 4,
            "sends_zeros": number % 7 == 6,
        }
        if not self.has_estimator:
            return layer | ({"bias": None} if number % 2 else {})
        # Each expert has the same tokens, in bins around one of its own. Some lie in an end bin.
        tokens = rng.choice([1, 40, 3000])
        centres = rng.choice([0.5, 0.5, 0.5, 0.4, 0.7, -1, 2], (experts, 1))
        odds = np.exp(-np.abs(np.linspace(0, 1, bins) - centres) * rng.choice([5, 60]))
        if rng.random() < 0.3:  # ties: every token chose the expert with the highest bias, barely
            odds[layer["bias"].argmax()] = np.arange(bins) == rng.choice([0, (bins - 1) // 2])
        if number == 1:  # rounded scores: ties overload many experts
            odds[::2] = np.abs(np.arange(bins) - bins / 2 + 0.5) < 1
        layer |= {
            "histogram": rng.multinomial(tokens, odds / odds.sum(1, keepdims=True)).astype("i4"),
            "gain": np.array([rng.choice([1e-4, 0.1, 0.5, 1, 2])], np.float32),
            "last_error": (rng.normal(0, 1, experts) * rng.choice([0, 0.01, 3])).astype("f4"),
            "drift": rng.normal(0, scale / 100, experts).astype(np.float32),
            "steps": np.array([rng.choice([0, 7, 5000])]),
        }
        if self.routing.method == "margin":
            load = layer["histogram"][:, : bins // 2].sum(1, dtype=np.int32)
            # The control's loads are more even, less even, or not counted in this step.
            layer["control"] = rng.permutation(load) * np.int32(rng.random() < 0.6)
            if layer["control"].any():
                layer["control"][[layer["control"].argmax(), 0]] += rng.integers(-40, 40) * _MOVE
            layer["gain"] *= rng.choice([1, 1, -0.5])
        if number % 2:
            layer |= {name: np.zeros(1, np.float32) for name in ("mirror_low", "mirror_high")}
            layer |= {
                "mirror_counts": np.ones(experts, np.int64),
                "mirror_count_words": 2 * experts,
            }
        if number % 3 == 2:
            layer["bin_range"] = np.array([-0.25, 3.0])
        return layer


class MarginBranches(UpdateCase):
    """Has a layer for each of `margin_branches.BRANCHES`."""

    def __init__(self, **limits):
        routing = routing_of(margin_branches.EXPERTS, margin_branches.TOP_K)
        super().__init__(routing, len(margin_branches.BRANCHES), **limits)

    def inputs(self):
        pairs = zip(super().inputs(), margin_branches.BRANCHES.values(), strict=True)
        updated = {"frozen": False, "sends_zeros": False}
        return [layer | branch.arrays() | updated for layer, branch in pairs]


def routing_of(experts, top_k, method="margin", bins=None, groups=1, top_groups=1):
    return Routing(experts, top_k, method, bins or DEFAULT_BINS[method], groups, top_groups)


def small_cases():
    """Between them they reach every branch."""
    yield UpdateCase(routing_of(2, 1), layers=8)
    yield UpdateCase(routing_of(40, 3, groups=4, top_groups=2), max_rerouted=0.05, max_change=0.3)
    yield UpdateCase(routing_of(150, 4, "k3", 12, groups=3, top_groups=1), max_change=0.01, seed=1)
    yield UpdateCase(routing_of(5, 2, "k3", 1), max_rerouted=0.01, seed=2)
    yield UpdateCase(routing_of(33, 2), has_estimator=False)
    yield MarginBranches()


def all_cases():
    yield from small_cases()
    yield MarginBranches(max_change=0.001)
    for seed, method in enumerate(["margin", "k3"] * 2):
        yield UpdateCase(routing_of(256, 8, method, groups=8, top_groups=4), seed=seed)
    yield UpdateCase(routing_of(896, 16), layers=2, max_rerouted=0.1)
    yield UpdateCase(routing_of(4096, 64, "k3", 97), layers=1)
    yield UpdateCase(routing_of(3, 1, "k3", 4), layers=130)  # more than one launch holds


class Update:
    """One case's tensors in `memory`, ready to go through the end of a step again and again."""

    def __init__(self, library, case, memory=CpuMemory):
        self._library, self._memory, self._tensors = library, memory, {}
        options = {"has_estimator": case.has_estimator, "shifts_bias": case.shifts_bias, "ranks": 1}
        self.args = args = UpdateArgs.of(case.routing, max_rerouted=case.max_rerouted, **options)
        args.set_layers(
            self._word(f"{name} of layer {number}", layer.get(name))
            for number, layer in enumerate(case.inputs())
            for name in LAYER_FIELDS
        )
        layers, experts = case.layers, args.experts
        args.set_max_changes([case.max_change] * layers)
        outputs = {
            "coarse": (np.int64, layers, args.coarse_width()),
            "fine": (np.int64, layers, experts, args.fine_bins),
            "load": (np.int64, layers, experts),
            "bias": (np.float32, layers, experts),
            "summary": (np.float64, layers, len(Column)),
            "workspace": (np.float64, layers, VECTORS, experts),
        }
        for name, (dtype, *shape) in outputs.items():
            garbage = np.full(math.prod(shape) * np.dtype(dtype).itemsize, _GARBAGE, np.uint8)
            setattr(args, name, self._word(name, garbage.view(dtype).reshape(shape)))
        args.previous_bias = self._word("previous bias", np.zeros((layers, experts), np.float32))
        args.previous_summary = self._word("previous summary", np.ones((layers, len(Column))) / 4)
        args.overflow = self._word("overflow", np.zeros(1, np.uint8))

    def __call__(self):
        self.args.stream = self._memory.stream()
        for stage in STAGES:
            self._library.call(stage, self.args)
        return self

    def results(self):
        self._memory.synchronize()
        kept = (name for name in self._tensors if name != "workspace")
        return {name: self._memory.download(self._tensors[name]) for name in kept}

    def _word(self, name, value):
        if not isinstance(value, np.ndarray):
            return int(value or 0)
        tensor = self._tensors[name] = self._memory.upload(value)
        return address_of(tensor)


def assert_same_bits(got, wanted):
    assert list(got) == list(wanted)
    for name in wanted:
        if got[name].tobytes() != wanted[name].tobytes():
            np.testing.assert_array_equal(got[name], wanted[name], name)
            raise AssertionError(f"{name} has the same values in other bits")
