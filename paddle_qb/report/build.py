"""From run folders to a page on disk."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path

from paddle_qb._files import write_whole
from paddle_qb.log import printable
from paddle_qb.report import overview
from paddle_qb.report.layer_data import layer_data
from paddle_qb.report.page import Verdict, render
from paddle_qb.report.reading import read_run
from paddle_qb.report.run import Run
from paddle_qb.report.section import Section, Statement
from paddle_qb.report.stragglers import straggler_section
from paddle_qb.report.verdict import verdict, with_worst_first

_Path = str | os.PathLike[str]


def write_report(
    runs: _Path | Sequence[_Path], output: _Path, *, expert_parallel: int | None = None
) -> str:
    """Write one HTML page for these run folders, and return its verdict as text.

    `expert_parallel` shows the load on that many ranks, whatever the runs had.
    """
    folders = [Path(runs)] if isinstance(runs, str | os.PathLike) else list(map(Path, runs))
    output = Path(output)
    _check_arguments(folders, output, expert_parallel)
    read = [_read(folder, name, expert_parallel) for folder, name in _names(folders).items()]
    extras = [_extra_sections(run, is_alone=len(read) == 1) for run in read]
    verdicts = [_verdict(run, sections) for run, sections in zip(read, extras, strict=True)]
    page = render(
        verdicts,
        overview.summary(read),
        [overview.over_time(read), overview.all_layers(read)],
        [section for sections in extras for section in sections],
        functools.partial(layer_data, read),
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    with write_whole(output) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
    return "\n".join(map(_as_text, verdicts))


def _check_arguments(folders: list[Path], output: Path, expert_parallel: int | None) -> None:
    if not folders:
        raise ValueError("a report needs at least one run folder")
    if output.is_dir() or output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the report must go to a file whose name ends in .html, not {output}")
    if expert_parallel is not None and expert_parallel < 2:
        raise ValueError(f"the expert-parallel degree must be at least 2, not {expert_parallel}")


def _names(folders: list[Path]) -> dict[Path, str]:
    """The shortest ends of the paths that tell the runs apart. One given twice counts once."""
    given = {os.path.abspath(folder): folder for folder in folders}  # noqa: PTH100 (keeps links)
    parts = [Path(path).parts for path in given]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(parts):
        depth += 1
    return {
        folder: str(Path(*each[-depth:]))
        for folder, each in zip(given.values(), parts, strict=True)
    }


def _read(folder: Path, name: str, expert_parallel: int | None) -> Run:
    run = read_run(folder, name)
    if expert_parallel is None:
        return run
    for layer in run.layers:
        if layer.snapshots and (experts := len(layer.snapshots[-1].load)) % expert_parallel:
            raise ValueError(
                f"{expert_parallel} ranks do not divide the {experts} experts of {layer.name!r}"
            )
    return dataclasses.replace(run, expert_parallel=expert_parallel)


def _extra_sections(run: Run, *, is_alone: bool) -> list[Section]:
    try:
        section = straggler_section(run.folder)
    except ValueError as error:
        if not run.layers:
            raise
        section = Section("Stragglers", [Statement("warn", f"Stragglers are left out: {error}.")])
    if section is None:
        return []
    title = section.title if is_alone else f"{section.title}: {run.name}"
    return [dataclasses.replace(section, title=title)]


def _verdict(run: Run, sections: list[Section]) -> Verdict:
    if not (run.layers or run.metrics or sections):
        raise ValueError(_why_empty(run))
    statements = [each for section in sections for each in section.verdict]
    statements = verdict(run) + statements if run.layers else statements + verdict(run)
    nothing = [Statement("note", "No balance records in this log.")]
    return Verdict(run.name, with_worst_first(statements) or nothing)


def _why_empty(run: Run) -> str:
    if streams := sorted(run.folder.glob("balance-*.jsonl")):
        return f"{streams[0]} is empty, or none of its lines is a whole record of a run log"
    inner = sorted({path.parent for path in run.folder.glob("*/balance-*.jsonl")})
    if inner:
        return f"{run.folder} holds no run log itself, but {', '.join(map(str, inner[:3]))} does"
    return f"{run.folder} holds no run log; give the callback a log_dir, and name that folder here"


def _as_text(verdict: Verdict) -> str:
    headline, *rest = (statement.text for statement in verdict.statements)
    lines = [f"{verdict.run}: {headline}", *(f"  {text}" for text in rest)]
    return "\n".join(map(printable, lines))
