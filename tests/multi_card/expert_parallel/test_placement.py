"""The busiest EP rank, measured and placed, at mp=2, sharding=4, cp=2, ep=8."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute

import paddle_qb as qb
from paddle_qb.cli import main
from paddle_qb.placement.forecast import forecast
from tests.support.expert_loads import peak_of
from tests.support.fleet_router import HIDDEN, make_router
from tests.support.ranks import from_every_rank, watched_all_reduces

RANKS, EXPERTS, TOP_K, DOMAINS, ACCUMULATION = 8, 64, 2, 4, 4


class Block(paddle.nn.Layer):
    def __init__(self, router, seed):
        super().__init__()
        self.gate = router
        self.experts = paddle.nn.Embedding(EXPERTS, HIDDEN)
        random = np.random.default_rng(seed)
        for parameter in self.parameters():
            parameter.set_value(random.normal(0, 0.2, parameter.shape).astype("float32"))

    def forward(self, hidden):
        *_, weights, indices = self.gate(hidden)
        return hidden + (weights.unsqueeze(-1) * self.experts(indices)).sum(-2)


def balanced_model(sequence_parallel=True):
    routers = [
        qb.QuantileRouter(HIDDEN, EXPERTS, TOP_K, sequence_parallel=sequence_parallel)
        for _ in range(2)
    ]
    return paddle.nn.Sequential(*(Block(router, seed) for seed, router in enumerate(routers)))


def observed_model():
    sizes = {"n_routed_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    layout = {"sequence_parallel": True, "expert_model_parallel_size": RANKS}
    routers = [make_router(topk_method="noaux_tc", **sizes, **layout) for _ in range(2)]
    model = paddle.nn.Sequential(*(Block(router, seed) for seed, router in enumerate(routers)))
    qb.attach(model, observe=True)
    return model


def tokens(step, micro_batch, shard):
    """A micro-batch has one domain, and its shards differ in size."""
    centre = np.random.default_rng(micro_batch % DOMAINS).normal(0, 0.5, HIDDEN)
    noise = np.random.default_rng([step, micro_batch, shard]).normal(size=[200 + 9 * shard, HIDDEN])
    return paddle.to_tensor(centre + noise, "float32", stop_gradient=False)


def counted_alone(model, step, shards):
    """[layers, micro-batches, experts], from all ranks' tokens in this one process."""
    loads = np.zeros((len(model), ACCUMULATION, EXPERTS), int)
    with qb.paused(model):
        for micro_batch in range(ACCUMULATION):
            hidden = paddle.concat([tokens(step, micro_batch, shard) for shard in shards])
            for layer, block in enumerate(model):
                chosen = block.gate(hidden)[-1].numpy().ravel()
                loads[layer, micro_batch] = np.bincount(chosen, minlength=EXPERTS)
                hidden = block(hidden)
    return loads


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("kind", ["balanced", "observed", "not sequence-parallel"])
def test_rank_peak_equals_a_count_in_one_process(kind, reentrant):
    sequence_parallel = kind != "not sequence-parallel"  # else both TP ranks send the same tokens
    shards = [rank if sequence_parallel else rank // 2 for rank in range(RANKS)]
    model = observed_model() if kind == "observed" else balanced_model(sequence_parallel)
    callback = qb.QuantileBalancingCallback(log_every=2)
    for step in (1, 2):
        expected = counted_alone(model, step, shards)
        for micro_batch in range(ACCUMULATION):
            hidden = tokens(step, micro_batch, shards[dist.get_rank()])
            for block in model:
                is_plain = reentrant is None
                hidden = (
                    block(hidden) if is_plain else recompute(block, hidden, use_reentrant=reentrant)
                )
            hidden.sum().backward()
        stats = callback.step(model)
        if step % 2:
            assert np.isnan(stats.rank_peak).all()
            continue
        np.testing.assert_array_equal(stats.micro_batches, expected)
        peaks = [peak_of(layer[None], [range(EXPERTS)], RANKS) for layer in expected]
        assert stats.rank_peak == pytest.approx(peaks, abs=1e-12)
        assert (stats.expert_parallel, stats.expert_parallel_assumed) == (RANKS, False)


def test_the_ep_group_is_used_at_log_steps_only_and_never_for_the_bias():
    hybrid = fleet.get_hybrid_communicate_group()
    sharding = (list(hybrid.get_sharding_parallel_group().ranks), paddle.int64)
    expert_parallel = (list(hybrid.get_expert_parallel_group().ranks), paddle.int64)
    calls, biases = {}, {}
    for log_every in (3, 100):
        model, callback = balanced_model(False), qb.QuantileBalancingCallback(log_every=log_every)
        for step in (1, 2, 3):
            model(tokens(step, 0, dist.get_rank() // 2))
            with watched_all_reduces() as calls[log_every, step]:
                stats = callback.step(model)
        biases[log_every] = np.array(stats.bias).tobytes()
    assert calls[3, 2] == calls[100, 3] == [sharding] * 2
    assert calls[3, 3] == [sharding] * 2 + [expert_parallel] * 2
    assert biases[3] == biases[100]


def test_a_rank_that_skips_a_micro_batch_or_a_layer_blocks_nobody():
    model = balanced_model()
    for micro_batch in range(2 if dist.get_rank() else 1):
        model[0](tokens(1, micro_batch, 0))
    stats = qb.QuantileBalancingCallback(log_every=1).step(model)
    assert stats.micro_batches[0].sum(axis=1).tolist() == [8 * 200 * TOP_K, 7 * 200 * TOP_K]
    assert np.isnan(stats.rank_peak).tolist() == [False, True]


def run_steps(model, steps, folder):
    """Returns the mean `rank_peak`."""
    callback = qb.QuantileBalancingCallback(log_dir=folder, log_every=1)
    peaks = []
    for step in steps:
        for micro_batch in range(ACCUMULATION):
            model(tokens(step, micro_batch, dist.get_rank()))
        peaks.append(callback.step(model, step=step).rank_peak)
    callback.close()
    return np.mean(peaks)


def test_a_job_that_goes_on_from_a_renumbered_checkpoint_measures_what_was_predicted(shared_folder):
    run, file, saved, placed = (shared_folder / name for name in ("run", "p.json", "old", "new"))
    model, result = observed_model(), None
    before = run_steps(model, range(1, 19), run)
    if dist.get_rank() == 0:
        paddle.save(model.state_dict(), str(saved / "model.pdparams"))
        # The experts are rows of an embedding, which nothing marks as belonging to experts.
        options = ["--placement", file, "-o", placed, "--num-groups=1", "--by-expert=experts"]
        commands = ["place", run, "-o", file], ["renumber", saved, *options]
        codes = [main([str(word) for word in command]) for command in commands]
        result = codes, forecast(run).overall_placed
    codes, predicted = from_every_rank(result)[0]
    assert codes == [0, 0]

    resumed = observed_model()
    resumed.set_state_dict(paddle.load(str(placed / "model.pdparams")))
    after = run_steps(resumed, range(19, 28), run)
    assert after == pytest.approx(predicted, abs=0.02)
    assert after < before - 0.2
    np.testing.assert_allclose(resumed(tokens(0, 0, 0)), model(tokens(0, 0, 0)), atol=1e-5)
    if dist.get_rank() == 0:
        again = forecast(run)
        assert again.fitted_on + again.judged_on == 9 * ACCUMULATION
        assert again.overall_now == pytest.approx(after, abs=0.02)
