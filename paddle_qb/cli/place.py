"""Choose which expert-parallel rank holds which expert, from a run's loads. No route changes."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle_qb.placement.forecast import Forecast

_OUR_FORMAT = "paddle-qb"
_FORMATS = (_OUR_FORMAT, "sglang", "vllm-ascend", "tensorrt-llm", "fastdeploy")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN", help="a folder that was given as log_dir")
    add("--ranks", type=int, metavar="N", help="the EP degree (default: the run's)")
    add("--spare", type=int, default=0, metavar="N", help="a rank's slots for copies of experts")
    add("-o", "--output", type=Path, metavar="FILE", help="write the placement to this file")
    add(
        "--format",
        choices=_FORMATS,
        default=_OUR_FORMAT,
        help="a server's map, in place of the file that `paddle-qb renumber` reads",
    )
    add(
        "--num-groups",
        type=int,
        metavar="N",
        help="expert groups to keep whole (default: the run's); a server's map may take 1",
    )
    add(
        "--across-resumes",
        action="store_true",
        help="use loads from before the last resume too; only if it renumbered nothing",
    )
    add(
        "--layers",
        type=int,
        metavar="N",
        help="for a map: the served model's layers, dense ones too (default: to the last routed)",
    )
    add(
        "--first-layer",
        type=int,
        metavar="N",
        help="for a map: the number of the first routed layer, if the layers' names do not tell",
    )


def run(arguments: argparse.Namespace) -> None:
    from paddle_qb.placement.forecast import forecast

    _check_output(arguments)
    result = forecast(
        arguments.folder,
        arguments.ranks,
        spare=arguments.spare,
        num_groups=arguments.num_groups,
        across_resumes=arguments.across_resumes,
        progress=True,
    )
    print(*_table(result), "", result.summary(), *result.notes, sep="\n")
    if arguments.output:
        next_step = _write(result, arguments)
        print(f"Wrote {arguments.output}. {next_step if result.worthwhile else ''}".strip())


def _check_output(arguments: argparse.Namespace) -> None:
    """Before the fit, which may take minutes."""
    output = arguments.output
    if arguments.format != _OUR_FORMAT and output is None:
        raise ValueError("--format needs a file to write: give -o FILE")
    if arguments.format == _OUR_FORMAT and (arguments.layers, arguments.first_layer) != (None,) * 2:
        raise ValueError("--layers and --first-layer are for a server's map: give --format")
    if output is None:
        return
    if output.is_dir() or not output.absolute().parent.is_dir():
        raise ValueError(f"-o must name a file in a folder that exists, not {output}")
    if output.suffix in (".jsonl", ".npz") and output.exists():
        raise ValueError(f"{output} may be part of a run log, and is not replaced")
    if arguments.format == "sglang" and output.suffix != ".json":
        raise ValueError(f"SGLang reads the map only from a name that ends in .json, not {output}")


def _table(result: "Forecast") -> list[str]:
    from paddle_qb.log import printable

    rows = [
        *zip(map(printable, result.layers), result.now, result.placed, strict=True),
        ("overall", result.overall_now, result.overall_placed),
    ]
    width = max(len(name) for name, _, _ in rows)
    return [
        f"Busiest rank / mean rank, fitted on {result.fitted_on} {result.samples} and judged on "
        f"the {result.judged_on} after them:",
        f"{'layer':<{width}}     now  placed",
        *(f"{name:<{width}}  {now:6.3f}  {placed:6.3f}" for name, now, placed in rows),
    ]


def _write(result: "Forecast", arguments: argparse.Namespace) -> str:
    """Returns what to do with the file."""
    from paddle_qb._writing import write_whole
    from paddle_qb.placement.export import SERVERS, export

    placement, file = result.placement, shlex.quote(str(arguments.output))
    assert placement is not None
    if arguments.format == _OUR_FORMAT:
        placement.save(arguments.output)
        if placement.spare:
            return "A checkpoint has no spare slots: for a server's map, give --format."
        return f"Next: paddle-qb renumber CHECKPOINT --placement {file} --out DIR"
    if not result.is_complete and (
        arguments.format == "vllm-ascend" or arguments.first_layer is not None
    ):
        raise ValueError("layers are missing, so counting the others would give them wrong numbers")
    text = export(
        placement,
        arguments.format,
        result.tokens,
        num_layers=arguments.layers,
        first_layer=arguments.first_layer,
    )
    with write_whole(arguments.output) as draft:
        draft.write_text(text, encoding="utf-8")
    copies, server = placement.spare * placement.ranks, SERVERS[arguments.format]
    usage = server.usage + (server.usage_of_copies if copies else "")
    return usage.format(ranks=placement.ranks, copies=copies, file=file)
