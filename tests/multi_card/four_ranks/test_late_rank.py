"""The all-reduce around a late rank, on real ranks."""

import time
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.base import core

from paddle_qb.stragglers.remedies import all_reduce_around
from tests.support.ranks import from_every_rank
from tests.support.sums import assert_exact, terms


@pytest.mark.parametrize("guess", range(4))
def test_sums_are_exact_whoever_is_really_late(guess):
    for really_late in range(4):
        time.sleep(0.03 * (dist.get_rank() == really_late))
        assert_exact([1000], late_rank=guess)


def test_sizes_that_do_not_divide_or_leave_chunks_empty():
    for shape in ([], [0], [1], [2], [3], [4], [5, 7]):
        assert_exact(shape, late_rank=1)


def test_chunks_larger_than_a_sockets_buffer_do_not_deadlock():
    assert_exact([3_000_001], late_rank=0)


@pytest.mark.parametrize("ranks", [[1, 3], [0, 2, 3]])
def test_a_subgroup_goes_by_global_ranks(ranks):
    group = dist.new_group(ranks)
    if dist.get_rank() in ranks:
        for late_rank in ranks:
            assert_exact([11], late_rank=late_rank, group=group)
    else:
        with pytest.raises(ValueError, match="is not in the group"):
            all_reduce_around(paddle.ones([3]), late_rank=3, group=group)


@pytest.mark.parametrize(
    ("named", "difference"),
    [
        ([3, 3, 1, 3], "3 on ranks 0-1, 3; 1 on rank 2"),
        ([3, 3, 3, 1], "3 on ranks 0-2; 1 on rank 3"),  # The others begin before it comes.
        ([0, 1, 2, 3], "0 on rank 0; 1 on rank 1; 2 on rank 2; 3 on rank 3"),
    ],
)
def test_ranks_that_name_different_late_ranks_all_get_an_error(named, difference):
    with pytest.raises(ValueError, match=f"late_rank must be the same .* it is {difference}$"):
        all_reduce_around(paddle.ones([9]), late_rank=named[dist.get_rank()])
    assert_exact([9], late_rank=2)


@pytest.mark.parametrize("odd", [0, 3])
def test_one_ranks_other_tensor_or_bad_argument_is_an_error_on_all(odd):
    is_odd = dist.get_rank() == odd
    with pytest.raises(ValueError, match="same size and dtype"):
        all_reduce_around(paddle.ones([0 if is_odd else 9]), late_rank=3)
    with pytest.raises(ValueError, match="not None" if is_odd else f"arguments on rank {odd}"):
        all_reduce_around(paddle.ones([9]), late_rank=None if is_odd else 3)
    assert_exact([9], late_rank=2)


def test_a_view_is_summed_in_place_and_its_neighbours_stay():
    whole, expected = (
        paddle.to_tensor(terms(dist.get_rank(), [3, 5])),
        terms(dist.get_rank(), [3, 5]),
    )
    all_reduce_around(whole[1], late_rank=2)
    all_reduce_around(whole[2, 3], late_rank=2)
    total = sum(terms(rank, [3, 5]) for rank in range(4))
    expected[1], expected[2, 3] = total[1], total[2, 3]
    np.testing.assert_array_equal(whole.numpy(), expected)


def test_gradients_end_with_the_same_bits_everywhere():
    paddle.seed(dist.get_rank())
    layer = paddle.nn.Linear(13, 7)
    layer(paddle.randn([5, 13])).square().sum().backward()
    usual = layer.weight.grad.clone()
    dist.all_reduce(usual)
    all_reduce_around(layer.weight.grad, late_rank=3)
    np.testing.assert_allclose(layer.weight.grad.numpy(), usual.numpy(), rtol=1e-5, atol=1e-5)
    assert len(set(from_every_rank(layer.weight.grad.numpy().tobytes()))) == 1


def test_the_others_reduce_before_the_late_rank_arrives():
    """It comes only once each of them has made its two additions."""
    store, real = core.create_or_get_global_tcp_store(), paddle.Tensor.add_

    def add(*tensors):
        real(*tensors)
        if store.add("additions", 1) == 3 * 2:
            store.set("reduced", "1")

    assert_exact([9], late_rank=2)  # NCCL connects the ranks at the first call.
    if dist.get_rank() == 2:
        store.wait("reduced")
    with mock.patch.object(paddle.Tensor, "add_", add):
        assert_exact([9], late_rank=2)
