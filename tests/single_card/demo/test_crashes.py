"""A crash loses only the steps since the last whole checkpoint."""

import itertools
import multiprocessing
import random
import re
import signal

import pytest

from paddle_qb.demo.checkpoint import read_checkpoint
from tests.single_card.demo.doomed import train_until_killed
from tests.single_card.demo.tiny import SETTINGS, checkpoints, logged_losses, train, write_inputs

pytestmark = pytest.mark.slow

STEPS = 24
# Where to kill, and within how many calls there.
PLACES = {"paddle_qb": 1500, "zipfile": 1000, "_writing.py": 30, "run_log.py": 30}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    config = write_inputs(folder, steps=STEPS)
    train(folder / "run", "--config", config)
    return config, checkpoints(folder / "run")[-1].read_bytes(), logged_losses(folder / "run")


def run_killed(*arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["paddle", "paddle_qb.demo.loop"])  # imported only once
    process = context.Process(target=train_until_killed, args=arguments, daemon=True)
    process.start()
    process.join(timeout=300)
    return process.exitcode


def cut(path, rng):
    path.write_bytes(path.read_bytes()[: rng.randrange(path.stat().st_size)])


@pytest.mark.parametrize("seed", [0, 1])
def test_killed_again_and_again_it_ends_as_if_never(tmp_path, unbroken, seed):
    config, last_checkpoint, losses = unbroken
    rng, out, printed = random.Random(seed), tmp_path / "run", tmp_path / "printed"
    saved, exits = 0, []
    for saves, (part, calls) in itertools.product([0, 1], PLACES.items()):
        options = ["--config", config, *(["--resume"] if (out / "checkpoints").exists() else [])]
        exits.append(run_killed(out, options, printed, part, rng.randint(1, calls), saves))

        shown = [int(step) for step in re.findall(rf"(\d+)/{STEPS}", printed.read_text())]
        assert all(step > saved for step in shown)
        saved = max((read_checkpoint(path).step for path in checkpoints(out)), default=0)
        assert all(step <= saved + SETTINGS["checkpoint_every"] for step in shown)
        assert not saved or logged_losses(out)[:saved] == losses[:saved]

    assert saved > 0
    assert exits[:4] == [-signal.SIGKILL] * 4
    assert set(exits) <= {-signal.SIGKILL, 0}  # the run may finish before the last kills
    assert train(out, "--resume") == 0
    assert checkpoints(out)[-1].read_bytes() == last_checkpoint
    assert logged_losses(out) == losses
    assert not list(out.rglob("*.partial"))


@pytest.mark.parametrize(
    ("damaged", "message"),
    [(0, "after step 10 of"), (1, "after step 8 of"), (2, "starting again from step 0")],
)
def test_checkpoints_and_logs_cut_short(tmp_path, unbroken, capsys, our_warnings, damaged, message):
    config, last_checkpoint, losses = unbroken
    rng, out = random.Random(damaged), tmp_path / "run"
    train(out, "--config", config, "--steps", 10)
    for path in [*checkpoints(out)[::-1][:damaged], *sorted(out.glob("*.jsonl"))]:
        cut(path, rng)
    kept = logged_losses(out)

    assert train(out, "--resume", "--steps", STEPS) == 0
    assert message in capsys.readouterr().out
    assert sum("cut short or damaged" in warning for warning in our_warnings()) == damaged
    assert checkpoints(out)[-1].read_bytes() == last_checkpoint
    assert logged_losses(out) == sorted({*kept, *losses[(10, 8, 0)[damaged] :]})
