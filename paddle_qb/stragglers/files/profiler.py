"""Timings from the Chrome traces of `paddle.profiler`, one or more for each rank."""

import json
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from paddle_qb.stragglers.detect.timings import ANY_AXIS, RankLayout, Timings
from paddle_qb.stragglers.files.opening import open_bytes

_COLLECTIVES = {
    # HybridEP's other kernels, such as its scan and its permutations, are a rank's own work.
    "Kernel": re.compile(
        r"(?i)[nxr]ccl|bkcl|deep_ep|nvshmem|ag_nvl_kernel"
        r"|hybrid_ep(::|\d+)(dispatch|combine|device_sync)_kernel"
    ),
    # On gloo, DataParallel all-reduces inside the accumulation of a bucket's last gradient.
    "Operator": re.compile("(?i)all_?(reduce|gather|to_?all)|reduce_?scatter|GradNodeAccumulation"),
}
_RANK = re.compile(r"(?i)^(?!.*host_).*(?:rank|worker|trainer)[_-]?(\d{1,9})")
_HOST = re.compile(r"host_(.*)pid_\d+")
_PYTORCH_KINDS = ("cpu_op", "user_annotation", "python_function", "cuda_runtime")
_PYTORCH_NAMES = ("ProfilerStep#", "PyTorch Profiler")
_NO_GPU_KERNELS = (
    "The traces hold no GPU kernels. Waiting inside a pass counts as work, unless it is "
    "DataParallel's or lies in a RecordEvent of type Communication."
)
_NO_RANKS = (
    "The files name no ranks, so those of the last run are numbered by host and process id, from "
    '{}. To be sure, pass worker_name=f"rank{{rank}}" to export_chrome_tracing.'
)

_Spans = list[tuple[float, float]]  # start and end, in microseconds


class _Worker:
    """One process. The names of its files are the same up to `_time_`."""

    def __init__(self, name: str) -> None:
        self.name, self.host = name, match[1] if (match := _HOST.search(name)) else None
        self.steps: dict[int, np.ndarray] = {}  # start, end, waiting and data loading
        self.layers: set[str] = set()
        self.has_kernels, self.began, self.ended = False, np.inf, -np.inf

    def add(self, events: list[dict[str, Any]]) -> None:
        numbers = []
        spans: dict[str, _Spans] = defaultdict(list)
        for event in (event for event in events if "dur" in event):
            kind, name = event["cat"], str(event["name"]).partition("[")[0]
            if kind == "ProfileStep":
                numbers.append(int(name.rpartition("#")[2]))
            elif kind == "Forward":
                self.layers.add(name)
            elif kind in _COLLECTIVES and _COLLECTIVES[kind].search(name):
                kind = f"Collective{kind}"
            spans[kind].append((start := float(event["ts"]), start + float(event["dur"])))
        starts, ends = (steps := np.reshape(spans["ProfileStep"], (-1, 2))).T
        passes = np.sort([*(start for start, _ in spans["Forward"] or steps), np.inf])
        first_pass = passes[np.searchsorted(passes, starts)]
        rows = np.column_stack([steps, _waiting(spans, steps), first_pass - starts])
        # Stopping the profiler closes one more step, in which nothing ran.
        self.steps |= compress(zip(numbers, rows, strict=True), first_pass < ends)
        if not self.steps:
            raise ValueError("it has no whole ProfileStep: call the profiler's step() in each step")
        self.has_kernels = bool(spans["Kernel"])
        self.began, self.ended = min(self.began, *starts), max(self.ended, *ends)


def read_profiles(folder: Path, paths: Iterable[Path]) -> Timings:
    found: dict[str, _Worker] = {}
    for path in paths:
        name = str(path.relative_to(folder)).partition("_time_")[0]
        with open_bytes(path) as file:
            try:
                trace = json.load(file, object_hook=_without_details)
                _refuse_pytorch(trace["traceEvents"])
                found.setdefault(name, _Worker(name)).add(trace["traceEvents"])
            except (
                AttributeError,
                KeyError,
                TypeError,
                RecursionError,
                json.JSONDecodeError,
            ) as error:
                raise ValueError(f"it is not a whole trace of Paddle's profiler: {error}") from None
    by_rank = {int(match[1]): one for one in found.values() if (match := _RANK.search(one.name))}
    notes = [] if any(one.has_kernels for one in found.values()) else [_NO_GPU_KERNELS]
    if len(by_rank) < len(found):
        by_rank = dict(enumerate(_in_order_of_launch(list(found.values()))))
        notes.append(_NO_RANKS.format(by_rank[0].name))
    ranks, workers = zip(*sorted(by_rank.items()), strict=True)
    steps = sorted({step for one in workers for step in one.steps})
    cells = [[one.steps.get(step, [np.nan] * 4) for step in steps] for one in workers]
    start, end, waits, data = np.array(cells).T / 1e6
    # A trace does not name its pipeline stage, so we infer the stage from the layers that it runs.
    kinds = list(dict.fromkeys(frozenset(one.layers) for one in workers))
    stage = np.array([kinds.index(frozenset(one.layers)) for one in workers])
    hosts = tuple(one.host for one in workers)
    layout = RankLayout(np.array(ranks), stage, hosts, {ANY_AXIS: stage})
    parts: dict[str, Any] = {"data": data, "gc": 0 * data, "waits": {ANY_AXIS: waits}}
    return Timings(np.array(steps), layout, end - start - waits, notes=tuple(notes), **parts)


def _refuse_pytorch(events: list[dict[str, Any]]) -> None:
    if any(
        event.get("cat") in _PYTORCH_KINDS or str(event.get("name")).startswith(_PYTORCH_NAMES)
        for event in events
    ):
        raise ValueError(
            "it is a trace of PyTorch's profiler, and only Paddle's can be read. Give the job's "
            "console log instead, or each rank's step times as a CSV"
        )


def _without_details(event: dict[str, Any]) -> dict[str, Any]:
    event.pop("args", None)  # most of a trace's memory
    return event


def _waiting(spans: dict[str, _Spans], steps: np.ndarray) -> np.ndarray:
    if kernels := spans["Kernel"]:  # A GPU waits when it runs a collective and nothing else.
        return _covered(spans["CollectiveKernel"] + kernels, steps) - _covered(kernels, steps)
    # Gloo's collectives leave no event. A loop's all-reduce follows its backward pass.
    ends = sorted(end for _, end in spans["Backward"])
    updates = [(bisect(ends, start), start) for start, _ in spans["Optimization"]]
    unmarked = [(ends[place - 1], start) for place, start in updates if place]
    return _covered((spans["Communication"] or unmarked) + spans["CollectiveOperator"], steps)


def _covered(spans: _Spans, windows: np.ndarray) -> np.ndarray:
    """The time within each window [N,2] that any of the spans covers."""
    edges = np.maximum.accumulate(np.ravel(sorted(spans) or [(0, 0)]))  # start, end, start, ...
    so_far = np.cumsum(np.diff(edges, prepend=0) * (np.arange(len(edges)) % 2))
    return np.diff(np.interp(windows, edges, so_far))[:, 0]


def _in_order_of_launch(workers: list[_Worker]) -> list[_Worker]:
    """Sort by host and process id. Drop workers that ended before their host's last one began."""
    began = {one.host: one.began for one in sorted(workers, key=lambda one: one.began)}
    latest = [one for one in workers if one.host is None or one.ended > began[one.host]]
    return sorted(latest, key=lambda one: re.sub(r"\d+", lambda n: n[0].zfill(20), one.name))
