"""Layouts in which fleet has an EP group but may have no CP group, for which it raises."""

import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

from paddle_qb.doctor import launch
from paddle_qb.parallel import pack


@pytest.fixture
def start(monkeypatch):
    """Starts a layout as `doctor --layout` does, for this test alone."""
    monkeypatch.setattr(fleet.base.topology, "_HYBRID_PARALLEL_GROUP", None)
    monkeypatch.setattr(fleet.fleet, "_hcg", None, raising=False)
    return lambda text: launch.start(launch.read_layout(text))


@pytest.mark.parametrize(
    ("layout", "summed", "others"),
    [
        ("sharding=4,ep=2", ["sharding [0, 1, 2, 3]"], ["ep [0, 1]", "moe_sharding [0, 2]"]),
        ("sharding=2,ep=2,pp=2", ["sharding [0, 1]"], ["ep [0, 1]", "pp [0, 2]"]),
        ("mp=4,ep=4", [], ["mp [0, 1, 2, 3]", "ep [0, 1, 2, 3]"]),
    ],
)
def test_the_doctor_names_the_groups_of_a_job_without_cp(start, layout, summed, others):
    start(layout)
    lines, is_exact = launch.summed_groups(sequence_parallel=False)
    assert is_exact
    if dist.get_rank() == 0:
        expected = [f"summed: {each}" for each in summed] + [f"not summed: {x}" for x in others]
        assert [line.rsplit(":", 1)[0].strip() for line in lines[1:-1]] == expected


def test_a_job_with_ep_and_without_cp_packs_whole_sequences(start):
    start("sharding=4,ep=4")
    assert pack([paddle.to_tensor([1, 2, 3]), paddle.to_tensor([4, 5])]).values.tolist() == [
        1,
        2,
        3,
        4,
        5,
    ]
