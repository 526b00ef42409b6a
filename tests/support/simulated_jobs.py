"""Jobs with known stragglers, for the detectors' tests and benchmark."""

from dataclasses import dataclass, field

import numpy as np

from paddle_qb.stragglers.detect.timings import RankLayout, Timings

NOISES = ("student", "lognormal with spikes", "pareto", "wandering")
FAULTS = ("from the start", "sudden", "recovers", "several", "host", "recurring", "several causes")


def table(seconds, *, stage=None, hosts=None, groups=None, first_step=0, **signals):
    steps, ranks = seconds.shape
    stage = np.zeros(ranks, np.int64) if stage is None else np.asarray(stage)
    groups = {axis: np.asarray(labels) for axis, labels in (groups or {}).items()}
    layout = RankLayout(np.arange(ranks), stage, tuple(hosts or [None] * ranks), groups)
    return Timings(first_step + np.arange(steps), layout, seconds, **signals)


def noisy(steps=200, ranks=8, *, sigma=0.02, kind="student", seed=0):
    """[steps, ranks] times of about a second."""
    rng = np.random.default_rng(seed)
    shape = (steps, ranks)
    if kind == "pareto":
        return 1 + 2 * sigma * rng.pareto(2.5, shape)
    if kind == "lognormal with spikes":
        spikes = 1 + (rng.random(shape) < 0.02) * rng.exponential(0.7, shape)
        return np.exp(rng.normal(0, sigma, shape)) * spikes
    shocks = sigma * rng.standard_t(3, shape)
    if kind == "wandering":
        for step in range(1, steps):
            shocks[step] = 0.5 * shocks[step - 1] + 0.75 * shocks[step]
    return np.exp(np.clip(shocks, -0.5, 3))


@dataclass
class Job:
    timings: Timings
    slow_ranks: list[int] = field(default_factory=list)
    onset: int = 0
    factor: float = 1.0
    story: str = ""
    changes: set[int] = field(default_factory=set)
    """The steps at which a slowdown of a rank or of the whole job began or ended."""

    def slow_down(self, start, stop, ranks, factor):
        self.timings.seconds[start:stop, ranks] *= factor
        self.changes |= {int(step) for step in (start, stop) if 0 < step < len(self.timings.steps)}


def simulate(seed, *, faulty, factor=None, fault=None):
    """A job of 2 to 128 ranks and 100 to 400 steps, with all that a healthy job may show."""
    rng = np.random.default_rng([seed, 7])
    stages, replicas = rng.choice([1, 1, 2, 4]), rng.choice([2, 4, 8, 16, 32])
    steps, ranks = rng.integers(100, 401), stages * replicas
    kind, sigma = rng.choice(NOISES), rng.uniform(0.01, 0.04)
    seconds = noisy(steps, ranks, sigma=sigma, kind=kind, seed=seed)
    seconds *= rng.uniform(0.985, 1.015, ranks)  # No two machines are alike.
    stage = np.repeat(np.arange(stages), replicas)
    seconds *= rng.uniform(0.8, 1.4, stages)[stage] * np.exp(rng.normal(0, 0.02, (steps, 1)))
    fault = (fault or rng.choice(FAULTS)) if faulty else None
    uneven = rng.random() < 0.4 or fault == "several causes"
    tokens = _add_uneven_tokens(seconds, rng) if uneven else None
    _add_rituals(seconds, rng)
    hosts = [f"node{rank // max(replicas // 4, 1)}" for rank in range(ranks)]
    job = Job(table(seconds, stage=stage, hosts=hosts, tokens=tokens))
    job.story = f"{stages}x{replicas} ranks, {steps} steps, {kind} noise of {sigma:.1%}"
    if (chance := rng.random()) < 0.15:
        job.slow_down(
            rng.integers(steps // 4, steps - 10), steps, slice(None), rng.uniform(1.1, 1.6)
        )
    elif chance < 0.3 or fault == "several causes":
        _add_episodes(job, rng, rng.integers(20, 60), slice(None), rng.uniform(1.1, 2))
        job.story += "; all slow in episodes"
    if faulty:
        _add_fault(job, rng, factor, fault)
    return job


def _add_uneven_tokens(seconds, rng):
    steps, ranks = seconds.shape
    share = np.exp(rng.normal(0, 0.15, ranks) + rng.normal(0, 0.1, (steps, ranks)))
    fixed = rng.uniform(0, 0.4)
    seconds *= fixed + (1 - fixed) * share
    return np.round(8192 * share)


def _add_rituals(seconds, rng):
    """Warm-up and checkpoints."""
    ranks = seconds.shape[1]
    warm_up = rng.integers(1, 9)
    seconds[:warm_up] *= 1 + rng.uniform(0.5, 5, ranks) * 0.7 ** np.arange(warm_up)[:, None]
    if rng.random() < 0.5:
        savers = slice(None) if rng.random() < 0.5 else slice(0, 1)
        period = rng.choice([20, 25, 50, 100])
        seconds[period::period, savers] *= rng.uniform(2, 10)


def _add_episodes(job, rng, start, ranks, factor):
    """Slow for 30 to 70 steps and normal for 15 to 40, over and over."""
    steps = len(job.timings.steps)
    while start < steps - 30:
        stop = start + rng.integers(30, 71)
        job.slow_down(start, stop if stop < steps - 15 else steps, ranks, factor)
        start = stop + rng.integers(15, 41)


def _add_fault(job, rng, factor, fault):
    seconds, hosts = job.timings.seconds, job.timings.layout.hosts
    steps, ranks = seconds.shape
    first = int(rng.integers(ranks))
    job.slow_ranks = [first]
    if fault == "several" and ranks >= 8:
        job.slow_ranks = _at_most_half_of_each_stage(job, rng.choice(ranks, 3, replace=False))
    elif fault == "host":
        job.slow_ranks = [rank for rank in range(ranks) if hosts[rank] == hosts[first]]
    job.factor = factor or (1.1 if rng.random() < 0.2 else 1.1 * 2 ** (rng.random() ** 2))
    job.onset = 0 if fault == "from the start" else int(rng.integers(20, steps - 50))
    stop = job.onset + rng.integers(30, 41) if fault == "recovers" else steps
    if fault in ("recurring", "several causes"):
        _add_episodes(job, rng, job.onset, job.slow_ranks, job.factor)
    else:
        job.slow_down(job.onset, stop, job.slow_ranks, job.factor)
    job.story += f"; {fault}, {job.factor:.2f}x on {job.slow_ranks} at {job.onset}"
    if fault == "several causes":
        job.slow_ranks = _at_most_half_of_each_stage(job, [first, rng.integers(ranks)])
        for other in set(job.slow_ranks) - {first}:
            job.slow_down(rng.integers(20, steps - 50), steps, other, rng.uniform(1.1, 2.2))


def _at_most_half_of_each_stage(job, ranks):
    stage, chosen = job.timings.layout.stage, []
    for rank in dict.fromkeys(map(int, ranks)):
        if 2 * (1 + sum(stage[chosen] == stage[rank])) <= sum(stage == stage[rank]):
            chosen.append(rank)
    return sorted(chosen)
