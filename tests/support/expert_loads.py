"""Micro-batches' loads for the tests and the benchmark of placement, and EPLB's rule."""

import math
import os
from pathlib import Path

import numpy as np

from paddle_qb.telemetry import model_record
from paddle_qb.telemetry.load_sample import segment_files
from paddle_qb.telemetry.run_log import RunLogWriter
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


def grouped_loads(layers, samples, experts=256, groups=8):
    """Some groups are busier than others, as in a trained model."""
    scale = np.exp(0.35 * np.random.default_rng(1).normal(size=(layers, 1, groups)))
    return simulated_loads(layers, samples, experts, skew=0.6) * scale.repeat(experts // groups, 2)


def nodes_a_group(slots, nodes, groups=8):
    by_node = np.reshape(slots, (len(slots), nodes, -1)) * groups // (np.max(slots) + 1)
    return np.mean([sum(len(set(node)) for node in layer) / groups for layer in by_node])


def write_loads(
    folder,
    loads,
    *,
    ranks=4,
    per_step=6,
    first_step=1,
    stage=0,
    stages=1,
    names=None,
    model=None,
    **fields,
):
    """A run with these micro-batches. By default its layer 0 is dense, and it has no record."""
    names = names or [f"model.layers.{number + 1}.mlp.gate" for number in range(len(loads))]

    def stats_at(step):
        start = (step - first_step) * per_step
        tables = [layer[start : start + per_step] for layer in loads]
        with np.errstate(invalid="ignore"):
            return stats_of_micro_batches(dict(zip(names, tables, strict=True)), ranks, **fields)

    steps = range(first_step, first_step + math.ceil(len(loads[0]) / per_step))
    write_run(folder, stats_at, steps, every=1, stage=stage, stages=stages)
    if model:
        writer = RunLogWriter(folder, f"balance-{stage}")
        writer.attempt = max(file.attempt for file in segment_files(Path(folder)))
        writer.append(model_record.KIND, first_step, stage=stage, stages=stages, **model.to_dict())
        writer.close()
    return folder


def peak_of(loads, slots, ranks):
    """The busiest rank's load over the mean rank's, each summed over layers and micro-batches."""
    busiest = 0
    for layer, row in zip(loads, map(np.array, slots), strict=True):
        by_slot = layer[:, row] / np.bincount(row)[row]
        busiest += by_slot.reshape(len(layer), ranks, -1).sum(axis=2).max(axis=1).sum()
    return busiest * ranks / np.sum(loads)


def by_mean_load(loads, ranks, spare=0, num_groups=1, nodes=1):
    """EPLB's rule: copy the heaviest experts, then give each to the lightest rank with room.

    Where the nodes divide the groups, it first gives each group to a node in the same way.
    """
    experts, nodes = loads.shape[2], nodes if num_groups % nodes == 0 else 1
    slots, rows = (experts // ranks + spare) * ranks // nodes, []
    for mean in loads.mean(axis=1):
        groups = _pack(mean.reshape(num_groups, -1).sum(axis=1), nodes, num_groups)
        by_node = np.arange(experts).reshape(num_groups, -1)[groups].reshape(nodes, -1)
        rows.append([own[_pack(mean[own], ranks // nodes, slots)] for own in by_node])
    return np.reshape(rows, (len(loads), -1))


def _pack(mean, ranks, slots):
    copies = np.ones(len(mean), int)
    for _ in range(slots - len(mean)):
        copies[(mean / copies).argmax()] += 1
    share, size = mean / copies, slots // ranks
    held, weight = [[] for _ in range(ranks)], np.zeros(ranks)
    for expert in np.argsort(-share, kind="stable"):
        for _ in range(copies[expert]):
            rank = weight.argmin()
            held[rank].append(expert)
            weight[rank] += share[expert] if len(held[rank]) < size else np.inf
    return np.concatenate(held)
