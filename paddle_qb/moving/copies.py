"""One layer's spare slots. They are outside the model, so no optimizer or checkpoint sees them."""

from __future__ import annotations

import copy
import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

from paddle_qb._compat import flat_view
from paddle_qb.balance.backward import recompute_contexts
from paddle_qb.kernels.split import Split
from paddle_qb.moving.mover import Route, Slot, SlotArray, carry

_EMPTY = -1


class Copies:
    """One layer's spare slots on this rank.

    Args:
        own: this rank's experts, slot by slot.

    Attributes:
        table: `[ranks, spare]`, the expert in each spare slot, or -1.
        experts: what a layer calls for each slot, up to this rank's last.
        are_stale: whether their owners' weights may have changed since they were sent.
        hold_gradients: whether they have computed anything since their gradients were returned.
    """

    def __init__(
        self, own: Sequence[paddle.nn.Layer], spare: int, group: Group, ranks_per_node: int | None
    ) -> None:
        self._own, self._group, self._ranks_per_node = own, group, ranks_per_node
        self._spares = [_Spare(own[0]) for _ in range(spare)]
        self.slots_a_rank = len(own) + spare
        self.slots = group.nranks * self.slots_a_rank
        here = [functools.partial(_compute, each) for each in (*own, *self._spares)]
        self.experts = [*[None] * (group.rank * self.slots_a_rank), *here]
        self.hold_gradients = False
        self.follow(np.arange(group.nranks * len(own)), np.full((group.nranks, spare), _EMPTY))

    def follow(self, owners: np.ndarray, table: np.ndarray) -> None:
        """Takes a new table, between steps. `owners` holds the expert in each non-spare slot."""
        self.table, self.are_stale = table, True
        spares = np.flatnonzero(table != _EMPTY)
        self.exist = bool(len(spares))
        self._route = Route(np.argsort(owners)[table.ravel()[spares]], spares)
        slots = np.hstack([owners.reshape(len(table), -1), table])
        self._split = Split(slots, len(owners), self._group.rank, self._ranks_per_node)
        self.expert_of_slot = paddle.to_tensor(slots.ravel().clip(0))

    def split(self, ids: paddle.Tensor) -> paddle.Tensor:
        """Maps experts `[tokens, k]` to slots. Every rank of the EP group must call this."""
        self.hold_gradients = True
        return self._split(ids, self._counts_of_the_group)

    @paddle.no_grad()
    def send_weights(self, piece_bytes: int) -> None:
        for owners, spares in self._tensors():
            source, target = (_array(each) for each in (owners, spares))
            carry(source, target, self._route, self._group, piece_bytes)
        self.are_stale = False

    @paddle.no_grad()
    def return_gradients(self, piece_bytes: int) -> None:
        """Add the copies' gradients to their owners'.

        Infinities are passed on, so an overflow still skips the step.
        """
        back = Route(self._route.targets, self._route.sources)
        for owners, spares in self._tensors():
            if not owners[0].stop_gradient:
                source, target = (_array([*map(_gradient_of, x)]) for x in (spares, owners))
                carry(source, target, back, self._group, piece_bytes, add=True)
                for weight in spares:
                    weight.main_grad.zero_()
        self.hold_gradients = False

    def _tensors(self) -> list[tuple[Sequence[paddle.Tensor], Sequence[paddle.Tensor]]]:
        """For each tensor of an expert: that tensor in every own slot, and in every spare slot."""
        layers = (self._own, [each.layer for each in self._spares])
        owners, spares = (zip(*map(tensors_of, each), strict=True) for each in layers)
        return list(zip(owners, spares, strict=True))

    def _counts_of_the_group(self, counts: paddle.Tensor) -> paddle.Tensor:
        """Recompute reuses its first pass's counts, so it repeats the split with no collective."""
        repeated = recompute_contexts(second_pass=True)[:1]
        noted = next((_notes_on(each).get(self) for each in repeated), None)
        gathered = noted.repeat() if noted else _gather(counts, self._group)
        for context in recompute_contexts(second_pass=False):
            _notes_on(context).setdefault(self, _FirstPass()).counts.append(gathered)
        return gathered


def _gather(counts: paddle.Tensor, group: Group) -> paddle.Tensor:
    gathered = paddle.empty([group.nranks * counts.shape[0]], counts.dtype)
    dist.stream.all_gather(gathered, counts, group, use_calc_stream=True)
    return gathered.reshape([group.nranks, -1])


class _FirstPass:
    """A segment's counts. It may call a layer several times, and rerun under `retain_graph`."""

    def __init__(self) -> None:
        self.counts: list[paddle.Tensor] = []
        self._calls = itertools.count()

    def repeat(self) -> paddle.Tensor:
        return self.counts[next(self._calls) % len(self.counts)]


def _notes_on(context: object) -> dict[Copies, _FirstPass]:
    return vars(context).setdefault("paddle_qb_counts", {})


class _Spare:
    """A layer that is built like `model`, with tensors of its own and float32 gradients."""

    def __init__(self, model: paddle.nn.Layer) -> None:
        originals = model.sublayers(include_self=True)
        # deepcopy does not copy what is in its memo. A config or a group must stay the same object.
        memo = {id(each): each for layer in originals for each in _shared_by(layer)}
        memo |= {id(each): _blank_like(each) for each in model.parameters()}
        self.layer = copy.deepcopy(model, memo)
        MixPrecisionLayer(self.layer, "bfloat16")  # It only adds the hooks that fill `main_grad`.
        for weight in self.layer.parameters():
            if not weight.stop_gradient:
                _gradient_of(weight)
        self._switches = [
            (vars(original), vars(twin), name)
            for original, twin in zip(originals, self.layer.sublayers(True), strict=True)
            for name, value in vars(original).items()
            if isinstance(value, bool)
        ]

    def __call__(self, rows: paddle.Tensor) -> paddle.Tensor:
        for original, twin, name in self._switches:  # such as `training`, or LoRA's `disable_lora`
            twin[name] = original[name]
        return self.layer(rows)


def _compute(expert: Callable[[paddle.Tensor], paddle.Tensor], rows: paddle.Tensor) -> Any:
    """The split may give a slot no rows, and Paddle then fails on a frozen matrix's gradient."""
    if rows.shape[0]:
        return expert(rows)
    with paddle.no_grad():
        dtype = expert(rows).dtype
    return rows.astype(dtype)


def tensors_of(expert: paddle.nn.Layer) -> list[paddle.Tensor]:
    return [*expert.parameters(), *expert.buffers()]


def _shared_by(layer: paddle.nn.Layer) -> list[Any]:
    """What a copy shares with the layer: settings and hooks, but not parts or their methods."""
    values = list(vars(layer).values())
    values += [each for value in values if isinstance(value, dict) for each in value.values()]
    parts = (paddle.nn.Layer, paddle.Tensor, dict, list, tuple)
    return [
        each
        for each in values
        if not isinstance(each.__self__ if isinstance(each, types.MethodType) else each, parts)
    ]


def _blank_like(weight: paddle.Tensor) -> paddle.Tensor:
    """We name it ourselves, since Paddle's automatic names are part of a checkpoint's keys."""
    name, zeros = f"paddle_qb_copy_of_{weight.name}", paddle.nn.initializer.Constant(0)
    attributes = paddle.ParamAttr(name, zeros, trainable=not weight.stop_gradient)
    with paddle.utils.unique_name.guard():
        return paddle.create_parameter(weight.shape, weight.dtype, attr=attributes)


def _gradient_of(weight: Any) -> paddle.Tensor:
    if weight.main_grad is None:  # It has had no token since the job released its gradients.
        weight.main_grad = paddle.zeros(weight.shape, paddle.float32)
    return weight.main_grad


def _array(tensors: Sequence[paddle.Tensor]) -> SlotArray:
    slots = [Slot(flat_view(each), 0) for each in tensors]
    return SlotArray(slots, int(np.prod(tensors[0].shape)), tensors[0].dtype)
