"""Choose which rank holds which expert, from the loads of past micro-batches.

A step waits for the busiest rank of each micro-batch, so the cost is the mean of that peak, and not
the peak of the mean. Experts that are busy at different times then come to share a rank.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from paddle_qb.placement.load_model import LoadModel, model_of
from paddle_qb.placement.search import Moves, search
from paddle_qb.placement.slots import Placement, check_shape

# Few slots gain from many descents, and are quick. Many slots gain nothing after the first.
_ROUNDS_TIMES_SLOTS = 16_000
_FEWEST_ROUNDS = 50
_ANY_GROUP = -1


def fit(
    loads: ArrayLike,
    ranks: int,
    spare: int = 0,
    num_groups: int = 1,
    *,
    layers: Sequence[str] | None = None,
    progress: bool = True,
) -> Placement:
    """The placement under which the busiest rank of future micro-batches should be lightest.

    The same input gives the same placement. No rank holds two copies of an expert.

    Args:
        loads: `[layers, micro-batches, experts]`: how many tokens chose each expert, summed over
            the expert-parallel (EP) group. Layers may differ in their number of micro-batches.
        ranks: the EP degree.
        spare: the slots of each rank for further copies of experts.
        num_groups: the groups of group-limited routing. They stay whole.
        layers: the layers' names, which `paddle-qb renumber` looks for in a checkpoint.
        progress: show a progress bar if stderr is a terminal.
    """
    tables = _tables(loads)
    check_shape(tables[0].shape[1], ranks, spare, num_groups)
    rows = [
        fit_layer(table, ranks, spare, num_groups) for table in with_progress_bar(tables, progress)
    ]
    return Placement(rows, ranks, num_groups, layers)


def fit_layer(loads: np.ndarray, ranks: int, spare: int, num_groups: int) -> np.ndarray:
    """From `[micro-batches, E]` to `[slots]`. A layer without tokens stays as it is numbered."""
    experts, loads = loads.shape[1], loads[loads.any(axis=1)].astype(np.float64)
    model = model_of(loads if len(loads) else np.ones((1, experts)))
    order = np.arange(experts)
    if num_groups > ranks and num_groups % ranks == 0:
        by_group = loads.reshape(len(loads), num_groups, experts // num_groups).sum(axis=2)
        order = order.reshape(num_groups, -1)[fit_layer(by_group, ranks, 0, 1)].ravel()
    moves = _moves(order, ranks, spare, num_groups)
    slots = _with_copies(model, order.reshape(ranks, -1), spare, moves)
    if not len(loads):
        return slots
    rounds = max(_ROUNDS_TIMES_SLOTS // max(len(slots), 32), _FEWEST_ROUNDS)
    return search(model, slots, ranks, moves, rounds)


def rank_loads(loads: np.ndarray, slots: np.ndarray, ranks: int) -> np.ndarray:
    """From `[micro-batches, E]` to `[micro-batches, ranks]`. Copies share their tokens evenly."""
    return (loads / np.bincount(slots))[:, slots].reshape(len(loads), ranks, -1).sum(axis=2)


def with_progress_bar(layers: Sequence, progress: bool) -> tqdm:
    return tqdm(layers, "Placing", unit="layer", disable=None if progress else True, leave=False)


def _moves(order: np.ndarray, ranks: int, spare: int, num_groups: int) -> Moves:
    """An expert stays among its group's slots.

    Where a group has ranks of its own, their spare slots are the group's too, so that a token
    reaches no more nodes than before. Else a spare slot may hold a copy from any group.
    """
    group_of = np.arange(len(order)) * num_groups // len(order)
    first = group_of[order].reshape(ranks, -1)
    has_own_ranks = ranks % num_groups == 0 and first.shape[1] + spare <= len(order) // num_groups
    of_spare = first[:, :1] if has_own_ranks else np.full((ranks, 1), _ANY_GROUP)
    of_slot = np.hstack([first, of_spare.repeat(spare, axis=1)]).reshape(-1, 1)
    return Moves(
        may_swap=of_slot == of_slot.T,
        may_copy=(of_slot == _ANY_GROUP) | ((of_slot == group_of) & has_own_ranks),
    )


def _with_copies(model: LoadModel, first: np.ndarray, spare: int, moves: Moves) -> np.ndarray:
    """Fill the spare slots, each with the heaviest expert that its rank may take."""
    ranks, filled = first.shape
    slots = np.pad(first, ((0, 0), (0, spare)), mode="edge")
    may_copy = moves.may_copy.reshape(ranks, filled + spare, -1)
    mean, copies = model.mean, np.ones(first.size)
    for column in range(filled, filled + spare):
        for rank in range(ranks):
            share = np.where(may_copy[rank, column], mean / copies, -np.inf)
            share[slots[rank]] = -np.inf
            slots[rank, column] = share.argmax()
            copies[share.argmax()] += 1
    return slots.ravel()


def _tables(loads: ArrayLike) -> list[np.ndarray]:
    try:
        tables = [np.asarray(layer) for layer in loads]  # type: ignore[union-attr]
    except (TypeError, ValueError):
        tables = []
    if not tables or any(t.ndim != 2 or not t.size or t.dtype.kind not in "iuf" for t in tables):
        raise ValueError("loads must be numbers of the shape [layers, micro-batches, experts]")
    for layer, table in enumerate(tables):
        if table.shape[1] != tables[0].shape[1]:
            raise ValueError(
                f"layer {layer} has {table.shape[1]} experts, and layer 0 {tables[0].shape[1]}: "
                "fit each kind of layer by itself"
            )
        if not (np.isfinite(table).all() and table.min() >= 0):
            raise ValueError(f"layer {layer} has a load that is negative or not finite")
    return tables
