"""How each tensor of one MoE block changes when its experts get other numbers."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from paddle_qb.checkpoints.blocks import Block
from paddle_qb.checkpoints.copying import Change
from paddle_qb.checkpoints.roles import Role
from paddle_qb.checkpoints.tensors import StoredTensor

_INDEXED = (
    *(Role.STACKED, Role.FOLDED, Role.GATE, Role.GATE_ADAPTER, Role.GATE_SCALE),
    *(Role.BIAS, Role.BY_EXPERT),
)
_CHUNK_BYTES = 64 << 20


class BlockRenumbering:
    """Works out the `changes` of one block.

    Args:
        orders: `[kinds, experts]`: for each new number, the expert's present number.
        gate_axis: the axis of experts in a square gate, if the checkpoint does not show it.
    """

    def __init__(self, block: Block, orders: np.ndarray, gate_axis: int | None) -> None:
        self._block, self._gate_axis = block, gate_axis
        self._kinds, self._experts = orders.shape
        # The kinds are numbered one after the other in the list of experts.
        self._order = (orders + self._experts * np.arange(self._kinds)[:, None]).ravel()
        # Zero experts are on no rank, and keep their numbers.
        self._outputs = block.outputs or self._experts
        self._orders = np.tile(np.arange(self._outputs), (self._kinds, 1))
        self._orders[:, : self._experts] = orders

    def changes(self) -> Iterator[Change]:
        members = self._block.members
        if members[Role.PACKED_GATE]:
            raise ValueError(
                f"{members[Role.PACKED_GATE][0]} is a quantised gate that packs several experts "
                "into each number. Renumber the model before it is quantised"
            )
        for by_number in self._block.lists():
            yield from self._listed(by_number)
        for role in _INDEXED:
            # A single value, like Adam's step count or a tensor's scale, applies to all experts.
            for tensor in (each for each in members[role] if each.size > 1):
                yield from self._indexed(tensor, role)
        for table in members[Role.HASH_TABLE]:
            yield Change(table, partial(_with_new_numbers, table, self._order))

    def _listed(self, by_number: dict[int, list[StoredTensor]]) -> Iterator[Change]:
        example = next(iter(by_number.values()))[0]
        if max(by_number) >= len(self._order):
            raise ValueError(f"{by_number[max(by_number)][0]} is beyond {len(self._order)} experts")
        if missing := set(range(len(self._order))) - set(by_number):
            raise ValueError(f"there is {example}, but no such tensor for expert {min(missing)}")
        for new, old in enumerate(self._order):
            targets, sources = by_number[new], by_number[old]
            if list(map(_form, targets)) != list(map(_form, sources)):
                raise ValueError(
                    f"{sources[0]} cannot take the place of {targets[0]}: they differ in shape, "
                    "in dtype or in how ranks share them"
                )
            if new != old:
                for target, source in zip(targets, sources, strict=True):
                    yield Change(target, partial(_in_chunks, source, range(source.shape[0])))

    def _indexed(self, tensor: StoredTensor, role: Role) -> Iterator[Change]:
        """The change of a tensor that holds values for all experts."""
        if "@" in tensor.state:
            raise ValueError(
                f"{tensor} is quantised optimizer state, which is packed in a way of its own. "
                "Save the checkpoint without ckpt_quant_stage, or name that file to --leave-out"
            )
        if role in (Role.STACKED, Role.FOLDED):
            self._require_stack(tensor, role)
            yield Change(tensor, partial(_restacked, tensor, self._order))
            return
        axis = self._axis_of_experts(tensor, role)
        if axis is None:
            return
        if tensor.shape[axis] != self._outputs:
            raise ValueError(f"{tensor} does not hold a value for each of {self._outputs} experts")
        if self._kinds > 1 and role in (Role.BIAS, Role.BY_EXPERT):  # one row for each kind
            order = self._orders
        else:
            # With one kind, `weight_1` is PaddleFleet's second view of the same experts.
            order = self._orders[-1 if tensor.name.endswith("weight_1") else 0]
            order = order.reshape(-1, *[1] * (len(tensor.shape) - axis - 1))
        yield Change(tensor, partial(_reordered, tensor, order, axis))

    def _require_stack(self, stack: StoredTensor, role: Role) -> None:
        rows, rest = divmod(stack.shape[0], len(self._order))
        # A flex checkpoint folds the axis of experts into the next one.
        may_be_folded = len(stack.shape) == 2 and (role is Role.FOLDED or stack.is_flex)
        if rest or not (rows == 1 or may_be_folded):
            raise ValueError(
                f"{stack} does not hold {len(self._order)} experts along its first axis. If each "
                "rank saved only its own experts, resume the job and save it as flex_checkpoint"
            )

    def _axis_of_experts(self, tensor: StoredTensor, role: Role) -> int | None:
        """None for a gate's scale that all experts share."""
        if role in (Role.BIAS, Role.BY_EXPERT):
            return len(tensor.shape) - 1
        if role is Role.GATE_SCALE:
            return self._axis_of_scale(tensor)
        if (axis := plain_axis(tensor, self._block)) is not None:
            return axis
        if role is Role.GATE_ADAPTER:
            return _axis_of_square_adapter(tensor)
        if self._gate_axis is None:
            raise ValueError(
                f"{tensor} is square, so either axis could be the experts'. Give --gate-axis 0 if "
                "it is stored as [experts, hidden], as on model hubs, and --gate-axis 1 if as "
                "[hidden, experts]"
            )
        return self._gate_axis

    def _axis_of_scale(self, scale: StoredTensor) -> int | None:
        """Every scheme keeps the gate as `[experts, hidden]`, and scales rows or blocks of rows."""
        has_rows = all(self._axis_of_experts(gate, Role.GATE) == 0 for gate in self._block.gates)
        if not has_rows or scale.shape[0] not in (1, self._outputs):
            raise ValueError(
                f"{scale} scales several experts of its gate together, so they cannot be parted. "
                "Renumber the model before it is quantised"
            )
        return None if scale.shape[0] == 1 else 0


def plain_axis(matrix: StoredTensor, block: Block) -> int | None:
    """A gate's axis of experts. None if its shape, its file and the layout do not decide it."""
    if matrix.shape[0] != matrix.shape[-1]:
        return int(matrix.shape[0] != block.outputs)
    if matrix.name.endswith("weight_packed"):
        return 0
    if ".lora_B" in matrix.name:
        return None
    layout = block.layout
    if matrix.has_hub_layout is None:  # Files without metadata come in both layouts.
        return layout.hub_axis if layout.hub_axis == layout.memory_axis else None
    return layout.hub_axis if matrix.has_hub_layout else layout.memory_axis


def _axis_of_square_adapter(lora_b: StoredTensor) -> int:
    """PEFT's is a linear layer, `[experts, rank]`. PaddleFormers' is `[rank, experts]`."""
    return 0 if lora_b.name.endswith(".weight") else 1


def _form(tensor: StoredTensor) -> tuple[str, tuple[int, ...]]:
    return tensor.stored_as, tensor.shape


def _in_chunks(tensor: StoredTensor, rows: range) -> Iterator[np.ndarray]:
    row_bytes = tensor.size // max(tensor.shape[0], 1) * tensor.dtype.itemsize
    step = max(_CHUNK_BYTES // max(row_bytes, 1), 1)
    for first in range(0, len(rows), step):
        yield tensor.read(rows[first : first + step])


def _restacked(tensor: StoredTensor, order: np.ndarray) -> Iterator[np.ndarray]:
    rows = tensor.shape[0] // len(order)
    for old in order.tolist():
        yield from _in_chunks(tensor, range(old * rows, (old + 1) * rows))


def _reordered(tensor: StoredTensor, indices: np.ndarray, axis: int) -> Iterator[np.ndarray]:
    yield np.take_along_axis(tensor.read(), np.broadcast_to(indices, tensor.shape), axis)


def _with_new_numbers(table: StoredTensor, order: np.ndarray) -> Iterator[np.ndarray]:
    ids = table.read()
    if not np.isin(ids, np.arange(len(order))).all():
        raise ValueError(f"{table} holds values that are not numbers of {len(order)} experts")
    yield np.argsort(order)[ids.astype(np.int64)].astype(ids.dtype)
