"""Write run logs as one HTML page that opens offline."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a folder that was given as log_dir"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("report.html"),
        help="the page to write (default: report.html)",
    )
    parser.add_argument(
        "--expert-parallel",
        type=int,
        metavar="N",
        help="show the load on N expert-parallel ranks (default: as many as the run had)",
    )


def run(arguments: argparse.Namespace) -> None:
    from paddle_qb.report.build import write_report

    # `runs/* -o runs/report.html` also passes the previous report as a run.
    runs = [each for each in arguments.runs if each != arguments.output]
    print(write_report(runs, arguments.output, expert_parallel=arguments.expert_parallel))
    print(f"\nWrote {arguments.output}")
