"""Counts the random routers that end worse under `margin` than with no bias.

python tools/bench_control.py [--draws 1000] [--first-seed 10000] [--steps 80]

The rule was tuned on lower seeds. Each router is judged by its mean MaxVio in the last 30 steps.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.random_routers import any_router, is_worse, saturated_router_in_one_group

# Each kind, and its share of the draws.
KINDS = {
    "any scores": (any_router, 1),
    "saturated, in one group": (saturated_router_in_one_group, 0.25),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=80)
    options = parser.parse_args()
    print("| Routers | Draws | Worse than no bias | The worst of those |\n|---|---|---|---|")
    for name, (draw, share) in KINDS.items():
        seeds = range(options.first_seed, options.first_seed + max(1, int(options.draws * share)))
        pairs = [
            draw(seed).with_and_without_bias(options.steps) for seed in tqdm(seeds, disable=None)
        ]
        worse = np.array([pair for pair in pairs if is_worse(*pair)]).reshape(-1, 2)
        worst = max(worse, key=lambda pair: pair[0] / pair[1], default=None)
        figures = "" if worst is None else f"{worst[0]:.2f} against {worst[1]:.2f}"
        print(f"| {name} | {len(seeds):,} | {len(worse)} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
