"""Measure the experts' loads of a stored model on your own text, for `place` and `report`."""

import argparse
import math
import shlex
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's folder, or its name on the Hugging Face hub")
    add("texts", type=Path, nargs="+", metavar="TEXT", help="plain text, or a data set in JSON")
    add("-o", "--output", type=Path, required=True, metavar="RUN", help="the run log's folder")
    add("--ranks", type=int, metavar="N", help="the EP degree to measure for (default: 8)")
    add("--micro-batches", type=int, default=48, metavar="N", help="how many to run (default: 48)")
    add(
        "--tokens",
        type=int,
        default=2048,
        metavar="N",
        help="the tokens that all EP ranks together take at a time (default: 2048)",
    )
    add("--length", type=int, default=512, metavar="N", help="a sequence's tokens (default: 512)")
    add(
        "--library",
        choices=("paddleformers", "transformers"),
        help="what runs the model (default: the first of these that can)",
    )
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def run(arguments: argparse.Namespace) -> None:
    from paddle_qb.observing.run import observe

    for name, least in {"ranks": 1, "micro_batches": 1, "tokens": 2, "length": 2}.items():
        if (value := getattr(arguments, name)) is not None and value < least:
            raise ValueError(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
    sequences = -(-arguments.tokens // arguments.length)
    result = observe(
        arguments.model,
        arguments.texts,
        arguments.output,
        (arguments.micro_batches, sequences, arguments.tokens // sequences),
        ranks=arguments.ranks,
        library=arguments.library,
        trust_remote_code=arguments.trust_remote_code,
    )
    count, sequences, length = result.shape
    for cause in result.passed_over:
        print(f"Note: {cause}")
    print(
        f"Observed {result.layers} MoE layers in {result.library}, on {count} micro-batches of "
        f"{sequences * length:,} tokens."
    )
    if count < arguments.micro_batches:
        print(f"The text did not fill {arguments.micro_batches}.")
    if not math.isnan(result.rank_peak):
        print(f"The busiest of {result.ranks} EP ranks has {result.rank_peak:.2f}x the mean load.")
    log, folder = (shlex.quote(str(each)) for each in (arguments.output, result.folder))
    degree = " --ranks N" if math.isnan(result.rank_peak) else ""
    print(f"Next: paddle-qb place {log}{degree} -o placement.json")
    print(f"Then: paddle-qb renumber {folder} --placement placement.json --out DIR --verify")
