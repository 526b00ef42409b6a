"""A run small enough to train in a blink, and ways to look at what it left."""

import yaml

from paddle_qb.cli import main
from paddle_qb.telemetry.run_log import read_records

SETTINGS = {
    "steps": 8,
    "num_layers": 1,
    "hidden_size": 8,
    "expert_size": 4,
    "num_experts": 4,
    "top_k": 2,
    "sequence_length": 8,
    "batch_size": 8,
    "warmup_steps": 2,
    "checkpoint_every": 2,
    "log_every": 3,
}
TEXT = "".join(f"{number} times {number} is {number**2}.\n" for number in range(30))


def write_inputs(folder, **changes):
    """Write a text and a config that names it, and return the config's path."""
    (folder / "text.txt").write_text(TEXT)
    path = folder / "tiny.yaml"
    path.write_text(yaml.safe_dump(SETTINGS | {"text": "text.txt"} | changes))
    return path


def train(out, *options):
    return main(["train", "--out", str(out), *map(str, options)])


def checkpoints(out):
    return sorted((out / "checkpoints").glob("step-*.npz"))


def logged_losses(out):
    return [(each["step"], each["values"]["loss"]) for each in read_records(out, ["metrics"])]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
