"""Schedules a running job's refits of its placement, and carries out the moves."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_qb.balance.discovery import Model
from paddle_qb.balance.ep_loads import MicroBatchLoads, sum_in_group
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.log import get_logger, rank
from paddle_qb.moving.experts import Experts
from paddle_qb.moving.finding import find
from paddle_qb.moving.slots_file import FILE_NAME, SavedTables
from paddle_qb.parallel.objects import from_each_stage, from_every_rank, on_rank_0
from paddle_qb.placement.policy import (
    MOST_SAMPLES,
    OPERATIONS_A_BYTE,
    OPERATIONS_A_WEIGHT,
    Decision,
    Schedule,
    decide,
    topped_up,
)
from paddle_qb.placement.shape import Shape
from paddle_qb.telemetry.model_record import ModelRecord

_STEPS_FOR_A_FIT = 2  # The fit runs on a thread during these steps.


class Move(NamedTuple):
    """One move, over all stages. The peaks are the busiest rank's load over the mean rank's."""

    layers: int
    experts: int
    size: int  # in bytes, within one EP group
    seconds: float
    peak_before: float  # of the layers that moved, on micro-batches that the fit had not seen
    peak_after: float
    copies: int  # how many copies those layers now have


class Placer:
    """Every rank must make the same calls.

    Args:
        every: the steps between refits, or None to choose them.
        spare: the slots of each rank and layer for copies.
        trainer: None in a loop of one's own.
    """

    def __init__(
        self,
        model: Model,
        routers: Mapping[str, RoutedLayer],
        record: ModelRecord,
        optimizer: Any,
        trainer: Any | None,
        every: int | None,
        spare: int,
    ) -> None:
        self.stage, self._ranks_per_node, self._fits = find(
            model, routers, record, optimizer, trainer, spare
        )
        self._experts = {each.name: each for each in self.stage.experts}
        for each in self._experts.values():
            each.set_table(each.home)
        self._numbering = record.numbering
        self._schedule = Schedule(every)
        self._steps = 0  # since the last refit began
        self._samples_a_step = 1.0
        self._loads: dict[str, np.ndarray] = {}  # the data of the last fit of this rank's layers
        self._kept: list[MicroBatchLoads] = []
        self._fit: Future[dict[str, Decision]] | None = None
        self._saved: SavedTables | None = None  # a checkpoint's tables, until they can be applied
        self._is_loading = True  # whether some rank's optimizer may not have its state in place

    def see_step(self) -> None:
        """Keep this step's loads on the device. Call it before the counts are cleared."""
        self.stage.gradients.require_done()
        self.stage.note_new_weights()
        self._steps += 1
        interval = self._schedule.interval
        stride = min(math.ceil(interval * self._samples_a_step / MOST_SAMPLES), interval)
        if self._fits and self._steps % stride == 0:
            counters = [x.counter for each in self._experts.values() for x in each.routers]
            self._kept.append(MicroBatchLoads(counters))

    def end_step(self, steps_left: float = math.inf) -> Move | None:
        move = None
        if not self._take_up_saved_tables():
            return None
        if self._fit and self._steps >= min(_STEPS_FOR_A_FIT, self._schedule.interval):
            fit, self._fit = self._fit, None
            move = self._adopt(_of_every_rank(fit))
        if self._steps >= self._schedule.interval and steps_left > _STEPS_FOR_A_FIT:
            self._begin_fit(min(self._schedule.horizon, steps_left - _STEPS_FOR_A_FIT))
        return move

    def close(self) -> None:
        """Leave the model as the framework built it."""
        self.stage.go_home()
        self.stage.hooks.remove()
        for each in self._experts.values():
            for router in each.routers:
                router.slots = router.copies = None

    def files(self) -> dict[str, str]:
        """What this rank adds to a checkpoint, in which every expert is in its original slot."""
        here = {name: _as_lists(each) for name, each in self._experts.items()}
        tables = [each for stage in from_each_stage(here) for each in stage.items()]
        slots, copies = {name: x for name, (x, _) in tables}, {name: x for name, (_, x) in tables}
        saved = SavedTables(max(map(len, copies.values())), self._numbering, slots, copies)
        return {FILE_NAME: saved.text()} if rank() == 0 else {}

    def resume(self, folder: Path) -> None:
        self._saved = on_rank_0(lambda: SavedTables.read(folder))
        self._take_up_saved_tables()

    def _take_up_saved_tables(self) -> bool:
        """Applies a checkpoint's tables, unless they are for other ranks or another numbering.

        Returns False if no expert can move yet.
        """
        if self._is_loading or self._saved:
            self._is_loading = any(from_every_rank(self.stage.optimizer.is_loading))
        if self._is_loading or not self._saved:
            return not self._is_loading
        saved, self._saved = self._saved, None
        for name, each in self._experts.items():
            is_ours = (saved.ranks, saved.numbering) == (each.group.nranks, self._numbering)
            if is_ours and len(saved.slots.get(name, ())) == len(each.home):
                copies = np.array(saved.copies[name], np.int64)
                fits = each.copies and each.copies.table.shape == copies.shape
                each.set_table(np.array(saved.slots[name], np.int64), copies if fits else None)
        self.stage.settle()
        return True

    def _begin_fit(self, horizon: float) -> None:
        """The ranks of the first EP group share out the layers."""
        kept, self._steps, self._kept = self._kept, 0, []
        jobs = self._jobs(kept, horizon) if kept else {}
        pool = ThreadPoolExecutor(1, "paddle_qb placement")
        self._fit = pool.submit(lambda: {name: decide(*job) for name, job in jobs.items()})
        pool.shutdown(wait=False)

    def _jobs(self, kept: list[MicroBatchLoads], horizon: float) -> dict[str, tuple[Any, ...]]:
        """The arguments of `decide` for this rank's layers."""
        experts = list(self._experts.values())
        group = experts[0].group
        sum_in_group(group, kept)
        by_router = iter(zip(*(step.by_layer for step in kept), strict=True))
        loads = [_summed([np.concatenate(next(by_router)) for _ in x.routers]) for x in experts]
        self._samples_a_step = max(max(map(len, loads)) / len(kept), 1)
        jobs: dict[str, tuple[Any, ...]] = {}
        for each, recent in list(zip(experts, loads, strict=True))[group.rank :: group.nranks]:
            known = self._loads[each.name] = topped_up(recent, self._loads.get(each.name))
            samples = horizon * self._samples_a_step
            a_move = _rows_for(_bytes_of_an_expert(each), each)
            jobs[each.name] = known, each.table, self._shape_of(each), samples, a_move
            if each.copies:
                a_copy = _rows_for(each.bytes_of_a_copy, each) / self._samples_a_step
                jobs[each.name] += (each.copies.table, a_copy)
        return jobs

    def _shape_of(self, experts: Experts) -> Shape:
        routing = experts.routers[0].routing
        groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
        return Shape(len(experts.home), experts.group.nranks, 0, groups, self._ranks_per_node)

    def _adopt(self, decisions: dict[str, Decision]) -> Move | None:
        moving = {
            name: x
            for name, x in decisions.items()
            if (x.slots is not None or x.copies is not None)
        }
        self._schedule.lengthen()
        if not moving:
            return None
        start, size, copies = _clock(), 0, 0
        for name in moving.keys() & self._experts.keys():
            each, decision = self._experts[name], moving[name]
            size += decision.moved * _bytes_of_an_expert(each)
            kept = each.copies.table if each.copies else None
            each.set_table(_or(decision.slots, each.table), _or(decision.copies, kept))
            copies += int((each.copies.table >= 0).sum()) if each.copies else 0
        self.stage.settle()
        sizes, seconds, counts = zip(
            *from_each_stage((size, _clock() - start, copies)), strict=True
        )
        move = Move(
            len(moving),
            sum(each.moved for each in moving.values()),
            sum(sizes),
            max(seconds),
            float(np.mean([each.peak_before for each in moving.values()])),
            float(np.mean([each.peak_after for each in moving.values()])),
            sum(counts),
        )
        get_logger().info(
            "Moved %d experts of %d layers (%.1f MB) in %.2f s%s. There the busiest rank should "
            "now have %.2fx the mean load, in place of %.2fx.",
            *(move.experts, move.layers, move.size / 1e6, move.seconds),
            f", and chose {move.copies} copies" if move.copies else "",
            *(move.peak_after, move.peak_before),
        )
        return move


def _of_every_rank(fit: Future[dict[str, Decision]]) -> dict[str, Decision]:
    """One rank decides for each layer, so all EP groups get the same owners."""
    error = fit.exception()
    results: list[Any] = from_every_rank(repr(error) if error else fit.result())
    if failure := next((each for each in results if isinstance(each, str)), None):
        raise RuntimeError(f"the fit of a placement failed on some rank: {failure}") from error
    return {name: x for each in results for name, x in each.items()}


def _summed(tied: list[np.ndarray]) -> np.ndarray:
    """Tied layers share their experts. A layer that ran less often than the others is left out."""
    most = max(map(len, tied))
    return np.sum([loads for loads in tied if len(loads) == most], axis=0)


def _bytes_of_an_expert(experts: Experts) -> int:
    return sum(array.bytes_of_an_expert for array in (*experts.weights(), *experts.states()))


def _rows_for(size: int, experts: Experts) -> float:
    """How many tokens an expert computes in the time it takes to send `size` bytes."""
    operations = size * OPERATIONS_A_BYTE["cpu" if paddle.get_device() == "cpu" else "gpu"]
    return operations / (OPERATIONS_A_WEIGHT * experts.weights_of_an_expert)


def _as_lists(experts: Experts) -> tuple[list[int], list[list[int]]]:
    copies = experts.copies.table if experts.copies else np.empty((experts.group.nranks, 0), int)
    return experts.table.tolist(), copies.tolist()


def _or(table: np.ndarray | None, otherwise: Any) -> Any:
    return otherwise if table is None else table


def _clock() -> float:
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()
    return time.perf_counter()
