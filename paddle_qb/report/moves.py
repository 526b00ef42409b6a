"""What live placement did: each move, and the busiest rank as it would have been without."""

from collections.abc import Iterator

import numpy as np

from paddle_qb.report.ranks import Wait
from paddle_qb.report.run import LoggedMove, Run
from paddle_qb.report.statements import Number, Statement, Topic, counted, multiple


def moves(run: Run, wait: Wait | None) -> Topic:
    numbers = []
    if wait and wait.unplaced:
        numbers = [Number("note", "Without placement", multiple(wait.unplaced), "the same steps")]
    return Topic([], numbers, list(_details(run)))


def _details(run: Run) -> Iterator[Statement]:
    if run.moves:
        experts, size, seconds = np.sum([(x.experts, x.size, x.seconds) for x in run.moves], axis=0)
        text = (
            f"Placement has moved {counted(int(experts), 'expert')} in "
            f"{counted(len(run.moves), 'move')}: {_cost(size, seconds)}."
            + " The latest move comes first."
            * (len(run.moves) > 1)
        )
        yield Statement("note", text, [_move(each) for each in reversed(run.moves)])
    elif run.places:
        yield Statement("note", "The job places its experts, and its log holds no move.")


def _move(move: LoggedMove) -> str:
    return (
        f"After step {move.step:,}: {counted(move.experts, 'expert')} of "
        f"{counted(move.layers, 'layer')}, {_cost(move.size, move.seconds)}; "
        f"forecast {multiple(move.peak_before)} to {multiple(move.peak_after)}"
    )


def _cost(size: float, seconds: float) -> str:
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    time = f"{seconds:,.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"
    return f"{size / scale:,.1f} {unit} in {time}"
