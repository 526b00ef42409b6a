"""One EP group of eight ranks, with two experts on each."""

import pytest

from tests.support.real_ep_checks import assert_observes_and_balances


@pytest.mark.parametrize("variant", ["deepseek-deepep", "qwen3-alltoall"])
def test_it_observes_and_balances(train, variant):
    assert_observes_and_balances(train, variant)
