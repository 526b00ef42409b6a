"""Copy a checkpoint with its experts renumbered, so that any trainer or server has a placement."""

import argparse
import signal
from pathlib import Path

from paddle_qb.cli._model import add_model_arguments, recorded_model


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
        "--verify",
        action="store_true",
        help="load both checkpoints, and keep the copy only if it gives the same logits",
    )
    parser.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="let --verify run the Python code that comes with the model",
    )
    add_model_arguments(parser)
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="PATTERN",
        help="unknown tensors that belong to no expert, such as '*.temperature'",
    )
    parser.add_argument(
        "--by-expert",
        action="append",
        default=[],
        metavar="NAME",
        help="an unknown list or stack of experts, by its name within the MoE block, as 'adapters'",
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
        help="the expert groups, or 1 if routing has none, for a config that leaves this in doubt",
    )
    parser.add_argument(
        "--refitted",
        action="store_true",
        help="the placement was fitted on this renumbered checkpoint, though it does not say so",
    )


def run(arguments: argparse.Namespace) -> None:
    from paddle_qb.checkpoints.numbering import Numbering
    from paddle_qb.placement.renumber import numbering_to_follow, renumber
    from paddle_qb.placement.slots import Placement

    placement: Placement | Numbering = Numbering()
    if arguments.placement:
        placement = Placement.load(arguments.placement)
    elif arguments.like:
        placement = numbering_to_follow(arguments.like)
    if arguments.trust_remote_code and not arguments.verify:
        raise ValueError("--trust-remote-code is for --verify")
    # A scheduler ends a job with SIGTERM. Unhandled, that would leave the large hidden draft
    # behind.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        result = renumber(
            arguments.checkpoint,
            arguments.out,
            placement,
            config=arguments.config,
            model=recorded_model(arguments),
            keep=arguments.keep,
            by_expert=arguments.by_expert,
            leave_out=arguments.leave_out,
            gate_axis=arguments.gate_axis,
            num_groups=arguments.num_groups,
            refitted=arguments.refitted,
            verify=arguments.verify,
            trust_remote_code=arguments.trust_remote_code,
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
