"""One rank's kernel fails its self-test, and the job goes on as if nothing had happened."""

import paddle
import paddle.distributed as dist
import pytest

from paddle_qb.kernels import dispatch, fallback, native
from paddle_qb.kernels.routing import Routing
from tests.single_card.kernels.on_paddle import WatchedLibrary, refuse_to_launch
from tests.support.ranks import assert_as_one_process, from_every_rank


@pytest.mark.parametrize("faulty_rank", [0, 1])
def test_one_rank_falls_back_alone(monkeypatch, our_warnings, faulty_rank):
    rank = dist.get_rank()
    monkeypatch.delenv("PADDLE_QB_KERNEL", raising=False)
    monkeypatch.setattr(fallback, "_faults", {})
    if rank == faulty_rank:
        monkeypatch.setattr(native, "_load", lambda device: WatchedLibrary(refuse_to_launch))

    biases = assert_as_one_process([(rank, 2, None)])

    assert from_every_rank(biases) == [biases] * 2
    kernel = dispatch.describe(Routing(16, 3), "float32", paddle.zeros([1]).place)
    wanted = ("plain", 1) if rank == faulty_rank else ("native", 0)
    assert (kernel.split()[0], len(our_warnings())) == wanted
