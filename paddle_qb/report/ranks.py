"""What the step waits for: the busiest expert-parallel (EP) rank of each micro-batch."""

import math
from typing import NamedTuple

import numpy as np

from paddle_qb.report.now import current_rows
from paddle_qb.report.run import LoggedLayer, Run, Snapshot, mean_of_known
from paddle_qb.report.statements import Level, Link, Statement, Text, multiple, step_range
from paddle_qb.report.thinning import mean_of_rows

_IMAGINED_DEGREES = (8, 4, 2)
_EVEN_UP_TO = 1.1
_FAR_FROM_EVEN = 1.5


class Waiting(NamedTuple):
    lead: Statement | None
    """For the headline; None if the run's ranks give no figure."""
    detail: Text | None
    """Where the figure comes from, or how to get it."""


def waiting(run: Run) -> Waiting:
    degree, is_assumed, note = run.expert_parallel
    if not run.worst_layer:
        return Waiting(None, None)
    if run.has_no_rank_figure:
        return Waiting(None, f"No figure for what the step waits for: {note}.")
    if not math.isnan(peak := rank_peak(run)):
        lead = _lead(multiple(peak), _level(peak), degree, is_real=not is_assumed)
        return Waiting(lead, _how_measured(run))
    bound = mean_of_known(np.array([_whole_step_peak(run, layer) for layer in run.layers]))
    if (ranks := run.asked_degree or degree) == 1 or math.isnan(bound):
        return Waiting(None, _how_to_measure(run, bound))
    level = "note" if _level(bound) == "good" else _level(bound)
    lead = _lead(f"at least {multiple(bound)}", level, ranks, is_real=1 < degree == ranks)
    return Waiting(lead, _how_to_measure(run, bound))


def rank_peak(run: Run) -> float:
    """The mean over the layers, now; NaN if it was not measured."""
    return mean_of_known(run.table("rank_peak")[:, _current_columns(run)])


def rank_count(run: Run, layer: LoggedLayer) -> int | None:
    """The EP degree to show. A run without EP is shown as it would fare with it."""
    if not layer.snapshots or run.has_no_rank_figure:
        return None
    experts, degree = len(layer.snapshots[-1].load), run.asked_degree or run.expert_parallel.degree
    if degree > 1:
        return degree if experts % degree == 0 else None
    return next((n for n in _IMAGINED_DEGREES if experts % n == 0 and n < experts), None)


def rank_shares(snapshots: list[Snapshot], ranks: int) -> np.ndarray:
    """[snapshots, ranks] multiples of the mean load, with the experts placed as numbered."""
    loads = np.stack([each.load for each in snapshots])
    by_rank = loads.reshape(len(loads), ranks, -1).sum(axis=-1, dtype=np.float64)
    return by_rank / by_rank.mean(axis=-1, keepdims=True)


def _current_columns(run: Run) -> np.ndarray:
    return current_rows(run.steps, mean_of_rows(run.table("rank_peak")) - 1)


def _whole_step_peak(run: Run, layer: LoggedLayer) -> float:
    """A lower bound of `rank_peak`: the micro-batches' peaks partly cancel in their sum."""
    if not (ranks := rank_count(run, layer)):
        return math.nan
    peaks = rank_shares(layer.routine, ranks).max(axis=1)
    steps = np.array([each.step for each in layer.routine])
    return float(peaks[current_rows(steps, peaks - 1)].mean())


def _level(peak: float) -> Level:
    return "good" if peak < _EVEN_UP_TO else "warn" if peak < _FAR_FROM_EVEN else "bad"


def _lead(load: str, level: Level, ranks: int, *, is_real: bool) -> Statement:
    if is_real:
        return Statement(level, f"The step waits for a rank with {load} the mean load.")
    return Statement(level, f"On {ranks} EP ranks, the step would wait for {load} the mean load.")


def _how_measured(run: Run) -> Text:
    columns = _current_columns(run)
    peaks = mean_of_rows(run.table("rank_peak")[:, columns].T)
    worst = int(np.nanargmax(peaks))
    start = (
        f"That is the busiest of {run.expert_parallel.degree} EP ranks in each micro-batch, over "
        f"{step_range(*run.steps[columns[[0, -1]]])} and the layers. It is highest in "
    )
    left_out = f" Some layers give no figure: {note}." if (note := run.expert_parallel.note) else ""
    return start, Link(run.layers[worst].name), f": {multiple(peaks[worst])}.{left_out}"


def _how_to_measure(run: Run, bound: float) -> str:
    if run.expert_parallel.degree > 1:
        return (
            "This log has no rank_peak, only the loads of whole steps. The step waits for the "
            "busiest rank of each micro-batch, which may have far more. This release of paddle-qb "
            "logs that: train for a few log steps with it."
        )
    ranks = next(filter(None, (rank_count(run, layer) for layer in run.layers)), "N")
    known = (
        ""
        if run.asked_degree or math.isnan(bound)
        else f" On {ranks} ranks the busiest would have at least {multiple(bound)} the mean load."
    )
    return (
        f"This run has no expert parallelism (EP).{known} To measure what each micro-batch would "
        f"wait for, give the callback expert_parallel={ranks}."
    )
