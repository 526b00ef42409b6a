"""Run logs of made-up steps, through the real writer and without Paddle."""

from types import SimpleNamespace

import numpy as np

from paddle_qb.telemetry.balance_stream import BalanceStream
from paddle_qb.telemetry.run_log import RunLogWriter

EVEN = [1000] * 8
UNEVEN = [4000, 1000, 1000, 500, 500, 500, 250, 250]  # MaxVio 3


def stats_of(loads, *, bias=None, bad_rows=0, skipped=False, updated=True):
    """What the writer reads of `StepStats`, for {layer: load}."""
    load = [np.array(each) for each in loads.values()]
    layers = len(load)
    return SimpleNamespace(
        names=list(loads),
        load=load,
        tokens=np.array([each.sum() for each in load]),
        max_vio=np.array([each.max() / each.mean() - 1 if each.any() else 0 for each in load]),
        idle_experts=np.array([np.count_nonzero(each == 0) for each in load]),
        bias=[np.float32(np.arange(len(each)) / 100 if bias is None else bias) for each in load],
        gain=np.full(layers, 0.5),
        bias_change=np.full(layers, 0.001),
        bad_rows=np.full(layers, bad_rows),
        skipped=np.full(layers, skipped),
        updated=np.full(layers, updated and not skipped),
    )


def write_run(folder, stats_at, steps=range(1, 101), *, loss_at=None, every=10, **place):
    """One attempt at a run. `stats_at(step)` gives stats, or just {layer: load}."""
    place = {"stage": 0, "stages": 1, "expert_parallel": 1} | place
    metrics, stream = RunLogWriter(folder, f"metrics-{place['stage']}"), None
    for step in steps:
        stats = stats_at(step)
        stats = stats_of(stats) if isinstance(stats, dict) else stats
        stream = stream or BalanceStream(
            RunLogWriter(folder, f"balance-{place['stage']}"), stats, every=every, place=place
        )
        stream.add(step, stats, is_log_step=step % every == 0)
        if loss_at:
            metrics.append("metrics", step, values={"loss": loss_at(step)})
    stream.close()
    metrics.close()
    return folder
