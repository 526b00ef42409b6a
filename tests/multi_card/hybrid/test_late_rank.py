import paddle.distributed as dist
import pytest

from tests.support.sums import assert_exact


@pytest.mark.parametrize("ranks", [5, 6, 8])
def test_sums_are_exact_in_larger_groups(ranks):
    group = dist.new_group(list(range(8 - ranks, 8)))
    if dist.get_rank() in group.ranks:
        assert_exact([1003], late_rank=4, group=group)
        assert_exact([3], late_rank=7, group=group)
