"""Tables and micro-batches for the split, and a run of one through a library's C ABI."""

import functools
from dataclasses import dataclass

import numpy as np

from paddle_qb.kernels import split_abi, split_rule
from paddle_qb.kernels.split_abi import NetworkArgs, SplitArgs
from paddle_qb.kernels.split_network import Network
from tests.support.library_calls import CpuMemory, address_of

_INT32 = np.iinfo(np.int32)


def random_table(rng, experts, ranks, spare, popularity=None, empty=0.2):
    """Popular experts get more copies."""
    owners = rng.permutation(experts).reshape(ranks, -1)
    copies = np.full((ranks, spare), -1)
    for rank in range(ranks):
        odds = np.ones(experts) if popularity is None else popularity + 1e-9
        odds[owners[rank]] = 0
        if size := min(spare, np.count_nonzero(odds)):
            copies[rank, :size] = rng.choice(experts, size, replace=False, p=odds / odds.sum())
    return np.hstack([owners, np.where(rng.random(copies.shape) < empty, -1, copies)])


@dataclass(frozen=True)
class SplitCase:
    experts: int
    ranks: int
    spare: int
    ranks_per_node: int | None = None
    choices: int = 301  # of each rank
    dtype: str = "int64"
    counts_are: str = "right"  # or "stale", "zero" or "wild"
    seed: int = 0

    @functools.cached_property
    def inputs(self):
        """The table, every rank's ids, of which some name no expert, and the gathered counts."""
        rng, size = np.random.default_rng(self.seed), (self.ranks, self.experts)
        popularity = rng.lognormal(0, rng.choice([0.2, 1, 2]), self.experts)
        slots = random_table(rng, self.experts, self.ranks, self.spare, popularity)
        odds = popularity * rng.lognormal(0, 1, size)
        ids = np.stack([rng.choice(self.experts, self.choices, p=x / x.sum()) for x in odds])
        limits = np.iinfo(self.dtype)
        strange = rng.choice([-1, -1, -2, self.experts, limits.min, limits.max], ids.shape)
        ids = np.where(rng.random(ids.shape) < 0.05, strange, ids).astype(self.dtype)
        right = np.stack([split_rule.count(each, self.experts) for each in ids])
        counts = {
            "right": right,
            "stale": rng.permuted(right, axis=1),
            "zero": np.zeros(size),
            "wild": rng.choice([_INT32.min, -1, 0, 3, _INT32.max], size),
        }[self.counts_are]
        return slots, ids, counts.astype(np.int32)

    @functools.cached_property
    def network(self):
        return Network(self.inputs[0], self.experts, self.ranks_per_node)

    def expected(self, rank):
        _, ids, counts = self.inputs
        return split_rule.assign(self.network, ids[rank], counts, rank)


def small_cases():
    """Between them they take every branch of the CUDA source."""
    yield SplitCase(12, 6, 2, 4)
    yield SplitCase(8, 4, 1, dtype="int32", counts_are="wild", choices=70)
    yield SplitCase(8, 4, 0, choices=33)
    yield SplitCase(4, 2, 1, choices=0)
    yield SplitCase(4096, 4, 2, 2, seed=3)  # too large for shared memory


def random_cases(count, seed=0):
    rng = np.random.default_rng(seed)
    for index in range(count):
        ranks = int(rng.integers(1, 13))
        yield SplitCase(
            experts=ranks * int(rng.integers(1, 5)),
            ranks=ranks,
            spare=int(rng.integers(0, 4)),
            ranks_per_node=int(rng.integers(0, 6)) or None,
            choices=int(rng.choice([1, 7, 64, 500])),
            dtype=str(rng.choice(["int32", "int64"])),
            counts_are=str(rng.choice(["right"] * 4 + ["stale", "zero", "wild"])),
            seed=index,
        )


def large_cases():
    yield SplitCase(256, 32, 1, 8, choices=65536)
    yield SplitCase(256, 64, 2, 8, choices=5000, dtype="int32")
    yield SplitCase(896, 128, 4, 8, choices=3000)


class SplitCall:
    """One rank's tensors, ready to be split again and again. `fields` override the arguments."""

    def __init__(self, library, case, rank, memory=CpuMemory, /, **fields):
        self.library, self.memory = library, memory
        _, ids, counts = case.inputs
        self._words = memory.upload(split_abi.words_of(case.network))
        network = NetworkArgs.of(case.network, address_of(self._words))
        arrays = {
            "ids": ids[rank],
            "own_counts": np.full(case.experts, 7, np.int32),
            "counts": counts,
            "slots": np.full_like(ids[rank], -7),
            "workspace": np.full(split_abi.workspace_words(library, network), -7, np.int64),
        }
        self.tensors = {name: memory.upload(each) for name, each in arrays.items()}
        given = {name: address_of(each) for name, each in self.tensors.items()}
        given |= {"choices": case.choices, "rank": rank, "index_bytes": ids.itemsize}
        self.args, self._stream = SplitArgs(network, **given | fields), fields.get("stream")

    def count(self):
        return self._call("qb_split_count")

    def assign(self):
        return self._call("qb_split_assign")

    def read(self, name):
        self.memory.synchronize()
        return self.memory.download(self.tensors[name])

    def _call(self, export):
        self.args.stream = self._stream or self.memory.stream()
        self.library.call(export, self.args)
        return self


def check_split(library, case, memory=CpuMemory, ranks=None):
    """Asserts that the kernels give the rule's integers, by default on a rank in the middle."""
    for rank in ranks or [case.ranks // 2]:
        call, where = SplitCall(library, case, rank, memory).count().assign(), f"{case} on {rank}"
        counts = split_rule.count(case.inputs[1][rank], case.experts)
        np.testing.assert_array_equal(call.read("own_counts"), counts, where)
        np.testing.assert_array_equal(call.read("slots"), case.expected(rank), where)
