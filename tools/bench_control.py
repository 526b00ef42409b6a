"""Counts the random routers that end worse under `margin` than with no bias.

python tools/bench_control.py {any,saturated} [--draws 1000] [--steps 80] [--first-seed 10000]

The rule was tuned on lower seeds. Each router is judged by its mean MaxVio after step 50.
"""

import argparse
import sys
from pathlib import Path

from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.random_routers import any_router, is_worse, saturated_router_in_one_group

KINDS = {"any": any_router, "saturated": saturated_router_in_one_group}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--first-seed", type=int, default=10_000)
    options = parser.parse_args()
    if options.steps <= 50:
        parser.error("--steps must be above 50")
    worse = 0
    for seed in tqdm(range(options.first_seed, options.first_seed + options.draws), disable=None):
        ours, without = KINDS[options.kind](seed).with_and_without_bias(options.steps)
        if is_worse(ours, without):
            worse += 1
            tqdm.write(f"seed {seed}: {ours:.2f}, against {without:.2f} with no bias")
    print(f"{worse} of {options.draws} routers ended worse than with no bias")


if __name__ == "__main__":
    main()
