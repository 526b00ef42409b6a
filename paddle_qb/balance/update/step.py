"""Every layer's new bias, from two rounds of all-reduce."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping

import paddle
from paddle.distributed.communication.group import Group

from paddle_qb.balance.bias import Mirrors
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.balance.update.batch import Batch, LayerInputs, LayerKind, Outputs, UpdatePath
from paddle_qb.balance.update.in_numpy import NumpyPath
from paddle_qb.balance.update.native import NativePath
from paddle_qb.balance.update.self_test import self_test
from paddle_qb.balance.update.zero_mask import excludes_groups
from paddle_qb.kernels.fallback import why_plain
from paddle_qb.parallel.collectives import all_reduce_coalesced
from paddle_qb.parallel.groups import TokenGroup, model_parallel_size, token_groups


class Updater:
    """Takes a fixed set of routed layers, and their shadows, through the end of each step."""

    def __init__(self, layers: Mapping[str, RoutedLayer], group: Group | None) -> None:
        self._layers = layers
        self._group = group
        # Layers of one kind go through the step as one batch.
        self._batches: dict[LayerKind, dict[RoutedLayer, str]] = defaultdict(dict)
        for name, layer in layers.items():
            for each in filter(None, (layer, layer.shadow)):
                self._batches[_kind_of(each)][each] = name
        self._native = {
            kind: NativePath(kind, list(members.values()))
            for kind, members in self._batches.items()
        }
        self._last: dict[LayerKind, Outputs] = {}
        # For each layer, its batch and its row there.
        self.places = {
            layer: (index, row)
            for index, members in enumerate(self._batches.values())
            for row, layer in enumerate(members)
        }

    def groups(self) -> list[TokenGroup]:
        """The groups that the counts are summed over."""
        split = [layer.sequence_parallel for layer in self._layers.values()]
        if None in split and self._group is None and model_parallel_size() > 1:
            name = list(self._layers)[split.index(None)]
            raise ValueError(
                f"mp={model_parallel_size()}, so {name} needs sequence_parallel=True if TP ranks "
                "give it different tokens, or False if the same: a wrong guess would miscount "
                "silently"
            )
        return token_groups(sequence_parallel=any(split), group=self._group)

    def forget(self) -> None:
        """Resets the totals over steps, such as the number of steps in which ranks differed."""
        self._last = {}

    def step(
        self, *, skipped: bool | paddle.Tensor, frozen: bool, max_rerouted: float
    ) -> list[Outputs]:
        """Sum the counts over the ranks, set each bias from them, and clear them.

        Both rounds always run: whether a rank joins a collective never depends on what it alone
        saw. Returns each batch's outputs.
        """
        if not self._batches:
            return []
        groups = self.groups()
        ranks = math.prod(each.group.nranks for each in groups)
        # In a sum over mp, only its rank 0 sends the layers that are not sequence-parallel.
        repeats = any(each.name == "mp" and each.group.rank > 0 for each in groups)
        paths, sent = [], []
        for kind, layers in self._batches.items():
            inputs = [_inputs_of(layer, frozen, repeats) for layer in layers]
            batch = Batch(kind, inputs, skipped, ranks, max_rerouted, self._last.get(kind))
            paths.append(self._path_for(batch))
            sent.append(paths[-1].round_one(batch))
        summed = all_reduce_coalesced(sent, groups)
        sent = [path.round_two(sums) for path, sums in zip(paths, summed, strict=True)]
        fine = iter(all_reduce_coalesced([each for each in sent if each is not None], groups))
        outputs = [
            path.finish(None if message is None else next(fine))
            for path, message in zip(paths, sent, strict=True)
        ]
        self._last = dict(zip(self._batches, outputs, strict=True))
        for layer in self.places:
            layer.counter.note_cleared()
        return outputs

    def _path_for(self, batch: Batch) -> UpdatePath:
        """Both paths give the same bits and use no collective, so each rank chooses by itself."""
        native, place = self._native[batch.kind], batch.layers[0].counts.load.place
        run_test = functools.partial(self_test, batch.kind, place)
        if native.takes(batch, place) and not why_plain(batch.kind, place, run_test):
            return native
        return NumpyPath(place)


def _kind_of(layer: RoutedLayer) -> LayerKind:
    if layer.estimator is None or layer.bias is None:
        return LayerKind(layer.routing, has_estimator=False, shifts_bias=False)
    shifts_bias = layer.bias.masks_with_zero and excludes_groups(layer.routing)
    return LayerKind(layer.routing, has_estimator=True, shifts_bias=shifts_bias)


def _inputs_of(layer: RoutedLayer, frozen: bool, repeats: bool) -> LayerInputs:
    counter, bias, estimator = layer.counter, layer.bias, layer.estimator
    sends_zeros = repeats and not layer.sequence_parallel
    if bias is None or estimator is None:
        # An observed layer's bias is only reported, and the framework's tensors are left alone.
        shown = bias if bias and bias.tensor().dtype == paddle.float32 else None
        return LayerInputs(
            counter.counts, counter.micro_batches, shown, {}, None, Mirrors(), True, sends_zeros
        )
    return LayerInputs(
        counter.counts,
        counter.micro_batches,
        bias,
        estimator.state,
        estimator.bin_range,
        bias.mirrors(),
        frozen or bias.stays(),
        sends_zeros,
        estimator.max_change,
    )
