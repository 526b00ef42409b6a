"""public_api.txt lists what is exported, so that no change to it goes unnoticed."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_qb import cli
from paddle_qb.balance.replay import Replay
from paddle_qb.balance.replay_recording import Recording
from paddle_qb.balance.stats import StepStats
from tests.support.launch import ROOT

PINNED = Path(__file__).with_name("public_api.txt")
PACKAGES = ["", ".callbacks", ".cli", ".log", ".parallel", ".placement", ".report"]
PACKAGES += [".stragglers", ".stragglers.remedies", ".telemetry"]
RETURNED = [StepStats, Recording, Replay]  # not exported, but handed to users


def exports():
    for package in PACKAGES:
        module = importlib.import_module(f"paddle_qb{package}")
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def members(name, cls):
    fields = (
        [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    for member in sorted({*vars(cls), *fields}):
        value = getattr(cls, member, None)
        if not member.startswith("_") and not member.startswith("on_") and member != "extra_repr":
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def command_lines():
    (commands,) = (a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        for action in parser._actions[1:]:
            yield f"paddle-qb {name} {' '.join(action.option_strings) or action.dest.upper()}"


def public_api():
    for name, value in exports():
        yield name if isinstance(value, enum.EnumMeta) else name + signature(value)
        if inspect.isclass(value):
            yield from members(name, value)
    for cls in RETURNED:
        yield from members(cls.__name__, cls)
    yield from command_lines()


def test_names_and_signatures_are_as_pinned():
    assert list(public_api()) == PINNED.read_text().splitlines()


def test_no_other_module_exports_anything():
    files = [path for path in (ROOT / "paddle_qb").rglob("*.py") if "__all__" in path.read_text()]
    assert len(files) == len(PACKAGES)


def test_every_export_is_in_the_docs():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name, _ in exports() if f"`{name.rpartition('.')[2]}" not in page] == []


WITHOUT_PADDLE = """
import sys
sys.modules["paddle"] = None
import paddle_qb.cli, paddle_qb.report, paddle_qb.stragglers, paddle_qb.telemetry
paddle_qb.report.write_report, paddle_qb.stragglers.diagnose, paddle_qb.telemetry.reduce_gathered
assert paddle_qb.cli.main(["doctor"]) == 2
paddle_qb.Balancer
"""


@pytest.mark.slow
def test_without_paddle_file_readers_load_and_the_rest_says_how_to_get_it():
    command = [sys.executable, "-c", WITHOUT_PADDLE]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr.splitlines()
    assert lines[0].startswith("paddle-qb doctor: paddle_qb needs PaddlePaddle")
    assert lines[-1].startswith("ModuleNotFoundError: paddle_qb needs PaddlePaddle")
