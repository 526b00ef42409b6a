"""One set of experts that can move: where its weights and its optimizer's state are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.distributed.communication.group import Group

from paddle_qb._compat import flat_view, sublayers_of
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.moving.copies import Copies, tensors_of
from paddle_qb.moving.mover import Slot, SlotArray, move
from paddle_qb.moving.optimizers import Optimizer
from paddle_qb.moving.translation import Translation

_FLOATS = (paddle.float32, paddle.bfloat16, paddle.float16)


class Experts:
    """One set of movable experts.

    Each table is `[slots]`, rank by rank. Between saves, the three tables are the same.

    Args:
        holders: the layers that hold the weights. Tied layers have one each, with the same weights.

    Attributes:
        table: where the experts are to be in training.
        weights_at, state_at: where their weights and their optimizer's state are now.
        copies: None in a job without spare slots.
    """

    def __init__(
        self,
        name: str,
        routers: Sequence[RoutedLayer],
        holders: Sequence[paddle.nn.Layer],
        group: Group,
        optimizer: Optimizer,
    ) -> None:
        self.name, self.routers, self.holders, self.group = name, routers, holders, group
        self.translation = Translation()
        self.home = np.arange(routers[0].routing.num_experts)
        self.table = self.weights_at = self.state_at = self.home
        self.is_stacked = not isinstance(holders[0], paddle.nn.LayerList)
        self.copies: Copies | None = None
        self._optimizer = optimizer
        self._size = len(self.home) // group.nranks
        # For each tensor of an expert, that tensor in every slot.
        self._tensors = self._tensors_of(holders[0])
        if any(_ids(self._tensors_of(each)) != _ids(self._tensors) for each in holders[1:]):
            raise ValueError("its layers share only some of their experts' weights")

    @property
    def form(self) -> list[Any]:
        """The properties that do not move, and so must be the same in every slot of every rank."""
        forms = [[self._form_of(tensor) for tensor in slots] for slots in self._tensors]
        if any(each != slots[0] for slots in forms for each in slots):
            raise ValueError("its experts differ in shape, in dtype or in how they are trained")
        return [slots[0] for slots in forms]

    @property
    def weights_of_an_expert(self) -> int:
        return sum(array.size for array in self.weights())

    @property
    def trained_weights_of_an_expert(self) -> int:
        arrays = zip(self.weights(), self._tensors, strict=True)
        return sum(array.size for array, slots in arrays if not slots[0].stop_gradient)

    @property
    def trained_tensors(self) -> list[paddle.Tensor]:
        return [each for slots in self._tensors for each in slots if not each.stop_gradient]

    @property
    def bytes_of_a_copy(self) -> int:
        """The bytes of its weights and float32 gradients, which cross the network in each step."""
        weights = sum(array.bytes_of_an_expert for array in self.weights())
        return weights + 4 * self.trained_weights_of_an_expert

    def add_spare_slots(self, spare: int, ranks_per_node: int | None) -> None:
        if spare > len(self.home) - self._size:
            raise ValueError(f"the other ranks have fewer experts than {spare} slots would hold")
        if not all(hasattr(each, "main_grad") for each in self.trained_tensors):
            raise ValueError(
                "copies add their gradients up in float32, which takes amp_master_grad"
            )
        own = [each for each in self.holders[0] if each is not None]
        self.copies = Copies(own, spare, self.group, ranks_per_node)

    def set_table(self, table: np.ndarray, copies: np.ndarray | None = None) -> None:
        """`copies` is `[ranks, spare]`. By default the spare slots are empty."""
        self.table = table
        if self.copies:
            self.copies.follow(
                table, np.full_like(self.copies.table, -1) if copies is None else copies
            )
        for router in self.routers:
            router.slots, router.copies = table, self.copies.table if self.copies else None

    def move_weights(self, to: np.ndarray, piece_bytes: int) -> None:
        move(self.weights(), self.weights_at, to, self.group, piece_bytes)
        self.weights_at = to
        self.translation.follow(to)
        for holder in () if self.is_stacked else self.holders:
            _name_by_contents(holder, to)

    def move_state(self, to: np.ndarray, piece_bytes: int) -> None:
        move(self.states(), self.state_at, to, self.group, piece_bytes)
        self.state_at = to

    def weights(self) -> list[SlotArray]:
        return [
            self._array([Slot(flat_view(each), 0) for each in slots], slots[0], slots[0].dtype)
            for slots in self._tensors
        ]

    def states(self) -> list[SlotArray]:
        arrays = []
        for slots in (each for each in self._tensors if not each[0].stop_gradient):
            states = [self._optimizer.states_of(weight) for weight in slots]
            group = self._optimizer.group_that_splits(slots[0])
            for name, first in states[0].items():
                parts = [Slot(each[name].flat, -each[name].begin) for each in states]
                if not first.is_scalar:
                    arrays.append(self._array(parts, slots[0], first.dtype, group))
                elif not self.is_stacked:
                    arrays.append(SlotArray(parts, 1, first.dtype))
        return arrays

    def _array(
        self, parts: list[Slot], weight: paddle.Tensor, dtype: Any, group: Group | None = None
    ) -> SlotArray:
        size = int(np.prod(weight.shape))
        if not self.is_stacked:
            return SlotArray(parts, size, dtype, group)
        ((flat, first),), size = parts, size // self._size
        return SlotArray(
            [Slot(flat, first + n * size) for n in range(self._size)], size, dtype, group
        )

    def _tensors_of(self, holder: paddle.nn.Layer) -> list[list[paddle.Tensor]]:
        layers = [holder] if self.is_stacked else [each for each in holder if each is not None]
        by_slot = [tensors_of(layer) for layer in layers]
        if self.is_stacked:
            fits = all(tensor.shape[:1] == [self._size] for tensor in by_slot[0])
        else:
            fits = len(layers) == self._size and len({len(each) for each in by_slot}) == 1
        if not fits:
            raise ValueError(f"a rank does not hold {self._size} experts that are built alike")
        return [list(slots) for slots in zip(*by_slot, strict=True)]

    def _form_of(self, tensor: paddle.Tensor) -> tuple[Any, ...]:
        if tensor.dtype not in _FLOATS:
            raise ValueError(f"its experts are quantised: {tensor.name} is {tensor.dtype}")
        if tensor.stop_gradient:
            return tensor.shape, str(tensor.dtype)
        if not self._is_an_experts_own(tensor):
            raise ValueError(
                f"{tensor.name} is part of an expert, but the job trains it like a weight that all "
                "EP ranks share, as it does with the LoRA adapters of PaddleFormers 1.2"
            )
        return tensor.shape, str(tensor.dtype), self._optimizer.treatment_of(tensor)

    def _is_an_experts_own(self, weight: paddle.Tensor) -> bool:
        """If not, its gradient is summed with those of other experts in the same slot."""
        summed_over = getattr(self._optimizer.group_that_splits(weight), "ranks", ())
        is_marked = getattr(weight, "no_sync", False) or weight.is_distributed
        return is_marked and len({*summed_over} & {*self.group.ranks}) <= 1


class _BySlot(paddle.nn.LayerList):
    """A list indexed by slot, as a framework expects. Its layers are named by expert number."""

    def __getitem__(self, index: Any) -> Any:
        layers = list(sublayers_of(self).values())
        return paddle.nn.LayerList(layers[index]) if isinstance(index, slice) else layers[index]


def _name_by_contents(experts: paddle.nn.Layer, slots: np.ndarray) -> None:
    """Names each layer after its expert, so that `named_parameters` and the like stay correct."""
    named = sublayers_of(experts)
    layers = list(named.values())
    named.clear()
    named.update(zip(map(str, slots.tolist()), layers, strict=True))
    is_home = (slots == np.arange(len(slots))).all()
    experts.__class__ = paddle.nn.LayerList if is_home else _BySlot


def _ids(tensors: list[list[paddle.Tensor]]) -> list[int]:
    return [id(tensor) for slots in tensors for tensor in slots]
