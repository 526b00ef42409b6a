import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

from paddle_qb.telemetry import reduce_metrics
from tests.support.metrics import assert_metrics_come_from, log_one_step


def test_metrics_span_dp_and_sharding_but_not_mp():
    hybrid = fleet.get_hybrid_communicate_group()
    peers = hybrid.topology().get_axis_list("model", hybrid.get_model_parallel_rank())
    assert len(peers) == 4
    assert_metrics_come_from(peers)


def test_a_key_on_one_rank_stops_all_eight():
    with pytest.raises(ValueError, match="'extra' is missing on ranks 0-4, 6-7"):
        reduce_metrics({"extra": 1} if dist.get_rank() == 5 else {})


def test_one_rank_writes_the_run_log(shared_folder):
    (record,) = log_one_step(shared_folder)
    assert record["tokens"] == [4 * 8]
