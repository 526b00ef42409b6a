"""All routers of a model: ours, attached ones, and PaddleFleet's that count for themselves."""

from __future__ import annotations

from typing import Any

import paddle

from paddle_qb._compat import lr_ratio_of
from paddle_qb.balance.discovery import (
    ATTACHED,
    Model,
    ModelWatch,
    named_layers,
    paths_above,
    routed_layers_of,
)
from paddle_qb.balance.estimator import Estimator
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.integrations import fleet
from paddle_qb.integrations.adapter import Adapter
from paddle_qb.integrations.fleet_histogram import (
    HistogramReader,
    fit_bin_ranges,
    keeps_range_in_floats,
)
from paddle_qb.integrations.host_bias import BIAS
from paddle_qb.log import warn_once

# Not under ATTACHED: a reader sees no forward pass, so `paused` and replay must not find it.
_READER = "_qb_reader"


class Routers:
    """Walks the model once. `is_current` tells when a new one is needed."""

    def __init__(self, model: Model) -> None:
        self.layers: dict[str, RoutedLayer] = {}
        self._adapters: dict[str, Adapter] = {}
        self._readers: list[HistogramReader] = []
        walked, holders = dict(named_layers(model)), {""}
        lora_models = {path for path, layer in walked.items() if _is_lora_model(layer)}
        for path, layer in walked.items():
            name = path or type(layer).__name__
            found = routed_layers_of(path, layer)
            adapter = vars(layer).get(ATTACHED)
            if not found and fleet.keeps_histogram(layer):
                adapter = _reader_of(name, layer)
                self._readers.append(adapter)
                found = {name: adapter.layer}
            if adapter:
                for bias in adapter.biases:
                    bias.under_lora = not lora_models.isdisjoint(paths_above(path))
                self._adapters[name] = adapter
            if found:
                self.layers |= found
                holders.update(paths_above(path))
        self._watch = ModelWatch(walked[path] for path in holders if path in walked)
        self._with_float_ranges = [
            each for each in self._adapters.values() if keeps_range_in_floats(each.gate)
        ]

    def is_current(self) -> bool:
        return not self._watch.has_changed() and all(each.fits_router() for each in self._readers)

    def unsaved_estimators(self) -> dict[str, Estimator]:
        """Those of attached gates, which are in no state dict."""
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
            if any(bias.left_out_of_checkpoints and bias.gate_trains for bias in adapter.biases):
                warn_once(
                    "bias not in adapter",
                    f"{name} trains, but its bias stays frozen, since the adapter would not save "
                    f"it. To balance it, add '.*{BIAS}' to LoRA's trainable_modules.",
                )
        fit_bin_ranges(self._adapters.values())

    def before_update(self) -> None:
        for name, adapter in self._adapters.items():
            adapter.before_update(name)

    def after_update(self) -> None:
        fit_bin_ranges(self._with_float_ranges)

    def follow_job(self, *, is_frozen: bool) -> None:
        for adapter in self._adapters.values():
            adapter.job_is_frozen = is_frozen

    def follow_optimizer(self, optimizer: Any) -> None:
        """Freeze the gates whose `lr_ratio` is zero, as the hosts' callbacks do."""
        ratio = lr_ratio_of(optimizer)
        for bias in (each for adapter in self._adapters.values() for each in adapter.biases):
            weight = None if ratio is None else bias.gate_weight
            bias.gate_has_no_rate = weight is not None and not float(ratio(weight))


def _is_lora_model(layer: paddle.nn.Layer) -> bool:
    return hasattr(type(layer), "get_trainable_state_dict")


def _reader_of(name: str, router: paddle.nn.Layer) -> HistogramReader:
    attributes = vars(router)
    if _READER not in attributes or not attributes[_READER].fits_router():
        try:
            attributes[_READER] = HistogramReader(router)
        except ValueError as error:
            raise ValueError(f"cannot balance {name}: {error}") from None
    return attributes[_READER]
