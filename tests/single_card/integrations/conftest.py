import pytest
from paddle.distributed import fleet


@pytest.fixture
def with_fleet(monkeypatch):
    """The Trainer handles its checkpoints only after `fleet.init`, which Paddle cannot undo."""
    monkeypatch.setattr(fleet.base.topology, "_HYBRID_PARALLEL_GROUP", None)
    before = dict(vars(fleet.fleet))
    fleet.init(is_collective=True)
    yield
    vars(fleet.fleet).clear()
    vars(fleet.fleet).update(before)
