"""The experts that no token chooses any more."""

import math
from collections import defaultdict

from paddle_qb.report.run import Run
from paddle_qb.report.statements import Link, News, Number, Statement, Text, Topic, counted, listed
from paddle_qb.telemetry.anomalies import DEAD_AFTER_STEPS

_LABEL = "Dead experts"


def dead_experts(run: Run) -> Topic:
    dead = {layer.name: since for layer in run.layers if (since := layer.dead_since)}
    unsure = [layer.name for layer in run.layers if layer.may_hide_dead_experts]
    doubt = (
        f"Experts were idle at the last log steps of {listed(unsure)}. This log is of an earlier "
        "release, and does not say whether they are dead."
    )
    details = [Statement("warn", doubt)] * bool(unsure)
    if not dead:
        if not any(layer.snapshots for layer in run.layers):
            return Topic()
        number = Number("warn", _LABEL, "unknown") if unsure else Number("good", _LABEL, "0")
        return Topic([], [number], details)
    total = sum(len(since) for since in dead.values())
    first = min(min(each.values()) for each in dead.values())
    where = f"{counted(total, 'dead expert')} in {counted(len(dead), 'layer')}"
    text = f"{where}, {'the first ' * (total > 1)}since step {first:,}."
    # An expert that dies under balancing is a fault of the training, and not only a cost in time.
    is_fault = any(layer.dead_since and layer.is_updated for layer in run.layers)
    news = News(Statement("bad", text), math.inf if is_fault else 1.0)
    number = Number("bad", _LABEL, f"{total:,}", f"of {sum(x.experts for x in run.layers):,}")
    layers = [_dead_in(name, since) for name, since in dead.items()]
    title = f"Dead, with no token in {DEAD_AFTER_STEPS} steps or more:"
    return Topic([news], [number], [Statement("note", title, layers), *details])


def _dead_in(layer: str, since: dict[int, int]) -> Text:
    by_step = defaultdict(list)
    for expert, step in sorted(since.items()):
        by_step[step].append(str(expert))
    groups = (f"{', '.join(by_step[step])} (since step {step:,})" for step in sorted(by_step))
    return Link(layer), f": expert{'s' * (len(since) > 1)} {', '.join(groups)}"
