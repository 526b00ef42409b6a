"""Measures the all-reduce around a late rank, and prints tables for docs/benchmarks.md.

    python tools/bench_late_rank.py [--ranks 4]

The first table counts the schedule's transfers. The second times real ranks, of which one sleeps.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from paddle_qb.stragglers.plan.late_rank import rounds_after_arrival  # noqa: E402
from tests.support.launch import launch  # noqa: E402

COUNTED_RANKS = (2, 3, 4, 6, 8, 16, 24, 64, 100, 256)
MEBIBYTES = (1 / 16, 4, 64)
REPEATS = 9


def print_counts() -> None:
    print("| Ranks | Rounds after arrival | A ring's | Tensors sent | A ring's | Ring over ours |")
    print("|---" * 6 + "|")
    for ranks in COUNTED_RANKS:
        ours, ring = rounds_after_arrival(ranks), 2 * (ranks - 1)
        sent, ring_sent = ours / (ranks - 1), ring / ranks
        figures = f"{ours} | {ring} | {sent:.2f} | {ring_sent:.2f} | {ring_sent / sent:.2f}x"
        print(f"| {ranks} | {figures} |")


def print_times(ranks: int) -> None:
    run = launch(Path(__file__).resolve(), "--as-rank", ranks=ranks, timeout=300)
    print(f"\n| float32 on {ranks} ranks | {run.backend}'s own | Right guess | Wrong guess |")
    print("|---" * 4 + "|")
    print("\n".join(line for line in run.logs[0].splitlines() if line.startswith("|")))


def measure_as_rank() -> None:
    import paddle
    import paddle.distributed as dist

    from paddle_qb.stragglers.remedies import all_reduce_around

    def seconds_after_arrival(reduce: Callable[..., object], tensor: object, delay: float) -> float:
        """Until the last rank is done. All ranks are on one host, and so share a clock."""
        dist.barrier()
        time.sleep(delay * (dist.get_rank() == late))
        began = time.monotonic()
        reduce(tensor)
        tensor[:1].numpy()  # waits for the device
        spans: list[tuple[float, float]] = []
        dist.all_gather_object(spans, (began, time.monotonic()))
        return max(end for _, end in spans) - spans[late][0]

    dist.init_parallel_env()
    late = dist.get_world_size() - 1
    ways = [dist.all_reduce, *(partial(all_reduce_around, late_rank=one) for one in (late, 0))]
    for size in MEBIBYTES:
        tensor = paddle.zeros([int(size * (1 << 18))], "float32")
        # Late enough for the others to finish their part, however slow the machine is.
        delay = 0.02 + max(seconds_after_arrival(way, tensor, 0) for way in ways)
        runs = [[seconds_after_arrival(way, tensor, delay) for way in ways] for _ in range(REPEATS)]
        own, *ours = (1e3 * statistics.median(times) for times in zip(*runs, strict=True))
        cells = " | ".join(f"{took:.1f} ms ({took / own:.2f}x)" for took in ours)
        print(f"| {size:g} MiB | {own:.1f} ms | {cells} |")
    dist.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=range(2, 17), default=4, metavar="2..16")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        measure_as_rank()
    else:
        print_counts()
        print_times(arguments.ranks)
