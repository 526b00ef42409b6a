"""How much a placement would help a run. It is fitted on earlier loads and judged on later ones."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from paddle_qb.placement.dispatch import EvenDispatch
from paddle_qb.placement.fitting import with_progress_bar
from paddle_qb.placement.layer_fit import fit_layer
from paddle_qb.placement.loads import WHOLE_STEPS, LayerLoads, RunLoads, summed
from paddle_qb.placement.run_loads import read_loads
from paddle_qb.placement.servers import dispatch_for
from paddle_qb.placement.shape import Shape
from paddle_qb.placement.slots import Placement, rows_of
from paddle_qb.placement.zones import completed, one_zone

FEWEST_SAMPLES = 6

_HELD_OUT = 3  # the last third
_SAMPLES_TO_TRUST = 48
_LEAST_IMPROVEMENT = 0.01
_STANDARD_ERRORS = 3
_QUICK_LAYERS = 8
_QUICK_EXPERTS = 4096  # in all layers together


class TooLittleData(ValueError):
    """The run allows no forecast. The message is a sentence for the user."""


@dataclass(frozen=True)
class Forecast:
    """The busiest rank's load / the mean rank's, on held-out samples if there are any."""

    layers: list[str]
    ranks: int
    now: np.ndarray  # [layers]
    placed: np.ndarray  # [layers]
    overall_now: float
    overall_placed: float
    worthwhile: bool  # the improvement is at least 1%, and beyond chance
    fitted_on: int  # samples, in the layer that has fewest
    judged_on: int  # 0 for a dump that has only totals
    samples: str  # what they are, such as "micro-batches"
    notes: list[str]
    is_complete: bool  # it covers every routed layer of the model
    placement: Placement | None  # None if quick; the present one if none is better
    busiest_node: float  # Once placed: the busiest node's load over the mean, both per rank.

    @property
    def improvement(self) -> float:
        """The share of the experts' compute time saved, if time is proportional to tokens."""
        return 1 - self.overall_placed / self.overall_now

    @property
    def whole_steps(self) -> bool:
        return self.samples == WHOLE_STEPS

    def summary(self) -> str:
        now = f"The busiest of {self.ranks} EP ranks has {self.overall_now:.2f}x the mean load"
        judged = f"{self.judged_on} held-out {self.samples}" if self.judged_on else "the same loads"
        placed = f"{self.overall_placed:.2f}x on {judged}"
        if self.worthwhile:
            return f"{now}; placed, {placed}: {self.improvement:.0%} less."
        if self.improvement >= _LEAST_IMPROVEMENT:
            return f"{now}. Placed, it has {placed}, but that could be chance: record more of them."
        return f"{now}. Placement would not help: placed, it has {placed}."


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
    return Plan(run, ranks, spare=spare, num_groups=num_groups).fit(quick=quick, progress=progress)


class Plan:
    """Everything about a fit that can be checked before it begins. See `fit` for the arguments.

    Attributes:
        present: `start`, or else the experts in order, with their neighbours in spare slots.
    """

    def __init__(
        self,
        run: RunLoads,
        ranks: int | None = None,
        *,
        spare: int | None = 0,  # None for as few as hold the experts
        num_groups: int | None = None,
        ranks_per_node: int | None = None,
        server: str | None = None,
        tensor_parallel: int = 1,
        start: Placement | None = None,
        from_present: bool = False,  # make only worthwhile moves, even without a start
    ) -> None:
        self._run, self._has_start = run, start is not None
        self._from_present = from_present or self._has_start
        self._usable = _usable_layers(run)
        experts = self._usable[0].loads.shape[1]
        ranks = _degree(run, ranks)
        spare = int(experts % ranks > 0) if spare is None else spare
        if experts % ranks and not spare:
            raise TooLittleData(
                f"{experts} experts do not divide evenly among {ranks} ranks, as a checkpoint's "
                "must. A server's map can give each rank a spare slot."
            )
        groups = _groups(self._usable) if num_groups is None else num_groups
        self._dispatch = dispatch_for(
            experts, ranks, spare, groups, ranks_per_node, server, tensor_parallel
        )
        self.shape = self._dispatch.shape
        # A layer without loads of its own still needs the order of those that share its weights.
        ties = {layer.tie for layer in self._usable} - {None}
        used = {layer.name for layer in self._usable}
        self._layers = [layer for layer in run.layers if layer.name in used or layer.tie in ties]
        names = [layer.name for layer in self._layers]
        if start is None:
            plain = fit_layer(np.zeros((0, experts)), self._dispatch, self.shape.plain())
            rows = np.tile(plain, (len(names), 1))
        elif len(rows := rows_of(start, names, self.shape)) != len(names):
            raise ValueError(f"the start has {len(rows)} layers, and the loads have {len(names)}")
        self._rows = dict(zip(names, rows, strict=True))
        self.present = self._placement({name: self._usable_row(name) for name in names})

    @property
    def is_complete(self) -> bool:
        return len(self._layers) == len(self._run.layers) and not self._run.missing_stages

    def fit(self, *, quick: bool = False, progress: bool = False) -> Forecast:
        layers = _spread(self._usable) if quick else self._usable
        present = self._rows
        slots: dict[str, np.ndarray] = {}
        for tied in with_progress_bar(self._tied(layers), progress):
            earlier = summed([_split(each.loads)[0] for each in tied if each.loads.size])
            start = present[tied[0].name] if self._from_present else None
            row = fit_layer(earlier, self._dispatch, start)
            slots |= {layer.name: row for layer in tied}
        peaks = [self._peaks(layer, present[layer.name], slots[layer.name]) for layer in layers]
        now, placed, kept, node, mean = np.array([each.sum(axis=1) for each in peaks]).T
        samples = min(len(layer.loads) for layer in layers)
        judged_on = samples // _HELD_OUT if samples >= FEWEST_SAMPLES else 0
        worthwhile = _improves(now, placed) and (not judged_on or _is_beyond_chance(peaks))
        # Even without an improvement, replace the default copies in spare slots if they do harm.
        is_new = worthwhile or (_improves(kept, now) and _improves(kept, placed))
        return Forecast(
            layers=[layer.name for layer in layers],
            ranks=self.shape.ranks,
            now=now / mean,
            placed=placed / mean,
            overall_now=float(now.sum() / mean.sum()),
            overall_placed=float(placed.sum() / mean.sum()),
            worthwhile=worthwhile,
            fitted_on=samples - judged_on,
            judged_on=judged_on,
            samples=self._run.samples,
            notes=self._run.notes + self._notes(samples),
            is_complete=self.is_complete and len(layers) == len(self._usable),
            placement=None if quick else self._placement(slots) if is_new else self.present,
            busiest_node=float(node.sum() / mean.sum()),
        )

    def moves_to(self, placement: Placement) -> int:
        rows = zip(self._rows.values(), placement.slots, strict=True)
        return sum(self.shape.moves(before, after) for before, after in rows)

    def _usable_row(self, name: str) -> np.ndarray:
        """A map from another tool may have copies that the server's rule leaves idle."""
        row = self._rows[name]
        if self.shape.holds(row).sum() < len(row) or self._dispatch.wasted(row).any():
            return completed(row, np.ones(self.shape.experts), one_zone(self.shape), self._dispatch)
        return row

    def _placement(self, slots: dict[str, np.ndarray]) -> Placement:
        names = [layer.name for layer in self._layers]
        return Placement(
            np.array([slots[name] for name in names]),
            self.shape.ranks,
            self.shape.num_groups,
            names,
            model=self._run.model,
            ranks_per_node=self.shape.ranks_per_node,
        )

    def _tied(self, wanted: list[LayerLoads]) -> list[list[LayerLoads]]:
        """The sets of layers that must share one order, if they include a wanted layer."""
        sets, names = defaultdict(list), {layer.name for layer in wanted}
        for layer in self._layers:
            sets[layer.tie, layer.name if layer.tie is None else None].append(layer)
        return [tied for tied in sets.values() if any(layer.name in names for layer in tied)]

    def _peaks(self, layer: LayerLoads, present: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """`[5, samples]` of loads.

        The rows are the busiest rank now, when placed and under `present`, then the busiest node,
        and the mean rank.
        """
        loads, shape = _split(layer.loads)[1], self.shape
        placed = self._dispatch.rank_loads(loads, slots)
        now = kept = self._dispatch.rank_loads(loads, present)
        if not self._has_start and shape.experts % shape.ranks == 0:
            without_copies = EvenDispatch(Shape(shape.experts, shape.ranks))
            now = without_copies.rank_loads(loads, np.arange(shape.experts))
        in_node = shape.node_of_rank[:, None] == np.arange(shape.nodes)
        by_node = placed @ in_node / in_node.sum(axis=0)
        busiest = [each.max(axis=1) for each in (now, placed, kept, by_node)]
        return np.stack([*busiest, now.mean(axis=1)])

    def _notes(self, samples: int) -> list[str]:
        run, notes = self._run, []
        if samples < FEWEST_SAMPLES:
            notes.append(
                "Nothing was held out, as the file has only totals or a few samples. A single "
                "step, or another workload, will be less even than these figures."
            )
        elif samples < _SAMPLES_TO_TRUST:
            notes.append(
                f"There is little data, so the figures are rough: {samples} samples, where "
                f"{_SAMPLES_TO_TRUST} or more would be better."
            )
        if run.rank_peak_note:
            notes.append(f"The figures do not hold for the run itself: {run.rank_peak_note}.")
        elif self.shape.ranks != run.expert_parallel and not (run.whole_steps or run.is_dump):
            notes.append(
                f"The micro-batches are those of EP degree {run.expert_parallel}. The figures hold "
                f"if the {self.shape.ranks} ranks together take as many tokens at a time."
            )
        used = {layer.name for layer in self._layers}
        if left_out := ", ".join(layer.name for layer in run.layers if layer.name not in used):
            notes.append(f"Left out, for too few samples or another number of experts: {left_out}.")
        if run.missing_stages:
            notes.append(
                f"Pipeline stages without recent loads: {', '.join(map(str, run.missing_stages))}. "
                "If they have routed layers, copy their files into the run's folder."
            )
        return notes


def _usable_layers(run: RunLoads) -> list[LayerLoads]:
    """The layers that have enough samples, and the most common number of experts."""
    if not run.layers:
        raise TooLittleData("The run has no experts' loads. Is this the callback's log_dir?")
    # A run can go on to log more, but totals are all that some servers give.
    fewest = 1 if run.is_dump else FEWEST_SAMPLES
    layers = [layer for layer in run.layers if len(layer.loads) >= fewest]
    if not layers:
        most = max(len(layer.loads) for layer in run.layers)
        text = (
            f"Too little data: {most} {run.samples}, and a placement needs {FEWEST_SAMPLES}. "
            "Loads are kept at log steps: run longer, or lower log_every."
        )
        raise TooLittleData(" ".join([text, *run.notes[:1]]))
    ((experts, _),) = Counter(layer.loads.shape[1] for layer in layers).most_common(1)
    return [layer for layer in layers if layer.loads.shape[1] == experts]


def _degree(run: RunLoads, ranks: int | None) -> int:
    if ranks in (None, run.expert_parallel) and run.rank_peak_note:
        raise TooLittleData(f"There is no figure for the run's ranks: {run.rank_peak_note}.")
    if ranks is None and run.expert_parallel < 2:
        why = "The file gives no EP degree" if run.is_dump else "The run had no expert parallelism"
        raise TooLittleData(f"{why}: name a degree with --ranks.")
    ranks = run.expert_parallel if ranks is None else ranks
    if ranks < 2:
        raise ValueError(f"a placement needs at least 2 ranks, not {ranks}")
    return ranks


def _groups(layers: list[LayerLoads]) -> int:
    groups = {layer.num_groups for layer in layers} - {1}
    if len(groups) > 1:
        raise TooLittleData(f"The layers differ in their expert groups: {sorted(groups)}.")
    return max(groups, default=1)


def _spread(layers: list[LayerLoads]) -> list[LayerLoads]:
    count = min(len(layers), _QUICK_LAYERS, max(_QUICK_EXPERTS // layers[0].loads.shape[1], 1))
    return [layers[int((index + 0.5) * len(layers) / count)] for index in range(count)]


def _split(loads: np.ndarray) -> list[np.ndarray]:
    """The samples to fit on, and those to judge on. If there are too few, both are all of them."""
    if len(loads) < FEWEST_SAMPLES:
        return [loads, loads]
    return np.split(loads, [len(loads) - len(loads) // _HELD_OUT])


def _improves(before: np.ndarray, after: np.ndarray) -> bool:
    return bool(1 - after.sum() / before.sum() >= _LEAST_IMPROVEMENT)


def _is_beyond_chance(peaks: list[np.ndarray]) -> bool:
    """Sum the layers' savings in each micro-batch, since they are not independent samples."""
    count = min(each.shape[1] for each in peaks)
    saved = np.sum([(now - placed)[-count:] for now, placed, *_ in peaks], axis=0)
    return bool(saved.mean() > _STANDARD_ERRORS * saved.std(ddof=1) / np.sqrt(count))
