"""How a run ended, in words."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from paddle_qb.balance.stats import max_vio
from paddle_qb.demo.checkpoint import Checkpoint
from paddle_qb.placement.forecast import TooLittleData, forecast

_STARVED_SHARE = 0.1  # of the mean load


def mean_max_vio(loads: np.ndarray) -> float:
    """The mean MaxVio of `loads [..., experts]`, over all steps and layers."""
    return float(np.apply_along_axis(max_vio, -1, loads).mean())


def summary(run: Checkpoint, other: Checkpoint | None = None) -> str:
    """A table with a row for each run, and for two runs a sentence on how they differ."""
    runs = [run] if other is None else [other, run]
    header = ["balance", "steps", "MaxVio", "starved experts", "held-out loss"]
    lines = _aligned([header, *map(_row, runs)])
    verdict = f"At the end, the busiest expert had {_busiest(runs[0], 'times the mean load')}"
    lines.append(f"{verdict}." if other is None else f"{verdict}, and {_busiest(run, 'times')}.")
    if other is not None and other.text_digest != run.text_digest:
        lines.append("The two runs read different texts, so their losses cannot be compared.")
    return "\n".join(lines)


def placement_forecast(folder: Path) -> str | None:
    """A line on how much placement would improve the balance.

    None if the log has too little data.
    """
    try:
        return f"If expert-parallel: {forecast(folder, quick=True).summary()}"
    except TooLittleData:
        return None


def _row(run: Checkpoint) -> list[str]:
    load_LE = run.arrays["recent_loads"].sum(0)
    starved = load_LE < _STARVED_SHARE * load_LE.mean(-1, keepdims=True)
    return [
        run.config.balance,
        str(run.step),
        f"{mean_max_vio(run.arrays['recent_loads']):.2f}",
        f"{starved.sum()} of {starved.size}",
        f"{run.held_out_loss:.3f}",
    ]


def _busiest(run: Checkpoint, unit: str) -> str:
    rule = "without balancing" if run.config.balance == "none" else f"with {run.config.balance}"
    return f"{1 + mean_max_vio(run.arrays['recent_loads']):.2f} {unit} {rule}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
