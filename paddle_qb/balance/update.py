"""The end of a step: every layer's new bias, from two rounds of all-reduce."""

from collections import defaultdict
from collections.abc import Mapping

import paddle
from paddle.distributed.communication.group import Group

from paddle_qb._compat import amp_off
from paddle_qb.balance.balancer import Balancer
from paddle_qb.balance.stack import Stack
from paddle_qb.balance.stats import StepStats
from paddle_qb.kernels.routing import Routing
from paddle_qb.parallel.collectives import sum_together
from paddle_qb.parallel.groups import TokenGroup, model_parallel_size, token_groups


def update_biases(
    balancers: Mapping[str, Balancer],
    *,
    group: Group | None = None,
    skipped: bool | paddle.Tensor = False,
    frozen: bool = False,
) -> StepStats:
    """Sum the counts over the ranks, set each bias from them, and clear them.

    Both rounds always run: whether a rank joins a collective never depends on what it alone saw.
    """
    if not balancers:
        return StepStats([], [])
    groups = groups_to_sum(balancers, group)
    with paddle.no_grad(), amp_off():
        stacks = _stacks(balancers, groups)
        flag = _as_flag(skipped)
        sent = [tensor for stack in stacks for tensor in stack.round_one(flag, frozen)]
        summed = sum_together(sent, groups)
        sent = [
            stack.round_two(coarse, tallies)
            for stack, coarse, tallies in zip(stacks, summed[::2], summed[1::2], strict=True)
        ]
        summed = sum_together(sent, groups)
        stats = [stack.finish(fine) for stack, fine in zip(stacks, summed, strict=True)]
    return StepStats(list(balancers), stats)


def groups_to_sum(balancers: Mapping[str, Balancer], group: Group | None) -> list[TokenGroup]:
    undecided = [name for name, each in balancers.items() if each.sequence_parallel is None]
    if undecided and group is None and model_parallel_size() > 1:
        raise ValueError(
            f"mp={model_parallel_size()}, so {undecided[0]} needs sequence_parallel=True if "
            "tensor-parallel ranks give it different tokens, or False if the same: "
            "a wrong guess would miscount silently"
        )
    is_split = any(each.sequence_parallel for each in balancers.values())
    return token_groups(sequence_parallel=is_split, group=group)


def _stacks(balancers: Mapping[str, Balancer], groups: list[TokenGroup]) -> list[Stack]:
    # Where only some layers are sequence-parallel, the first mp rank speaks for the others.
    is_silent = any(each.name == "mp" and each.group.rank > 0 for each in groups)
    repeats = {name for name, each in balancers.items() if is_silent and not each.sequence_parallel}
    alike: dict[tuple[type, Routing], dict[str, Balancer]] = defaultdict(dict)
    for name, balancer in balancers.items():
        alike[type(balancer), balancer.routing][name] = balancer
    return [Stack(layers, repeats) for layers in alike.values()]


def _as_flag(skipped: bool | paddle.Tensor) -> paddle.Tensor:
    if isinstance(skipped, paddle.Tensor):
        return skipped.astype("int64").reshape([1, 1])
    return paddle.full([1, 1], int(bool(skipped)), "int64")
