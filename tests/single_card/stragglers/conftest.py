import pytest


@pytest.fixture
def short_search(monkeypatch):
    """For tests of what a schedule must be, rather than of how good it is."""
    monkeypatch.setattr("paddle_qb.stragglers.plan.reshape._BUDGET", 4000)
