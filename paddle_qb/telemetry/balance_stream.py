"""One pipeline stage's steps as `balance` and `loads` records, and as a sample of micro-batches.

Every step that it is given is read from the device.
"""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from paddle_qb.telemetry.anomalies import IdleTracker, SpikeDetector
from paddle_qb.telemetry.load_sample import SampleWriter, Source
from paddle_qb.telemetry.run_log import RunLogWriter

if TYPE_CHECKING:
    from paddle_qb.balance.stats import StepStats

# Loads and bias take about 14 bytes per expert, so this limits them to about 1 KB per step.
_EXPERTS_A_STEP = 64
_LOADS_PER_DOUBLING = 4
_INTERVALS_TO_REGAIN_A_SPIKE = 4
_FEWEST_STEPS_TO_REGAIN_A_SPIKE = 100
_MEASURED_AT_SOME_STEPS = ("rank_peak", "unplaced_rank_peak", "rerouted", "shadow_max_vio")

EarlySteps = Sequence[tuple[int, "StepStats"]]
"""Steps between log steps, early in a run, whose micro-batches have only now become known."""


class BalanceStream:
    """`first` is the first step's stats, and `place` goes into every record."""

    def __init__(
        self, writer: RunLogWriter, first: "StepStats", *, every: int, place: dict[str, int]
    ) -> None:
        experts = [len(load) for load in first.load]
        self.names = first.names
        self._writer = writer
        self._place = place | {"expert_parallel": first.expert_parallel}
        self._num_groups = _limiting_groups(first)
        self._sample: SampleWriter | None = None
        self._every = every
        self._longest_interval = sum(experts) // _EXPERTS_A_STEP
        refill = _INTERVALS_TO_REGAIN_A_SPIKE * self._longest_interval
        self._spikes = SpikeDetector(len(experts), max(refill, _FEWEST_STEPS_TO_REGAIN_A_SPIKE))
        self._idle = IdleTracker(experts)
        self._window = _Window(len(experts))
        self._first_step: int | None = None
        self._last: tuple[int, StepStats] | None = None
        self._last_full_loads = 0
        self._layers_written: set[int] = set()  # those whose loads of the last step are in the log
        self._layers_after_spike: set[int] = set()

    def add(
        self, step: int, stats: "StepStats", *, is_log_step: bool, early: EarlySteps = ()
    ) -> None:
        has_tokens = stats.tokens > 0
        max_vio = np.where(has_tokens, stats.max_vio, np.nan)
        spikes = self._spikes.update(max_vio)
        spiking = {spike.layer for spike in spikes if spike.keep_loads}
        self._write_loads(spiking, "spike")  # of the step before

        self._idle.update(step, stats.load, stats.idle_experts > 0, has_tokens)
        self._window.add(step, stats, max_vio)
        if self._last:
            self._window.compare_biases(step, self._last[1], stats)
        self._window.spikes += [
            [self.names[layer], step, round(max_vio[layer], 4), round(usual, 4)]
            for layer, usual, _ in spikes
        ]
        self._last, self._layers_written = (step, stats), set()
        is_first = self._first_step is None
        if is_first:
            self._first_step = step
        self._add_micro_batches(step, stats, early)
        if is_first or is_log_step:
            self.write_balance()
            if is_first or self._loads_are_due(step):
                self._write_all_loads(step)
        self._write_loads(spiking | self._layers_after_spike, "spike")
        self._layers_after_spike = spiking

    def close(self) -> None:
        if self._last is not None:
            self.write_balance()
            self._write_all_loads(self._last[0])
        self._writer.close()

    def write_balance(self) -> None:
        """Write the last step's numbers, and what has happened since the record before."""
        if self._last is None or not self._window.steps:
            return
        step, stats = self._last
        window, self._window = self._window, _Window(len(self.names))
        self._writer.append(
            "balance",
            step,
            **self._place,
            layers=self.names,
            tokens=stats.tokens,
            max_vio=np.where(stats.tokens > 0, stats.max_vio, np.nan).round(4),
            idle_experts=stats.idle_experts,
            gain=stats.gain.round(3),
            bias_change=[float(f"{change:.3g}") for change in stats.bias_change],
            steps=window.steps,
            peak_max_vio=window.peak_max_vio.round(4),
            bad_rows=window.bad_rows,
            updates=window.updates,
            skipped=window.skipped,
            spikes=window.spikes,
            observed=stats.observed,
            has_bias=stats.has_bias,
            trained=stats.trained,
            expert_parallel_assumed=stats.expert_parallel_assumed,
            **{name: values.round(4) for name, values in window.last_measured.items()},
            **({"rank_peak_note": window.note} if window.note else {}),
            each_step=window.each_step,
            rank_peaks=window.rank_peaks,
            **_if_placing(
                stats,
                placed=[slots is not None for slots in stats.slots],
                spare=[0 if copies is None else copies.shape[1] for copies in stats.copies],
                unplaced_rank_peaks=window.unplaced_rank_peaks,
            ),
            last_moved=window.last_moved,
            last_still=window.last_still,
            idle_since=[self._idle.lasting(layer, step) for layer in range(len(self.names))],
            watched_from=self._first_step,
        )

    def _add_micro_batches(self, step: int, stats: "StepStats", early: EarlySteps) -> None:
        assert self._first_step is not None
        if self._sample is None:
            source = Source(
                **self._place,
                attempt=self._writer.attempt,
                first_step=step,
                layers=self.names,
                num_groups=self._num_groups,
                rank_peak_note=stats.rank_peak_note,
            )
            self._sample = SampleWriter(self._writer.path.parent, source)
        for number, earlier in early:
            if self._first_step <= number <= step:  # Others are from before a rollback.
                self._window.add_rank_peak(number, earlier)
                self._sample.add(number, earlier.micro_batches, is_filler=True)
        self._window.add_rank_peak(step, stats)
        self._sample.add(step, stats.micro_batches)

    def _loads_are_due(self, step: int) -> bool:
        """Loads are due at every log step at first, then less often.

        A larger model goes further.
        """
        interval = self._every
        while 2 * interval <= min(step // _LOADS_PER_DOUBLING, self._longest_interval):
            interval *= 2
        return step // interval > self._last_full_loads // interval

    def _write_all_loads(self, step: int) -> None:
        self._last_full_loads = step
        self._write_loads(range(len(self.names)), "interval")

    def _write_loads(self, wanted: Collection[int], why: str) -> None:
        layers = sorted(set(wanted) - self._layers_written)
        if self._last is None or not layers:
            return
        step, stats = self._last
        self._layers_written.update(layers)
        self._writer.append(
            "loads",
            step,
            **self._place,
            why=why,
            layers=[self.names[layer] for layer in layers],
            load=[stats.load[layer] for layer in layers],
            bias=[_shortened(stats.bias[layer]) for layer in layers],
            idle_since=[self._idle.idle_since(layer) for layer in layers],
            num_groups=[self._num_groups[layer] for layer in layers],
            **_if_placing(stats, slots=[stats.slots[layer] for layer in layers]),
            watched_from=self._first_step,
        )


class _Window:
    """The steps since the last `balance` record."""

    def __init__(self, layers: int) -> None:
        self.steps = 0
        self.peak_max_vio = np.full(layers, np.nan)
        self.bad_rows = np.zeros(layers, np.int64)
        self.updates = np.zeros(layers, np.int64)
        self.skipped = np.zeros(layers, np.int64)
        self.spikes: list[list[Any]] = []
        self.last_measured = {name: np.full(layers, np.nan) for name in _MEASURED_AT_SOME_STEPS}
        self.note: str | None = None
        self.each_step: list[list[Any]] = []
        self.rank_peaks: list[list[Any]] = []
        self.unplaced_rank_peaks: list[list[Any]] = []
        # The last step that moved each bias, and the last that could have but did not; 0 for none.
        self.last_moved, self.last_still = np.zeros((2, layers), np.int64)

    def add(self, step: int, stats: "StepStats", max_vio: np.ndarray) -> None:
        self.steps += 1
        tokens = stats.tokens[0] if (stats.tokens == stats.tokens[0]).all() else stats.tokens
        self.each_step.append([step, tokens, max_vio.round(3)])
        self.last_moved[stats.updated] = step
        could_move = (stats.tokens > 0) & ~stats.skipped & ~stats.observed
        self.last_still[could_move & ~stats.updated] = step
        self.peak_max_vio = np.fmax(self.peak_max_vio, max_vio)
        self.bad_rows += stats.bad_rows
        self.updates += stats.updated
        self.skipped += stats.skipped
        for name, known in self.last_measured.items():
            values = getattr(stats, name)
            np.copyto(known, values, where=~np.isnan(values))
        self.note = stats.rank_peak_note or self.note

    def add_rank_peak(self, step: int, stats: "StepStats") -> None:
        if not np.isnan(stats.rank_peak).all():
            self.rank_peaks.append([step, stats.rank_peak.round(4)])
            self.unplaced_rank_peaks.append([step, stats.unplaced_rank_peak.round(4)])

    def compare_biases(self, step: int, before: "StepStats", after: "StepStats") -> None:
        for layer in np.flatnonzero(after.observed & after.has_bias):
            has_moved = before.bias[layer].tobytes() != after.bias[layer].tobytes()
            (self.last_moved if has_moved else self.last_still)[layer] = step


def _if_placing(stats: "StepStats", **fields: Any) -> dict[str, Any]:
    return fields if any(slots is not None for slots in stats.slots) else {}


def _limiting_groups(stats: "StepStats") -> list[int]:
    """Each layer's expert groups, or 1 if a token may choose from all of them."""
    pairs = zip(stats.num_groups, stats.top_groups, strict=True)
    return [int(groups) if top < groups else 1 for groups, top in pairs]


def _shortened(bias: np.ndarray) -> np.ndarray:
    """Round the bias to four or five digits of its range, whatever its scale and offset."""
    bias = bias.astype(np.float64)
    spread = float(np.ptp(bias))
    if not 0 < spread < math.inf:
        return bias
    return bias.round(4 - math.floor(math.log10(spread)))
