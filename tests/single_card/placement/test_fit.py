import itertools
import subprocess
import sys

import numpy as np
import pytest

from paddle_qb.placement import fit
from tests.support.expert_loads import (
    by_mean_load,
    granite_file,
    granite_loads,
    peak_of,
    simulated_loads,
)


def excess_over_eplbs(loads, samples, ranks, spare=0):
    seen, unseen = loads[:, :samples], loads[:, samples:]
    ours, eplbs = fit(seen, ranks, spare).slots, by_mean_load(seen, ranks, spare)
    return (peak_of(unseen, ours, ranks) - 1) / (peak_of(unseen, eplbs, ranks) - 1)


def test_experts_that_are_busy_at_different_times_share_a_rank():
    loads = np.array([[[9, 9, 1, 1], [1, 1, 9, 9]] * 8])
    assert peak_of(loads, fit(loads, 2).slots, 2) == 1


@pytest.mark.slow
@pytest.mark.skipif(not granite_file("granite-loads.npz"), reason="needs $PADDLE_QB_ROUTERS")
@pytest.mark.parametrize(
    ("key", "one_domain", "spare", "annealed"),
    [
        ("loads", False, 0, 1.096),
        ("loads", True, 0, 1.117),
        ("balanced_loads", False, 0, 1.031),
        ("balanced_loads", True, 0, 1.057),
        ("loads", False, 1, 1.033),
        ("loads", True, 1, 1.059),
        ("balanced_loads", False, 1, 1.027),
        ("balanced_loads", True, 1, 1.051),
    ],
)
def test_a_trained_router_is_placed_at_least_as_well_as_by_annealing(
    key, one_domain, spare, annealed
):
    seen, unseen = granite_loads(key, one_domain=one_domain)
    assert peak_of(unseen, fit(seen, 8, spare).slots, 8) <= annealed


@pytest.mark.parametrize(
    ("experts", "ranks", "samples", "spare", "skew"),
    [
        (256, 32, 16, 0, 0.3),
        (256, 32, 64, 1, 0.8),
        (256, 32, 64, 0, 0),
        pytest.param(896, 64, 24, 0, 0.3, marks=pytest.mark.slow),
    ],
)
def test_where_experts_move_together_far_less_is_left_than_by_mean_load(
    experts, ranks, samples, spare, skew
):
    loads = simulated_loads(1, samples + 200, experts, skew=skew)
    assert excess_over_eplbs(loads, samples, ranks, spare) <= 0.6


@pytest.mark.parametrize(("samples", "spare"), [(1, 0), (8, 0), (32, 1)])
def test_chance_correlations_of_few_samples_do_not_put_it_behind_mean_load(samples, spare):
    loads = simulated_loads(4, samples + 400, 256, together=0)
    assert excess_over_eplbs(loads, samples, 32, spare) <= 1


@pytest.mark.parametrize(("experts", "ranks", "spare"), [(64, 8, 0), (256, 32, 0), (128, 32, 1)])
def test_loads_that_never_vary_are_packed_more_evenly_than_by_mean_load(experts, ranks, spare):
    loads = simulated_loads(1, 1, experts, together=0).repeat(4, axis=1)
    assert excess_over_eplbs(loads, 2, ranks, spare) < 1


def test_a_small_layer_gets_the_best_of_all_placements():
    loads = simulated_loads(1, 2000, 8, topics=2, tokens=10**5)
    halves = itertools.combinations(range(8), 4)
    best = min(peak_of(loads, [[*half, *set(range(8)) - set(half)]], 2) for half in halves)
    assert peak_of(loads, fit(loads, 2).slots, 2) == pytest.approx(best, abs=1e-3)


@pytest.mark.usefixtures("short_search")
@pytest.mark.parametrize("spare", [0, 1, 5])
@pytest.mark.parametrize(("ranks", "groups"), [(4, 1), (2, 8), (4, 4), (8, 2), (6, 4), (12, 6)])
def test_groups_stay_whole_and_no_rank_has_an_expert_twice(ranks, groups, spare):
    loads = simulated_loads(2, 24, 24, skew=1)
    placement = fit(loads, ranks, spare, groups)
    assert placement.slots.shape == (2, 24 + ranks * spare)
    for by_rank in placement.slots.reshape(2, ranks, -1):
        assert set(by_rank.ravel()) == set(range(24))
        assert all(len(set(held)) == len(held) for held in by_rank)
        runs = by_rank[:, : 24 // ranks].reshape(groups, -1) // (24 // groups)
        assert (runs == runs[:, :1]).all()
    if (ranks, spare) != (groups, 0):
        assert peak_of(loads, placement.slots, ranks) < peak_of(loads, [range(24)] * 2, ranks)


def test_copies_stay_on_the_ranks_of_their_group():
    slots = fit(simulated_loads(1, 24, 32, skew=1), 8, spare=2, num_groups=2).slots
    assert (slots.reshape(2, -1) // 16 == [[0], [1]]).all()


def test_the_same_loads_give_the_same_placement_in_a_process_with_numpy_alone():
    script = """
import sys
sys.modules["paddle"] = sys.modules["tqdm"] = sys.modules["safetensors"] = None
from paddle_qb.placement import fit
from tests.support.expert_loads import simulated_loads
print(fit(simulated_loads(1, 24, 64), 8, 1, progress=False).slots.tolist())
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout == f"{fit(simulated_loads(1, 24, 64), 8, 1).slots.tolist()}\n"


@pytest.mark.usefixtures("short_search")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("loads", "ranks", "spare", "peak"),
    [
        (np.ones((3, 8), np.uint8) * 255, 4, 0, 1),
        ([[0, 0, 0, 0], [3, 3, 1, 1]], 2, 0, 1),
        (np.eye(64)[[0] * 5], 64, 0, 64),
        (np.eye(8)[[0] * 5], 8, 1, 1),
        (np.eye(8), 4, 6, 1),
        (np.eye(8, dtype=np.float16), 1, 0, 1),
        ([[1e-9, 1e-9, 3e-9, 3e-9], [1e15, 1e15, 3e15, 3e15]], 2, 0, 1),
    ],
)
def test_extreme_loads_are_placed_as_well_as_they_can_be(loads, ranks, spare, peak):
    slots = fit([loads], ranks, spare).slots
    assert peak_of(np.array([loads], float), slots, ranks) == pytest.approx(peak)


def test_a_layer_without_tokens_stays_as_it_is_numbered():
    placement = fit([np.zeros((2, 8)), np.zeros((5, 8))], 2, num_groups=4, layers=["a", "b"])
    assert (placement.slots.tolist(), placement.layers) == ([list(range(8))] * 2, ["a", "b"])


@pytest.mark.parametrize(
    ("loads", "options", "cause"),
    [
        (np.ones((4, 8)), {}, r"\[layers, micro-batches, experts\]"),
        (np.ones((1, 0, 8)), {}, r"\[layers, micro-batches, experts\]"),
        (None, {}, r"\[layers, micro-batches, experts\]"),
        ([[["1"] * 8]], {}, "must be numbers"),
        ([[[1] * 8], [[1] * 4]], {}, "layer 1 has 4 experts"),
        ([[[1] * 8], [[np.nan] * 8]], {}, "layer 1 has a load that is negative or not finite"),
        (-np.ones((1, 1, 8)), {}, "negative"),
        (np.ones((1, 1, 8)), {"ranks": 3}, "8 experts do not divide evenly among 3 ranks"),
        (np.ones((1, 1, 8)), {"ranks": 0}, "ranks must be a whole number of at least 1"),
        (np.ones((1, 1, 8)), {"ranks": 2.0}, "ranks must be a whole number"),
        (np.ones((1, 1, 8)), {"spare": -1}, "spare must be"),
        (np.ones((1, 1, 8)), {"spare": 5}, "two copies"),
        (np.ones((1, 1, 8)), {"num_groups": 3}, "among 3 groups"),
        (np.zeros((1, 1, 8)), {"layers": ["a", "b"]}, "as many different names"),
    ],
)
def test_mistakes_are_named(loads, options, cause):
    with pytest.raises(ValueError, match=cause):
        fit(loads, **{"ranks": 2} | options)


@pytest.mark.parametrize("tokens_vary", [False, True])
def test_loads_with_their_layers_on_the_second_axis_are_refused(tokens_vary):
    loads = simulated_loads(6, 40, 32)
    if tokens_vary:  # Here only the totals show it, as no expert is busier than another.
        random = np.random.default_rng(0)
        loads = random.multinomial(random.integers(500, 5000, 40), np.full(32, 1 / 32), (6, 40))
    with pytest.raises(ValueError, match=r"swapaxes\(0, 1\)"):
        fit(loads.swapaxes(0, 1), 4)


@pytest.mark.parametrize("padding", [None, -1, 0])
def test_routes_are_not_taken_for_loads(padding):
    routes = np.random.default_rng(0).random((200, 4, 64)).argsort()[..., :8]
    if padding is not None:
        routes[150:] = routes[:, 0] = padding
    with pytest.raises(ValueError, match="as in routes"):
        fit(routes, 4)


@pytest.mark.usefixtures("short_search")
@pytest.mark.parametrize("experts", [4, 8, 64])
def test_true_loads_are_not_refused_though_layers_differ_in_their_tokens(experts):
    for skew, tokens in itertools.product([0, 0.5], [3, 2000]):
        loads = simulated_loads(4, 40, experts, skew=skew, together=skew, tokens=tokens)
        for scale in ([1, 1, 1, 1], [2, 2, 2, 1], [1, 2, 3, 4] if skew and tokens > 3 else [1] * 4):
            assert fit(loads * np.reshape(scale, (4, 1, 1)), 2).num_experts == experts
