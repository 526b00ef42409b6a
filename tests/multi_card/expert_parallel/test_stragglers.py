"""The callback's view of a layout with tensor, context and expert parallelism."""

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

import paddle_qb as qb
from paddle_qb.stragglers import diagnose
from tests.support.sleeping_model import SleepingModel, flip_a_bit


def test_each_rank_has_its_place_its_experts_and_its_replicas(shared_folder):
    hybrid, rank = fleet.get_hybrid_communicate_group(), dist.get_rank()
    model = SleepingModel(work=0)
    model.balancer = qb.Balancer(8, 1, sequence_parallel=False)
    model.balancer.frozen = True
    model.first.weight.set_value(model.first.weight + hybrid.get_model_parallel_rank())
    model.last.weight.set_value(model.last.weight + rank)
    model.last.weight.no_sync = True
    if rank == 5:
        flip_a_bit(model.first.weight)
    balancing = qb.QuantileBalancingCallback()
    callback = qb.StragglerCallback(log_dir=shared_folder, balancing=balancing, check_every=2)
    for _ in range(2):
        model.balancer(paddle.nn.functional.one_hot(paddle.to_tensor([0, 7, 7]), 8))
        balancing.step(model)
        callback.step(model)
    callback.close()
    assert [finding.ranks for finding in callback.diagnosis.findings] == [(5,)]
    timings = diagnose(shared_folder).timings
    assert sorted(timings.layout.groups) == ["cp", "ep", "mp", "sharding"]
    assert timings.layout.groups["mp"].tolist() == [0, 0, 2, 2, 4, 4, 6, 6]
    assert timings.expert_load.tolist() == [[4, 0, 0, 0, 0, 0, 0, 8]]
    assert (timings.waits["sharding"] > 0).all()
