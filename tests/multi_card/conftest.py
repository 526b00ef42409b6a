"""Every rank runs the same tests in the same order, in the layout that test_configs.yaml gives."""

import os
import time
from pathlib import Path

import paddle.distributed as dist
import pytest
from paddle.base import core
from paddle.distributed import fleet

from tests.support import gloo
from tests.support.configs import entry_of, read_entries


@pytest.fixture(scope="session", autouse=True)
def strategy(request):
    """Starts this launch's layout. The value is fleet's strategy, or None without a layout."""
    entries = read_entries()
    launches = {entry_of(item.path, entries) for item in request.session.items}
    entry = launches.pop()
    if launches or entry is None or entry.ranks != dist.get_world_size():
        pytest.exit("these tests need their ranks: python tools/run_tests.py PATH", returncode=4)
    yield _start(entry.layout)
    if not request.session.testsfailed:
        _leave_together()


@pytest.fixture(autouse=True)
def _start_together(request, strategy):
    # Gloo gives up on a peer that is 30 s late, as one can be on a busy machine. The store waits.
    store, key = core.create_or_get_global_tcp_store(), f"arrived/{request.node.nodeid}"
    if store.add(key, 1) == dist.get_world_size():
        store.set(f"all_{key}", "1")
    store.wait(f"all_{key}")


@pytest.fixture
def shared_folder(request, tmp_path):
    """An empty folder for this test, the same on every rank."""
    store, key = core.create_or_get_global_tcp_store(), f"folder/{request.node.nodeid}"
    if dist.get_rank() == 0:
        (tmp_path / "shared").mkdir()
        store.set(key, str(tmp_path / "shared"))
    return Path(os.fsdecode(store.get(key)))


def _start(layout):
    on_gloo = os.environ.get("PADDLE_DISTRI_BACKEND") == "gloo"
    if on_gloo:
        gloo.patch()
    if layout is None:
        dist.init_parallel_env()
        return None
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1} | layout
    if on_gloo:
        gloo.avoid_missing_collectives(strategy)
    fleet.init(is_collective=True, strategy=strategy)
    return fleet.fleet._user_defined_strategy  # fleet works from a copy


def _leave_together():
    """Rank 0 serves the store, so it goes last."""
    store = core.create_or_get_global_tcp_store()
    if dist.get_rank() > 0:
        store.add("left", 1)
        return
    while store.add("left", 0) < dist.get_world_size() - 1:
        time.sleep(0.02)
