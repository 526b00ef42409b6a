"""Placement beside the experts as numbered and EPLB's rule, always on held-out micro-batches.

    python tools/bench_placement.py [granite] [simulated] [matmuls] [speed]

`granite` and `matmuls` need the router data in $PADDLE_QB_ROUTERS.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from paddle_qb.placement import fit
from tests.support.expert_loads import (
    by_mean_load,
    granite_documents,
    granite_file,
    granite_loads,
    peak_of,
    simulated_loads,
)

GRANITE_RANKS, GRANITE_TOP_K, GRANITE_HIDDEN, GRANITE_WIDTH = 8, 8, 1024, 512
DRAWS = 3  # of the Granite micro-batches
HELD_OUT = 256
SIMULATED = {
    "move together": {},
    "move together, equal means": {"skew": 0},
    "independent": {"together": 0},
    "independent, equal means": {"together": 0, "skew": 0},
}


def row(*cells):
    print("|", " | ".join(f"{x:.3f}" if isinstance(x, float) else str(x) for x in cells), "|")
    sys.stdout.flush()


def header(*names):
    print()
    row(*names)
    print("|---" * len(names) + "|")


def placements(seen, ranks, spare=0):
    """As numbered, by EPLB's rule, and fitted."""
    numbered = np.tile(np.arange(seen.shape[2]), (len(seen), 1))
    return numbered, by_mean_load(seen, ranks, spare), fit(seen, ranks, spare).slots


def peaks(seen, unseen, ranks, spare=0):
    return [peak_of(unseen, slots, ranks) for slots in placements(seen, ranks, spare)]


def granite():
    header("Loads", "Micro-batch", "As numbered", "EPLB", "Fitted", "EPLB, spare", "Fitted, spare")
    for key, name in (("loads", "as trained"), ("balanced_loads", "balanced")):
        for one_domain in (False, True):
            draws = [granite_loads(key, one_domain=one_domain, seed=n) for n in range(DRAWS)]
            figures = [peaks(*x, GRANITE_RANKS) + peaks(*x, GRANITE_RANKS, 1)[1:] for x in draws]
            row(name, "one domain" if one_domain else "mixed", *np.mean(figures, axis=0))


def simulated():
    header(
        "Experts, ranks", "Samples", "Loads", "As numbered", "EPLB", "Fitted", "Of EPLB's excess"
    )
    for experts, ranks, layers in ((256, 32, 8), (896, 64, 4)):
        for samples in (16, 128):
            for name, options in SIMULATED.items():
                loads = simulated_loads(layers, samples + HELD_OUT, experts, **options)
                now, eplb, ours = peaks(loads[:, :samples], loads[:, samples:], ranks)
                row(f"{experts}, {ranks}", samples, name, now, eplb, ours, (ours - 1) / (eplb - 1))


def speed():
    """With as many micro-batches as `place` fits on when a run's sample is full."""
    header("Layers x experts", "Ranks", "Micro-batches", "Wall time", "CPU time")
    for layers, experts, ranks, samples in ((58, 256, 32, 683), (92, 896, 64, 224)):
        loads = simulated_loads(layers, samples, experts)
        wall, cpu = time.perf_counter(), time.process_time()
        fit(loads, ranks)
        seconds = time.perf_counter() - wall, time.process_time() - cpu
        row(f"{layers} x {experts}", ranks, samples, *(f"{each:.0f} s" for each in seconds))


def matmuls(tokens_a_document=256, micro_batches=6):
    """A rank runs its experts in turn. The figures are relative to the experts as numbered."""
    with np.load(granite_file("granite-logits.npz")) as data:
        logits, domain = data["logits"][:, :, :tokens_a_document].astype(np.float32), data["domain"]
    routes = np.argsort(-logits, axis=-1)[..., :GRANITE_TOP_K]  # [layers, documents, tokens, k]
    loads = (routes[..., None] == np.arange(logits.shape[-1])).sum(axis=(2, 3))
    seen = loads[:, granite_documents(domain, odd=0, count=192, one_domain=False)].sum(axis=2)
    unseen = granite_documents(domain, odd=1, count=micro_batches, one_domain=False)
    experts, candidates = Experts(logits.shape[-1]), placements(seen, GRANITE_RANKS)

    totals = np.zeros((len(candidates), 2))
    for layer in range(len(routes)):
        for documents in unseen:
            chosen = routes[layer, documents].reshape(-1, GRANITE_TOP_K)
            load = loads[layer, documents].sum(axis=0)
            # All placements share one timing of each expert, so that noise favours none.
            work = np.stack([load, np.min([experts.seconds(chosen) for _ in range(2)], axis=0)])
            for index, slots in enumerate(candidates):
                totals[index] += work[:, slots[layer]].reshape(2, GRANITE_RANKS, -1).sum(2).max(1)
    header("Placement", "Busiest rank's tokens", "Slowest rank's time", "Of the gain in tokens")
    counts, seconds = (totals / totals[0]).T
    for index, name in ((1, "EPLB"), (2, "Fitted")):
        row(
            name, counts[index], seconds[index], f"{(1 - seconds[index]) / (1 - counts[index]):.0%}"
        )


class Experts:
    """SwiGLU experts of Granite's size, forward in float32, on one thread."""

    def __init__(self, count):
        import paddle

        self.paddle = paddle
        self.up = [paddle.randn([GRANITE_HIDDEN, 2 * GRANITE_WIDTH]) / 32 for _ in range(count)]
        self.down = [paddle.randn([GRANITE_WIDTH, GRANITE_HIDDEN]) / 32 for _ in range(count)]

    def seconds(self, chosen):
        """Each expert's time on its tokens of `chosen [tokens, k]`."""
        hidden, seconds = self.paddle.randn([len(chosen), GRANITE_HIDDEN]), np.zeros(len(self.up))
        for expert in np.unique(chosen):
            tokens = hidden[self.paddle.to_tensor(np.flatnonzero((chosen == expert).any(axis=1)))]
            start = time.process_time()
            gate, value = (tokens @ self.up[expert]).chunk(2, axis=1)
            (self.paddle.nn.functional.silu(gate) * value) @ self.down[expert]
            seconds[expert] = time.process_time() - start
        return seconds


def main():
    parts = {each.__name__: each for each in (granite, simulated, matmuls, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in names:
        if name in ("granite", "matmuls") and not granite_file("granite-logits.npz"):
            print(f"Skipped {name}: $PADDLE_QB_ROUTERS does not name the router data's folder.")
        else:
            parts[name]()


if __name__ == "__main__":
    main()
