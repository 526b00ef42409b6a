"""All routers of a model: ours, attached ones, and PaddleFleet's that count for themselves."""

from __future__ import annotations

import weakref
from typing import Any

from paddle_qb._compat import lr_ratio_of
from paddle_qb.balance.discovery import (
    ATTACHED,
    Model,
    ModelWatch,
    named_layers,
    paths_above,
    roots_of,
    routed_layers_of,
)
from paddle_qb.balance.estimator import Estimator
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.integrations.adapter import Adapter
from paddle_qb.integrations.fleet_histogram import (
    HistogramReader,
    fit_bin_ranges,
    keeps_range_in_floats,
    reader_of,
)
from paddle_qb.integrations.framework_bias import BIAS, is_lora_model
from paddle_qb.integrations.trained_weights import note_whether_trained


class Routers:
    """Walks the model once, and does not keep it alive. `are_of` says when to walk it again."""

    def __init__(self, model: Model) -> None:
        self.layers: dict[str, RoutedLayer] = {}
        self._adapters: dict[str, Adapter] = {}
        self._ancestors: dict[str, list[weakref.ref[Any]]] = {}
        self._readers: list[HistogramReader] = []
        self._roots = [weakref.ref(root) for root in roots_of(model)]
        walked, holders = dict(named_layers(model)), {""}
        lora_models = {path for path, layer in walked.items() if is_lora_model(layer)}
        for path, layer in walked.items():
            name = path or type(layer).__name__
            found = routed_layers_of(path, layer)
            adapter = vars(layer).get(ATTACHED)
            if reader := reader_of(path, layer):
                self._readers.append(reader)
                adapter, found = reader, {name: reader.layer}
            if adapter:
                for bias in adapter.biases:
                    bias.under_lora = not lora_models.isdisjoint(paths_above(path))
                self._adapters[name] = adapter
                above = (walked[each] for each in paths_above(path) if each in walked)
                self._ancestors[name] = list(map(weakref.ref, above))
            if found:
                self.layers |= found
                holders.update(paths_above(path))
        self._watch = ModelWatch(walked[path] for path in holders if path in walked)
        self._with_float_ranges = [
            each for each in self._adapters.values() if keeps_range_in_floats(each.gate)
        ]

    def are_of(self, model: Model) -> bool:
        """False for another model, and once a router may have been added or removed."""
        is_same = [root() for root in self._roots] == roots_of(model)
        is_unchanged = is_same and not self._watch.has_changed()
        return is_unchanged and all(each.fits_router() for each in self._readers)

    def unsaved_estimators(self) -> dict[str, Estimator]:
        """The estimators of attached gates, which are not in any state dict."""
        return {
            name + suffix: layer.estimator
            for name, adapter in self._adapters.items()
            for suffix, layer in adapter.layers.items()
            if layer.estimator and adapter not in self._readers
        }

    def begin_training(self) -> None:
        """A checkpoint may just have been loaded, so fit the counts and bin ranges to its bias."""
        for name, adapter in self._adapters.items():
            adapter.begin_training()
            note_whether_trained(adapter, [layer for x in self._ancestors[name] if (layer := x())])
        fit_bin_ranges(self._adapters.values())

    def require_saved_biases(self) -> None:
        for name, adapter in self._adapters.items():
            for bias in adapter.biases:
                is_frozen = adapter.job_is_frozen or bias.frozen or bias.gate_is_fixed
                if bias.left_out_of_checkpoints and not is_frozen:
                    raise ValueError(
                        f"cannot balance {name}, since the LoRA adapter would not save its bias: "
                        f"add '.*{BIAS}' to LoRA's trainable_modules, or pass observe=True"
                    )

    def before_update(self) -> None:
        for name, adapter in self._adapters.items():
            adapter.before_update(name)

    def after_update(self) -> None:
        fit_bin_ranges(self._with_float_ranges)

    def follow_job(self, *, is_frozen: bool) -> None:
        for adapter in self._adapters.values():
            adapter.job_is_frozen = is_frozen

    def follow_optimizer(self, optimizer: Any) -> None:
        """Freeze the gates whose `lr_ratio` is zero, as the frameworks' callbacks do."""
        ratio = lr_ratio_of(optimizer)
        for bias in (each for adapter in self._adapters.values() for each in adapter.biases):
            bias.follow_lr_ratio(ratio)
