"""Check the installation and a launch's groups, or the biases of a checkpoint."""

import argparse
from pathlib import Path

from paddle_qb.cli._model import add_model_arguments, recorded_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        type=Path,
        help="a folder, or a file or index of weights: check its routing biases instead",
    )
    add_model_arguments(parser)
    parser.add_argument(
        "--adapter",
        type=Path,
        metavar="DIR",
        help="also check that this LoRA adapter numbers the experts as CHECKPOINT does",
    )
    parser.add_argument(
        "--trained-on",
        type=Path,
        metavar="DIR",
        help="the model that the adapter was trained on, if the adapter does not say",
    )
    parser.add_argument(
        "--layout",
        metavar="AXIS=SIZE,...",
        help="under paddle.distributed.launch: your job's degrees, as mp=2,sharding=4,cp=2,ep=8",
    )
    parser.add_argument(
        "--sequence-parallel",
        action="store_true",
        help="tensor-parallel ranks give the routers different tokens",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.checkpoint is None:
        return 0 if _check_this_process(arguments) else 1
    return _check_checkpoint(arguments)


def _check_checkpoint(arguments: argparse.Namespace) -> int:
    from paddle_qb.checkpoints.biases import inspect_checkpoint
    from paddle_qb.doctor.renumbered import inspect_numbering

    checkpoint, config, model = arguments.checkpoint, arguments.config, recorded_model(arguments)
    biases, are_fit = inspect_checkpoint(checkpoint, config, model)
    adapter, base = arguments.adapter, arguments.trained_on
    if base and not adapter:
        raise ValueError("--trained-on needs an --adapter")
    numbers, agree = inspect_numbering(checkpoint, adapter, config, model, base)
    print(*biases, *numbers, sep="\n")
    if False in (are_fit, agree):  # A known fault comes before anything that is in doubt.
        return 1
    return 2 if None in (are_fit, agree) else 0


def _check_this_process(arguments: argparse.Namespace) -> bool:
    if arguments.config or arguments.recorded_in or arguments.adapter:
        raise ValueError("--config, --run and --adapter need a CHECKPOINT")

    import paddle.distributed as dist

    from paddle_qb.doctor import installation, launch

    layout = launch.read_layout(arguments.layout) if arguments.layout else None
    is_launched = dist.get_world_size() > 1
    if is_launched:
        launch.start(layout)  # first, since it chooses this rank's device
    print(installation.versions(), *installation.devices(), *installation.cuda_library(), sep="\n")
    print(*installation.kernel(), sep="\n", flush=True)
    if not is_launched:
        print("ranks: one, so nothing is summed")
        return True
    lines, is_exact = launch.summed_groups(sequence_parallel=arguments.sequence_parallel)
    print(*lines, sep="\n")
    return is_exact
