"""How each tensor of one MoE block changes when its experts get other numbers."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from paddle_qb.checkpoints.blocks import Block, Role
from paddle_qb.checkpoints.copying import Change
from paddle_qb.checkpoints.model_config import ModelConfig
from paddle_qb.checkpoints.tensors import StoredTensor

# Flex checkpoints fold the axis of experts into the next one in these.
_FOLDED = (".weight1", ".weight2", ".gate_up_proj", ".up_gate_proj", ".down_proj")
# The gate's axis of experts in memory. In Qwen it depends on the model's class.
_AXIS_IN_MEMORY = {"deepseek_v3": 1, "ernie4_5_moe": 1, "glm4_moe": 0, "glm4v_moe": 0, "gpt_oss": 0}
_DOWN_PROJECTIONS = (".down_proj.weight", ".w2.weight")  # `[hidden, width]` on the hub
_CHUNK_BYTES = 64 << 20


class BlockRenumbering:
    """Works out the `changes` of one block.

    Args:
        orders: `[kinds, experts]`: the present number of the expert that gets each number.
        keep: patterns of names to leave as they are, of those whose role is in doubt.
        gate_axis: the axis of experts in a square gate, for where the checkpoint does not tell.
    """

    def __init__(
        self,
        block: Block,
        orders: np.ndarray,
        config: ModelConfig,
        keep: tuple[str, ...],
        gate_axis: int | None,
    ) -> None:
        self._block, self._orders, self._config = block, orders, config
        self._keep, self._gate_axis = keep, gate_axis
        self._kinds, self._experts = orders.shape
        # The kinds are numbered one after the other in the list of experts.
        self._order = (orders + self._experts * np.arange(self._kinds)[:, None]).ravel()

    def changes(self) -> Iterator[Change]:
        for by_number in self._block.lists():
            yield from self._listed(by_number)
        for role in (Role.UNKNOWN, Role.STACKED, Role.GATE, Role.BIAS, Role.BY_EXPERT):
            for tensor in self._block.members[role]:
                # Adam's step counts and a whole tensor's scale hold for all experts.
                if tensor.size > 1 or (role is Role.UNKNOWN and not tensor.state):
                    yield from self._indexed(tensor, role)
        for table in self._block.members[Role.HASH_TABLE]:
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
        """The change of a tensor that holds values for all experts; none if it is to be kept."""
        # Quantised optimizer state, as `moment1_0@scales`, is packed in ways of its own.
        axis = None if "@" in tensor.state else self._axis_of_experts(tensor, role)
        if axis is None:
            if not any(fnmatchcase(tensor.name, pattern) for pattern in self._keep):
                raise ValueError(
                    f"{tensor} is in an MoE block of {self._experts} experts, and renumber does "
                    f"not understand it. If nothing in it goes by expert: --keep '{tensor.name}'"
                )
        elif role is Role.STACKED:
            yield Change(tensor, partial(_restacked, tensor, self._order))
        elif self._kinds > 1 and tensor.shape == self._orders.shape:  # one row for each kind
            yield Change(tensor, partial(_reordered, tensor, self._orders, axis))
        else:
            # With one kind, `weight_1` is PaddleFleet's second view of the same experts.
            order = self._orders[-1 if tensor.name.endswith("weight_1") else 0]
            along_axis = order.reshape(-1, *[1] * (len(tensor.shape) - axis - 1))
            yield Change(tensor, partial(_reordered, tensor, along_axis, axis))

    def _axis_of_experts(self, tensor: StoredTensor, role: Role) -> int | None:
        if role is Role.UNKNOWN:
            return None
        if role is Role.STACKED:
            each, rest = divmod(tensor.shape[0], len(self._order))
            return 0 if not rest and (each == 1 or self._is_folded(tensor)) else None
        axes = [axis for axis, length in enumerate(tensor.shape) if length == self._experts]
        if len(axes) < 2:
            return axes[0] if axes else None
        if role is Role.GATE:
            return self._axis_of_square_gate(tensor)
        return 0 if tensor.name.endswith((".weight", "qb_histogram")) else axes[-1]

    def _is_folded(self, stack: StoredTensor) -> bool:
        """Whether its rows are those of all experts, one expert after the other."""
        if len(stack.shape) != 2 or not stack.name.endswith(_FOLDED):
            return False
        stacks = self._block.members[Role.STACKED]
        if sum((each.name, each.state) == (stack.name, stack.state) for each in stacks) > 1:
            raise ValueError(
                f"{stack} is also in another file, so each may hold only one rank's experts. "
                "Resume the job and save it as flex_checkpoint"
            )
        # As `[hidden, experts * width]`, the experts may stand side by side.
        return not stack.shape[0] == self._config.hidden_size != stack.shape[1]

    def _axis_of_square_gate(self, gate: StoredTensor) -> int:
        is_ours = any(".balancer." in f".{bias.name}" for bias in self._block.members[Role.BIAS])
        is_for_hub = self._has_hub_layout(gate) if self._config else False
        if self._gate_axis is not None and not is_for_hub:
            return self._gate_axis
        if is_ours or self._kinds > 1:  # ERNIE-VL's gates are not transposed for the hub
            return 1
        if is_for_hub:
            return 0
        in_memory = _AXIS_IN_MEMORY.get(self._config.model_type)
        # Where the layout is unknown, the hub's axis and that in memory must agree.
        if in_memory is not None and (is_for_hub is not None or in_memory == 0):
            return in_memory
        raise ValueError(
            f"{gate} is square, so either axis could be the experts'. Give --gate-axis 0 if it "
            "is stored as [experts, hidden], as on model hubs, and --gate-axis 1 if as "
            "[hidden, experts]"
        )

    def _has_hub_layout(self, square_gate: StoredTensor) -> bool | None:
        """Files without metadata come in both layouts, so there the experts' shapes decide.

        None if they are square too.
        """
        if square_gate.has_hub_layout is not None:
            return square_gate.has_hub_layout
        hidden = self._experts
        for each in self._block.members[Role.EXPERT]:
            is_evidence = each.has_hub_layout is None and each.name.endswith(_DOWN_PROJECTIONS)
            if is_evidence and each.shape.count(hidden) == 1:
                return each.shape[0] == hidden
        return None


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
