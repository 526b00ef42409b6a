"""A mask of numbers never swaps the real tokens and the padding."""

import numpy as np
import paddle
import pytest

import paddle_qb as qb
from tests.support.balancing import counted

REAL = np.arange(10) < 8
every_router = pytest.mark.parametrize(
    "build", [lambda: qb.Balancer(4, 1), lambda: qb.QuantileRouter(4, 4, 1)], ids=["bare", "gated"]
)


def tokens_counted(router, mask, dtype="float32"):
    balancer = getattr(router, "balancer", router)
    before = counted(balancer)
    router(paddle.rand([10, 4]), paddle.to_tensor(np.float32(mask)).astype(dtype))
    return counted(balancer) - before


@every_router
@pytest.mark.parametrize(
    ("padding", "dtype"),
    [
        (-np.inf, "float32"),
        (-1e4, "float16"),
        (-1e4, "bfloat16"),
        (-1, "int64"),
        (np.nan, "float64"),
    ],
)
def test_an_additive_mask_is_refused(build, padding, dtype):
    with pytest.raises(ValueError, match="`mask == 0` for an additive"):
        tokens_counted(build(), np.where(REAL, 0, padding), dtype)


def test_an_additive_mask_is_refused_in_replay():
    routes, mask = np.zeros([10, 1, 1], "int32"), np.where(REAL, 0, -np.inf)
    with (
        pytest.raises(ValueError, match="additive"),
        qb.replay_routes(qb.Balancer(4, 1), routes, mask=mask),
    ):
        pass


@every_router
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "uint8"])
def test_a_mask_of_0_and_1_is_read_from_the_device_only_once(monkeypatch, build, dtype):
    router = build()
    assert tokens_counted(router, REAL, dtype) == 8
    with monkeypatch.context() as patch:
        for name in "numpy", "item", "__bool__":
            patch.setattr(paddle.Tensor, name, lambda *_: pytest.fail("a tensor was read"))
        router(paddle.rand([10, 4]), paddle.ones([10]).astype(dtype))
    assert counted(getattr(router, "balancer", router)) == 18


@every_router
def test_float_zeros_are_refused_until_a_mask_has_shown_what_they_mean(build):
    router = build()
    with pytest.raises(ValueError, match="only zeros"):
        tokens_counted(router, np.zeros(10))
    assert tokens_counted(router, REAL) == 8
    assert tokens_counted(router, np.zeros(10)) == 0


@every_router
def test_integer_zeros_are_padding_but_prove_nothing_about_later_masks(build):
    router = build()
    assert tokens_counted(router, np.zeros(10), "int64") == 0
    with pytest.raises(ValueError, match="additive"):
        tokens_counted(router, np.where(REAL, 0, -10000), "int64")


@every_router
@pytest.mark.parametrize("padding", [-np.inf, -1e4, -1])
def test_an_additive_mask_that_comes_too_late_to_be_refused_is_understood(build, padding):
    router = build()
    tokens_counted(router, np.ones(10))
    assert tokens_counted(router, np.where(REAL, 0, padding)) == 8
