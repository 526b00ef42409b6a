"""One EP group of eight ranks, with two experts on each."""

import pytest

from tests.support.real_ep_checks import assert_observes_and_balances


@pytest.mark.parametrize("host", ["deepseek-deepep", "qwen3-alltoall"])
def test_it_observes_and_balances(train, host):
    assert_observes_and_balances(train, host)
