"""Every rank runs the same tests in the same order, in the layout that test_configs.yaml gives."""

import functools
import os
import time
from pathlib import Path

import paddle.distributed as dist
import pytest
from paddle.base import core
from paddle.distributed import fleet

from examples.stand_ins import gloo
from tests.support.configs import entry_of, read_entries
from tests.support.gloo import avoid_missing_collectives


@pytest.fixture(scope="session", autouse=True)
def _launch(request):
    entries = read_entries()
    needed = {entry_of(item.path, entries) for item in request.session.items}
    if None in needed or any(entry.ranks != dist.get_world_size() for entry in needed):
        pytest.exit("these tests need their ranks: python tools/run_tests.py PATH", returncode=4)
    if gloo.is_in_use():
        gloo.patch()
    dist.init_parallel_env()
    yield _Layouts(entries)
    if not request.session.testsfailed:
        _leave_together()


@pytest.fixture(scope="module", autouse=True)
def strategy(request, _launch):
    """Starts this file's layout. The value is fleet's strategy, or None without a layout."""
    return _launch.start_for(request.path)


@pytest.fixture
def trainer_arguments(_launch):
    """Those of this file's `trainer` layout."""
    return _launch.trainer_arguments


@pytest.fixture
def train(trainer_arguments, shared_folder):
    """`train(variant, install, ...)`: tests.support.real_ep.train in this file's layout."""
    from tests.support import real_ep

    return functools.partial(real_ep.train, trainer_arguments, shared_folder)


@pytest.fixture(autouse=True)
def _start_together(request, strategy):
    _wait_for_all(request.node.nodeid)


@pytest.fixture
def shared_folder(request, tmp_path):
    """An empty folder for this test, the same on every rank."""
    store, key = core.create_or_get_global_tcp_store(), f"folder/{request.node.nodeid}"
    if dist.get_rank() == 0:
        (tmp_path / "shared").mkdir()
        store.set(key, str(tmp_path / "shared"))
    return Path(os.fsdecode(store.get(key)))


class _Layouts:
    """Entries can share a launch, so fleet starts anew whenever the entry changes."""

    def __init__(self, entries):
        self._entries = entries
        self._current = self._strategy = self.trainer_arguments = None
        self._groups = []  # those of the current layout

    def start_for(self, file):
        entry = entry_of(file, self._entries)
        if entry is not self._current:
            self._current, self._strategy, self.trainer_arguments = entry, None, None
            fleet.base.topology._HYBRID_PARALLEL_GROUP = None
            vars(fleet.fleet).pop("_hcg", None)
            if entry.layout or entry.trainer:
                self._start(entry)
        return self._strategy

    def _start(self, entry):
        if entry.trainer:
            from tests.support import real_ep

            real_ep.prepare()
        _wait_for_all(entry.name)
        if gloo.is_in_use():
            gloo.release(self._groups)
        earlier = gloo.all_groups()
        if entry.trainer:
            self.trainer_arguments = real_ep.start(entry.trainer)
        else:
            strategy = fleet.DistributedStrategy()
            strategy.hybrid_configs = {"dp_degree": 1} | entry.layout
            fleet.init(is_collective=True, strategy=strategy)
        self._groups = [group for group in gloo.all_groups() if group not in earlier]
        self._strategy = fleet.fleet._user_defined_strategy  # fleet works from a copy
        if gloo.is_in_use():
            avoid_missing_collectives(self._strategy)


def _wait_for_all(place):
    """Gloo gives up on a peer that is 30 s late, as one can be on a busy machine. A store waits."""
    store, key = core.create_or_get_global_tcp_store(), f"arrived/{place}"
    if store.add(key, 1) == dist.get_world_size():
        store.set(f"all_{key}", "1")
    store.wait(f"all_{key}")


def _leave_together():
    """Rank 0 serves the store, so it goes last."""
    store = core.create_or_get_global_tcp_store()
    if dist.get_rank() > 0:
        store.add("left", 1)
        return
    while store.add("left", 0) < dist.get_world_size() - 1:
        time.sleep(0.02)
