import paddle.distributed as dist

from paddle_qb.doctor import launch


def test_it_says_which_groups_are_summed():
    launch.start(launch.read_layout("mp=2,sharding=4,cp=2,ep=8"))
    lines, is_exact = launch.summed_groups(sequence_parallel=False)
    assert is_exact
    if dist.get_rank() == 0:
        assert [line.rsplit(":", 1)[0].strip() for line in lines[1:-1]] == [
            "summed: sharding [0, 2, 4, 6]",
            "not summed: mp [0, 1]",
            "not summed: cp [0, 2]",
            f"not summed: ep {list(range(8))}",
        ]
