import paddle
import paddle.distributed as dist
import pytest

from paddle_qb import StragglerCallback
from paddle_qb.parallel.objects import from_every_rank, from_rank_0, require_same
from tests.support.ranks import alone


@pytest.mark.parametrize("length", [0, *range(228, 236), 100_000])
def test_rank_0s_value_arrives_whether_or_not_it_fits_the_first_message(length):
    assert from_rank_0("x" * length if dist.get_rank() == 0 else None) == "x" * length


def test_a_group_of_one_gathers_only_its_own():
    assert from_every_rank(dist.get_rank(), alone()) == [dist.get_rank()]


@pytest.mark.parametrize(
    ("second", "difference"),
    [
        ({"bins": 64, "k": 4}, "k is 8 on rank 0 and 4 on rank 1"),
        ({"bins": 64}, "k is 8 on rank 0 and absent on rank 1"),
        ({"bins": 64, "k": 8, "method": None}, "method is absent on rank 0 and None on rank 1"),
    ],
)
def test_every_rank_is_told_the_same_difference(second, difference):
    settings = [{"bins": 64, "k": 8}, second][dist.get_rank()]
    require_same("routers", settings, [alone()])
    with pytest.raises(ValueError, match=f"^routers must be the same .* but {difference}$"):
        require_same("routers", settings, [alone(), dist.get_group()])


@pytest.mark.parametrize("name", ["every", "check_every"])
def test_straggler_callbacks_that_would_gather_at_different_steps_are_refused(name):
    callback = StragglerCallback(**{name: 5 + dist.get_rank()})
    with pytest.raises(ValueError, match=f"but {name} is 5 on rank 0 and 6 on rank 1"):
        callback.step(paddle.nn.Linear(2, 2))
