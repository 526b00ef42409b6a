"""A framework's config says whether a router is sequence-parallel, at dp2 x sharding2 x mp2."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

import paddle_qb as qb
from tests.support.balancing import step
from tests.support.fleet_router import hidden_states, make_router

REPLICAS = 4


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize(
    ("sequence_parallel", "expert_parallel", "shards"), [(False, 2, 1), (True, 1, 1), (True, 2, 2)]
)
def test_paddlefleet_splits_tokens_only_with_expert_parallelism(
    attached, sequence_parallel, expert_parallel, shards
):
    router = make_router(
        sequence_parallel=sequence_parallel, expert_model_parallel_size=expert_parallel
    )
    if attached:
        qb.attach(router)
    router(hidden_states(10))
    assert step(router).tokens.tolist() == [10 * REPLICAS * shards]


class Attention(paddle.nn.Layer):
    config = SimpleNamespace(sequence_parallel=True)

    def forward(self, hidden_states, attention_mask=None):
        return hidden_states


class Gate(paddle.nn.Layer):
    """PaddleFormers' tensor-parallel layers need a GPU, so this has only its gates' attributes."""

    config, top_k = Attention.config, 1

    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([1])
        self.register_buffer("e_score_correction_bias", paddle.zeros([8]))

    def get_topk_indices(self, scores):
        raise AssertionError("attach replaces this")


@pytest.mark.parametrize("block_gathers", [False, True])
def test_paddleformers_padding_follows_each_ranks_slice(block_gathers):
    decoder = paddle.nn.LayerDict({"self_attn": Attention(), "mlp": paddle.nn.Layer()})
    decoder.mlp.gate = Gate()
    if block_gathers:
        decoder.mlp.sequence_parallel = True
    qb.attach(decoder)
    real = np.array([[1, 1, 1, 0], [1, 0, 0, 0]])
    scores = paddle.eye(8)  # token t chooses expert t
    mine = scores.split(2)[fleet.get_hybrid_communicate_group().get_model_parallel_rank()]
    decoder.self_attn(hidden_states=mine, attention_mask=paddle.to_tensor(real))
    decoder.mlp.gate.get_topk_indices(scores if block_gathers else mine)
    np.testing.assert_array_equal(step(decoder).load[0], real.ravel() * REPLICAS)
