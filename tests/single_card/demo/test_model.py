import numpy as np
import paddle
import pytest

from paddle_qb.demo.config import Config
from paddle_qb.demo.model import LanguageModel
from tests.single_card.demo.tiny import SETTINGS

HIDDEN = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)


@pytest.fixture
def block():
    return LanguageModel(Config(**SETTINGS), vocabulary_size=5).layers[0]


@pytest.mark.parametrize("bias", [[0, 0, 0, 0], [0, -9, 0, 0]], ids=["all busy", "one idle"])
def test_each_token_gets_the_weighted_sum_of_its_experts(block, bias):
    moe = block.moe
    moe.router.balancer.bias.set_value(np.array(bias, np.float32))
    normed = moe.norm(paddle.to_tensor(HIDDEN))
    weights, indices = (tensor.numpy() for tensor in moe.router(normed))
    inner = np.einsum("bsd,bskdh->bskh", normed.numpy(), moe.up.numpy()[indices]).clip(min=0)
    mixed = np.einsum("bsk,bskh,bskhd->bsd", weights, inner, moe.down.numpy()[indices])
    np.testing.assert_allclose(moe(paddle.to_tensor(HIDDEN)).numpy(), HIDDEN + mixed, atol=1e-5)


@pytest.mark.parametrize("position", [1, 5])
def test_no_position_sees_a_later_one(block, position):
    changed = HIDDEN.copy()
    changed[:, position] = HIDDEN[:, position, ::-1]
    before, after = (block(paddle.to_tensor(each)).numpy() for each in (HIDDEN, changed))
    moved = np.abs(before - after).max((0, 2)) > 1e-5
    assert moved.tolist() == [index >= position for index in range(8)]
