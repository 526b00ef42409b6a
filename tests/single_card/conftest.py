import pytest


@pytest.fixture
def fleet_for_resuming(monkeypatch):
    """The Trainer loads its checkpoints only after `fleet.init`, which Paddle cannot undo."""
    from paddle.distributed import fleet

    monkeypatch.setattr(fleet.base.topology, "_HYBRID_PARALLEL_GROUP", None)
    before = dict(vars(fleet.fleet))
    fleet.init(is_collective=True)
    yield
    vars(fleet.fleet).clear()
    vars(fleet.fleet).update(before)
