"""Copy a checkpoint with its experts renumbered, so that any trainer or server has a placement."""

import argparse
import signal
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=Path,
        metavar="CHECKPOINT",
        help="the folder of a model, a Trainer's checkpoint or a LoRA adapter; it is only read",
    )
    numbers = parser.add_mutually_exclusive_group(required=True)
    numbers.add_argument(
        "--placement", type=Path, metavar="FILE", help="what `paddle-qb place -o` wrote"
    )
    numbers.add_argument(
        "--like", type=Path, metavar="OTHER", help="number the experts as this checkpoint does"
    )
    numbers.add_argument("--undo", action="store_true", help="go back to the original numbers")
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="the config.json, if CHECKPOINT has none"
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="PATTERN",
        help="unknown tensors of MoE blocks that do not go by expert, as '*.temperature'",
    )
    parser.add_argument(
        "--leave-out",
        action="append",
        default=[],
        metavar="PATTERN",
        help="files or folders not to copy, as 'checkpoint-*'",
    )
    parser.add_argument(
        "--gate-axis", type=int, choices=(0, 1), help="the experts' axis in a square gate"
    )
    parser.add_argument(
        "--num-groups",
        type=int,
        metavar="N",
        help="for a model without a config.json: its expert groups, or 1 if routing has none",
    )
    parser.add_argument(
        "--refitted",
        action="store_true",
        help="CHECKPOINT was renumbered before, and the placement comes from a run since then",
    )


def run(arguments: argparse.Namespace) -> None:
    from paddle_qb.checkpoints.numbering import Numbering
    from paddle_qb.placement.renumber import renumber
    from paddle_qb.placement.slots import Placement

    placement: Placement | Numbering = Numbering()
    if arguments.placement:
        placement = Placement.load(arguments.placement)
    elif arguments.like:
        placement = Numbering.load(arguments.like)
    # A scheduler ends a job with SIGTERM, which would leave the hidden draft, as large as a model.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        result = renumber(
            arguments.checkpoint,
            arguments.out,
            placement,
            config=arguments.config,
            keep=arguments.keep,
            leave_out=arguments.leave_out,
            gate_axis=arguments.gate_axis,
            num_groups=arguments.num_groups,
            refitted=arguments.refitted,
        )
    finally:
        signal.signal(signal.SIGTERM, handler)
    print(f"Wrote {arguments.out}, in which {result.moved:,} experts have a new number.")
    for note in result.notes:
        print(note)
    if result.numbering and arguments.placement:
        print(
            "Adapters and recorded routes from before are in the old numbers: renumber an adapter "
            "with --like, and routes with paddle_qb.placement.Numbering."
        )
