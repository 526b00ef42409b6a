"""A run in words: what the step waits for, its balance, what went wrong, and the next step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from paddle_qb.report.balance import balance
from paddle_qb.report.next_step import next_step
from paddle_qb.report.ranks import waiting
from paddle_qb.report.run import DEAD_AFTER_STEPS, LoggedLayer, Run
from paddle_qb.report.statements import (
    Level,
    Link,
    Statement,
    Text,
    Verdict,
    counted,
    figure,
    listed,
    step_range,
)


def verdict(run: Run, on_stragglers: Sequence[Statement] = ()) -> Verdict:
    now = run.lately
    lead, on_ranks = waiting(now)
    statements = [*balance(now), *_dead_experts(now), *on_stragglers, *_metrics(run)]
    statements += [*_bad_rows(run), *_spikes(run), *_updates(now), *_gaps(run)]
    # A page must not open in green over dead experts or a loss of NaN.
    statements.sort(key=lambda statement: statement.level != "bad")
    first, *details = statements or [Statement("note", "No balance records in this log.")]
    if on_ranks:
        details.insert(0 if lead else len(details), Statement("note", on_ranks))
    return Verdict(run.name, [lead, first] if lead else [first], details, next_step(now))


def _dead_experts(run: Run) -> Iterator[Statement]:
    dead = {layer.name: since for layer in run.layers if (since := layer.dead_since)}
    if not dead:
        if any(layer.snapshots for layer in run.layers):
            yield Statement("good", "No expert is dead.")
        return
    total = sum(len(since) for since in dead.values())
    first = min(min(each.values()) for each in dead.values())
    where = f"{counted(total, 'dead expert')} in {counted(len(dead), 'layer')}"
    yield Statement("bad", f"{where}, {'the first ' * (total > 1)}since step {first:,}.")
    layers = [_dead_in(name, since) for name, since in dead.items()]
    yield Statement("bad", f"Dead, with no token in {DEAD_AFTER_STEPS} steps or more:", layers)


def _dead_in(layer: str, since: dict[int, int]) -> Text:
    by_step = defaultdict(list)
    for expert, step in sorted(since.items()):
        by_step[step].append(str(expert))
    groups = (f"{', '.join(by_step[step])} (since step {step:,})" for step in sorted(by_step))
    return Link(layer), f": expert{'s' * (len(since) > 1)} {', '.join(groups)}"


def _metrics(run: Run) -> Iterator[Statement]:
    for name, (steps, values) in run.metrics.items():
        is_known = ~np.isnan(values)
        if "loss" not in name.lower() or is_known.all():
            continue
        if is_known[-1]:
            times = counted(int((~is_known).sum()), "step")
            first = steps[~is_known][0]
            yield Statement("warn", f"{name} was not finite in {times}, first in step {first:,}.")
        else:
            since = steps[np.flatnonzero(is_known)[-1] + 1 if is_known.any() else 0]
            yield Statement("bad", f"{name} has not been finite since step {since:,}.")


def _bad_rows(run: Run) -> Iterator[Statement]:
    hit = [
        (layer.series[layer.series["bad_rows"] > 0], layer.name)
        for layer in run.layers
        if (layer.series["bad_rows"] > 0).any()
    ]
    if hit:
        total = int(sum(rows["bad_rows"].sum() for rows, _ in hit))
        rows, name = min(hit, key=lambda each: each[0]["step"][0])
        start = (
            f"{counted(total, 'row')} of scores could not be counted (NaN, +inf or too few finite "
            "scores), first in "
        )
        yield Statement("warn", (start, Link(name), f" by step {rows['step'][0]:,}."))


def _spikes(run: Run) -> Iterator[Statement]:
    """With the highest MaxVio, which need not be a spike: it may have been high before."""
    spikes = [(spike, layer.name) for layer in run.layers for spike in layer.spikes]
    if not spikes:
        return
    worst, name = max(spikes, key=lambda each: each[0].max_vio)
    steps = counted(len({spike.step for spike, _ in spikes}), "step")
    text: Text = (
        f"MaxVio spiked in {steps}: it jumped beyond a layer's noise, to over twice its recent "
        f"median. The largest spike is in step {worst.step:,}, from {figure(worst.usual)} to "
        f"{figure(worst.max_vio)} in ",
        Link(name),
        ".",
    )
    peaks = np.nan_to_num(run.table("peak_max_vio")[:, 1:])
    if peaks.size and peaks.max() > 1.01 * worst.max_vio:
        row, column = np.unravel_index(peaks.argmax(), peaks.shape)
        when = step_range(run.steps[column] + 1, run.steps[column + 1])
        start = f" The highest MaxVio after the first step is {figure(peaks.max())}, in {when} in "
        text = (*text, start, Link(run.layers[row].name), ".")
    yield Statement("note", text)


def _updates(run: Run) -> Iterator[Statement]:
    def where(layers: list[LoggedLayer], all_of_them: str) -> str:
        return all_of_them if layers == run.layers else listed([each.name for each in layers])

    if skipped := max((int(np.nansum(each.series["skipped"])) for each in run.layers), default=0):
        yield Statement("note", f"An overflow skipped the update in {counted(skipped, 'step')}.")
    if unused := [layer.name for layer in run.layers if not layer.now.size]:
        yield Statement("warn", f"No token was counted lately in {listed(unused)}.")
    if observed := [layer for layer in run.layers if layer.is_observed]:
        text = f"Only observed: the model chose its own experts in {where(observed, 'all layers')}."
        yield Statement("note", text)
    if unmoved := {x: step for x in observed if (step := x.bias_still_since) is not None}:
        # A trained model's bias is often meant to stay. Elsewhere it is all that would balance.
        level: Level = "note" if all(layer.is_trained for layer in unmoved) else "warn"
        layers, since = where(list(unmoved), "any layer"), max(unmoved.values())
        text = f"The job's own bias does not move in {layers}: it is the same since step {since:,}."
        yield Statement(level, text)
    balanced = [layer for layer in run.layers if layer.now.size and not layer.is_observed]
    if still := [layer for layer in balanced if not layer.now["updates"].any()]:
        text = f"Quantile balancing has not updated the bias lately in {where(still, 'any layer')}."
        yield Statement("note", text)


def _gaps(run: Run) -> Iterator[Statement]:
    if ended := [layer for layer in run.layers if layer not in run.lately.layers]:
        names, last = listed([x.name for x in ended]), max(x.series["step"][-1] for x in ended)
        yield Statement("warn", f"Not judged: the log of {names} ends by step {last:,}.")
    if run.missing_stages:
        stages = f"stage{'s' * (len(run.missing_stages) > 1)} {listed(run.missing_stages)}"
        yield Statement(
            "note",
            f"There is no log of pipeline {stages}. If experts live there, copy the files that "
            "those hosts wrote into this folder.",
        )
    if run.damaged_records:
        yield Statement("warn", f"Left out: {counted(run.damaged_records, 'damaged record')}.")
