"""The new order of each layer's experts, and what it must respect: groups, ties and numberings."""

import numpy as np

from paddle_qb.checkpoints.blocks import Block
from paddle_qb.checkpoints.layer_names import StoredLayer, layers_of, match_layers, original_numbers
from paddle_qb.checkpoints.numbering import Numbering, digest_of
from paddle_qb.placement.slots import Placement
from paddle_qb.telemetry.model_record import ORIGINAL

Orders = dict[str, np.ndarray]  # by layer: for each new number, the expert's present number


def orders_of(
    target: Placement | Numbering, present: Orders, layers: list[StoredLayer], is_adapter: bool
) -> Orders:
    """The order of each layer that the target covers. `present` holds the original numbers."""
    _require_same_experts(present, layers)
    if isinstance(target, Numbering):
        wanted = original_numbers(target, layers)
        _require_same_experts(wanted, layers)
        return {name: np.argsort(present[name])[wanted[name]] for name in wanted}
    if target.slots.shape[1] > target.num_experts:
        raise ValueError(
            "the placement has spare slots, but a checkpoint holds each expert once. Place "
            "without --spare, or give a server the map that `paddle-qb place --format` writes"
        )
    slots = dict(zip(target.layers, target.slots, strict=True))
    matched = match_layers(slots, layers, partial=is_adapter)
    orders = {layer.name: slots[name] for name, layer in matched.items()}
    _require_same_experts(orders, layers)
    return orders


def with_ties(orders: Orders, ties: list[list[Block]]) -> Orders:
    """A tied layer that has no order of its own follows the others."""
    orders = dict(orders)
    for tie in ties:
        names = [layer.name for layer in layers_of(tie)]
        given = [name for name in names if name in orders]
        for name in given[1:]:
            if not np.array_equal(orders[name], orders[given[0]]):
                raise ValueError(
                    f"{given[0]} and {name} share their weights, but are given different orders. "
                    "Observe the job again and place from that run, which records the tie"
                )
        orders |= dict.fromkeys(names, orders[given[0]]) if given else {}
    return orders


def require_whole_groups(orders: Orders, layers: list[StoredLayer], groups: int) -> None:
    for name, block, _ in layers:
        if (order := orders.get(name)) is None:
            continue
        if len(order) % groups:
            raise ValueError(f"the {len(order)} experts of {name} are not {groups} groups")
        came_from = order.reshape(groups, -1) * groups // len(order)
        if np.ptp(came_from, axis=1).any():
            raise ValueError(
                f"the placement splits the {groups} expert groups of {name}, which would change "
                f"its routes: place with --num-groups {groups}, or fit with num_groups={groups}"
            )
        if block.layout.has_ordered_groups and (came_from[:, 0] != np.arange(groups)).any():
            raise ValueError(
                f"the placement moves whole expert groups of {name}. This model weighs "
                "its choices by the groups' order, so experts may move only within a group"
            )


def require_fitted_on(
    numbering: Numbering, placement: Placement, orders: Orders, present: Orders, refitted: bool
) -> None:
    """Refuse a placement from another numbering, where it would only shuffle the experts."""
    fitted_on = placement.model.numbering if placement.model else None
    if fitted_on == numbering.digest or not (numbering or fitted_on):
        return
    is_first = all(np.array_equal(order, present[name]) for name, order in orders.items())
    if is_first or placement_digest(placement) in numbering.placements:
        raise ValueError(
            "the checkpoint has this placement already; applying it again would lose its benefit"
        )
    if fitted_on not in (None, ORIGINAL):
        how = "is numbered differently" if numbering else "records no renumbering"
        raise ValueError(
            f"the placement was fitted on a renumbered model, and this checkpoint {how}: apply it "
            "to the checkpoint that was observed"
        )
    # A job cannot see a numbering that is recorded only in a file beside its weights.
    if not refitted:
        seen = "saw the original numbers" if fitted_on else "did not record which numbers it saw"
        raise ValueError(
            f"the checkpoint was renumbered before, but the placement's run {seen}. Apply it to "
            "the checkpoint that was observed; if that is this one, give --refitted"
        )


def placement_digest(placement: Placement) -> str:
    return digest_of(placement.slots.tolist())


def _require_same_experts(orders: Orders, layers: list[StoredLayer]) -> None:
    for name, block, _ in layers:
        given = len(orders[name]) if name in orders else block.num_experts
        if given == block.num_experts:
            continue
        if given == block.outputs:
            raise ValueError(
                f"only the first {block.num_experts} of the {given} experts of {name} have "
                "weights. Its zero experts are on no rank: fit the loads of the others alone"
            )
        raise ValueError(f"{name} has {block.num_experts} experts, not {given}")
