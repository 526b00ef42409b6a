import pytest

from paddle_qb.placement import layer_fit


@pytest.fixture
def short_search(monkeypatch):
    """For tests that are not about how good a fit is."""
    monkeypatch.setattr(layer_fit, "_ROUNDS_TIMES_SLOTS", 0)
