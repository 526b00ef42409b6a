"""A framework's routers on two data-parallel ranks."""

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_qb as qb
from paddle_qb.balance.discovery import routed_layers
from tests.support.balancing import estimator_state, state_bytes, step
from tests.support.families import tiny_model
from tests.support.fleet_router import hidden_states, make_router
from tests.support.ranks import alone, from_every_rank, watched_all_reduces


def mixed_model():
    """Routers left as they are, with different numbers of bins, beside attached ones."""
    model = paddle.nn.LayerList(
        [make_router(), make_router(qb_n_bins=97), make_router(topk_method="noaux_tc")]
    )
    qb.attach(model[2])
    return model


def test_all_kinds_of_router_share_two_all_reduces_and_equal_one_process():
    spread, whole = mixed_model(), mixed_model()
    for seed in range(3):
        shards = hidden_states(101, seed).split([40, 61], axis=1)
        for part, one in zip(spread, whole, strict=True):
            part(shards[dist.get_rank()])
            for shard in shards:
                one(shard)
        with watched_all_reduces() as calls:
            stats = step(spread)
        expected = qb.QuantileBalancingCallback(group=alone()).step(whole)
        assert calls == [([0, 1], paddle.int64)] * 2
        np.testing.assert_array_equal(stats.load, expected.load)
        assert state_bytes(spread) == state_bytes(whole)


def test_a_rank_that_cannot_see_the_saved_state_still_gets_it(tmp_path):
    trained, resumed, callback = mixed_model(), mixed_model(), qb.QuantileBalancingCallback()
    for seed in range(4):
        trained[2](hidden_states(50, seed))
        callback.step(trained)
    callback.save_state(trained, tmp_path)  # each rank has a folder of its own
    assert len(list(tmp_path.iterdir())) == (dist.get_rank() == 0)
    callback.load_state(resumed, tmp_path)
    before, after = (estimator_state(routed_layers(model)["2"]) for model in (trained, resumed))
    assert after == before and after["steps"] == [4]


def test_ernies_own_expert_group_gives_the_rank_peak():
    """Gloo cannot run the block's dispatch, so this stops where the experts have been chosen."""
    block = tiny_model("ernie", moe_group="world").model.layers[0].mlp
    qb.attach(block)
    rng = np.random.default_rng(dist.get_rank())
    logits = rng.normal(np.arange(8) * dist.get_rank(), size=(50, 8)).astype(np.float32)
    chosen = block.fused_gate_logits_process_fused(paddle.to_tensor(logits))[0].numpy()[:, 2:]
    stats = qb.QuantileBalancingCallback(log_every=1).step(block)
    load = np.bincount(np.ravel(from_every_rank(chosen)).astype(int), minlength=8)
    np.testing.assert_array_equal(stats.load, [load])
    assert (stats.expert_parallel, stats.expert_parallel_assumed) == (2, False)
    assert stats.rank_peak[0] == load.reshape(2, 4).sum(1).max() / 100 > 1.3
