"""Time and memory of `paddle-qb renumber`, beside a plain copy of the same checkpoint.

Without arguments it makes a checkpoint of stacked experts, the layout with the largest tensors.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from paddle_qb.checkpoints.blocks import find_blocks
from paddle_qb.checkpoints.folders import config_of, weights_of
from paddle_qb.checkpoints.layer_names import layers_of
from paddle_qb.checkpoints.structure import Structure
from paddle_qb.placement import Placement

ROOT = Path(__file__).resolve().parents[1]
EXPERTS, HIDDEN = 128, 2048


def write_stacked(folder, gibibytes):
    width = int(gibibytes * 2**30 / (EXPERTS * HIDDEN))
    tensors = {
        "mlp.experts.down_proj": np.zeros((EXPERTS, width, HIDDEN), np.uint8),
        "mlp.gate.weight": np.zeros((EXPERTS, HIDDEN), np.float32),
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "qwen3_moe"}')


def random_placement(checkpoint):
    config, rng = config_of(checkpoint), np.random.default_rng(0)
    layers = layers_of(find_blocks(weights_of(checkpoint), Structure(config))[0])
    groups = np.arange(layers[0].block.num_experts).reshape(config.num_groups, -1)
    slots = [rng.permuted(groups, axis=1).ravel() for _ in layers]
    return Placement(slots, 1, config.num_groups, [layer.name for layer in layers])


def measured(*command):
    """Seconds until the command's files are on the disk, and its peak memory in MB."""
    os.sync()
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    os.sync()
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", nargs="?", type=Path, help="a folder to use instead")
    parser.add_argument("--gibibytes", type=float, default=2, help="of the stacked experts")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        source = (arguments.checkpoint or scratch / "source").resolve()
        if not arguments.checkpoint:
            source.mkdir()
            # In a process of its own, as a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_stacked, source, arguments.gibibytes).result()
        random_placement(source).save(scratch / "placement.json")
        copying, _ = measured("cp", "-rL", "--reflink=never", source, scratch / "copy")
        command = sys.executable, "-m", "paddle_qb", "renumber", source
        seconds, memory = measured(
            *command, "--placement", scratch / "placement.json", "--out", scratch / "placed"
        )
        sizes = [tensor.size * tensor.dtype.itemsize / 1e6 for tensor in weights_of(source)]
    print(f"checkpoint {sum(sizes):,.0f} MB, largest tensor {max(sizes):,.0f} MB")
    print(f"peak memory {memory:,.0f} MB; {seconds:.1f} s, {seconds / copying:.2f} x a plain copy")


if __name__ == "__main__":
    main()
