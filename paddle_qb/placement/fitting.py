"""`fit`: choose which rank holds which expert, from the loads of past micro-batches."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from numpy.typing import ArrayLike

from paddle_qb.placement.layer_fit import fit_layer
from paddle_qb.placement.load_checks import checked_tables
from paddle_qb.placement.servers import dispatch_for
from paddle_qb.placement.slots import Placement, rows_of

_Layer = TypeVar("_Layer")


def fit(
    loads: ArrayLike,
    ranks: int,
    spare: int = 0,
    num_groups: int = 1,
    *,
    layers: Sequence[str] | None = None,
    progress: bool = True,
    ranks_per_node: int | None = None,
    start: Placement | ArrayLike | None = None,
    server: str | None = None,
) -> Placement:
    """Find the placement that minimises the busiest rank's load in future micro-batches.

    The same input gives the same placement. No rank holds two copies of an expert.

    Args:
        loads: `[layers, micro-batches, experts]`: how many tokens chose each expert, summed over
            the expert-parallel (EP) group. Layers may differ in their number of micro-batches.
        ranks: the EP degree.
        spare: each rank has `experts // ranks + spare` slots. Those left over hold copies.
        num_groups: the groups of group-limited routing.
        layers: the layers' names, which `paddle-qb renumber` looks for in a checkpoint. By default
            they are those of `start`.
        progress: show a progress bar if stderr is a terminal.
        ranks_per_node: keep each group within a node, or on few nodes where the nodes do not
            divide the groups. Without it each group is a run of slots, as `renumber` needs.
        start: the present placement, or its slots. Only worthwhile moves are made.
        server: fit for the way in which this server shares tokens among copies, for `write_map`.
            Its nodes have 8 ranks by default. Without a server, copies share evenly.
    """
    tables = checked_tables(loads)
    dispatch = dispatch_for(tables[0].shape[1], ranks, spare, num_groups, ranks_per_node, server)
    starts = [None] * len(tables) if start is None else rows_of(start, layers, dispatch.shape)
    if len(starts) != len(tables):
        raise ValueError(f"the start has {len(starts)} layers, and the loads have {len(tables)}")
    pairs = with_progress_bar(list(zip(tables, starts, strict=True)), progress)
    rows = [fit_layer(table, dispatch, row) for table, row in pairs]
    model = None
    if isinstance(start, Placement):
        layers, model = start.layers if layers is None else layers, start.model
    nodes = dispatch.shape.ranks_per_node
    return Placement(rows, ranks, num_groups, layers, model=model, ranks_per_node=nodes)


def with_progress_bar(layers: Sequence[_Layer], progress: bool) -> Iterable[_Layer]:
    if not progress:
        return layers
    from tqdm import tqdm  # here, so that a training job does not load it

    return tqdm(layers, "Placing", unit="layer", disable=None, leave=False)
