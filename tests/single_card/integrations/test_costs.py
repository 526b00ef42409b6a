"""What attaching adds to a forward call, counted in ops and so without a clock."""

import pytest

from tools import bench_adapters

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def costs():
    return bench_adapters.measure()


def test_a_balanced_paddlefleet_router_launches_no_more_than_its_fused_path(costs):
    ours, fused = (costs["PaddleFleet, fused", mode] for mode in ("balanced", "stock"))
    assert 0 < ours.ops <= fused.ops and ours.launches <= fused.launches
    assert (ours.kernel_calls, ours.syncs) == (1, fused.syncs)


def test_paddleformers_padding_costs_no_second_kernel_call(costs):
    assert costs["deepseek", "balanced"].kernel_calls == 1


@pytest.mark.parametrize("kind", ["PaddleFleet, fused", *bench_adapters.MODELS])
def test_an_observed_call_costs_two_launches_and_no_sync(kind, costs):
    observed, stock = costs[kind, "observed"], costs[kind, "stock"]
    assert 0 < observed.launches - stock.launches <= 2 and observed.syncs == stock.syncs
