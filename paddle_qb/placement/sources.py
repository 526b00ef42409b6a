"""The loads of whatever `paddle-qb place` is given: a run log, or a dump and its model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from paddle_qb._reading import number_in, read_json_object
from paddle_qb.checkpoints.model_config import MAX_BYTES, ModelConfig
from paddle_qb.checkpoints.numbering import CONFIG_NAME, Numbering, recorded_in
from paddle_qb.placement.dumps.kinds import Dump, read_dump
from paddle_qb.placement.loads import LayerLoads, RunLoads
from paddle_qb.placement.run_loads import read_loads
from paddle_qb.placement.slots import Placement, rows_of
from paddle_qb.telemetry.load_sample import FOLDER
from paddle_qb.telemetry.model_record import ModelRecord, RouterRecord

_MOST_MTP_LAYERS = 4


class Source:
    """
    Args:
        model: the checkpoint's folder, or its `config.json`, for what the loads do not say.
        tokens: those of a micro-batch, for routes.

    Attributes:
        run: the loads.
        may_have_hash_layers: some layers have no loads, and we do not know whether they are dense.
    """

    def __init__(
        self, path: Path, model: Path | None, *, across_resumes: bool, tokens: int | None
    ) -> None:
        self._path, self._dump = path, None
        self._config = None if model is None else _Config(model)
        if path.is_dir() and (any(path.glob("*.jsonl")) or (path / FOLDER).is_dir()):
            self.run = read_loads(path, across_resumes=across_resumes)
        else:
            self._dump = read_dump(path, self._config.experts if self._config else None, tokens)
            self.run = self._of_dump(self._dump)
        if self._config:
            self._add_config(self._config)
        rows = self._dump.layers if self._dump else {}
        has_gaps = len(self.run.layers) <= max(rows, default=-1)
        self.may_have_hash_layers = has_gaps and not self._config

    def under(self, start: Placement | None) -> RunLoads:
        """The loads by expert, given the placement that was in use while they were recorded."""
        run, config = self.run, self._config
        if self._dump and self._dump.may_be_by_slot:
            if start is not None:
                run = replace(run, layers=_by_expert(run.layers, start))
            else:
                note = (
                    "The counts were taken to be by expert. If TensorRT-LLM had a map they are by "
                    "slot, and this placement is wrong: give that map as --from."
                )
                run = replace(run, notes=[*run.notes, note])
        widths = {layer.loads.shape[1] for layer in run.layers if len(layer.loads)}
        if config and config.expert_counts and widths and not config.expert_counts & widths:
            hint = ". If the server had a map, give it as --from" if run.is_dump else ""
            raise ValueError(
                f"{self._path} has loads of {max(widths)} experts, and {config.file} has "
                f"{max(config.expert_counts)}{hint}"
            )
        return run

    def _of_dump(self, dump: Dump) -> RunLoads:
        count = max(dump.layers) + 1
        is_numbered = dump.has_every_layer or bool(self._config and self._config.layers == count)
        layers = [
            LayerLoads(_name(row) if is_numbered else f"layers.{row}", 1, table[table.any(axis=1)])
            for row, table in dump.layers.items()
            if table.any()
        ]
        return RunLoads(
            layers,
            dump.ranks,
            notes=[dump.note] if dump.note else [],
            samples=dump.samples,
            num_layers=count if is_numbered else None,
            is_dump=True,
        )

    def _add_config(self, config: "_Config") -> None:
        run = self.run
        if run.model and run.model.numbering not in (None, config.numbering):
            raise ValueError(f"{config.file} has another numbering than the model of {self._path}")
        if self._dump and config.layers and len(run.layers) > config.layers + _MOST_MTP_LAYERS:
            raise ValueError(
                f"{self._path} has {len(run.layers)} layers, and {config.file} has {config.layers}"
                ". An array of loads must have its layers on the first axis"
            )
        # TensorRT-LLM's statistics count an MTP layer that was served.
        run.num_layers = max(config.layers or 0, run.num_layers or 0) or None
        run.layers = [
            layer._replace(num_groups=max(layer.num_groups, config.groups)) for layer in run.layers
        ]
        run.model = run.model or ModelRecord(
            {layer.name: RouterRecord(layer.name, layer.num_groups) for layer in run.layers},
            config.model_type,
            str(config.file.parent),
            config.numbering,
            [_name(number) for number in range(config.hash_layers)],
        )


class _Config:
    def __init__(self, model: Path) -> None:
        self.file = model / CONFIG_NAME if model.is_dir() else model
        config = ModelConfig(self.file)
        self.model_type, self.groups = config.model_type, config.num_groups
        self.expert_counts, self.layers = config.expert_counts, config.num_layers
        self.experts = min(self.expert_counts) if len(self.expert_counts) == 1 else None
        self.numbering = (recorded_in(self.file, self.file) or Numbering()).digest
        hashed = number_in(read_json_object(self.file, limit=MAX_BYTES).get("num_hash_layers"))
        self.hash_layers = int(hashed) if 0 < hashed <= (self.layers or 0) <= 10_000 else 0


def _name(number: int) -> str:
    """A name for a dump's layer. `renumber` and the maps need only the layer's number."""
    return f"layers.{number}.moe"


def _by_expert(layers: list[LayerLoads], start: Placement) -> list[LayerLoads]:
    rows = rows_of(start, [layer.name for layer in layers], start.shape)
    if len(rows) != len(layers) or layers[0].loads.shape[1] != start.shape.slots:
        raise ValueError(
            f"the statistics count {len(layers)} layers of {layers[0].loads.shape[1]} slots, so "
            f"they were not recorded under this map of {len(rows)} x {start.shape.slots}"
        )
    experts = np.arange(start.num_experts)
    return [
        layer._replace(loads=layer.loads @ (row[:, None] == experts).astype(np.float64))
        for layer, row in zip(layers, rows, strict=True)
    ]
