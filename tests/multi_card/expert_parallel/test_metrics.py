from paddle.distributed import fleet

from tests.support.metrics import assert_metrics_come_from, log_one_step


def test_metrics_count_context_parallel_ranks_once():
    peers = fleet.get_hybrid_communicate_group().get_sharding_parallel_group().ranks
    assert len(peers) == 4
    assert_metrics_come_from(peers)


def test_the_run_log_knows_the_expert_parallel_degree(shared_folder):
    (record,) = log_one_step(shared_folder)
    assert (record["expert_parallel"], record["tokens"]) == (8, [4 * 8])
