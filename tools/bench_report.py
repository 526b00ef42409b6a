"""Size, time and memory of `paddle-qb report` on a very large run.

The loads are simulated, but the log and its full sample of micro-batches come from the real
writer with its default settings.

With `--verdicts`, it checks the verdicts of runs on Granite's scores instead. That needs the router
data in $PADDLE_QB_ROUTERS.
"""

import argparse
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from paddle_qb.telemetry.balance_stream import BalanceStream
from paddle_qb.telemetry.run_log import RunLogWriter

ROOT = Path(__file__).resolve().parents[1]
LOG_EVERY = 10
TOKENS = 1 << 22
TOP_K = 16
POOL = 211  # different sets of loads; a prime, so that the logged steps meet all of them
SPIKE_EVERY = 4999
RANKS = 64
MICRO_BATCHES = 16
SAMPLED_STEPS = 1000  # The sample keeps only the last steps, so the others need none.
DOMAINS = 6


class Model:
    """Noisy loads and drifting biases, which compress badly, with spikes and dead experts."""

    def __init__(self, layers: int, experts: int, steps: int) -> None:
        self.random = np.random.default_rng(0)
        self.names = [f"model.layers.{index}.mlp.gate.balancer" for index in range(layers)]
        self.shape = (layers, experts)
        self.steps = steps
        self.drift = self.random.normal(0, 0.05, (2, *self.shape))
        self.domains = np.exp(self.random.normal(0, 0.3, (layers, DOMAINS, experts)))
        self.pool = [self._loads(0.03) for _ in range(POOL)]

    def loads(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        return self.pool[step % POOL] if step % SPIKE_EVERY > 1 else self._loads(0.3)

    def micro_batches(self) -> list[np.ndarray]:
        """Each is of one domain, so that placing gains and the report has to predict how much."""
        shares = self.domains[:, self.random.integers(DOMAINS, size=MICRO_BATCHES)]
        shares /= self.domains.mean(axis=1, keepdims=True)
        return list(self.random.poisson(shares * TOKENS * TOP_K / self.shape[1] / MICRO_BATCHES))

    def _loads(self, noise: float) -> tuple[np.ndarray, np.ndarray]:
        shares = np.exp(noise * self.random.standard_normal(self.shape, np.float32))
        load = (shares * TOKENS * TOP_K / self.shape[1]).astype(np.int32)
        load[-1, :3] = 0
        return load, load.max(axis=1) / load.mean(axis=1) - 1


class Stats:
    """What the writer reads of `StepStats`."""

    def __init__(self, model: Model, step: int) -> None:
        layers = len(model.names)
        self._model, self._step = model, step
        self.names = model.names
        self.load, self.max_vio = model.loads(step)
        self.tokens = np.full(layers, TOKENS)
        self.idle_experts = 3 * (np.arange(layers) == layers - 1)
        self.gain, self.bias_change = model.random.uniform(0.1, 1, (2, layers)) * [[1], [1e-3]]
        self.bad_rows, self.skipped = np.zeros(layers, int), np.zeros(layers, bool)
        self.updated = self.has_bias = np.ones(layers, bool)
        self.observed = self.trained = np.zeros(layers, bool)
        self.num_groups = self.top_groups = np.ones(layers, int)
        self.expert_parallel, self.expert_parallel_assumed, self.rank_peak_note = RANKS, False, None
        # A real log has a shadow's MaxVio only for observed layers; here it adds to the size.
        self.rerouted, self.shadow_max_vio = model.random.uniform(0.01, 0.1, (2, layers))
        self.rank_peak = model.random.uniform(1.15, 1.2, layers)
        self.slots = self.copies = [None] * layers
        self.unplaced_rank_peak = np.full(layers, np.nan)
        if step % LOG_EVERY:  # A job measures it only at log steps.
            self.rank_peak[:] = np.nan
        is_sampled = step % LOG_EVERY == 0 and step > model.steps - SAMPLED_STEPS
        self.micro_batches = model.micro_batches() if is_sampled else None

    @cached_property
    def bias(self) -> np.ndarray:
        start, drift = self._model.drift
        noise = self._model.random.normal(0, 0.005, self._model.shape)
        return start + drift * self._step / self._model.steps + noise


def write_log(folder: Path, model: Model) -> None:
    place = {"stage": 0, "stages": 1}
    first: Any = Stats(model, 1)
    stream = BalanceStream(RunLogWriter(folder, "balance-0"), first, every=LOG_EVERY, place=place)
    metrics = RunLogWriter(folder, "metrics-0")
    for step in range(1, model.steps + 1):
        stats: Any = Stats(model, step)
        stream.add(step, stats, is_log_step=step % LOG_EVERY == 0)
        loss = 1.5 + 10 * step**-0.3 + model.random.normal(0, 0.02)
        metrics.append("metrics", step, values={"loss": loss})
    stream.close()
    metrics.close()


def megabytes(files: Iterable[Path]) -> float:
    return sum(path.stat().st_size for path in files) / 1e6


def check_verdicts() -> None:
    """On other seeds than the tests use."""
    from tests.support.granite_runs import KINDS, disagreements, write_granite_run

    print("| Runs | Verdicts with every figure and step right |\n|---|---|")
    cases = list(itertools.product((40, 100, 250, 500, 1000), range(30, 36)))
    for kind in KINDS:
        right = 0
        for steps, seed in cases:
            with tempfile.TemporaryDirectory() as folder:
                truth = write_granite_run(folder, kind, steps, seed)
                if wrong := disagreements(Path(folder), truth):
                    print(f"{kind}, {steps} steps, seed {seed}: {wrong}", file=sys.stderr)
                right += not wrong
        print(f"| {kind} | {right} of {len(cases)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=92)
    parser.add_argument("--experts", type=int, default=896)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="keep the log and the page here, for reuse")
    parser.add_argument("--verdicts", action="store_true", help="check verdicts on Granite")
    arguments = parser.parse_args()
    if arguments.verdicts:
        check_verdicts()
        return
    layers, experts, steps = arguments.layers, arguments.experts, arguments.steps
    with tempfile.TemporaryDirectory() as scratch:
        run = (arguments.keep or Path(scratch)).resolve() / "large"
        page = run.with_suffix(".html")
        if not run.exists():
            write_log(run, Model(layers, experts, steps))
        start = time.perf_counter()
        command = [sys.executable, "-m", "paddle_qb", "report", run, "-o", page]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=ROOT)
        seconds = time.perf_counter() - start
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        row = {
            "Layers x experts x steps": f"{layers} x {experts} x {steps:,}",
            "Log": f"{megabytes(run.glob('*.jsonl')):.0f} MB",
            "Sample": f"{megabytes(run.rglob('*.npz')):.0f} MB",
            "Page": f"{megabytes([page]):.1f} MB",
            "Wall time": f"{seconds:.0f} s",
            "CPU time": f"{usage.ru_utime + usage.ru_stime:.0f} s",
            "Peak memory": f"{usage.ru_maxrss * 1024 / 1e6:.0f} MB",
        }
    print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|\n| {' | '.join(row.values())} |")


if __name__ == "__main__":
    main()
