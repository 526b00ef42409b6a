"""Check the installation and a launch's groups, or the biases of a checkpoint."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        help="a safetensors file, index or folder: check its routing biases instead",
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
        all_is_well = _check_this_process(arguments)
    else:
        from paddle_qb.checkpoints.biases import inspect_checkpoint

        lines, all_is_well = inspect_checkpoint(arguments.checkpoint)
        print(*lines, sep="\n")
    return 0 if all_is_well else 1


def _check_this_process(arguments: argparse.Namespace) -> bool:
    import paddle.distributed as dist

    from paddle_qb.doctor import installation, ranks

    layout = ranks.read_layout(arguments.layout) if arguments.layout else None
    is_launched = dist.get_world_size() > 1
    if is_launched:
        ranks.start(layout)  # first, since it chooses this rank's device
    print(installation.versions(), *installation.devices(), *installation.cuda_library(), sep="\n")
    print(*installation.kernel(), sep="\n", flush=True)
    if not is_launched:
        print("ranks: one, so nothing is summed")
        return True
    lines, is_exact = ranks.summed_groups(sequence_parallel=arguments.sequence_parallel)
    print(*lines, sep="\n")
    return is_exact
