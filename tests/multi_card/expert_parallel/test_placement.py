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
from tests.support.ranks import from_every_rank, watched_all_reduces

RANKS, HIDDEN, EXPERTS, TOP_K, DOMAINS, ACCUMULATION = 8, 12, 32, 2, 4, 4


class Block(paddle.nn.Layer):
    def __init__(self, seed, sequence_parallel):
        super().__init__()
        self.router = qb.QuantileRouter(HIDDEN, EXPERTS, TOP_K, sequence_parallel=sequence_parallel)
        self.experts = self.create_parameter([EXPERTS, HIDDEN])
        random = np.random.default_rng(seed)
        for parameter in self.parameters():
            parameter.set_value(random.normal(0, 0.3, parameter.shape).astype("float32"))

    def forward(self, hidden):
        weights, indices = self.router(hidden)
        chosen = paddle.nn.functional.embedding(indices, self.experts)
        return hidden + (weights.unsqueeze(-1) * chosen).sum(-2)


def make_model(sequence_parallel=True):
    return paddle.nn.Sequential(*(Block(seed, sequence_parallel) for seed in range(2)))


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
                chosen = block.router(hidden)[1].numpy().ravel()
                loads[layer, micro_batch] = np.bincount(chosen, minlength=EXPERTS)
                hidden = block(hidden)
    return loads


@pytest.mark.parametrize(
    ("reentrant", "sequence_parallel"), [(None, True), (True, True), (False, True), (None, False)]
)
def test_rank_peak_equals_a_count_in_one_process(reentrant, sequence_parallel):
    # Without sequence parallelism, both TP ranks dispatch the same tokens.
    shards = [rank if sequence_parallel else rank // 2 for rank in range(RANKS)]
    model, callback = make_model(sequence_parallel), qb.QuantileBalancingCallback(log_every=2)
    for step in (1, 2, 3, 4):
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
        model, callback = make_model(False), qb.QuantileBalancingCallback(log_every=log_every)
        for step in (1, 2, 3):
            model(tokens(step, 0, dist.get_rank() // 2))
            with watched_all_reduces() as calls[log_every, step]:
                stats = callback.step(model)
        biases[log_every] = np.array(stats.bias).tobytes()
    assert calls[3, 2] == calls[100, 3] == [sharding] * 2
    assert calls[3, 3] == [expert_parallel] * 2 + [sharding] * 2
    assert biases[3] == biases[100]


def test_a_rank_that_skips_a_micro_batch_or_a_layer_blocks_nobody():
    model = make_model()
    for micro_batch in range(2 if dist.get_rank() else 1):
        model[0](tokens(1, micro_batch, 0))
    stats = qb.QuantileBalancingCallback(log_every=1).step(model)
    assert stats.micro_batches[0].sum(axis=1).tolist() == [8 * 200 * TOP_K, 7 * 200 * TOP_K]
    assert np.isnan(stats.rank_peak).tolist() == [False, True]


def run_frozen(model, steps, folder):
    """Returns the mean `rank_peak`."""
    callback = qb.QuantileBalancingCallback(freeze_at_step=0, log_dir=folder, log_every=1)
    peaks = []
    for step in steps:
        for micro_batch in range(ACCUMULATION):
            model(tokens(step, micro_batch, dist.get_rank()))
        peaks.append(callback.step(model, step=step).rank_peak)
    callback.close()
    return np.mean(peaks)


def test_a_job_that_goes_on_from_a_renumbered_checkpoint_measures_what_was_predicted(shared_folder):
    run, file, saved, placed = (shared_folder / name for name in ("run", "p.json", "old", "new"))
    model, result = make_model(), None
    before = run_frozen(model, range(1, 25), run)
    if dist.get_rank() == 0:
        paddle.save(model.state_dict(), str(saved / "model.pdparams"))
        codes = [
            main(["place", str(run), "-o", str(file)]),
            main(["renumber", str(saved), "--placement", str(file), "--out", str(placed)]),
        ]
        result = codes, forecast(run).overall_placed
    codes, predicted = from_every_rank(result)[0]
    assert codes == [0, 0]

    resumed = make_model()
    resumed.set_state_dict(paddle.load(str(placed / "model.pdparams")))
    after = run_frozen(resumed, range(25, 37), run)
    print(f"rank_peak {before:.3f}, predicted {predicted:.3f}, measured {after:.3f}")
    assert after == pytest.approx(predicted, abs=0.02)
    assert after - 1 < (before - 1) / 2
    np.testing.assert_allclose(resumed(tokens(0, 0, 0)), model(tokens(0, 0, 0)), atol=1e-5)
    if dist.get_rank() == 0:
        again = forecast(run)
        assert again.fitted_on + again.judged_on == 12 * ACCUMULATION
        assert again.overall_now == pytest.approx(after, abs=0.02)
