"""Two pipeline stages, each an EP group of two ranks."""

import pytest

from tests.support.real_ep_checks import assert_observes_and_balances


@pytest.mark.parametrize(
    "host", ["deepseek-deepep", "glm-unified-alltoall", "qwen3-deepep", "qwen3-next-alltoall"]
)
def test_it_observes_and_balances(train, host):
    assert_observes_and_balances(train, host)
