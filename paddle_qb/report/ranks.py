"""What the step waits for: the busiest expert-parallel (EP) rank of each micro-batch."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from paddle_qb.log import printable
from paddle_qb.report.now import Now, Series
from paddle_qb.report.run import RANK_PEAKS, LoggedLayer, Run, ShownRanks, Snapshot, over_layers
from paddle_qb.report.statements import (
    Level,
    Link,
    News,
    Number,
    Statement,
    Topic,
    multiple,
    step_range,
)
from paddle_qb.telemetry.load_sample import read_segments
from paddle_qb.telemetry.stage_names import with_stage

EVEN_UP_TO = 1.1

_IMAGINED_DEGREES = (8, 4, 2)
_FAR_FROM_EVEN = 1.5

_Peaks = list[tuple[int, float, int, float]]  # rows of RANK_PEAKS


class Wait(NamedTuple):
    """The mean over the layers of the busiest rank's load / the mean rank's."""

    ranks: ShownRanks
    now: Now
    is_out_of_date: bool  # It was last measured before a collapse, a recovery or a move.
    unplaced: float | None  # in the same steps, had live placement moved nothing


def on_shown_ranks(run: Run, asked: int | None) -> Run:
    """The run with every layer's `rank_peaks` for one EP degree, from the best loads it has."""
    degree, is_assumed, note = run.expert_parallel
    for layer in run.layers:
        if asked and layer.experts % asked:
            raise ValueError(
                f"{asked} ranks do not divide the {layer.experts} experts of {layer.name!r}"
            )
    count = asked or (degree if degree > 1 else _imagined_degree(run))
    peaks = [layer.rank_peaks[layer.rank_peaks["ranks"] == count] for layer in run.layers]
    is_logged = any(each.size and each["step"][-1] >= run.first_recent_step for each in peaks)
    if not count or (note and count == degree and not is_logged):
        return _with_peaks(run, None, [each[:0] for each in peaks])
    is_real = count == degree and not is_assumed
    # The kept micro-batches do not say where the experts were.
    if not is_logged and not (is_real and run.places):
        sampled = _sampled_peaks(run, count)
        peaks = [np.array(sampled[layer.name], RANK_PEAKS) for layer in run.layers]
    if is_lower_bound := not any(each.size for each in peaks):
        peaks = [whole_step_peaks(layer, count) for layer in run.layers]
    return _with_peaks(run, ShownRanks(count, is_real, is_lower_bound), peaks)


def wait_of(run: Run, earliest: int, changed_at: int) -> Wait | None:
    """What the step waits for. Most steps have no `rank_peak`, so MaxVio decides if it is current.

    Args:
        earliest: since when the loads have been as they are now.
        changed_at: the last step at which a layer collapsed or recovered.
    """
    steps, means, _ = over_layers([layer.rank_peaks for layer in run.layers], "peak")
    if not run.ranks or not steps.size:
        return None
    if run.ranks.is_real and run.moves:
        first_as_placed = run.moves[-1].step + 1
        earliest, changed_at = max(earliest, first_as_placed), max(changed_at, first_as_placed)
    now = Series(steps, means - 1).now(earliest)  # Changes are judged on the excess over 1.
    _, unplaced, _ = over_layers([layer.rank_peaks for layer in run.layers], "unplaced")
    unplaced = unplaced[(steps >= now.first) & ~np.isnan(unplaced)]
    return Wait(
        run.ranks,
        now._replace(figure=1 + now.figure),
        is_out_of_date=now.last < changed_at,
        unplaced=float(unplaced.mean()) if unplaced.size and run.places else None,
    )


def waiting(run: Run, wait: Wait | None) -> Topic:
    if wait is None:
        if note := run.expert_parallel.note:
            why = Statement("note", f"No figure for what the step waits for: {note}.")
            return Topic([], [Number("note", "Busiest rank", "no figure")], [why])
        return Topic()
    (count, is_real, is_lower_bound), peak = wait.ranks, wait.now.figure
    level: Level = "good" if peak < EVEN_UP_TO else "warn" if peak < _FAR_FROM_EVEN else "bad"
    level = "note" if is_lower_bound and level == "good" else level
    load = "at least " * is_lower_bound + multiple(peak)
    text = f"The step waits for a rank with {load} the mean load."
    if not is_real:
        text = f"On {count} EP ranks, the step would wait for {load} the mean load."
    # A job without EP waits for no rank, so a small imagined wait is not news.
    is_news = peak >= (EVEN_UP_TO if run.expert_parallel.degree > 1 else _FAR_FROM_EVEN)
    news = [News(Statement(level, text), peak if is_real else 1.0)] * is_news
    note = "imagined, " * (not is_real) + step_range(*wait.now[:2])
    if wait.is_out_of_date:
        level, news, note = "note", [], f"{note}, out of date"
    number = Number(level, f"Busiest of {count} ranks", load, note)
    return Topic(news, [number], list(_how_measured(run, wait)))


def rank_count(run: Run, layer: LoggedLayer) -> int | None:
    """None if the layer's load on ranks cannot be shown."""
    is_shown = run.ranks and layer.experts and not layer.experts % run.ranks.degree
    return run.ranks.degree if run.ranks and is_shown else None


def is_placed_on(snapshot: Snapshot, ranks: int) -> bool:
    """Whether the logged slots apply. For another number of ranks, experts count in plain order."""
    return snapshot.slots is not None and len(snapshot.slots) == ranks


def rank_shares(snapshots: list[Snapshot], ranks: int) -> np.ndarray:
    """[snapshots, ranks] multiples of the mean load, with the experts where each step had them."""
    by_slot = [_by_slot(each, ranks) for each in snapshots]
    by_rank = _by_rank(np.stack(by_slot), ranks)
    return by_rank / by_rank.mean(axis=-1, keepdims=True)


def whole_step_peaks(layer: LoggedLayer, ranks: int) -> np.ndarray:
    """A lower bound of `rank_peak`: the micro-batches' peaks partly cancel in their sum."""
    if not layer.experts or layer.experts % ranks:
        return np.zeros(0, RANK_PEAKS)
    peaks = zip(layer.routine, rank_shares(layer.routine, ranks).max(axis=1), strict=True)
    return np.array([(each.step, peak, ranks, np.nan) for each, peak in peaks], RANK_PEAKS)


def _by_slot(snapshot: Snapshot, ranks: int) -> np.ndarray:
    return snapshot.load[snapshot.slots].ravel() if is_placed_on(snapshot, ranks) else snapshot.load


def _by_rank(loads: np.ndarray, ranks: int) -> np.ndarray:
    return loads.reshape(len(loads), ranks, -1).sum(axis=-1, dtype=np.float64)


def _with_peaks(run: Run, ranks: ShownRanks | None, peaks: list[np.ndarray]) -> Run:
    layers = [replace(x, rank_peaks=each) for x, each in zip(run.layers, peaks, strict=True)]
    return replace(run, layers=layers, ranks=ranks)


def _imagined_degree(run: Run) -> int:
    """The EP degree on which to show a run without EP. Zero if no usual degree fits."""
    shapes = Counter((layer.experts, layer.num_groups) for layer in run.layers if layer.experts)
    experts, groups = shapes.most_common(1)[0][0] if shapes else (0, 1)
    degrees = [n for n in _IMAGINED_DEGREES if experts % n == 0 and n < experts]
    # With one group on each rank, no placement could change anything.
    return min(degrees, key=lambda n: n == groups, default=0)


def _sampled_peaks(run: Run, ranks: int) -> dict[str, _Peaks]:
    """From the micro-batches that each stage's last attempt kept, by the layers' names."""
    ends = {layer.name: layer.series["step"][-1] for layer in run.layers}
    peaks: dict[str, _Peaks] = defaultdict(list)
    attempts: dict[str, int] = {}
    for source, steps, loads in filter(None, read_segments(run.folder)):
        for name, its_steps, its_loads in zip(source.layers, steps, loads, strict=True):
            staged = printable(with_stage(source.stage, name))
            name = staged if staged in ends else printable(str(name))
            if source.attempt > attempts.setdefault(name, source.attempt):
                peaks[name], attempts[name] = [], source.attempt
            if source.attempt < attempts[name] or not its_loads.size or its_loads.shape[1] % ranks:
                continue
            by_rank = _by_rank(its_loads, ranks)
            for step in np.unique(its_steps[its_steps <= ends.get(name, 0)]).tolist():
                own = by_rank[its_steps == step]
                peak = own.max(axis=1).sum() / own.mean(axis=1).sum()
                peaks[name].append((step, peak, ranks, np.nan))
    return peaks


def _how_measured(run: Run, wait: Wait) -> Iterator[Statement]:
    (degree, _, note), (count, _, is_lower_bound) = run.expert_parallel, wait.ranks
    of_now = {x.name: x.rank_peaks[x.rank_peaks["step"] >= wait.now.first] for x in run.layers}
    means = {name: float(rows["peak"].mean()) for name, rows in of_now.items() if rows.size}
    if len(run.layers) > 1:
        name = max(means, key=means.__getitem__)
        start = "The busiest rank's figure is the layers' mean. It is highest in "
        yield Statement("note", (start, Link(name), f": {multiple(means[name])}."))
    if note and count == degree:
        yield Statement("note", f"Some layers give no figure for the busiest rank: {note}.")
    if is_lower_bound:
        yield Statement(
            "note",
            "This log has only the loads of whole steps. The step waits for the busiest rank of "
            "each micro-batch, which may have far more.",
        )
    elif count != degree:
        had = "had no EP" if degree == 1 else f"was measured on {degree} EP ranks"
        text = f"The run {had}, so these ranks are imagined. --expert-parallel sets their number."
        yield Statement("note", text + " On them, no expert has been moved." * run.places)
