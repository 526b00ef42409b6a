"""The placement that a run has now, from our own file or from a server's map."""

from pathlib import Path
from typing import Any

import numpy as np

from paddle_qb.placement.loads import RunLoads
from paddle_qb.placement.maps import read_map, rows_in_map
from paddle_qb.placement.slots import Placement
from paddle_qb.telemetry.model_record import ORIGINAL


def read_start(path: Path, run: RunLoads, ranks: int | None, first_layer: int | None) -> Placement:
    """`ranks` is for a map that does not give them. By default they are the run's."""
    found = read_map(path)
    if found is None:
        start = Placement.load(path)
        _require_same_numbering(path, start, run)
        return start
    server, rows, own_ranks = found
    if (ranks := own_ranks or ranks or run.expert_parallel) < 2:
        raise ValueError(f"{path} does not say how many ranks it is for: give --ranks")
    names = [layer.name for layer in run.layers if len(layer.loads)]
    like = Placement(np.zeros((len(names), 1), int), 1, layers=names, model=run.model)
    try:
        held = rows_in_map(server, rows, like, first_layer)
        return _RunningMap(held, ranks, layers=names)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


class _RunningMap(Placement):
    """A map from EPLB may put two copies of an expert on one rank. The fit then fixes that."""

    def _problem_of(self, row: np.ndarray) -> str | None:
        return self._missing_expert(row)


def _require_same_numbering(path: Path, start: Placement, run: RunLoads) -> None:
    then, now = (each.model.numbering if each.model else None for each in (start, run))
    if then is not None and now is not None and then != now:
        raise ValueError(
            f"{path} was fitted on {described(then)}, but these loads are of {described(now)}. If "
            "the checkpoint was renumbered with it, it is in place already: give --from numbered"
        )


def described(numbering: Any) -> str:
    if numbering is None:
        return "a checkpoint whose numbering is unknown"
    if numbering == ORIGINAL:
        return "a checkpoint with its original numbering"
    return f"a renumbered checkpoint (numbering {numbering})"
