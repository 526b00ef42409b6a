import gc
import logging
import sys

import pytest

from paddle_qb.log import forget_warnings


@pytest.fixture
def our_warnings(caplog):
    """A function that returns the warnings that the package has logged in this test."""
    forget_warnings()
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name.startswith("paddle_qb") and record.levelno == logging.WARNING
    ]


@pytest.fixture(autouse=True)
def _grad_stays_on():
    """With grad left off, later tests of backward would pass or fail for the wrong reason."""
    yield
    assert "paddle" not in sys.modules or sys.modules["paddle"].is_grad_enabled()


@pytest.fixture(autouse=True)
def _quick_collections():
    """A Trainer collects garbage at each save, and would walk all that is imported every time."""
    gc.collect()
    gc.freeze()
