"""Opens whatever a user points at: a run folder, a CSV of timings or a Parquet trace."""

import os
from dataclasses import replace
from pathlib import Path

from paddle_qb.stragglers.detect.analysis import analyse
from paddle_qb.stragglers.detect.corruption import first_of_each
from paddle_qb.stragglers.detect.findings import Diagnosis
from paddle_qb.stragglers.files.csv_table import read_csv
from paddle_qb.stragglers.files.run_log import read_run


def diagnose(path: str | os.PathLike[str]) -> Diagnosis:
    """The stragglers of a run folder, a CSV of timings or a per-operation Parquet trace."""
    path = Path(path)
    if is_trace(path):
        from paddle_qb.stragglers.trace.diagnose import diagnose_trace

        return diagnose_trace(path)
    if not path.is_dir():
        return analyse(read_csv(path))
    if (diagnosis := diagnose_run(path)) is None:
        raise ValueError(f"{path} holds no timings: train with StragglerCallback(log_dir=...)")
    return diagnosis


def diagnose_run(folder: Path) -> Diagnosis | None:
    """None if no StragglerCallback wrote to the folder."""
    if (run := read_run(folder)) is None:
        return None
    diagnosis = analyse(run.timings)
    findings = (*first_of_each(run.corruption), *diagnosis.findings)
    return replace(diagnosis, findings=findings, notes=run.notes + diagnosis.notes)


def is_trace(path: Path) -> bool:
    if path.is_dir() or path.is_fifo():  # A look into a pipe would swallow its first bytes.
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
