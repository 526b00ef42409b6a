"""Train a small mixture-of-experts language model, balanced or not."""

import argparse
import warnings
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new folder for the run"
    )
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="default: Python's own reference manual"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="train up to this step")
    parser.add_argument(
        "--balance",
        choices=("margin", "k3", "sign", "none"),
        help="default: margin; sign is DeepSeek's fixed-rate rule",
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE.yaml", help="settings; the options above override it"
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue from the last undamaged checkpoint in --out"
    )
    parser.add_argument(
        "--compare", type=Path, metavar="DIR", help="at the end, compare this run with that one"
    )


def run(arguments: argparse.Namespace) -> None:
    # Paddle warns on import about a compiler cache that only its own extensions use.
    warnings.filterwarnings("ignore", "No ccache found")
    from paddle_qb.demo.config import read_config

    settings = read_config(arguments.config) if arguments.config else {}
    text = arguments.text and str(arguments.text.absolute())
    options = {"text": text, "steps": arguments.steps, "balance": arguments.balance}
    settings |= {name: value for name, value in options.items() if value is not None}

    from paddle_qb.demo.loop import train

    train(arguments.out, settings, resume=arguments.resume, compare=arguments.compare)
