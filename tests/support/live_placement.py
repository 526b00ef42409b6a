"""Replays one layer's loads through the policy, in the order in which a running job calls it."""

import math
from typing import NamedTuple

import numpy as np

from paddle_qb.kernels.split_peaks import least_peaks
from paddle_qb.placement.policy import MOST_SAMPLES, Decision, Schedule, decide, topped_up
from tests.support.expert_loads import granite_documents, granite_file

MICRO_BATCHES_A_STEP = 4
PROSE, CODE = (0, 1), (2, 3)  # of the Granite domains


class Refit(NamedTuple):
    step: int
    decision: Decision
    table: np.ndarray  # after it: the owners, and then the copies

    @property
    def changes(self):
        return self.decision.slots is not None or self.decision.copies is not None


def replay(loads, shape, spare=0, rows_a_move=0.0, rows_a_copy=0.0, every=None):
    """The refits of a job whose steps have `loads [micro-batches, E]`, in order."""
    schedule, refits, kept, known, steps = Schedule(every), [], [], None, 0
    slots, copies = np.arange(shape.experts), np.full((shape.ranks, spare), -1)
    for step, of_step in enumerate(loads.reshape(-1, MICRO_BATCHES_A_STEP, shape.experts), 1):
        steps += 1
        if steps % math.ceil(schedule.interval * MICRO_BATCHES_A_STEP / MOST_SAMPLES) == 0:
            kept.append(of_step)
        if steps < schedule.interval:
            continue
        known, horizon = topped_up(np.vstack(kept), known), schedule.horizon * MICRO_BATCHES_A_STEP
        present = copies if spare else None
        decision = decide(known, slots, shape, horizon, rows_a_move, present, rows_a_copy)
        slots = slots if decision.slots is None else decision.slots
        copies = copies if decision.copies is None else decision.copies
        refits.append(Refit(step, decision, np.hstack([slots.reshape(shape.ranks, -1), copies])))
        schedule.lengthen()
        kept, steps = [], 0
    return refits


def peak_under(loads, tables):
    """The busiest rank's load over the mean rank's, for `loads [layers, micro-batches, E]`."""
    busiest = sum(least_peaks(*each).sum() for each in zip(loads, tables, strict=True))
    return busiest * len(tables[0]) / np.sum(loads)


def granite_steps(steps, *, odd=0, domains=range(6), key="loads", one_domain=True, seed=0):
    """`[layers, micro-batches, E]`, from the even documents of `domains`, or the odd ones."""
    with np.load(granite_file("granite-loads.npz")) as data:
        is_wanted = np.isin(data["domain"], domains)
        loads, domain = data[key][:, is_wanted], data["domain"][is_wanted]
    count = steps * MICRO_BATCHES_A_STEP
    documents = granite_documents(domain, odd=odd, count=count, one_domain=one_domain, seed=seed)
    return loads[:, documents].sum(axis=2)
