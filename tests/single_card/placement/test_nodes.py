import numpy as np
import pytest

from paddle_qb.placement import fit
from paddle_qb.placement.servers import SERVERS, dispatch_for
from tests.support.expert_loads import (
    by_mean_load,
    grouped_loads,
    nodes_a_group,
    peak_of,
    simulated_loads,
)


@pytest.mark.parametrize(("ranks", "spare"), [(8, 0), (16, 2), (32, 0), (32, 1), (64, 1)])
def test_a_group_stays_within_a_node_and_the_ranks_are_more_even_than_by_eplb(ranks, spare):
    seen, unseen = np.split(grouped_loads(2, 160), [48], axis=1)
    slots = fit(seen, ranks, spare, 8, ranks_per_node=8).slots
    assert nodes_a_group(slots, ranks // 8) == 1
    eplbs = by_mean_load(seen, ranks, spare, 8, ranks // 8)
    assert peak_of(unseen, slots, ranks) < peak_of(unseen, eplbs, ranks)


@pytest.mark.parametrize(("ranks", "spare"), [(24, 2), (48, 1), (72, 1), (144, 1)])
def test_where_nodes_do_not_divide_the_groups_288_slots_beat_eplb_on_fewer_nodes(ranks, spare):
    seen, unseen = np.split(grouped_loads(1, 160), [32], axis=1)
    slots = fit(seen, ranks, spare, 8, ranks_per_node=8).slots
    eplbs = by_mean_load(seen, ranks, spare, 8, ranks // 8)
    assert slots.shape == (1, 288)
    assert peak_of(unseen, slots, ranks) < peak_of(unseen, eplbs, ranks)
    assert nodes_a_group(slots, ranks // 8) < nodes_a_group(eplbs, ranks // 8)


def test_groups_of_equal_loads_are_cut_only_where_a_node_ends():
    slots = fit(np.ones((1, 8, 96)), 12, 0, 8, ranks_per_node=4).slots
    assert nodes_a_group(slots, 3) == 10 / 8


def test_totals_are_placed_for_another_workload_too():
    totals = grouped_loads(4, 1)
    random = np.random.default_rng(0)
    shifts = 0.25 * random.normal(size=(4, 400, 256))
    others = totals * np.exp(shifts + 0.15 * random.normal(size=(4, 400, 8)).repeat(32, axis=2))
    ours, eplbs = fit(totals, 16, 2, 8, ranks_per_node=8).slots, by_mean_load(totals, 16, 2, 8, 2)
    for loads in (totals, others):
        assert peak_of(loads, ours, 16) < peak_of(loads, eplbs, 16)


@pytest.mark.usefixtures("short_search")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(60))
def test_any_shape_that_holds_the_experts_gets_a_valid_placement_from_any_start(seed):
    random = np.random.default_rng(seed)
    experts, ranks = int(random.choice([8, 12, 24])), int(random.integers(2, 17))
    spare = int(random.integers(experts % ranks > 0, 4))
    groups, server = int(random.choice([1, 2, 4])), [None, *SERVERS][seed % 4]
    per_node = int(random.choice([n for n in range(1, 9) if server != "sglang" or ranks % n == 0]))
    per_node = None if server is None and seed % 8 else per_node
    loads = simulated_loads(2, int(random.choice([1, 12])), experts, skew=2, seed=seed)
    options = {"ranks_per_node": per_node, "server": server}
    dispatch = dispatch_for(experts, ranks, spare, groups, **options)
    shape = dispatch.shape

    # `Placement` itself checks that every expert has a slot, and that no rank has it twice.
    for start in (None, fit(loads[::-1], ranks, spare)):
        for row in fit(loads, ranks, spare, groups, start=start, **options).slots:
            assert np.bincount(row, dispatch.shares(row)) == pytest.approx(np.ones(experts))
            fits_in_nodes = groups % shape.nodes == 0 and shape.size <= experts // shape.nodes
            if per_node and ranks % shape.node_size == 0 and fits_in_nodes:
                assert shape.groups_on_nodes(row).sum() == groups


def shares_by_senders(slots, ranks, choose):
    """`choose(rank, expert, copies)` gives the slots among which a rank divides its tokens."""
    shares = np.zeros(len(slots))
    for rank in range(ranks):
        for expert in set(slots):
            chosen = choose(rank, expert, np.flatnonzero(slots == expert))
            shares[chosen] += 1 / ranks / len(chosen)
    return shares


def nearest(rank, _, copies, size=3, per_node=4):
    in_node = copies[copies // size // per_node == rank // per_node]
    if len(on_rank := copies[copies // size == rank]):
        return on_rank[:1]
    return in_node[:1] if 0 < len(in_node) < len(copies) else copies


@pytest.mark.parametrize(
    ("server", "tensor_parallel", "choose"),
    [
        ("sglang", 1, nearest),
        ("vllm-ascend", 1, lambda rank, _, copies: copies[[rank % len(copies)]]),
        ("vllm-ascend", 4, lambda r, e, copies: copies[[(r % 4 + r // 4 + e) % len(copies)]]),
    ],
)
def test_the_forecast_gives_each_copy_what_the_servers_ranks_send_it(
    server, tensor_parallel, choose
):
    dispatch = dispatch_for(12, 12, 2, 1, 4, server, tensor_parallel)
    for slots in fit(simulated_loads(3, 1, 12, skew=1.5, seed=2), 12, 2).slots:
        expected = shares_by_senders(slots, 12, choose)
        assert not np.allclose(expected, 1 / np.bincount(slots)[slots])
        assert dispatch.shares(slots) == pytest.approx(expected)


@pytest.mark.parametrize(("server", "ranks"), [("sglang", 8), ("vllm-ascend", 7)])
def test_a_fit_for_a_server_beats_one_for_even_shares_under_that_servers_rule(server, ranks):
    loads = simulated_loads(4, 24, 16, skew=1.3, together=0.1)
    dispatch = dispatch_for(16, ranks, 2, 1, 4, server)

    def peak(**options):
        slots = fit(loads, ranks, 2, ranks_per_node=4, **options).slots
        return sum(
            dispatch.rank_loads(*each).max(1).sum() for each in zip(loads, slots, strict=True)
        )

    assert peak(server=server) < 0.97 * peak()
