"""Opens whatever a user points at: a run folder, a CSV of timings or a Parquet trace."""

import os
from pathlib import Path

from paddle_qb.stragglers.detect.findings import Diagnosis


def diagnose(path: str | os.PathLike[str]) -> Diagnosis:
    """The stragglers of a run folder, a CSV of timings or a per-operation Parquet trace."""
    path = Path(path)
    if is_trace(path):
        from paddle_qb.stragglers.trace.diagnose import diagnose_trace

        return diagnose_trace(path)
    raise NotImplementedError


def is_trace(path: Path) -> bool:
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
