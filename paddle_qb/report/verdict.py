"""A run in words: its worst news, a few numbers, the next step, and then the details."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from paddle_qb.report.balance import Judged, balance, judge
from paddle_qb.report.dead import dead_experts
from paddle_qb.report.loss import loss
from paddle_qb.report.moves import moves
from paddle_qb.report.next_step import next_step
from paddle_qb.report.now import Series
from paddle_qb.report.ranks import EVEN_UP_TO, Wait, wait_of, waiting
from paddle_qb.report.run import LoggedLayer, Run, over_layers
from paddle_qb.report.statements import (
    LEVELS,
    Level,
    Link,
    News,
    Statement,
    Topic,
    Verdict,
    counted,
    figure,
    listed,
    step_range,
)


def verdict(run: Run, stragglers: Topic) -> Verdict:
    now = run.lately
    layers = judge(now)
    changed_at = max((each.changed_at for each in layers), default=0)
    wait = wait_of(now, _last_change_of_loads(layers), changed_at) if layers else None
    on_ranks, on_balance, on_dead = waiting(now, wait), balance(now, layers), dead_experts(now)
    topics = [on_ranks, moves(now, wait), on_balance, on_dead, stragglers, loss(run)]
    # Among equally bad news, the first one becomes the headline.
    ordered = [_unless_placed_away(on_balance, now, layers, wait), on_ranks, on_dead, *topics[4:]]
    news = sorted((each for topic in ordered for each in topic.news), key=_badness, reverse=True)
    lead, *others = news or [News(Statement("note", "No balance records in this log."))]
    on_experts = next_step(now, layers, wait)
    first = lead.next_step or next(iter(on_experts), None)
    details = [each.statement for each in others if each.statement.level in ("warn", "bad")]
    details += _later_steps(first, [*on_experts[:1], *(each.next_step for each in others)])
    details += on_experts[1:]
    details += [each for topic in topics for each in topic.details]
    details += [*_bad_rows(run), *_spikes(run), *_updates(now, layers), *_gaps(run)]
    details.sort(key=lambda each: each.level not in ("warn", "bad"))
    numbers = [number for topic in topics for number in topic.numbers]
    first = first and first.after("Next: ")
    max_vio = {each.layer.name: each.now.figure for each in layers}
    return Verdict(run.name, _extent(run), lead.statement, numbers, first, details, max_vio)


def _unless_placed_away(
    on_balance: Topic, run: Run, layers: Sequence[Judged], wait: Wait | None
) -> Topic:
    """Uneven experts cost no time once the ranks are even. A collapse is still bad news."""
    is_measured = wait and run.places and wait.ranks.is_real and not wait.is_out_of_date
    if not (wait and is_measured and wait.now.figure < EVEN_UP_TO):
        return on_balance
    if any(each.rose_at or each.jump for each in layers) or not any(x.now.is_over for x in layers):
        return on_balance
    text = "The ranks are even. The experts are not, but placement makes up for that."
    return Topic([News(Statement("good", text))])


def _badness(news: News) -> tuple[int, float]:
    """The sort key.

    A note, such as "too little to compare", is the headline only as a last resort.
    """
    level = news.statement.level
    return (-1 if level == "note" else LEVELS.index(level)), news.cost


def _last_change_of_loads(layers: Sequence[Judged]) -> int:
    steps, means, _ = over_layers([each.layer.each_step for each in layers], "max_vio")
    return Series(steps, means).now().first


def _later_steps(first: Statement | None, steps: Sequence[Statement | None]) -> Iterator[Statement]:
    """The other advice, if it has a different command or setting to paste."""
    pasted = {"", first.code if first else ""}
    for step in filter(None, steps):
        if step.code not in pasted:
            pasted.add(step.code)
            yield replace(step, level="note").after("After that, ")


def _extent(run: Run) -> str:
    if not run.layers:
        return ""
    layers = run.lately.layers
    experts = " or ".join(map(str, sorted({layer.experts for layer in layers} - {0})))
    sizes = counted(len(layers), "layer") + f" of {experts} experts" * bool(experts)
    return f"{step_range(*run.steps[[0, -1]])}, {sizes}"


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
    if spikes := [(spike, layer.name) for layer in run.layers for spike in layer.spikes]:
        worst, name = max(spikes, key=lambda each: each[0].max_vio)
        steps = counted(len({spike.step for spike, _ in spikes}), "step")
        start = (
            f"MaxVio spiked in {steps}. The largest spike is in step {worst.step:,}, from "
            f"{figure(worst.usual)} to {figure(worst.max_vio)} in "
        )
        yield Statement("note", (start, Link(name), "."))


def _updates(run: Run, judged: Sequence[Judged]) -> Iterator[Statement]:
    def where(layers: list[LoggedLayer], all_of_them: str) -> str:
        return all_of_them if len(layers) == len(run.layers) else listed([x.name for x in layers])

    if skipped := max((int(np.nansum(each.series["skipped"])) for each in run.layers), default=0):
        yield Statement("note", f"An overflow skipped the update in {counted(skipped, 'step')}.")
    used = {each.layer for each in judged}
    if unused := [layer.name for layer in run.layers if layer not in used]:
        yield Statement("warn", f"No token was counted lately in {listed(unused)}.")
    if observed := [layer for layer in run.layers if layer.is_observed]:
        text = f"Only observed: the model chose its own experts in {where(observed, 'all layers')}."
        yield Statement("note", text)
    still = [layer for layer in run.layers if layer in used and layer.is_still]
    if unmoved := [layer for layer in still if layer.is_observed]:
        # A trained model's bias is often meant to stay. In other models, nothing else balances.
        level: Level = "note" if all(layer.is_trained for layer in unmoved) else "warn"
        layers = where(unmoved, "any layer")
        since = max(layer.last_move or layer.series["step"][0] for layer in unmoved)
        text = f"The job's own bias does not move in {layers}: it is the same since step {since:,}."
        yield Statement(level, text)
    if frozen := [layer for layer in still if not layer.is_observed]:
        last_move = max(layer.last_move for layer in frozen)
        when = f"since step {last_move:,}" if last_move else "from the start"
        layers = where(frozen, "all layers")
        yield Statement("note", f"The bias has been frozen {when} in {layers}.")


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
