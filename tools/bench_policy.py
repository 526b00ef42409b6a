"""Live placement without a job: its policy on replayed loads, and the split's time.

    python tools/bench_policy.py [moves] [copies] [deciding] [split]

`moves` and `copies` need the router data in $PADDLE_QB_ROUTERS. Their figures are the busiest
rank's load over the mean rank's, on documents that the policy never saw.
"""

import argparse
import functools
import itertools
import os
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench_placement import DRAWS, header, row

from paddle_qb.placement import fit
from paddle_qb.placement.copies import traffic
from paddle_qb.placement.policy import MOST_SAMPLES, decide
from paddle_qb.placement.shape import Shape
from tests.support.expert_loads import granite_file, simulated_loads
from tests.support.live_placement import CODE, PROSE, granite_steps, peak_under, replay

LOADS = {"loads": "as trained", "balanced_loads": "balanced"}
EXPERTS, RANKS, STEPS, UNSEEN_STEPS = 32, 8, 760, 32
SETTLED = 4  # refits, which end with step 120
WIDE, TOKENS, TOP_K, RANKS_PER_NODE, ROUNDS = 256, 8192, 8, 8, 15


def replayed(loads, ranks=RANKS, spare=0):
    """By refit, and then by layer."""
    return list(zip(*(replay(each, Shape(EXPERTS, ranks), spare) for each in loads), strict=True))


def peak_after(refit, unseen):
    return peak_under(unseen, [each.table for each in refit])


def offline_peak(seen, unseen):
    slots = fit(seen[:, :MOST_SAMPLES], RANKS).slots
    return peak_under(unseen, slots.reshape(len(seen), RANKS, -1))


def late_changes(runs):
    late = [each.changes for refits in runs for refit in refits[SETTLED:] for each in refit]
    return f"{sum(late)} of {len(late)}"


def steady(ranks=RANKS, spare=0, **options):
    """For each draw: the loads, the unseen ones, and the refits."""
    for seed in range(DRAWS):
        loads = granite_steps(STEPS, seed=seed, **options)
        unseen = granite_steps(UNSEEN_STEPS, odd=1, seed=seed, **options)
        yield loads, unseen, replayed(loads, ranks, spare)


def moves():
    header(
        *("Loads", "Micro-batch", "Offline fit", "After step 8", "After step 120"),
        *("Worst draw, over offline", "Later refits that move"),
    )
    for key, name in LOADS.items():
        for one_domain in (False, True):
            draws = list(steady(key=key, one_domain=one_domain))
            peaks = np.array(
                [
                    [
                        offline_peak(loads, unseen),
                        *(peak_after(x[i], unseen) for i in (0, SETTLED - 1)),
                    ]
                    for loads, unseen, x in draws
                ]
            )
            kind, worst = "one domain" if one_domain else "mixed", (peaks[:, 2] - peaks[:, 0]).max()
            row(name, kind, *peaks.mean(axis=0), worst, late_changes(x for *_, x in draws))

    header("From prose to code at step", "Offline fit", "Before", "Refit at 376", "At 504")
    for change in (248, 300, 350):
        figures = []
        for seed in range(DRAWS):
            mixed = functools.partial(granite_steps, one_domain=False, seed=seed)
            prose, code = mixed(change, domains=PROSE), mixed(504 - change, domains=CODE)
            unseen, refits = (
                mixed(UNSEEN_STEPS, odd=1, domains=CODE),
                replayed(np.hstack([prose, code])),
            )
            figures.append(
                [offline_peak(code, unseen), *(peak_after(x, unseen) for x in refits[-3:])]
            )
        row(change, *np.mean(figures, axis=0))


def copies():
    header(
        *("Loads", "Ranks", "Spare slots", "After step 8", "After step 120", "Worst draw"),
        *("Most copies that a rank sends or gets", "Later refits that change"),
    )
    for key, name in LOADS.items():
        for ranks, spare in itertools.product((8, 16), (0, 1, 2)):
            draws = list(steady(ranks, spare, key=key))
            peaks = np.array([[peak_after(x[i], y) for i in (0, SETTLED - 1)] for _, y, x in draws])
            tables = (each.table for *_, refits in draws for each in refits[-1])
            most = max(traffic(*np.hsplit(each, [EXPERTS // ranks])) for each in tables)
            changes = late_changes(x for *_, x in draws)
            row(name, ranks, spare, *peaks.mean(axis=0), peaks[:, 1].max(), most, changes)


def wide_loads(layers):
    """Simulated: those to decide on, and those to judge on."""
    loads = simulated_loads(layers, MOST_SAMPLES + 128, WIDE, skew=0.8, together=0.5)
    return np.split(loads, [MOST_SAMPLES], axis=1)


def decided(loads, ranks, spare):
    """The table after a job's first refit."""
    home, none = np.arange(WIDE), np.full((ranks, spare), -1)
    decision = decide(loads, home, Shape(WIDE, ranks), 1, 0, none)
    slots = home if decision.slots is None else decision.slots
    return np.hstack([slots.reshape(ranks, -1), decision.copies])


def deciding(layers=4):
    header("Ranks, spare slots", "As numbered", "Decided", "CPU time a layer")
    seen, unseen = wide_loads(layers)
    for ranks, spare in itertools.product((32, 64), (0, 1, 2)):
        start = time.process_time()
        tables = [decided(each, ranks, spare) for each in seen]
        seconds = f"{(time.process_time() - start) / layers:.2f} s"
        numbered = peak_under(unseen, [np.arange(WIDE).reshape(ranks, -1)] * layers)
        row(f"{ranks}, {spare}", numbered, peak_under(unseen, tables), seconds)


def split():
    """Solving is a call on one token. The whole call also counts and assigns 8,192 tokens' ids."""
    import bench
    import paddle

    from paddle_qb.kernels.split import Split
    from tests.support.cases import routing_of

    paddle.set_device("cpu")
    os.environ["PADDLE_QB_THREADS"] = "1"
    layer = bench.balancer_of(routing_of((WIDE, TOP_K, 1, 1))).routed_layer
    logits, upstream = paddle.randn([TOKENS, WIDE]), paddle.randn([TOKENS, TOP_K])
    logits.stop_gradient = False
    seen, unseen = (each[0] for each in wide_loads(1))

    def split_each(prepared, batches):
        for ids, counts in batches:
            prepared(ids, lambda _, counts=counts: counts)

    header(
        *("Ranks, spare slots", "Router: forward", "And backward", "Solving", "Whole call"),
        *("Of the router", "Of its forward"),
    )
    for ranks, spare in itertools.product((32, 64), (1, 2)):
        prepared = Split(decided(seen, ranks, spare), WIDE, 0, RANKS_PER_NODE)
        # Many micro-batches take turns, or the processor would learn the search's branches.
        batches = [[*map(paddle.to_tensor, drawn(each, ranks))] for each in unseen[:64]]
        calls = {
            "forward": lambda: layer.route(logits, bench.SIGMOID),
            "both": lambda: paddle.grad(layer.route(logits, bench.SIGMOID)[0], logits, upstream),
            "solve": functools.partial(split_each, prepared, [(x[:1], y) for x, y in batches]),
            "whole": functools.partial(split_each, prepared, batches),
        }
        forward, both, solve, whole = bench.best_seconds(calls, ROUNDS).values()
        solve, whole = solve / len(batches), whole / len(batches)
        times = (f"{each * 1e6:,.0f} us" for each in (forward, both, solve, whole))
        row(f"{ranks}, {spare}", *times, f"{whole / both:.1%}", f"{whole / forward:.1%}")


def drawn(loads, ranks):
    """Rank 0's ids, and every rank's counts."""
    random = np.random.default_rng(0)
    counts = random.multinomial(TOKENS * TOP_K, loads / loads.sum(), ranks).astype(np.int32)
    return random.permutation(np.arange(WIDE).repeat(counts[0])).reshape(-1, TOP_K), counts


def main():
    parts = {each.__name__: each for each in (moves, copies, deciding, split)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in names:
        if name in ("moves", "copies") and not granite_file("granite-loads.npz"):
            print(f"Skipped {name}: $PADDLE_QB_ROUTERS does not name the router data's folder.")
        else:
            parts[name]()


if __name__ == "__main__":
    main()
