import numpy as np
import pytest

from paddle_qb.placement import Placement, fit
from tests.support.expert_loads import granite_file, granite_loads, peak_of, simulated_loads


def share_moved(placement, start):
    return placement.moves_from(start).sum() / placement.slots.size


@pytest.mark.parametrize(("samples", "spare"), [(16, 0), (96, 1)])
def test_another_sample_of_the_same_data_moves_under_a_tenth(samples, spare):
    first, second = np.split(simulated_loads(1, 2 * samples, 256), 2, axis=1)
    start = fit(first, 32, spare)
    assert share_moved(fit(second, 32, spare, start=start), start) < 0.1


@pytest.mark.skipif(not granite_file("granite-loads.npz"), reason="needs $PADDLE_QB_ROUTERS")
def test_other_documents_for_a_trained_router_move_under_a_tenth():
    first, second = granite_loads("loads", one_domain=True)
    start = fit(first, 8)
    assert share_moved(fit(second, 8, start=start), start) < 0.1


@pytest.mark.parametrize(
    ("ranks", "spare", "options"),
    [
        (32, 0, {}),
        (32, 1, {"num_groups": 8, "server": "sglang"}),
        (48, 1, {"num_groups": 8, "ranks_per_node": 8}),
    ],
)
def test_after_a_shift_half_the_moves_give_nine_tenths_of_a_fresh_fits_gain(ranks, spare, options):
    start = fit(simulated_loads(4, 32, 256), ranks, spare, **options)
    seen, unseen = np.split(simulated_loads(4, 232, 256, seed=1), [32], axis=1)
    fresh, few = (fit(seen, ranks, spare, start=each, **options) for each in (None, start))
    before, best, after = (peak_of(unseen, each.slots, ranks) for each in (start, fresh, few))
    assert before - after >= 0.9 * (before - best)
    assert share_moved(few, start) <= share_moved(fresh, start) / 2


@pytest.mark.parametrize("ranks_per_node", [None, 2])
def test_whole_groups_change_places_only_if_that_pays(ranks_per_node):
    options = {"num_groups": 8, "ranks_per_node": ranks_per_node}
    start = Placement([np.arange(32)[::-1]], 4, **options)
    even = simulated_loads(1, 24, 32, skew=0, together=0)
    np.testing.assert_array_equal(fit(even, 4, start=start, **options).slots, start.slots)
    uneven = even * np.repeat([5, 5, 1, 1, 1, 1, 1, 1], 4)
    moved = fit(uneven, 4, start=start, **options)
    assert peak_of(uneven, moved.slots, 4) < 0.65 * peak_of(uneven, start.slots, 4)
    assert moved.moves_from(start) <= 16


def test_an_expert_that_stays_on_its_rank_stays_in_its_slot():
    start = fit(simulated_loads(2, 24, 32), 4, 1)
    moved = fit(simulated_loads(2, 24, 32, seed=1), 4, 1, start=start.slots)
    assert moved.moves_from(start).all()
    np.testing.assert_array_equal(moved.moves_from(start), (moved.slots != start.slots).sum(axis=1))


def test_the_start_is_matched_by_name_and_a_layer_without_tokens_stays():
    start = Placement([[3, 2, 1, 0], [1, 2, 3, 0]], 2, layers=["a", "b"])
    assert fit(np.zeros((2, 1, 4)), 2, start=start).layers == ["a", "b"]
    assert fit(np.zeros((1, 1, 4)), 2, start=start, layers=["b"]).slots.tolist() == [[1, 2, 3, 0]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ranks": 4}, "on 2 ranks with 0 spare slots, and not 4 on 4"),
        ({"spare": 1}, "with 0 spare slots, and not 4 on 2 with 1"),
        ({"layers": ["c"]}, "no layer 'c'"),
        ({}, "the start has 2 layers, and the loads have 1"),
    ],
)
def test_a_start_of_another_shape_is_refused(options, cause):
    start = Placement([range(4)] * 2, 2, layers=["a", "b"])
    with pytest.raises(ValueError, match=cause):
        fit(np.ones((1, 1, 4)), **{"ranks": 2} | options, start=start)
