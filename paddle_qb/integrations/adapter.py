"""What every model family's adapter has in common."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import paddle

from paddle_qb._compat import as_dtype, to_device, without_casting
from paddle_qb.balance.balancer import routing_for
from paddle_qb.balance.estimator import Estimator, initial_state
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.balance.token_layout import TokenLayout
from paddle_qb.balance.update import zero_mask
from paddle_qb.integrations.framework_bias import BIAS, FrameworkBias
from paddle_qb.integrations.patches import patch
from paddle_qb.kernels.routing import Routing, Weighting

# The layers around a gate, innermost first.
Ancestors: TypeAlias = Sequence[paddle.nn.Layer]
_Chooser: TypeAlias = Callable[[paddle.Tensor], paddle.Tensor]

_NO_GROUPS = (1, 1)
FRAMEWORK_COUNTS = ("expert_usage", "qb_histogram")
_NEVER_CAST = (BIAS, "qb_bin_min", "qb_bin_max", *FRAMEWORK_COUNTS)
_SIGNED_SCORES = ("tanh", "gelu", "leaky_relu")


class Options(NamedTuple):
    """The options of `attach`."""

    method: str = "margin"
    num_bins: int | None = None
    observe: bool = False
    shadow: bool = False


class Adapter:
    """Connects a framework's gate to its routed layers, and keeps the gate's own state up to date.

    A family's adapter adds those layers in `__init__`, without changing the model, and patches the
    model in `_observe` and `_balance`. It is not a sublayer, so checkpoints keep their keys.
    """

    @staticmethod
    def recognizes(layer: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        raise NotImplementedError

    @staticmethod
    def has_bias(gate: paddle.nn.Layer, ancestors: Ancestors) -> bool:
        """Whether the stock gate adds a bias that selects experts but does not weigh them."""
        return False

    def __init__(self, gate: paddle.nn.Layer, ancestors: Ancestors, options: Options) -> None:
        self.gate = gate
        self.observes = options.observe
        self.layers: dict[str, RoutedLayer] = {}  # by a suffix to the gate's name
        self.biases: list[FrameworkBias] = []  # those that we write
        self.job_is_frozen = False  # the callback will not update in the coming step
        self.takes_one_from_each_group = False  # It chooses one expert from each of top_k groups.
        self.was_fused = False  # the stock gate chooses in a fused kernel, which we turned off
        self._options = options
        self._weighting = Weighting(score=None)

    @functools.cached_property
    def layer(self) -> RoutedLayer:
        """The routed layer of a gate that has only one."""
        return self.layers[""]

    def counts_like(self, other: Adapter) -> bool:
        def settings(adapter: Adapter) -> list[Any]:
            return [(x.routing, bool(x.estimator), bool(x.shadow)) for x in adapter.layers.values()]

        return settings(self) == settings(other)

    def watched_layers(self, ancestors: Ancestors) -> Sequence[paddle.nn.Layer]:
        """The layers whose `forward` it may tap."""
        return self.gate, *ancestors

    def hook(self, ancestors: Ancestors) -> None:
        if self.observes:  # The framework then casts what it would cast without us.
            patch(self.gate, *without_casting(self.gate, (), self._follow_move))
            self._observe(ancestors)
        else:
            holder = self.biases[0].holder
            patch(holder, *without_casting(holder, _NEVER_CAST, self._follow_move))
            self._balance(ancestors)

    def unhook(self, ancestors: Ancestors) -> None:
        """Undo any change that `unpatch` on the model's sublayers would miss."""

    def begin_training(self) -> None:
        """A checkpoint may just have been loaded, and a Trainer may have evaluated the model."""
        for layer in self.layers.values():
            layer.needs_check = True
            if layer.counts_evaluation:
                layer.counter.clear()
            if layer.bias and layer.shadow and layer.shadow.bias:
                layer.shadow.counter.clear()
                layer.shadow.bias.write(layer.bias.read().detach().astype("float32"))

    def before_update(self, name: str) -> None:
        """Runs for each gate at every step, so it must launch no op for an attached gate."""

    def discard(self) -> None:
        """Drop our counts, and the framework's counts for any bias that we now write."""
        for layer in self.layers.values():
            layer.counter.clear()
        for bias in self.biases:
            for name in FRAMEWORK_COUNTS:
                if (counts := getattr(bias.holder, name, None)) is not None:
                    counts.zero_()

    def _observe(self, ancestors: Ancestors) -> None:
        raise NotImplementedError

    def _balance(self, ancestors: Ancestors) -> None:
        raise NotImplementedError

    def _framework_choice(self, scores: paddle.Tensor) -> paddle.Tensor:
        """`[tokens, top_k]`, for an adapter that uses `_chooser`."""
        raise NotImplementedError

    def _add_layer(
        self,
        experts: int,
        top_k: int,
        bias: FrameworkBias | None = None,
        *,
        suffix: str = "",
        groups: tuple[int, int] = _NO_GROUPS,
        **settings: Any,
    ) -> RoutedLayer:
        """`settings` are those of `RoutedLayer`."""
        options, estimator = self._options, None
        routing = routing_for(experts, top_k, options.method, options.num_bins, *groups)
        if bias and not self.observes:
            bias.require_float32()
            _refuse_signed_scores(self.gate, routing)
            self.biases.append(bias)
            estimator = Estimator(initial_state(experts))
        layer = self.layers[suffix] = RoutedLayer(routing, bias, estimator, **settings)
        if bias and options.shadow:
            layer.add_shadow(bias.read())
        return layer

    @functools.cached_property
    def _sizes(self) -> tuple[int, int, int]:
        """The `k`, `n_group` and `topk_group` that the frameworks pass."""
        routing = self.layer.routing
        return routing.top_k, routing.num_groups, routing.top_groups

    def _check_sizes(self, k: int, n_group: int | None, topk_group: int | None) -> None:
        if (k, *_groups(n_group, topk_group)) != self._sizes:
            raise ValueError(
                f"the router now asks for k={k}, n_group={n_group}, topk_group={topk_group}, "
                "which has changed since paddle_qb.attach(model): attach again"
            )

    def _weigh(
        self,
        scores: paddle.Tensor,
        mask: paddle.Tensor | None,
        layout: TokenLayout,
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Like `_topk_noaux_tc`, it returns unbiased weights and indices, both `[tokens, k]`."""
        layer, training, choose = self.layer, self.gate.training, self._chooser()
        weights, indices = layer.route(scores, self._weighting, mask, training, choose, layout)
        return as_dtype(weights, scores.dtype), indices

    def _chooser(self) -> _Chooser | None:
        """The framework's own top-k, if it might choose differently from our kernel; else None.

        The framework masks excluded groups with 0, which can beat a negative biased score. A frozen
        bias cannot be shifted above that, and inference will use the framework's choice. We do not
        check the bias's values, since a load can change them at any time without notice.
        """
        # A fused kernel masks groups with -inf, as ours does, whatever the bias.
        may_differ = zero_mask.excludes_groups(self.layer.routing) and not self.was_fused
        is_frameworks_turn = may_differ and (self.job_is_frozen or self.biases[0].stays())
        return self._framework_choice if is_frameworks_turn else None

    def _follow_move(self) -> None:
        tensors = [bias.tensor() for bias in self.biases] or self.gate.parameters()
        if not tensors:
            return
        place = tensors[0].place
        shadows = [layer.shadow for layer in self.layers.values() if layer.shadow]
        for layer in *self.layers.values(), *shadows:
            layer.counter.move_to(place)
            if layer.estimator:
                state = cast(dict[str, paddle.Tensor], layer.estimator.state)
                state.update({name: to_device(each, place) for name, each in state.items()})


def _refuse_signed_scores(gate: paddle.nn.Layer, routing: Routing) -> None:
    score = getattr(gate, "scoring_func", None)
    if score in _SIGNED_SCORES and zero_mask.excludes_groups(routing):
        raise ValueError(
            f"it limits each token to a few groups, and its {score} scores can be negative. The "
            "stock router masks the other groups with 0, so it would serve other experts than we "
            "train. Use sigmoid or softmax scores, or pass observe=True"
        )


def weighed(
    scores: paddle.Tensor, given: paddle.Tensor | None
) -> tuple[paddle.Tensor, paddle.Tensor] | None:
    """What a framework's top-k would return for the `given` experts; None if none are given."""
    return None if given is None else (scores.take_along_axis(given, 1), given)


def groups_of(gate: paddle.nn.Layer) -> tuple[int, int]:
    """How many expert groups the gate has, and of how many a token may choose."""
    if getattr(gate, "topk_method", None) == "greedy":
        return _NO_GROUPS
    return _groups(getattr(gate, "n_group", None), getattr(gate, "topk_group", None))


def _groups(n_group: int | None, topk_group: int | None) -> tuple[int, int]:
    """Without groups, the frameworks ignore `topk_group`."""
    return (n_group, topk_group or 1) if n_group and n_group > 1 else _NO_GROUPS
