"""Describes a Trainer's job: its weights, its routers, and its own rule for their bias."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from paddle_qb._compat import holds_memory, lr_ratio_of
from paddle_qb.balance.discovery import Model, routed_layers
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.balance.update import zero_mask
from paddle_qb.integrations import fleet, trainer
from paddle_qb.integrations.attachment import Gate, balanced_by_hand, survey
from paddle_qb.integrations.framework_bias import FrameworkBias, is_lora_model
from paddle_qb.integrations.trained_weights import has_trained_norms


class Job(NamedTuple):
    """The job as one rank sees it or, after `merged`, as several ranks do."""

    is_trained: bool
    is_balanced_by_hand: bool  # by a `Balancer` of its own, or by an `attach` of the user's
    methods: frozenset[str | None]  # the `topk_method` of each gate that has a bias
    # The rest is about the biases of the gates that train.
    rates: frozenset[float]  # how far the job's own rule moves each of them in a step
    needs_lift: bool  # balancing would first shift one of them up, which changes routes at once
    is_unsaved: bool  # one of them is left out of the job's checkpoints

    @property
    def uses_quantile_balancing(self) -> bool:
        return self.is_balanced_by_hand or self.methods == {fleet.QUANTILE}

    @property
    def rate(self) -> float:
        """Zero unless the job's own rule moves every bias that balancing would move."""
        return min(self.rates, default=0.0)


def describe(model: Model, rules: Sequence[Any], optimizer: Any = None) -> Job:
    """`rules` are the framework's bias callbacks. Every pipeline stage must call this."""
    surveyed, ratio = survey(model), lr_ratio_of(optimizer)
    biased = list(_biased_layers(surveyed))
    for gate, _, bias in biased:
        bias.under_lora = any(map(is_lora_model, gate.ancestors))
        bias.follow_lr_ratio(ratio)
    training = [each for each in biased if not each.bias.gate_is_fixed]
    biases = [layer.bias for layer in routed_layers(model).values() if layer.bias]
    biases += [each.bias for each in biased]
    return Job(
        is_trained=any(has_trained_norms(gate.ancestors) for gate in surveyed)
        or any(holds_memory(x.tensor()) and x.read().numpy().any() for x in biases),
        is_balanced_by_hand=balanced_by_hand(model),
        methods=frozenset(fleet.topk_method(each.gate.layer) for each in biased),
        rates=frozenset(_rate_of(each.gate, rules) for each in training),
        needs_lift=any(map(_needs_lift, training)),
        is_unsaved=any(each.bias.left_out_of_checkpoints for each in training),
    )


def merged(parts: Iterable[Job]) -> Job:
    """Combines the parts of the job that the ranks or stages have seen."""
    trained, by_hand, methods, rates, lift, unsaved = zip(*parts, strict=True)
    union = frozenset[Any]().union
    return Job(any(trained), any(by_hand), union(*methods), union(*rates), any(lift), any(unsaved))


class _Biased(NamedTuple):
    gate: Gate
    layer: RoutedLayer
    bias: FrameworkBias


def _biased_layers(surveyed: dict[Gate, list[RoutedLayer]]) -> Iterator[_Biased]:
    for gate, layers in surveyed.items():
        for layer in layers:
            if isinstance(layer.bias, FrameworkBias):
                yield _Biased(gate, layer, layer.bias)


def _rate_of(gate: Gate, rules: Sequence[Any]) -> float:
    return sum(trainer.rate_of(rule, [gate.layer, *gate.ancestors]) for rule in rules)


def _needs_lift(biased: _Biased) -> bool:
    """Whether the bias is so low that the model has trained with experts of excluded groups."""
    gate, layer, bias = biased
    # PaddleFleet's fused kernel masks groups with -inf, as ours does.
    if not zero_mask.excludes_groups(layer.routing) or _is_fused(gate):
        return False
    if not holds_memory(bias.tensor()):  # Sharding stage 3 has released it, so it may be too low.
        return True
    values = bias.read().detach().astype("float32").numpy().ravel()
    return bool(zero_mask.lowest_needed(values, layer.routing) < 0)


def _is_fused(gate: Gate) -> bool:
    """Whether the stock router is fused. While we balance, its fusion is turned off."""
    was_fused = gate.adapter is not None and gate.adapter.was_fused
    return was_fused or (fleet.is_router(gate.layer) and bool(fleet.without_fusion(gate.layer)))
