"""Finds a model's experts. What cannot be moved safely is refused, on every rank."""

from __future__ import annotations

import functools
import socket
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle.distributed as dist

from paddle_qb.balance.discovery import Model, named_layers
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.integrations.framework_faults import misroutes_batches
from paddle_qb.moving.dispatchers import Dispatcher, dispatcher_of
from paddle_qb.moving.experts import Experts
from paddle_qb.moving.optimizers import Optimizer
from paddle_qb.moving.spare_slots import add_spare_slots
from paddle_qb.moving.stage import Stage
from paddle_qb.parallel.groups import stage
from paddle_qb.parallel.objects import from_every_rank
from paddle_qb.telemetry.model_record import ModelRecord

# With these arguments, a Trainer copies flat buffers or weights by their place in memory.
_BYPASS_NAMES = ("enable_zero_cost_checkpoint", "zcc_save_ema_coef", "enable_auto_parallel")


class Found(NamedTuple):
    stage: Stage
    ranks_per_node: int | None  # in an EP group; None unless all nodes have as many
    fits: bool  # whether this rank is in its stage's first EP group, which fits the placement


class _Rank(NamedTuple):
    """What one rank reports to the others."""

    stage: int
    machine: str
    refusal: str | None
    group: list[int]
    forms: dict[str, list[Any]]
    ties: set[str]


def find(
    model: Model,
    routers: Mapping[str, RoutedLayer],
    record: ModelRecord,
    optimizer: Any,
    trainer: Any | None,
    spare: int,
) -> Found:
    """Every rank must call this. It changes nothing unless every rank can go on."""
    experts: list[Experts] = []
    blocks: list[tuple[Any, Dispatcher, Experts]] = []
    forms, refusal = {}, None
    try:
        _require_named_saves(getattr(trainer, "args", None))
        known = Optimizer(optimizer)
        experts, blocks = _experts_of(model, routers, record, known, trainer)
        forms = {each.name: each.form for each in experts}
    except ValueError as error:
        refusal = str(error)
    group = list(experts[0].group.ranks) if experts else []
    ties = {each.tie for each in record.routers.values() if each.tie}
    ranks = from_every_rank(_Rank(stage(), socket.gethostname(), refusal, group, forms, ties))
    if refusal := _refusal_of(ranks):
        raise ValueError(f"paddle_qb cannot place this job's experts: {refusal}. Leave out `place`")

    peers = [number for number, each in enumerate(ranks) if each.stage == stage()]
    ranks_per_node = _ranks_per_node(ranks, peers)
    if spare:
        unfit = [
            type(block).__name__ for block, dispatcher, _ in blocks if not dispatcher.hook_copies
        ]
        add_spare_slots(experts, spare, ranks_per_node, unfit)
    here = Stage(model, experts, known, peers)
    for block, dispatcher, each in blocks:
        dispatcher.hook(each.translation, here.hooks)
        if each.copies and dispatcher.hook_copies:
            dispatcher.hook_copies(block, each.copies, each.translation, here.hooks)
        # Before the gate, since PaddleFleet's overlap scheduler never calls the block itself.
        here.hooks.before(block.gate, "forward", functools.partial(here.before_pass, block, each))
        here.hooks.around(block, "forward", here.guard_backward)
    here.guard_reads(trainer)
    if spare:
        here.gradients.hook(
            [x for each in experts for x in each.trained_tensors], trainer, here.hooks
        )
    return Found(here, ranks_per_node, fits=dist.get_rank() in ranks[peers[0]].group)


def _require_named_saves(arguments: Any) -> None:
    for name in _BYPASS_NAMES:
        if getattr(arguments, name, None):
            raise ValueError(f"under {name} the Trainer saves weights by their place in memory")


def _experts_of(
    model: Model,
    routers: Mapping[str, RoutedLayer],
    record: ModelRecord,
    optimizer: Optimizer,
    trainer: Any | None,
) -> tuple[list[Experts], list[tuple[Any, Dispatcher, Experts]]]:
    layers, tied = dict(named_layers(model)), defaultdict(list)
    sequences = getattr(getattr(trainer, "args", None), "per_device_train_batch_size", 1)
    for name, router in routers.items():
        block = layers.get(name.rpartition(".")[0])
        try:
            dispatcher = dispatcher_of(block)
        except ValueError as error:
            raise ValueError(f"in {name}, {error}") from None
        if sequences > 1 and misroutes_batches(block):
            raise ValueError(
                "given several sequences, the alltoall layer of this PaddleFormers release sends "
                "tokens to other experts than its gate chose. Use the deepep dispatcher, or "
                "micro-batches of one sequence"
            )
        tied[id(dispatcher.experts.parameters()[0])].append((name, router, block, dispatcher))
    experts, blocks = [], []
    for members in tied.values():
        names, its_routers, its_blocks, its_dispatchers = zip(*members, strict=True)
        holders = list(
            {id(dispatcher.experts): dispatcher.experts for dispatcher in its_dispatchers}.values()
        )
        stored_as = record.routers[names[0]].stored_as
        experts.append(
            Experts(stored_as, its_routers, holders, its_dispatchers[0].group, optimizer)
        )
        blocks += [
            (block, dispatcher, experts[-1])
            for block, dispatcher in zip(its_blocks, its_dispatchers, strict=True)
        ]
    if len({tuple(each.group.ranks) for each in experts}) > 1:
        raise ValueError("its layers have different EP groups")
    return experts, blocks


def _refusal_of(ranks: list[_Rank]) -> str | None:
    if refusal := next(filter(None, (each.refusal for each in ranks)), None):
        return refusal
    first = {each.stage: each for each in reversed(ranks)}
    if any(each.forms != first[each.stage].forms for each in ranks):
        return "its experts differ between ranks in shape, in dtype or in how they are trained"
    ties = Counter(tie for each in first.values() for tie in each.ties)
    if shared := [tie for tie, stages in ties.items() if stages > 1]:
        return f"two pipeline stages share the experts of {shared[0]}"
    return None


def _ranks_per_node(ranks: list[_Rank], peers: list[int]) -> int | None:
    """None unless every EP group of the stage lists its machines in runs of that length."""
    groups = [[ranks[number].machine for number in ranks[peer].group] for peer in peers]
    size = groups[0].count(groups[0][0]) if groups[0] else 0
    for machines in groups if size else ():
        runs = [set(machines[start : start + size]) for start in range(0, len(machines), size)]
        if any(len(run) > 1 for run in runs):
            return None
    return size or None
