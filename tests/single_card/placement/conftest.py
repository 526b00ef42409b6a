import pytest

from paddle_qb.placement import fitting


@pytest.fixture
def short_search(monkeypatch):
    """For tests that are not about how good a fit is."""
    monkeypatch.setattr(fitting, "_ROUNDS_TIMES_SLOTS", 0)
