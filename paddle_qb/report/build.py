"""From run folders to a page on disk."""

import os
from collections.abc import Sequence
from pathlib import Path

from paddle_qb._writing import write_whole
from paddle_qb.report.cards import Card
from paddle_qb.report.names import run_names
from paddle_qb.report.page import render
from paddle_qb.report.reading import read_run
from paddle_qb.report.run import Run
from paddle_qb.report.stragglers import stragglers
from paddle_qb.report.terminal import as_text
from paddle_qb.report.verdict import verdict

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
    read, verdicts = [], []
    straggler_cards: list[Card] = []
    for folder, name in run_names(folders).items():
        run = read_run(folder, name, expert_parallel)
        topic, cards = stragglers(run)
        if not (run.layers or run.metrics or any(topic)):
            raise ValueError(_why_empty(run))
        read.append(run)
        verdicts.append(verdict(run, topic))
        straggler_cards += cards
    page = render(read, verdicts, straggler_cards)
    output.parent.mkdir(parents=True, exist_ok=True)
    with write_whole(output) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
    return as_text(verdicts)


def _check_arguments(folders: list[Path], output: Path, expert_parallel: int | None) -> None:
    if not folders:
        raise ValueError("a report needs at least one run folder")
    if output.is_dir() or output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the report must go to a file whose name ends in .html, not {output}")
    if expert_parallel is not None and expert_parallel < 2:
        raise ValueError(f"the expert-parallel degree must be at least 2, not {expert_parallel}")


def _why_empty(run: Run) -> str:
    if streams := sorted(run.folder.glob("balance-*.jsonl")):
        return f"{streams[0]} is empty, or none of its lines is a whole record of a run log"
    inner = sorted({path.parent for path in run.folder.glob("*/balance-*.jsonl")})
    if inner:
        return f"{run.folder} holds no run log itself, but {', '.join(map(str, inner[:3]))} does"
    return f"{run.folder} holds no run log; give the callback a log_dir, and name that folder here"
