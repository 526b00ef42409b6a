import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology

from tests.support.metrics import assert_metrics_come_from, log_one_step
from tests.support.ranks import from_every_rank


def assert_the_last_stage_can_reduce_alone(hybrid):
    peers = hybrid.topology().get_axis_list("pipe", 1)
    assert len(peers) == 4
    if hybrid.get_stage_id() == 1:
        assert_metrics_come_from(peers)
        assert_metrics_come_from(peers)


def test_the_last_stage_reduces_over_dp_and_sep():
    assert_the_last_stage_can_reduce_alone(fleet.get_hybrid_communicate_group())


def test_the_last_stage_reduces_over_dp_and_sharding_and_later_groups_still_meet(monkeypatch):
    monkeypatch.setattr(topology, "_HYBRID_PARALLEL_GROUP", None)
    axes = topology.CommunicateTopology(
        ["data", "pipe", "sharding", "sep", "model"], [2, 2, 2, 1, 1]
    )
    hybrid = topology.HybridCommunicateGroup(axes)
    monkeypatch.setattr(fleet.fleet, "_hcg", hybrid)
    assert_the_last_stage_can_reduce_alone(hybrid)
    assert len(set(from_every_rank(dist.new_group([dist.get_rank()]).id))) == 1


def test_each_stage_writes_its_own_layers(shared_folder):
    stage = fleet.get_hybrid_communicate_group().get_stage_id()
    records = log_one_step(shared_folder, f"gate {stage}")
    assert [(each["stream"], each["layers"], each["stages"]) for each in records] == [
        ("balance-0", ["gate 0"], 2),
        ("balance-1", ["gate 1"], 2),
    ]
