"""The options that tell `renumber` and `doctor` which model a checkpoint belongs to."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle_qb.telemetry.model_record import ModelRecord


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="if CHECKPOINT has no config.json: the config of the model that its job started from",
    )
    parser.add_argument(
        "--run",
        dest="recorded_in",
        type=Path,
        metavar="RUN",
        help="for a model of your own: the log_dir of a run, which records its layers",
    )


def recorded_model(arguments: argparse.Namespace) -> "ModelRecord | None":
    from paddle_qb.telemetry.model_record import read_stages, whole_model

    if arguments.recorded_in is None:
        return None
    model = whole_model(read_stages(arguments.recorded_in).values())
    if model is None:
        raise ValueError(
            f"the log in {arguments.recorded_in} does not record its model, as logs before "
            "release 0.3 do not: run the job for one step with a new log_dir"
        )
    return model
