"""Run logs of made-up steps, through the real writer and without Paddle."""

from types import SimpleNamespace

import numpy as np

from paddle_qb.stragglers.files.straggler_log import StragglerLog
from paddle_qb.telemetry.balance_stream import BalanceStream
from paddle_qb.telemetry.run_log import RunLogWriter

EVEN = [1000] * 8
UNEVEN = [4000, 1000, 1000, 500, 500, 500, 250, 250]  # MaxVio 3


def with_max_vio(max_vio):
    """The load of 8 experts, of which the first is the busiest."""
    return [round(7000 * (1 + max_vio)), *[round(7000 - 1000 * max_vio)] * 7]


def stats_of(loads, *, bias=None, bad_rows=0, skipped=False, updated=True, **others):
    """What the writer reads of `StepStats`, for {layer: load}. `others` replace fields."""
    load = [np.array(each) for each in loads.values()]
    layers = len(load)
    stats = SimpleNamespace(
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
        rank_peak=np.full(layers, np.nan),
        unplaced_rank_peak=np.full(layers, np.nan),
        slots=[None] * layers,
        copies=[None] * layers,
        rank_peak_note=None,
        rerouted=np.full(layers, np.nan),
        shadow_max_vio=np.full(layers, np.nan),
        observed=np.full(layers, False),
        has_bias=np.full(layers, True),
        trained=np.full(layers, False),
        expert_parallel_assumed=False,
        micro_batches=None,
        expert_parallel=1,
        num_groups=np.full(layers, 1),
        top_groups=np.full(layers, 1),
    )
    vars(stats).update(others)
    return stats


def stats_of_micro_batches(micro_batches, ranks, **others):
    """A log step's stats on `ranks` EP ranks, for {layer: [micro-batches, experts]}."""
    loads = [np.array(each) for each in micro_batches.values()]
    by_rank = [each.reshape(len(each), ranks, -1).sum(-1) for each in loads]
    return stats_of(
        {name: each.sum(0) for name, each in zip(micro_batches, loads, strict=True)},
        micro_batches=loads,
        expert_parallel=ranks,
        rank_peak=np.array([each.max(1).sum() / each.mean(1).sum() for each in by_rank]),
        **others,
    )


def write_run(folder, stats_at, steps=range(1, 101), *, loss_at=None, every=10, **place):
    """One attempt at a run. `stats_at(step)` gives stats, or just {layer: load}."""
    place = {"stage": 0, "stages": 1} | place
    expert_parallel = place.pop("expert_parallel", None)
    metrics, stream = RunLogWriter(folder, f"metrics-{place['stage']}"), None
    for step in steps:
        stats = stats_at(step)
        stats = stats_of(stats) if isinstance(stats, dict) else stats
        stats.expert_parallel = expert_parallel or stats.expert_parallel
        stream = stream or BalanceStream(
            RunLogWriter(folder, f"balance-{place['stage']}"), stats, every=every, place=place
        )
        stream.add(step, stats, is_log_step=step % every == 0)
        if loss_at:
            metrics.append("metrics", step, values={"loss": loss_at(step)})
    stream.close()
    metrics.close()
    return folder


def write_timings(folder, timings):
    """One attempt's straggler log."""
    log = StragglerLog(folder)
    log.write(timings)
    log.close()
    return folder
