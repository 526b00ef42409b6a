"""Train the demo's model under each balancing rule, and print the tables of docs/benchmarks.md.

    python tools/bench_balance.py [--out DIR] [--seeds N] [--steps N] [--only REGEX]
    python tools/bench_balance.py --logits FILE.npz [--seeds N]

Each finished run is kept in DIR, so a second call only trains what is missing. Delete DIR after
changing a rule. With --logits, from tools/record_router.py, it balances a trained router instead.
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from paddle_qb._writing import write_whole
from paddle_qb.demo.config import Config
from tools.balance_trial import Trial, measure
from tools.trained_router import RULES as TRAINED_RULES
from tools.trained_router import compare_rules

# Each entry: what it sets in the Config, and what it sets in the Trial.
RULES = {
    "margin": ({"balance": "margin"}, {}),
    "k3": ({"balance": "k3"}, {}),
    "sign, rate 0.001": ({"balance": "sign"}, {}),
    "sign, rate 0.005": ({"balance": "sign", "sign_rate": 0.005}, {}),
    "auxiliary loss, 0.01": ({"balance": "none"}, {"auxiliary_weight": 0.01}),
    "none": ({"balance": "none"}, {}),
}
RULES_FOR_TIES = {
    "margin": RULES["margin"],
    "margin, jitter": ({"balance": "margin", "jitter": True}, {}),
    "k3": RULES["k3"],
}
# Weights that move 30 times more slowly show how much of an imbalance is the router's drift.
SLOW = {"learning_rate": 0.0003}
SCENARIOS = {
    "sigmoid": ({}, {}, RULES),
    "softmax": ({"score": "softmax"}, {}, RULES),
    "bfloat16": ({}, {"bfloat16": True}, RULES_FOR_TIES),
    "repeated tokens": ({}, {"repeats": True}, RULES_FOR_TIES),
    "sigmoid, slow": (SLOW, {}, {rule: RULES[rule] for rule in ("margin", "k3")}),
    "repeated tokens, slow": (SLOW, {"repeats": True}, RULES_FOR_TIES),
}

Runs = Sequence[dict[str, float]]  # one for each seed


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/bench_balance"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=240)
    parser.add_argument("--only", default="", help="a pattern for 'scenario: rule'")
    parser.add_argument("--logits", type=Path, metavar="FILE.npz", help="of a trained router")
    arguments = parser.parse_args(argv)
    if arguments.seeds < 1 or arguments.steps < 8:
        parser.error("it takes at least 1 seed and 8 steps")
    if arguments.logits:
        print(trained_router_table(arguments.logits, arguments.seeds))
        return

    results: dict[str, dict[str, Runs]] = {}
    for scenario, (_, _, rules) in SCENARIOS.items():
        for rule in rules:
            if re.search(arguments.only, f"{scenario}: {rule}"):
                results.setdefault(scenario, {})[rule] = [
                    cached_run(arguments.out, scenario, rule, seed, arguments.steps)
                    for seed in range(arguments.seeds)
                ]
    print(rules_table(results), target_table(results), sep="\n\n")


def cached_run(folder: Path, scenario: str, rule: str, seed: int, steps: int) -> dict[str, float]:
    name = re.sub(r"[ ,]+", "-", f"{scenario}_{rule}_seed {seed}_{steps} steps")
    path = folder / f"{name}.json"
    if not path.exists():
        print(f"training {name}", file=sys.stderr, flush=True)
        settings, options, rules = SCENARIOS[scenario]
        config = Config(seed=seed, steps=steps, **settings, **rules[rule][0])
        result = measure(Trial(config, **options, **rules[rule][1]))
        folder.mkdir(parents=True, exist_ok=True)
        with write_whole(path) as draft:
            draft.write_text(json.dumps(result))
    return json.loads(path.read_text())


def rules_table(results: dict[str, dict[str, Runs]]) -> str:
    header = ["Scores", "Rule", "MaxVio, early", "MaxVio, late", "Floor, late", "Held-out loss"]
    rows = [
        [scenario, rule, *(_spread(runs, key) for key in ("early", "late", "late floor", "loss"))]
        for scenario, rules in results.items()
        for rule, runs in rules.items()
    ]
    return _markdown(header, rows)


def target_table(results: dict[str, dict[str, Runs]]) -> str:
    header = ["Scores", "Window", "Excess of `margin`", "Excess of `k3`", "Ratio"]
    rows = []
    for scenario, rules in results.items():
        for window in ("early", "late") if {"margin", "k3"} <= set(rules) else ():
            ours, theirs = (excess(rules[rule], window) for rule in ("margin", "k3"))
            rows.append([scenario, window, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.2f}"])
    return _markdown(header, rows)


def trained_router_table(path: Path, seeds: int) -> str:
    with np.load(path) as file:
        logits = file["logits"]
        layers = file.get("layers", range(len(logits)))
    rows = []
    for layer, of_layer in zip(layers, logits, strict=True):
        for documents in (4, 24):
            found = compare_rules(of_layer, documents, range(seeds))
            figures = [*found.values(), found["margin"] / found["best fixed bias"]]
            tokens = documents * of_layer.shape[1]
            rows.append([str(layer), f"{tokens:,}", *(f"{each:.3f}" for each in figures)])
    return _markdown(["Layer", "Tokens a step", *TRAINED_RULES, "margin / fixed"], rows)


def excess(runs: Runs, window: str) -> float:
    """Mean MaxVio above each run's own floor."""
    return float(np.mean([run[window] - run[f"{window} floor"] for run in runs]))


def _spread(runs: Runs, key: str) -> str:
    """The seeds' mean, and half their range."""
    values = [run[key] for run in runs]
    return f"{np.mean(values):.3f} ± {np.ptp(values) / 2:.3f}"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    main()
