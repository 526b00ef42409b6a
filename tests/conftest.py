import logging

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
