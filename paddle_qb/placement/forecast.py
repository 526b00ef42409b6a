"""What a placement would gain in a run: fitted on its earlier loads, judged on its later ones."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from paddle_qb.placement.fitting import fit_layer, rank_loads, with_progress_bar
from paddle_qb.placement.run_loads import LayerLoads, RunLoads, read_loads
from paddle_qb.placement.slots import Placement, check_shape

FEWEST_SAMPLES = 6

_HELD_OUT = 3  # the last third
_SAMPLES_TO_TRUST = 48
_SMALLEST_GAIN = 0.01
_STANDARD_ERRORS = 3
_QUICK_LAYERS = 8
_QUICK_EXPERTS = 4096  # in all layers together


class TooLittleData(ValueError):
    """The run allows no forecast. The message is a sentence for the user."""


@dataclass(frozen=True)
class Forecast:
    """The busiest rank's load / the mean rank's, on held-out samples."""

    layers: list[str]
    ranks: int
    now: np.ndarray  # [layers]
    placed: np.ndarray  # [layers]
    overall_now: float
    overall_placed: float
    worthwhile: bool  # the gain is at least 1%, and beyond chance
    fitted_on: int  # samples, in the layer that has fewest
    judged_on: int
    whole_steps: bool  # the samples are whole steps, not micro-batches
    notes: list[str]
    is_complete: bool  # it covers every routed layer of the model
    placement: Placement | None  # None if quick
    tokens: np.ndarray  # [layers, E]: each expert's load in all samples

    @property
    def gain(self) -> float:
        """The share of the experts' compute time that is saved, if time goes by tokens."""
        return 1 - self.overall_placed / self.overall_now

    @property
    def samples(self) -> str:
        return "whole steps" if self.whole_steps else "micro-batches"

    def summary(self) -> str:
        now = f"The busiest of {self.ranks} EP ranks has {self.overall_now:.2f}x the mean load"
        placed = f"{self.overall_placed:.2f}x on {self.judged_on} held-out {self.samples}"
        if self.worthwhile:
            return f"{now}; placed, {placed}: {self.gain:.0%} less."
        return f"{now}. There is nothing to gain: placed, it has {placed}."


def forecast(
    folder: str | Path,
    ranks: int | None = None,
    *,
    spare: int = 0,
    num_groups: int | None = None,
    across_resumes: bool = False,
    quick: bool = False,
    progress: bool = False,
) -> Forecast:
    """`ranks` and `num_groups` are by default the run's. `quick` takes only a few layers."""
    run = read_loads(folder, across_resumes=across_resumes, quick=quick)
    usable = _usable_layers(run)
    ranks = _degree(run, ranks, usable[0].loads.shape[1])
    layers = _spread(usable) if quick else usable
    groups = _groups(usable) if num_groups is None else num_groups
    check_shape(layers[0].loads.shape[1], ranks, spare, groups)

    slots, peaks = [], []
    for layer in with_progress_bar(layers, progress):
        earlier, later = np.split(layer.loads, [len(layer.loads) - len(layer.loads) // _HELD_OUT])
        slots.append(fit_layer(earlier, ranks, spare, groups))
        now = rank_loads(later, np.arange(later.shape[1]), ranks)
        placed = rank_loads(later, slots[-1], ranks)
        peaks.append(np.stack([now.max(axis=1), placed.max(axis=1), now.mean(axis=1)]))
    now, placed, mean = np.array([each.sum(axis=1) for each in peaks]).T
    names = [layer.name for layer in layers]
    samples = min(len(layer.loads) for layer in layers)
    return Forecast(
        layers=names,
        ranks=ranks,
        now=now / mean,
        placed=placed / mean,
        overall_now=float(now.sum() / mean.sum()),
        overall_placed=float(placed.sum() / mean.sum()),
        worthwhile=bool(1 - placed.sum() / now.sum() >= _SMALLEST_GAIN)
        and _is_beyond_chance(peaks),
        fitted_on=samples - samples // _HELD_OUT,
        judged_on=samples // _HELD_OUT,
        whole_steps=run.whole_steps,
        notes=run.notes + _notes(run, usable, ranks, samples),
        is_complete=len(layers) == len(run.layers) and not run.missing_stages,
        placement=None if quick else Placement(slots, ranks, groups, names),
        tokens=np.array([layer.loads.sum(axis=0, dtype=np.int64) for layer in layers]),
    )


def _usable_layers(run: RunLoads) -> list[LayerLoads]:
    """Those with enough samples, and with the commonest number of experts."""
    if not run.layers:
        raise TooLittleData("The run has no experts' loads. Is this the callback's log_dir?")
    layers = [layer for layer in run.layers if len(layer.loads) >= FEWEST_SAMPLES]
    if not layers:
        most = max(len(layer.loads) for layer in run.layers)
        text = (
            f"Too little data: {most} {'whole steps' if run.whole_steps else 'micro-batches'}, and "
            f"a placement needs {FEWEST_SAMPLES}. Loads are kept at log steps: run longer, or "
            "lower log_every."
        )
        raise TooLittleData(" ".join([text, *run.notes[:1]]))
    ((experts, _),) = Counter(layer.loads.shape[1] for layer in layers).most_common(1)
    return [layer for layer in layers if layer.loads.shape[1] == experts]


def _degree(run: RunLoads, ranks: int | None, experts: int) -> int:
    if ranks in (None, run.expert_parallel) and run.rank_peak_note:
        raise TooLittleData(f"There is no figure for the run's ranks: {run.rank_peak_note}.")
    if ranks is None and run.expert_parallel < 2:
        raise TooLittleData("The run had no expert parallelism: name a degree with --ranks.")
    ranks = run.expert_parallel if ranks is None else ranks
    if ranks < 2:
        raise ValueError(f"a placement needs at least 2 ranks, not {ranks}")
    if experts % ranks:
        raise TooLittleData(f"{experts} experts do not divide evenly among {ranks} ranks.")
    return ranks


def _groups(layers: list[LayerLoads]) -> int:
    groups = {layer.num_groups for layer in layers} - {1}
    if len(groups) > 1:
        raise TooLittleData(f"The layers differ in their expert groups: {sorted(groups)}.")
    return max(groups, default=1)


def _spread(layers: list[LayerLoads]) -> list[LayerLoads]:
    count = min(len(layers), _QUICK_LAYERS, max(_QUICK_EXPERTS // layers[0].loads.shape[1], 1))
    return [layers[int((index + 0.5) * len(layers) / count)] for index in range(count)]


def _is_beyond_chance(peaks: list[np.ndarray]) -> bool:
    """A micro-batch passes through every layer, so the layers' savings are summed, not pooled."""
    count = min(each.shape[1] for each in peaks)
    saved = np.sum([(now - placed)[-count:] for now, placed, _ in peaks], axis=0)
    return bool(saved.mean() > _STANDARD_ERRORS * saved.std(ddof=1) / np.sqrt(count))


def _notes(run: RunLoads, usable: list[LayerLoads], ranks: int, samples: int) -> list[str]:
    notes = []
    if samples < _SAMPLES_TO_TRUST:
        notes.append(
            f"There is little data, so the figures are rough: {samples} samples, where "
            f"{_SAMPLES_TO_TRUST} or more would be better."
        )
    if run.rank_peak_note:
        notes.append(f"The figures do not hold for the run itself: {run.rank_peak_note}.")
    elif ranks != run.expert_parallel and not run.whole_steps:
        notes.append(
            f"The micro-batches are those of EP degree {run.expert_parallel}. The figures hold "
            f"if the {ranks} ranks together take as many tokens at a time."
        )
    used = {layer.name for layer in usable}
    if left_out := [layer.name for layer in run.layers if layer.name not in used]:
        notes.append(
            f"Left out, for too few samples or another number of experts: {', '.join(left_out)}."
        )
    if run.missing_stages:
        notes.append(
            f"Pipeline stages without recent loads: {', '.join(map(str, run.missing_stages))}. "
            "If they have routed layers, copy their files into the run's folder."
        )
    return notes
