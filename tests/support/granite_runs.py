"""Runs of the real callback on Granite's recorded scores, and a check of the report's verdict.

The check holds the verdict's words to each step's true figures, which it counts by itself.
"""

import functools
import re
from typing import NamedTuple

import numpy as np
import paddle

import paddle_qb as qb
from paddle_qb.report.reading import read_run
from paddle_qb.report.statements import Topic, plain
from paddle_qb.report.verdict import verdict
from tests.support.expert_loads import granite_file

KINDS = ("steady", "collapse", "recovery", "freeze")
LIMIT, RANKS = 0.5, 8

_LAYERS, _EXPERTS, _TOP_K, _SEQUENCES = 3, 32, 8, 8


class Truth(NamedTuple):
    max_vio: np.ndarray  # [steps, layers]
    rank_peak: np.ndarray  # [steps]
    bad: range  # the steps in which the bias did not suit the scores
    frozen_at: int | None


@functools.cache
def _scores():
    """[layers, sequences, 512, experts]"""
    with np.load(granite_file("granite-logits.npz")) as file:
        weights = np.exp(file["logits"].astype(np.float32))
    return (weights / weights.sum(-1, keepdims=True)).reshape(_LAYERS, -1, 512, _EXPERTS)


def write_granite_run(folder, kind, steps, seed):
    """With the default `log_every`. A fault begins in the last 2% to 30% of the steps."""
    random = np.random.default_rng([seed, steps])
    length = max(round(steps * (0.02, 0.1, 0.3)[seed % 3]), 4)
    after = max(length // 2, 5) * (kind == "recovery")
    bad = range(0) if kind == "steady" else range(steps - after - length + 1, steps - after + 1)
    frozen_at = bad.start - 3 if kind == "freeze" else None
    model = paddle.nn.LayerList([qb.Balancer(_EXPERTS, _TOP_K) for _ in range(_LAYERS)])
    callback = qb.QuantileBalancingCallback(
        log_dir=folder, expert_parallel=RANKS, freeze_at_step=frozen_at
    )
    loads, saved = np.zeros((steps, _LAYERS, _EXPERTS)), []
    for step in range(1, steps + 1):
        if kind == "recovery" and step in (bad.start, bad.stop):
            saved = saved or [balancer.bias.clone() for balancer in model]
            for balancer, bias in zip(model, saved, strict=True):
                balancer.frozen = step in bad
                balancer.bias.set_value(bias)
        batch = _scores()[:, random.integers(_scores().shape[1], size=_SEQUENCES)]
        for balancer, scores, load in zip(model, batch, loads[step - 1], strict=True):
            if step in bad and kind == "freeze":
                scores = np.roll(scores, 1, axis=-1)
            elif step in bad:
                balancer.bias.zero_()
            chosen = balancer(paddle.to_tensor(scores)).numpy()
            load[:] = np.bincount(chosen.ravel(), minlength=_EXPERTS)
        callback.step(model)
    callback.close()
    by_rank = loads.reshape(steps, _LAYERS, RANKS, -1).sum(-1)
    peaks = (by_rank.max(-1) / by_rank.mean(-1)).mean(-1)
    return Truth(loads.max(-1) / loads.mean(-1) - 1, peaks, bad, frozen_at)


def disagreements(folder, truth):
    """What the verdict says that the true series does not bear out. Empty if all is right."""
    told = verdict(read_run(folder, "run"), Topic())
    statements = [told.headline, told.next_step, *told.details]
    text = "\n".join(plain(each) for one in statements for each in (one.text, *one.items))
    text, steps = re.sub(r"(?<=\d),(?=\d)", "", text), len(truth.max_vio)
    is_unbalanced, worst = steps in truth.bad, truth.max_vio.max(axis=1)
    numbers = {number.label.split()[0]: number for number in told.numbers}
    onsets = re.findall(r"^(\d): MaxVio (\S+), unbalanced since step (\d+)", text, re.MULTILINE)
    checks = {
        "the side": len(onsets) == _LAYERS * is_unbalanced,
        "the colour": (numbers["Worst"].level != "good") == (is_unbalanced or "jumped" in text),
        "the headline": ("Unbalanced" in plain(told.headline.text)) == is_unbalanced,
        "MaxVio": _is_near(numbers["Worst"], lambda rows: truth.max_vio[rows].mean(0).max(), 0.05),
        "the busiest rank": _is_near(numbers["Busiest"], lambda x: truth.rank_peak[x].mean(), 0.1),
        "the freeze": (f"frozen since step {truth.frozen_at}" in text) == bool(truth.frozen_at),
        "the update": not (truth.frozen_at and "is being updated" in text),
        "nothing to do": not (is_unbalanced and "nothing" in plain(told.next_step.text)),
    }
    for layer, figure, since in onsets:
        series, first = truth.max_vio[:, int(layer)], int(since)
        checks[f"layer {layer}'s onset"] = series[first - 1] > LIMIT and (
            truth.bad and _is_reached(series[: truth.bad.start - 1] > LIMIT, first, truth.bad.start)
        )
        true_size = series[truth.bad.start - 1 :].mean()
        checks[f"layer {layer}'s size"] = abs(float(figure) / true_size - 1) < 0.1
    settled = truth.bad.stop or 1
    past = re.search(r"(\d) was unbalanced in steps (\d+) to (\d+), with MaxVio (\S+),", text)
    if past:  # In a few runs the balancer itself loses a layer for some steps.
        series = truth.max_vio[int(past[2]) - 1 : int(past[3]), int(past[1])]
        checks["the past collapse"] = min(series[0], series[-1], series.mean()) > LIMIT
        checks["its size"] = abs(float(past[4]) / series.mean() - 1) < 0.05
        settled = max(settled, int(past[3]) + 1)
    if match := re.search(r"Balanced( again)? since step (\d+)", text):
        first = int(match[2])
        checks["balanced since"] = first >= settled and all(worst[settled - 1 : first - 1] > LIMIT)
        checks["balanced in that step"] = worst[first - 1] <= LIMIT
        checks["the recovery"] = bool(match[1]) == bool(past) >= bool(truth.bad)
    if match := re.search(r"spike is in step (\d+), from \S+ to (\S+) in (\d)", text):
        true_spike = truth.max_vio[int(match[1]) - 1, int(match[3])]
        checks["the spike"] = abs(float(match[2]) / true_spike - 1) < 0.01
    if match := re.search(r"MaxVio jumped to (\S+) at step (\d+), in (\d)", text):
        true_jump = truth.max_vio[int(match[2]) - 1 :, int(match[3])].mean()
        checks["the jump"] = abs(float(match[1]) / true_jump - 1) < 0.01
    return [
        f"{name} in: {text} {told.numbers}" for name, is_right in checks.items() if not is_right
    ]


def _is_near(number, true_figure, tolerance):
    steps = [int(step) for step in re.findall(r"\d+", number.note.replace(",", ""))]
    figure = true_figure(slice(steps[0] - 1, steps[-1]))
    return abs(float(number.value.rstrip("x")) / figure - 1) < tolerance


def _is_reached(was_over, first, onset):
    """A fault seems to begin earlier only if the steps before it were over the limit by chance."""
    return first <= onset and was_over[first - 1 :].all()
