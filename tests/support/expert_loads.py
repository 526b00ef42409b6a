"""Micro-batches' loads for the tests and the benchmark of placement, and EPLB's rule."""

import math
import os
from pathlib import Path

import numpy as np

from tests.support.run_logs import stats_of_micro_batches, write_run

_DOCUMENTS_A_MICRO_BATCH = 8


def granite_file(name):
    """None without the router data."""
    folder = os.environ.get("PADDLE_QB_ROUTERS")
    return Path(folder, name) if folder and Path(folder, name).is_file() else None


def granite_documents(domain, *, odd, count, one_domain, seed=0):
    """[micro-batches, 8] documents, of the even ones or the odd ones alone."""
    random = np.random.default_rng([seed, odd])
    pool = np.arange(odd, len(domain), 2)
    pools = [pool[domain[pool] == each] for each in np.unique(domain)] if one_domain else [pool]
    picked = random.integers(len(pools), size=count)
    return np.array([random.permutation(pools[each])[:_DOCUMENTS_A_MICRO_BATCH] for each in picked])


def granite_loads(key, *, one_domain, seed=0):
    """192 micro-batches to fit on, and 128 of other documents to judge on."""
    with np.load(granite_file("granite-loads.npz")) as data:
        loads, domain = data[key], data["domain"]
    return tuple(
        loads[
            :, granite_documents(domain, odd=odd, count=count, one_domain=one_domain, seed=seed)
        ].sum(axis=2)
        for odd, count in ((0, 192), (1, 128))
    )


def simulated_loads(
    layers, micro_batches, experts, *, skew=0.3, together=0.3, topics=6, tokens=2000, seed=0
):
    """[layers, micro-batches, experts], with `tokens` for the mean expert.

    `skew` spreads the experts' mean loads. `together` is how far they follow a micro-batch's mix
    of topics. Each load also varies by itself, by 5% and by the chance of counting.
    """
    random = np.random.default_rng(seed)
    taste = np.exp(together * random.normal(size=(layers, topics, experts)))
    taste *= np.exp(skew * random.normal(size=(layers, 1, experts))) / taste.mean(1, keepdims=True)
    rate = random.dirichlet(np.full(topics, 1 / topics), micro_batches) @ taste
    rate *= np.exp(0.05 * random.normal(size=rate.shape))
    return random.multinomial(tokens * experts, rate / rate.sum(-1, keepdims=True))


def write_loads(folder, loads, *, ranks=4, per_step=6, first_step=1, stage=0, stages=1, **fields):
    """A run with these micro-batches, of a model whose layer 0 is dense."""

    def stats_at(step):
        start = (step - first_step) * per_step
        by_name = {
            f"model.layers.{number}.mlp.gate": layer[start : start + per_step]
            for number, layer in enumerate(loads, 1)
        }
        with np.errstate(invalid="ignore"):
            return stats_of_micro_batches(by_name, ranks, **fields)

    steps = range(first_step, first_step + math.ceil(len(loads[0]) / per_step))
    return write_run(folder, stats_at, steps, every=1, stage=stage, stages=stages)


def peak_of(loads, slots, ranks):
    """The busiest rank's load over the mean rank's, each summed over layers and micro-batches."""
    busiest = 0
    for layer, row in zip(loads, map(np.array, slots), strict=True):
        by_slot = layer[:, row] / np.bincount(row)[row]
        busiest += by_slot.reshape(len(layer), ranks, -1).sum(axis=2).max(axis=1).sum()
    return busiest * ranks / np.sum(loads)


def by_mean_load(loads, ranks, spare=0):
    """EPLB's rule: copy the heaviest experts, then give each to the lightest rank with room."""
    return np.array([_pack(layer.mean(axis=0), ranks, spare) for layer in loads])


def _pack(mean, ranks, spare):
    copies = np.ones(len(mean), int)
    for _ in range(ranks * spare):
        copies[(mean / copies).argmax()] += 1
    share, size = mean / copies, copies.sum() // ranks
    held, weight = [[] for _ in range(ranks)], np.zeros(ranks)
    for expert in np.argsort(-share, kind="stable"):
        for _ in range(copies[expert]):
            rank = weight.argmin()
            held[rank].append(expert)
            weight[rank] += share[expert] if len(held[rank]) < size else np.inf
    return np.concatenate(held)
