"""Times `pack` on routes beside one copy of the rank's share, and prints the table of the docs.

python tools/bench_packing.py [--sequences 256] [--tokens 131072] [--rounds 15]

Each time is the best of several rounds, and each round runs every contender.
"""

import argparse
import ctypes
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import paddle

from paddle_qb.parallel import PackingPlan, pack

LAYERS, TOP_K = 48, 8
BASELINE = "one copy of the rank's share"
CASES = [("uint8", 2), ("uint8", 4), ("uint8", 8), ("int16", 2), ("int16", 4), ("int16", 8)]


def loop_over_sequences(sequences: list[paddle.Tensor], cp_size: int) -> paddle.Tensor:
    """Rank 0's share in the usual way: pad each sequence, cut two chunks from it, join them."""
    chunks = []
    for sequence in sequences:
        if padding := -len(sequence) % (2 * cp_size):
            zeros = paddle.zeros([padding, *sequence.shape[1:]], sequence.dtype)
            sequence = paddle.concat([sequence, zeros])
        size = len(sequence) // (2 * cp_size)
        chunks += [sequence[:size], sequence[-size:]]
    return paddle.concat(chunks)


def contenders(lengths: np.ndarray, dtype: str, cp_size: int) -> dict[str, Callable]:
    """All are for rank 0, which has the most padding to write."""
    routes = np.random.default_rng(0).integers(0, 256, [lengths.sum(), LAYERS, TOP_K], dtype)
    joined = paddle.to_tensor(routes)
    sequences = [paddle.to_tensor(each) for each in np.split(routes, lengths.cumsum()[:-1])]
    place = {"cp_size": cp_size, "cp_rank": 0}
    plan = PackingPlan(lengths, **place)
    share = plan.pack(joined).values
    calls = {
        BASELINE: share.clone,
        "`plan.pack`, one tensor": lambda: plan.pack(joined).values,
        "`pack`, one tensor, with its plan": lambda: pack(joined, lengths=lengths, **place).values,
        "`plan.pack`, a list": lambda: plan.pack(sequences).values,
        "`pack`, a list, with its plan": lambda: pack(sequences, **place).values,
        "a loop over sequences": lambda: loop_over_sequences(sequences, cp_size),
    }
    for name, call in calls.items():
        assert np.array_equal(call().numpy(), share.numpy()), name
    return calls


def best_seconds(calls: dict[str, Callable], rounds: int) -> dict[str, float]:
    # On the CPU all the work is this thread's, and its own time leaves out other processes'.
    clock = time.thread_time if paddle.get_device() == "cpu" else time.perf_counter
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            for _ in range(3):  # so that each starts from the caches that it leaves itself
                started = clock()
                call()[:1].numpy()  # waits for a device
                best[name] = min(best[name], clock() - started)
    return best


def reuse_freed_memory() -> None:
    """As a GPU's allocator does. Faulting in fresh pages would swamp the copy, and flatter us."""
    m_trim_threshold, m_mmap_max = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(m_mmap_max, 0)
        mallopt(m_trim_threshold, 2**31 - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    reuse_freed_memory()
    rng = np.random.default_rng(0)
    shares = rng.dirichlet(np.full(options.sequences, 2.0))
    lengths = 1 + rng.multinomial(options.tokens - options.sequences, shares)

    columns = [best_seconds(contenders(lengths, *case), options.rounds) for case in CASES]
    print("| |", " | ".join(f"{dtype}, cp {cp_size}" for dtype, cp_size in CASES), "|")
    print("|---" * (len(CASES) + 1) + "|")
    for name in columns[0]:
        cells = [
            f"{each[name] * 1e3:.2f} ms"
            if name == BASELINE
            else f"{each[name] / each[BASELINE]:.1f}x"
            for each in columns
        ]
        print(f"| {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
