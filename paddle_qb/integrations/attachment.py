"""Attaches our kernel to a framework's routers, and detaches it again."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import paddle

from paddle_qb._arguments import as_switch
from paddle_qb._compat import is_converted
from paddle_qb.balance.counter import TokenCounter
from paddle_qb.balance.discovery import ATTACHED, Model, named_layers, paths_above, routed_layers_of
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.integrations.adapter import Adapter, Ancestors, Options
from paddle_qb.integrations.export import keep_routes_in_exports
from paddle_qb.integrations.families import FAMILIES, Family, family_of
from paddle_qb.integrations.fleet_histogram import fit_bin_ranges
from paddle_qb.integrations.patches import NO_TO_STATIC, patch, unpatch
from paddle_qb.integrations.pipeline_padding import carry_padding_between_stages
from paddle_qb.integrations.trained_weights import note_whether_trained
from paddle_qb.log import warn_once
from paddle_qb.parallel.objects import from_each_stage

# Marks a gate that `install` attached, and so may attach differently for another job.
_INSTALLED = "_qb_installed"


class Gate(NamedTuple):
    name: str
    layer: paddle.nn.Layer
    ancestors: Ancestors
    family: Family

    @property
    def has_bias(self) -> bool:
        return self.family.adapter.has_bias(self.layer, self.ancestors)

    @property
    def adapter(self) -> Adapter | None:
        return vars(self.layer).get(ATTACHED)


def attach(
    model: Model,
    *,
    method: str = "margin",
    num_bins: int | None = None,
    observe: bool = False,
    shadow: bool = False,
) -> list[str]:
    """Balance or observe the routers of a PaddleFleet or PaddleFormers model.

    Returns the names of the attached routers. Their bias stays where it is, and the state dict
    keeps its keys. Under pipeline parallelism every stage must call this, and may get no names.

    Args:
        method: the estimator, `"margin"` or `"k3"`.
        num_bins: the size of `k3`'s histogram; by default the router's own, or 1000.
        observe: only count the experts that the model chooses. It then needs no bias.
        shadow: while observing, also balance a private copy of each bias, for
            `stats.shadow_max_vio`.
    """
    options = checked_options(method, num_bins, observe, shadow)
    names = attach_gates(model, options, by_hand=True)
    if not options.observe:
        keep_routes_in_exports(model)
    return names


def checked_options(method: str, num_bins: int | None, observe: bool, shadow: bool) -> Options:
    observe, shadow = as_switch("observe", observe), as_switch("shadow", shadow)
    if shadow and not observe:
        raise ValueError("shadow=True needs observe=True")
    return Options(method, num_bins, observe, shadow)


def attach_gates(model: Model, options: Options, *, by_hand: bool) -> list[str]:
    """`by_hand` is true if the user called `attach`, and false if `install` did."""
    layers = dict(named_layers(model))
    found = _gates_among(layers)
    gates = [gate for gate in found if options.observe or gate.has_bias]
    # All are built before any is hooked, so that a refusal leaves the model as it was.
    adapters = _adapters_for(gates, lambda gate: _adapter_for(gate, options))
    _require_some(gates, found)
    for gate, adapter in zip(gates, adapters, strict=True):
        if adapter is not gate.adapter:
            adapter.discard()  # the framework's counts so far use other bins
    _unpatch_all(layers.values(), found)
    carry_padding_between_stages(layers.values())
    for gate, adapter in zip(gates, adapters, strict=True):
        patch(gate.layer, ATTACHED, adapter)
        patch(gate.layer, _INSTALLED, not by_hand)
        adapter.hook(gate.ancestors)
        note_whether_trained(adapter, gate.ancestors)
        for estimator in filter(None, (layer.estimator for layer in adapter.layers.values())):
            estimator.max_change = math.inf  # An earlier job may have limited it.
    fit_bin_ranges(adapters)
    if options.shadow and gates and not any(gate.has_bias for gate in gates):
        warn_once("no shadow", f"shadow=True does nothing: {gates[0].name} has no routing bias.")
    return [gate.name for gate in gates]


def detach(model: Model) -> list[str]:
    """Give the routers back to the framework, with their current bias. Returns their names."""
    layers = dict(named_layers(model))
    gates = [gate for gate in _gates_among(layers) if gate.adapter]
    fit_bin_ranges(filter(None, (gate.adapter for gate in gates)))
    _unpatch_all(layers.values(), gates)
    return [gate.name for gate in gates]


def has_unbalanced_routers(model: Model) -> bool:
    """Whether a gate with a bias is not attached, or only observed."""
    gates = _gates_among(dict(named_layers(model)))
    return any(gate.has_bias and (gate.adapter is None or gate.adapter.observes) for gate in gates)


def balanced_by_hand(model: Model) -> bool:
    """Whether the model has a `Balancer`, or a gate that the user attached in order to balance."""
    return any(
        routed.estimator
        for path, layer in named_layers(model)
        if not vars(layer).get(_INSTALLED)
        for routed in routed_layers_of(path, layer).values()
    )


def survey(model: Model) -> dict[Gate, list[RoutedLayer]]:
    """Maps each gate to the layers that would observe it, if it has a bias. Nothing is attached."""
    gates, options = _gates_among(dict(named_layers(model))), Options(observe=True)
    biased = [gate for gate in gates if gate.has_bias]
    adapters = _adapters_for(biased, lambda x: x.family.adapter(x.layer, x.ancestors, options))
    layers = {x: list(each.layers.values()) for x, each in zip(biased, adapters, strict=True)}
    return {gate: layers.get(gate, []) for gate in gates}


def _gates_among(layers: dict[str, paddle.nn.Layer]) -> list[Gate]:
    gates = []
    for path, layer in layers.items():
        ancestors = tuple(layers[above] for above in paths_above(path) if above in layers)
        if family := family_of(layer, ancestors):
            gates.append(Gate(path or type(layer).__name__, layer, ancestors, family))
    return gates


def _adapters_for(gates: list[Gate], build: Callable[[Gate], Adapter]) -> list[Adapter]:
    """If one pipeline stage refuses a gate, all raise its error, so that none waits for it."""
    adapters, refusal = [], None
    try:
        for gate in gates:
            adapters.append(build(gate))
    except ValueError as error:
        refusal = f"cannot attach to {gate.name}: {error}"
    if first := next(filter(None, from_each_stage(refusal)), None):
        raise ValueError(first)
    return adapters


def _adapter_for(gate: Gate, options: Options) -> Adapter:
    adapter = gate.family.adapter(gate.layer, gate.ancestors, options)
    if any(is_converted(each.forward) for each in adapter.watched_layers(gate.ancestors)):
        raise ValueError(NO_TO_STATIC)
    earlier = gate.adapter
    if earlier is None:
        return adapter
    for bias, was in zip(adapter.biases, earlier.biases, strict=False):
        bias.frozen = was.frozen
    return earlier if earlier.counts_like(adapter) else adapter


def _require_some(taken: list[Gate], found: list[Gate]) -> None:
    """Every pipeline stage raises the same error, or none."""
    refusal = _no_bias(found[0]) if found and not taken else None
    counts, refusals = zip(*from_each_stage((len(taken), refusal)), strict=True)
    if not any(counts):
        raise ValueError(
            next(filter(None, refusals), None)
            or f"found no router to attach to. Looked for {'; '.join(x.name for x in FAMILIES)}. "
            "For a gate of your own, use paddle_qb.Balancer"
        )


def _no_bias(gate: Gate) -> str:
    model = type(gate.ancestors[-1] if gate.ancestors else gate.layer).__name__
    return (
        f"cannot balance {model} ({gate.family.name}): {gate.name} has no routing bias, and the "
        "stock model could not serve one that we added, so it would pick other experts than in "
        "training. Pass observe=True to measure its loads, then place its experts with "
        "`paddle-qb place`, which changes no route"
    )


def _unpatch_all(layers: Iterable[paddle.nn.Layer], gates: Iterable[Gate]) -> None:
    for gate in gates:
        if gate.adapter:
            gate.adapter.unhook(gate.ancestors)
    for layer in layers:
        unpatch(layer)
    TokenCounter.changes += 1
