"""The pytest plugin through which each rank tells tools/run_tests.py what happened.

Events are written as they happen, so that they outlast a rank that crashes or is killed.
"""

import json
import os
import time
from pathlib import Path

import pytest

_CAPTURED_CHARACTERS = 2000  # fleet logs enough to bury a traceback


def read_events(folder, rank):
    """The rank's events: `kind` is started, passed, failed, skipped or deselected."""
    path = folder / f"events.{rank}"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) | {"rank": rank} for line in lines]


def pytest_addoption(parser):
    parser.addoption("--events-folder", type=Path)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    folder, rank = config.option.events_folder, os.environ.get("PADDLE_TRAINER_ID", "0")
    config.option.basetemp = folder / f"tmp{rank}"  # pytest empties it, so ranks cannot share one
    config.pluginmanager.register(_EventWriter(folder / f"events.{rank}"))


class _EventWriter:
    def __init__(self, path):
        self.path = path
        self.clock = time.time  # a test may replace it

    def pytest_deselected(self, items):
        if items:
            self._write("deselected", "")

    def pytest_collectreport(self, report):
        if not report.passed:
            self._write(report.outcome, report.nodeid, report.longreprtext)

    def pytest_runtest_logstart(self, nodeid):
        self._write("started", nodeid)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            captured = [
                f"--- {title}\n{text[-_CAPTURED_CHARACTERS:]}"
                for title, text in report.sections
                if title.endswith(report.when)
            ]
            self._write("failed", report.nodeid, "\n".join([report.longreprtext, *captured]))
        elif report.skipped or report.when == "call":
            self._write(report.outcome, report.nodeid)

    def _write(self, kind, test, text=""):
        event = {"kind": kind, "test": test, "text": text, "time": self.clock()}
        with self.path.open("a") as events:
            print(json.dumps(event), file=events)
