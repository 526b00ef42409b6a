"""When a running job moves its experts, and which ones it copies. Figures are on unseen loads."""

import numpy as np
import pytest

from paddle_qb.kernels.split_network import Network
from paddle_qb.placement import fit
from paddle_qb.placement.copies import choose_copies, traffic
from paddle_qb.placement.policy import FEWEST_SAMPLES, Decision, decide
from paddle_qb.placement.shape import Shape
from tests.support.expert_loads import granite_file, granite_loads, grouped_loads, simulated_loads
from tests.support.live_placement import CODE, PROSE, granite_steps, peak_under, replay

needs_granite = pytest.mark.skipif(
    not granite_file("granite-loads.npz"), reason="$PADDLE_QB_ROUTERS names no router data"
)
SHAPE, HOME, HORIZON = Shape(32, 8), np.arange(32), 512
SKEWED, UNSEEN = np.split(simulated_loads(1, 192, 32, skew=0.8)[0], [96])
MEAN_RANK = SKEWED[0].sum() / SHAPE.ranks


def empty(spare, ranks=SHAPE.ranks):
    return np.full((ranks, spare), -1)


def table_after(decision, shape=SHAPE):
    slots = np.arange(shape.experts) if decision.slots is None else decision.slots
    return np.hstack([slots.reshape(shape.ranks, -1), decision.copies])


def offline_peak(seen, unseen):
    return peak_under(unseen, fit(seen, 8).slots.reshape(len(seen), 8, -1))


def by_refit(loads, shape=SHAPE, **options):
    return list(zip(*(replay(layer, shape, **options) for layer in loads), strict=True))


def peak_after(refits, unseen):
    return peak_under(unseen, [each.table for each in refits])


@needs_granite
@pytest.mark.parametrize("one_domain", [False, True])
def test_on_steady_granite_loads_it_nears_the_offline_fit_and_settles(one_domain):
    loads, unseen = (granite_steps(n, odd=n < 99, one_domain=one_domain) for n in (632, 32))
    refits, goal = by_refit(loads), offline_peak(loads[:, :192], unseen) + 0.02
    assert all(peak_after(each, unseen) < goal for each in refits)
    # A later fit now and then finds what the earlier ones missed. That must be no mere chance.
    late = [layer for refit in refits[2:] for layer, each in enumerate(refit) if each.changes]
    assert len(late) <= 1
    for layer in late:
        before, after = (peak_under(unseen[[layer]], [refits[i][layer].table]) for i in (1, -1))
        assert after < before


@needs_granite
@pytest.mark.parametrize("change", [248, 300, 350])  # at a refit, midway, and just before one
def test_it_is_back_within_two_refits_of_a_change_of_domain(change):
    parts = (change, 0, PROSE), (504 - change, 0, CODE), (32, 1, CODE)
    prose, code, unseen = (
        granite_steps(steps, odd=odd, domains=domains, one_domain=False)
        for steps, odd, domains in parts
    )
    *_, before, _, second = refits = by_refit(np.hstack([prose, code]))
    assert sum(each[0].step > change for each in refits) == 2
    goal = offline_peak(code[:, :192], unseen) + 0.02
    assert peak_after(second, unseen) < goal < peak_after(before, unseen) - 0.1


@pytest.mark.parametrize("spare", [0, 1])
def test_noise_alone_changes_nothing(spare):
    loads = simulated_loads(2, 4 * 248, 32, skew=0, together=0, tokens=200)
    refits = by_refit(loads, spare=spare, rows_a_copy=0.2 * loads[0, 0].sum() / 8)
    assert not any(each.changes for refit in refits for each in refit)


def test_it_moves_only_while_the_improvement_outweighs_the_cost():
    free = decide(SKEWED, HOME, SHAPE, HORIZON, 0)
    assert free.copies is None and sorted(free.slots) == HOME.tolist()
    arrivals = (free.slots // 4 != HOME // 4).reshape(8, 4).sum(axis=1)
    assert free.moved == arrivals.sum() > 0
    even_at = (free.peak_before - free.peak_after) * MEAN_RANK * HORIZON / arrivals.max()
    assert decide(SKEWED, HOME, SHAPE, HORIZON, 0.99 * even_at).moved == free.moved
    assert decide(SKEWED, HOME, SHAPE, HORIZON, 1.01 * even_at).slots is None
    assert decide(SKEWED, HOME, SHAPE, HORIZON / 2, 0.99 * even_at).slots is None


@pytest.mark.parametrize("copies", [None, empty(1)])
def test_an_improvement_that_is_gone_in_the_later_loads_changes_nothing(copies):
    loads = np.vstack([SKEWED[:64], np.full((32, 32), 2000)])
    assert decide(loads, HOME, SHAPE, HORIZON, 0, copies) == Decision()


def test_too_few_micro_batches_with_tokens_change_nothing():
    loads = np.vstack([SKEWED[: FEWEST_SAMPLES - 1], np.zeros_like(SKEWED)])
    assert decide(loads, HOME, SHAPE, HORIZON, 0, empty(1)) == Decision()


@pytest.mark.parametrize("spare", [0, 2])
def test_groups_and_their_copies_stay_within_a_node(spare):
    shape = Shape(64, 16, num_groups=8, ranks_per_node=4)
    refits = replay(grouped_loads(1, 4 * 56, 64)[0].astype(np.int64), shape, spare)
    assert refits[0].changes and (spare == 0 or (refits[-1].table[:, 4:] >= 0).any())
    for each in refits:
        groups = [set(node[node >= 0] // 8) for node in each.table.reshape(4, -1)]
        assert sorted(group for node in groups for group in node) == list(range(8))


def test_without_groups_copies_may_leave_their_node():
    shape, loads = Shape(32, 8, ranks_per_node=2), SKEWED.copy()
    loads[:, 0] = 5 * MEAN_RANK
    assert decide(loads, HOME, shape, HORIZON, 0, empty(1)).peak_after < 1.2


@needs_granite
@pytest.mark.parametrize(
    ("ranks", "spare", "target"), [(8, 1, 1.01), (16, 1, 1.03), (8, 2, 1.005), (16, 2, 1.005)]
)
def test_copies_even_out_granites_micro_batches_of_one_domain(ranks, spare, target):
    seen, unseen = granite_loads("loads", one_domain=True)
    shape = Shape(32, ranks)
    decisions = [decide(each, HOME, shape, HORIZON, 0, empty(spare, ranks)) for each in seen]
    assert peak_under(unseen, [table_after(each, shape) for each in decisions]) <= target


def test_its_peaks_are_those_of_the_exact_split_on_the_later_loads():
    decision = decide(SKEWED, HOME, SHAPE, HORIZON, 0, empty(1), rows_a_copy=100)
    later = SKEWED[None, 64:]
    assert decision.peak_before == pytest.approx(peak_under(later, [HOME.reshape(8, 4)]))
    assert decision.peak_after == pytest.approx(peak_under(later, [table_after(decision)]))
    assert peak_under(UNSEEN[None], [table_after(decision)]) < 1.03 < 1.3 < decision.peak_before


def test_copies_stay_as_they_are_on_steady_loads():
    refits = replay(simulated_loads(1, 4 * 504, 32, skew=0.8)[0], SHAPE, spare=1)
    assert refits[0].changes and not any(each.changes for each in refits[2:])


def test_where_moves_are_dear_copies_alone_change():
    decision = decide(SKEWED, HOME, SHAPE, HORIZON, 1e12, empty(2))
    assert (decision.slots, decision.moved) == (None, 0)
    assert peak_under(UNSEEN[None], [table_after(decision)]) < 1.01


def test_a_layer_that_copies_do_not_help_gets_none_and_loses_those_that_it_has():
    even, copies = np.full((48, 32), 500), np.roll(HOME[::4], 1)[:, None]
    assert decide(even, HOME, SHAPE, HORIZON, 0, empty(1)) == Decision()
    decision = decide(even, HOME, SHAPE, HORIZON, 0, copies)
    assert decision.slots is None and (decision.copies == -1).all()


def test_the_dearer_a_copy_is_the_fewer_its_busiest_sender_sends():
    owners, loads = np.arange(64).reshape(16, 4), simulated_loads(1, 64, 64, skew=0.1)[0]
    loads[:, 0] *= 30
    mean_rank = loads.sum(axis=1).mean() / 16
    costs = 0, 0.3 * mean_rank, 2 * mean_rank, 4 * mean_rank
    sent = [traffic(owners, choose_copies(loads, owners, 1, cost)) for cost in costs]
    assert sent[0] > sent[1] > sent[2] > sent[3] == 0


@pytest.mark.parametrize("path", ["native", "plain"])
def test_every_table_is_one_that_the_split_takes(monkeypatch, path):
    monkeypatch.setenv("PADDLE_QB_KERNEL", path)
    rng = np.random.default_rng(0)
    for _ in range(25):
        ranks, own, spare = (int(each) for each in rng.integers(1, [7, 4, 5]))
        shape = Shape(ranks * own, ranks)
        slots, copies = np.arange(shape.experts), empty(spare, ranks)
        for _ in range(2):
            loads = rng.poisson(
                rng.lognormal(rng.choice([-2, 5]), 2, ranks * own), (18, ranks * own)
            )
            decision = decide(loads, slots, shape, HORIZON, 0, copies, rng.choice([0, 3]))
            slots = slots if decision.slots is None else decision.slots
            copies = copies if decision.copies is None else decision.copies
            assert copies.shape == (ranks, spare)
            Network(np.hstack([slots.reshape(ranks, -1), copies]), shape.experts)
