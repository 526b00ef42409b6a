"""Find the ranks that slow a job down, and say why."""

import argparse
import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from paddle_qb.log import printable

if TYPE_CHECKING:
    from paddle_qb.stragglers.detect.findings import Diagnosis

_MOST_LISTED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="PATH",
        help="a run folder, a launch's log folder, Megatron's console log, a folder of profiler "
        "traces, a per-operation Parquet trace, or a CSV with the columns step, rank and seconds "
        "(a rank's own work, without waiting); files may be gzipped",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(arguments: argparse.Namespace) -> None:
    from paddle_qb.stragglers.sources import diagnose

    diagnosis = diagnose(arguments.path)
    if arguments.json:
        print(json.dumps(diagnosis.to_json(), indent=2, allow_nan=False))
    else:
        print("\n".join(map(printable, _lines(diagnosis))))


def _lines(diagnosis: "Diagnosis") -> Iterator[str]:
    yield diagnosis.verdict
    for finding in diagnosis.findings[:_MOST_LISTED]:
        yield from ("", finding.headline)
        yield from textwrap.wrap(finding.evidence, 100, initial_indent="  ", subsequent_indent="  ")
    if left_out := len(diagnosis.findings[_MOST_LISTED:]):
        yield from ("", f"... and {left_out} more findings, which --json lists.")
    footer = [line for name, shares in diagnosis.details.items() for line in _shares(name, shares)]
    if steps := diagnosis.change_points:
        listed = ", ".join(map(str, steps[:_MOST_LISTED]))
        footer.append(f"Changes at steps: {listed}{', ...' if steps[_MOST_LISTED:] else ''}")
    footer += [f"Note: {note}" for note in diagnosis.notes]
    yield from ["", *footer] if footer else []


def _shares(name: str, shares: Any) -> Iterator[str]:
    if isinstance(shares, Mapping) and all(isinstance(one, int | float) for one in shares.values()):
        largest = sorted(shares, key=shares.__getitem__, reverse=True)[:4]
        listed = ", ".join(f"{key}: {shares[key]:.0%}" for key in largest)
        yield from [f"{name.replace('_', ' ').capitalize()}: {listed}"] if listed else []
