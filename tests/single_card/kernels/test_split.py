"""The split against brute force, its kernel against its rule, and what it refuses."""

import itertools
import subprocess
import sys

import numpy as np
import paddle
import pytest

from paddle_qb.kernels import split_peaks, split_rule
from paddle_qb.kernels.abi import KernelError, Library
from paddle_qb.kernels.split import Split
from paddle_qb.kernels.split_peaks import least_peaks
from paddle_qb.log import forget_warnings
from tests.support import split_cases
from tests.support.split_cases import SplitCall, SplitCase, check_split, random_table

RING = np.array([[0, 1, 2], [2, 3, 4], [4, 5, 0]])


def split_on_every_rank(slots, experts, ids, ranks_per_node=None, counts=None):
    if counts is None:
        counts = np.stack([split_rule.count(each, experts) for each in ids])
    gathered = paddle.to_tensor(counts)
    return [
        Split(slots, experts, rank, ranks_per_node)(
            paddle.to_tensor(own), lambda _: gathered
        ).numpy()
        for rank, own in enumerate(ids)
    ]


def cost_of(sources, targets, ranks, node_size):
    """For `targets [..., tokens]`: the peak, and the tokens off their rank and off their node."""
    peaks = (targets[..., None] == np.arange(ranks)).sum(axis=-2).max(axis=-1)
    off_node = targets // node_size != sources // node_size
    return np.stack([peaks, (targets != sources).sum(axis=-1), off_node.sum(axis=-1)], axis=-1)


def test_no_other_way_to_send_the_tokens_is_better(either_path):
    rng, tried = np.random.default_rng(0), 0
    while tried < 250:
        ranks, node_size = int(rng.integers(2, 7)), int(rng.integers(1, 4))
        experts = ranks * int(rng.integers(1, 3))
        popularity = rng.lognormal(0, 1, experts)
        slots = random_table(rng, experts, ranks, int(rng.integers(1, 3)), popularity)
        sources = np.sort(rng.choice(ranks, rng.integers(4, 14), p=rng.dirichlet([0.7] * ranks)))
        chosen = rng.choice(experts, len(sources), p=popularity / popularity.sum())
        holders = [np.flatnonzero((slots == expert).any(axis=1)) for expert in chosen]
        if np.prod(list(map(len, holders))) > 20_000:
            continue
        tried += 1
        costs = cost_of(sources, np.array(list(itertools.product(*holders))), ranks, node_size)
        best = costs[np.lexsort(costs.T[::-1])[0]]
        ids = [chosen[sources == rank, None] for rank in range(ranks)]
        got = np.concatenate(split_on_every_rank(slots, experts, ids, node_size)).ravel()
        assert slots.ravel()[got].tolist() == chosen.tolist()
        assert cost_of(sources, got // slots.shape[1], ranks, node_size).tolist() == best.tolist()


def test_the_least_peak_is_that_of_the_worst_set_of_ranks(either_path):
    """By max-flow min-cut: each set of ranks must take the experts that no other rank holds."""
    rng = np.random.default_rng(1)
    for _ in range(30):
        ranks = int(rng.integers(1, 10))
        experts = ranks * int(rng.integers(1, 5))
        slots = random_table(rng, experts, ranks, int(rng.integers(0, 3)))
        loads = (rng.lognormal(0, 1, (6, experts)) * rng.choice([1, 1e3, 1e10])).astype(np.int64)
        holds = (slots[..., None] == np.arange(experts)).any(axis=1)
        sets = np.array(list(itertools.product([False, True], repeat=ranks))[1:])
        bounds = -(-(loads @ ~(~sets @ holds).T) // sets.sum(axis=1))
        peaks = least_peaks(loads, slots)
        assert peaks.dtype == np.int64 and peaks.tolist() == bounds.max(axis=1).tolist()


@pytest.mark.parametrize("case", [SplitCase(256, 32, 1, 8, 4096), SplitCase(64, 16, 3, 5, 999)])
def test_the_ranks_together_reach_the_least_peak(case):
    slots, ids, counts = case.inputs
    got = np.concatenate(split_on_every_rank(slots, case.experts, ids, case.ranks_per_node))
    rows = np.bincount(got[got >= 0] // slots.shape[1])
    assert rows.max() == least_peaks(counts.sum(axis=0, keepdims=True), slots)[0]


def test_the_kernel_gives_the_rules_integers(library):
    for case in (*split_cases.small_cases(), *split_cases.random_cases(150)):
        check_split(library, case, ranks=range(case.ranks))
    for case in split_cases.large_cases():
        check_split(library, case)


@pytest.mark.parametrize("counts_are", ["right", "stale", "zero", "wild"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_any_counts_give_each_choice_a_slot_of_its_expert(either_path, counts_are, dtype):
    slots, ids, counts = SplitCase(24, 6, 2, 4, 300, dtype, counts_are).inputs
    ids = ids.reshape(6, 100, 3)
    got = np.stack(split_on_every_rank(slots, 24, ids, 4, counts))
    is_expert = (ids >= 0) & (ids < 24)
    assert (got.shape, got.dtype) == (ids.shape, ids.dtype)
    assert (got[~is_expert] == -1).all() and (got[is_expert] >= 0).all()
    assert (slots.ravel()[got[is_expert]] == ids[is_expert]).all()


@pytest.mark.parametrize(
    ("ids", "counts"), [([[0, 5], [-1, 0], [6, 2]], [2, 0, 1, 0, 0, 1]), ([], [0] * 6)]
)
def test_it_gathers_its_own_counts_once_even_without_tokens(either_path, ids, counts):
    ids, calls = paddle.to_tensor(np.array(ids, np.int64).reshape(-1, 2)), []

    def gather(own):
        calls.append((own.dtype, own.tolist()))
        return paddle.stack([own] * 3)

    split = Split(RING, 6, 1)
    first, again = split(ids, gather), split.split(ids, gather)
    assert calls == [(paddle.int32, counts)] * 2
    assert first.shape == ids.shape and first.tolist() == again.tolist()


def test_strided_tensors_are_read_by_their_values(either_path):
    slots, ids, counts = (case := SplitCase(12, 6, 1, choices=40)).inputs
    strided = paddle.to_tensor(ids[3].reshape(20, 2).T.copy()).T
    got = Split(slots, 12, 3)(strided, lambda _: paddle.to_tensor(counts.T.copy()).T)
    assert got.numpy().ravel().tolist() == case.expected(3).tolist()


@pytest.mark.parametrize("export", ["qb_split_count", "qb_split_assign"])
def test_a_wrong_kernel_is_found_at_first_use(first_use, monkeypatch, caplog, export):
    call = Library.call

    def without_the_last_ids(library, name, args):
        call(library, name, args)
        if name == export:
            args.rank, args.choices = 0, args.choices - 50
            call(library, name, args)

    monkeypatch.setattr(Library, "call", without_the_last_ids)
    forget_warnings()
    slots, ids, _ = (case := SplitCase(12, 6, 2)).inputs
    assert split_on_every_rank(slots, 12, ids)[3].tolist() == case.expected(3).tolist()
    assert "the split failed its check" in caplog.text


def test_the_switch_is_read_at_each_call(first_use, monkeypatch):
    split, ids = Split(RING, 6, 0), paddle.to_tensor([[0, 2]])
    exports = []
    call = Library.call
    monkeypatch.setattr(Library, "call", lambda *x: (exports.append(x[1]), call(*x)))
    for path in ("native", "plain"):
        monkeypatch.setenv("PADDLE_QB_KERNEL", path)
        split(ids, lambda own: paddle.stack([own] * 3))
    assert exports == ["qb_split_count", "qb_split_assign"]


def test_least_peaks_leaves_a_wrong_kernel_aside(monkeypatch):
    monkeypatch.delenv("PADDLE_QB_KERNEL", raising=False)
    assert split_peaks.cpu_library()
    monkeypatch.setattr(split_peaks, "_tested_library", split_peaks._tested_library.__wrapped__)
    monkeypatch.setattr(split_peaks, "native_peaks", lambda *given: np.zeros(len(given[2])))
    assert least_peaks(np.array([[9, 0, 0, 0, 0, 0]]), RING).tolist() == [5]


def test_least_peaks_needs_no_paddle():
    script = "import sys, paddle_qb.placement.policy; sys.exit('paddle' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((np.arange(4098).reshape(2, -1), 4098, 0), "up to 4,096 experts, not 4,098"),
        ((np.arange(1025)[:, None], 1025, 0), "up to 1,024 ranks, not 1,025"),
        ((np.zeros((1024, 4), int), 1024, 0), "up to 2,048 spare slots in all, not 3,072"),
        ((RING, 7, 0), "7 experts do not divide evenly among 3 ranks"),
        ((RING.ravel(), 6, 0), r"shape \[ranks, slots a rank\]"),
        ((RING / 1, 6, 0), "must be integers"),
        ((RING - 2, 6, 0), "or -1 where empty"),
        ((RING[:, ::-1] % 5, 6, 0), "must hold each expert once"),
        ((RING[:, :1], 6, 0), "must hold each expert once"),
        (([[0, 1, 2], [2, 3, 3], [4, 5, -1]], 6, 0), "rank 1 holds expert 3 twice"),
        ((RING, 6, 3), "rank must be from 0 to 2"),
        ((RING, 6, 0, 0), "ranks_per_node must be at least 1"),
        ((RING, 6.0, 0), "num_experts must be"),
    ],
)
def test_a_bad_table_is_refused_by_name(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Split(*arguments)


def test_a_table_at_the_limits_is_split(library):
    check_split(library, SplitCase(4096, 1024, 2, 8, choices=16))


def test_tensors_that_would_fault_the_kernel_are_refused(either_path):
    split, ids = Split(RING, 6, 0), paddle.to_tensor([[0, 2]])
    for counts in (paddle.zeros([2, 6], "int32"), paddle.zeros([3, 6], "int64"), None):
        with pytest.raises(ValueError, match="the gathered counts must be"):
            split(ids, lambda _, counts=counts: counts)
    with pytest.raises(ValueError, match="ids must be int32 or int64"):
        split(ids.astype("int16"), None)


@pytest.mark.parametrize("loads", [[[-1] * 6], [[0.5] * 6], [[np.nan] * 6], [[2**60] * 6], [1] * 6])
def test_loads_that_are_no_counts_are_refused(loads):
    with pytest.raises(ValueError, match="loads must be"):
        least_peaks(np.array(loads), RING)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"rank": 4}, "one of those ranks"),
        ({"index_bytes": 2}, "int32"),
        ({"counts": 0}, "missing"),
    ],
)
def test_the_library_refuses_wrong_arguments(library, fields, cause):
    with pytest.raises(KernelError, match=cause):
        SplitCall(library, SplitCase(8, 4, 1), 0, **fields).assign()
