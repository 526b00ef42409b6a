"""Two pipeline stages, each an EP group of two ranks."""

import pytest

from tests.support.real_ep_checks import assert_observes_and_balances
from tests.support.real_ep_replay import assert_the_experts_compute_the_replayed_routes


@pytest.mark.parametrize(
    "host", ["deepseek-deepep", "glm-unified-alltoall", "qwen3-deepep", "qwen3-next-alltoall"]
)
def test_it_observes_and_balances(train, host):
    assert_observes_and_balances(train, host)


def test_the_experts_compute_the_replayed_routes(train):
    assert_the_experts_compute_the_replayed_routes(train, "qwen3-alltoall")
