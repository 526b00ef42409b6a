"""Placement beside the experts as numbered and EPLB's rule, always on held-out micro-batches.

    python tools/bench_placement.py [PART...] [--deepseek FOLDER]

`granite` and `matmuls` need the router data in $PADDLE_QB_ROUTERS. `deepseek` needs a folder of
SGLang's JSON dumps of DeepSeek-V3, one for each workload. `moves` uses both where it has them.
"""

import argparse
import json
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
    grouped_loads,
    nodes_a_group,
    peak_of,
    simulated_loads,
)

GRANITE_RANKS, GRANITE_TOP_K, GRANITE_HIDDEN, GRANITE_WIDTH = 8, 8, 1024, 512
DRAWS = 3  # of the Granite micro-batches
HELD_OUT = 256
GROUPS, RANKS_PER_NODE = 8, 8
# Ranks and spare slots. All but the first and that of 64 ranks have DeepSeek's own 288 slots.
CLUSTERS = ((8, 0), (8, 4), (16, 2), (24, 2), (32, 1), (48, 1), (64, 1), (72, 1), (144, 1))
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


def on_nodes(seen, ranks, spare, groups=GROUPS):
    """By EPLB's rule, which is hierarchical where the nodes divide the groups, and fitted."""
    eplbs = by_mean_load(seen, ranks, spare, groups, ranks // RANKS_PER_NODE if groups > 1 else 1)
    return eplbs, fit(seen, ranks, spare, groups, ranks_per_node=RANKS_PER_NODE).slots


def nodes():
    header("Ranks, spare", "EPLB", "Fitted", "Nodes a group: EPLB", "Fitted")
    seen, unseen = np.split(grouped_loads(8, 128 + HELD_OUT), [128], axis=1)
    for ranks, spare in CLUSTERS:
        both = on_nodes(seen, ranks, spare)
        spreads = [f"{nodes_a_group(each, ranks // RANKS_PER_NODE):.1f}" for each in both]
        row(f"{ranks}, {spare}", *(peak_of(unseen, each, ranks) for each in both), *spreads)


def workloads_in(folder):
    """[workloads, MoE layers, 1, experts], as shares."""
    files = sorted(folder.glob("*.json"))
    totals = np.array([json.loads(file.read_text())["logical_count"] for file in files])
    totals = totals[:, totals[0].any(axis=1), None]
    return totals / totals.sum(axis=3, keepdims=True)


def deepseek(workloads):
    """Fitted on the totals of every third workload, and judged on those of each of the others."""
    header(
        *("Ranks, spare, groups", "As numbered", "Same: EPLB", "Fitted", "Other: EPLB", "Fitted"),
        *("Pairs behind", "At worst", "Nodes a group: EPLB", "Fitted"),
    )
    fitted = range(1, len(workloads), 3)
    is_same = np.eye(len(workloads), dtype=bool)[fitted]
    numbered = [range(workloads.shape[3])] * workloads.shape[1]
    for ranks, spare, groups in [*((*each, GROUPS) for each in CLUSTERS), (32, 1, 1), (64, 1, 1)]:
        both = [on_nodes(workloads[index], ranks, spare, groups) for index in fitted]
        both = np.swapaxes(both, 0, 1)
        peaks = np.array([[[peak_of(x, s, ranks) for x in workloads] for s in own] for own in both])
        behind = (peaks[1] / peaks[0] - 1)[~is_same]
        divides = workloads.shape[3] % ranks == 0
        row(
            f"{ranks}, {spare}, {groups}",
            np.mean([peak_of(x, numbered, ranks) for x in workloads]) if divides else "",
            *peaks[:, is_same].mean(axis=1),
            *peaks[:, ~is_same].mean(axis=1),
            f"{(behind > 0).sum()} of {len(behind)}",
            f"{behind.max():+.1%}",
            *(f"{nodes_a_group(np.vstack(own), ranks // RANKS_PER_NODE):.1f}" for own in both),
        )


def changes(workloads):
    """A name, the loads behind the start, the new ones, those to judge on, and `fit`'s options."""
    same, other = (np.split(simulated_loads(8, 600, 256, seed=n), 3, axis=1) for n in (0, 1))
    yield "simulated: another sample", *same, {"ranks": 32}
    yield "simulated: other loads", same[0], *other[:2], {"ranks": 32}
    if granite_file("granite-loads.npz"):
        even, odd = granite_loads("loads", one_domain=True)
        _, judged = granite_loads("loads", one_domain=True, seed=1)
        yield "Granite: other documents", even, odd, judged, {"ranks": GRANITE_RANKS}
        with np.load(granite_file("granite-loads.npz")) as data:
            loads, domain = data["loads"], data["domain"]
        prose, code = (loads[:, np.isin(domain, each)] for each in ((0, 1), (2, 3)))
        drawn = [
            own[:, granite_documents(own[0, :, 0], odd=odd, count=128, one_domain=False)].sum(2)
            for own, odd in ((prose, 0), (code, 0), (code, 1))
        ]
        yield "Granite: from prose to code", *drawn, {"ranks": GRANITE_RANKS}
    if workloads is not None:
        for ranks in (32, 72):
            options = {"ranks": ranks, "spare": 1, "num_groups": GROUPS, "ranks_per_node": 8}
            name = f"DeepSeek-V3 on {ranks} ranks: from prefill to decode"
            yield name, *workloads[[-1, 0, 3]], options


def moves(workloads):
    header("Change", "Start", "Fresh fit", "From the start", "Moved: fresh", "From the start")
    for name, before, after, unseen, options in changes(workloads):
        start = fit(before, **options)
        fits = [fit(after, **options), fit(after, start=start, **options)]
        peaks = [peak_of(unseen, each.slots, start.ranks) for each in (start, *fits)]
        row(name, *peaks, *(f"{x.moves_from(start).sum() / x.slots.size:.0%}" for x in fits))


def speed():
    """With as many micro-batches as `place` fits on when a run's sample is full."""
    header("Layers x experts", "Ranks", "Micro-batches", "CPU time", "From a start", "On new loads")
    for layers, experts, ranks, samples in ((58, 256, 32, 683), (92, 896, 64, 224)):
        first, second = np.split(simulated_loads(layers, 2 * samples, experts), 2, axis=1)
        start, seconds = None, []
        for loads in (first, second, simulated_loads(layers, samples, experts, seed=1)):
            began = time.process_time()
            placement = fit(loads, ranks, start=start)
            seconds.append(time.process_time() - began)
            start = start or placement
        row(f"{layers} x {experts}", ranks, samples, *(f"{each:.1f} s" for each in seconds))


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
    parts = {each.__name__: each for each in (granite, simulated, nodes, deepseek, moves)}
    parts |= {"matmuls": matmuls, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--deepseek", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    names = arguments.parts or list(parts)
    workloads = arguments.deepseek and workloads_in(arguments.deepseek)
    if unknown := set(names) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in names:
        if name in ("granite", "matmuls") and not granite_file("granite-logits.npz"):
            print(f"Skipped {name}: $PADDLE_QB_ROUTERS does not name the router data's folder.")
        elif name == "deepseek" and workloads is None:
            print("Skipped deepseek: --deepseek names no folder.")
        elif name in ("deepseek", "moves"):
            parts[name](workloads)
        else:
            parts[name]()


if __name__ == "__main__":
    main()
