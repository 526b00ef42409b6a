"""A checkpoint's MoE blocks, and what each tensor in them is.

A block is the module that holds a set of experts and their gate. Its layout names the parts.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from paddle_qb.checkpoints.layouts import Layout
from paddle_qb.checkpoints.roles import Role, part_of
from paddle_qb.checkpoints.structure import Structure
from paddle_qb.checkpoints.tensors import StoredTensor

_LAYER_NUMBER = re.compile(r"(?<=layers\.)\d{1,9}(?=\.)")
_ABOUT_ROUTING = re.compile(r"(?<!shared_)(?<!share_)expert|router|tid2eid|correction_bias")
_MARKS_A_BLOCK = (Role.GATE, Role.PACKED_GATE, Role.GATE_ADAPTER, Role.BIAS, Role.HASH_TABLE)


@dataclass(eq=False)
class Block:
    prefix: str  # the start of its tensors' names
    layout: Layout
    # The empty layers before the first real one. The tensors' names count them.
    empty_layers: int = 0
    is_mtp: bool = False  # a multi-token prediction layer, which many jobs leave out
    num_experts: int | None = None  # of each kind; None if its tensors do not agree on a number
    kinds: int = 1  # ERNIE-VL has 2, text then vision, each with a gate and a row of the bias
    members: dict[Role, list[StoredTensor]] = field(default_factory=lambda: defaultdict(list))

    @property
    def name(self) -> str:
        """The block's name, with the layer numbered as on the hub."""
        return shifted(self.prefix, -self.empty_layers).removesuffix(".")

    @property
    def gates(self) -> list[StoredTensor]:
        return [each for each in self.members[Role.GATE] if not each.state]

    @property
    def outputs(self) -> int | None:
        """The gate's outputs: one for each expert, and one for each zero expert."""
        has_more = self.layout.has_zero_experts and self.gates
        return self.gates[0].shape[0] if has_more else self.num_experts

    @property
    def has_experts(self) -> bool:
        return any(self.members[role] for role in (Role.LISTED, Role.STACKED, Role.FOLDED))

    @property
    def listed(self) -> int:
        """How many experts have tensors of their own, judged by the highest expert number."""
        return max(map(max, self.lists()), default=-1) + 1

    def lists(self) -> list[dict[int, list[StoredTensor]]]:
        """Group the tensors whose names differ only in the expert's number, keyed by that number.

        A number has several tensors if several ranks each saved a tensor of that name.
        """
        lists: dict[tuple[str, ...], dict[int, list[StoredTensor]]] = defaultdict(dict)
        for tensor in self.members[Role.LISTED]:
            own = tensor.name.removeprefix(self.prefix)
            part, _ = part_of(own, self.layout.parts)
            _, number, *rest = own.removeprefix(part).split(".", 2)
            lists[(part, tensor.state, *rest)].setdefault(int(number), []).append(tensor)
        return list(lists.values())


def find_blocks(
    tensors: list[StoredTensor], structure: Structure
) -> tuple[list[Block], list[StoredTensor]]:
    """Return the blocks in model order, and the other tensors whose names suggest routing."""
    empty_layers = structure.empty_layers and _empty_layers(tensors, structure.empty_layers)
    layouts = _layouts_by_prefix({tensor.name for tensor in tensors}, structure, empty_layers)
    blocks = {each: Block(each, layouts[each], empty_layers) for each in layouts}
    strays = []
    for tensor in tensors:
        nearest = next((blocks[each] for each in _enclosing(tensor.name) if each in blocks), None)
        if nearest:
            _, role = part_of(tensor.name.removeprefix(nearest.prefix), nearest.layout.parts)
            nearest.members[role].append(tensor)
        elif _ABOUT_ROUTING.search(tensor.name):
            strays.append(tensor)
    for block in blocks.values():
        block.is_mtp = says_mtp(block.name) or _is_past(block.name, structure.config.num_layers)
        _count_experts(block, structure.config.expert_counts)
    return sorted(blocks.values(), key=_layer_order), strays


def says_mtp(name: str) -> bool:
    """Whether the name is that of a multi-token prediction (MTP) layer.

    PaddleFleet wraps an MTP layer's block in `transformer_layer`. It calls the last ordinary layer
    `mtp_reuse_transformer` if that is tied to the MTP layers.
    """
    return ".transformer_layer." in name or "mtp" in name.replace("mtp_reuse_transformer", "")


def shifted(name: str, layers: int) -> str:
    """Add `layers` to the layer number: -1 turns `model.layers.4.mlp` into `model.layers.3.mlp`."""
    return _LAYER_NUMBER.sub(lambda number: str(int(number[0]) + layers), name, count=1)


def _is_past(name: str, layers: int | None) -> bool:
    number = _LAYER_NUMBER.search(f"{name}.")
    return bool(number and layers and int(number[0]) >= layers)


def _layer_order(block: Block) -> tuple[bool, str]:
    """Sorts `layers.2` before `layers.10`, and MTP layers last."""
    return block.is_mtp, re.sub(r"\d+", lambda number: number[0].zfill(9), block.prefix)


def _empty_layers(tensors: list[StoredTensor], of_model: int) -> int:
    """How many empty layers the names count.

    PaddleFleet's checkpoints count them, but its exports for the hub do not.
    """
    numbered = [found for each in tensors if (found := _LAYER_NUMBER.search(each.name))]
    stems = {each.string[: each.start()] for each in numbered if "expert" in each.string}
    numbers = (int(each[0]) for each in numbered if each.string[: each.start()] in stems)
    return of_model if min(numbers, default=0) >= of_model else 0


def _enclosing(name: str) -> Iterator[str]:
    """`a.b.c` -> `a.b.`, `a.` and the root."""
    while name:
        name = name.rpartition(".")[0]
        yield f"{name}." if name else ""


def _layouts_by_prefix(names: set[str], structure: Structure, empty: int) -> dict[str, Layout]:
    recorded = {
        shifted(f"{path}." if path else "", empty): layout
        for path, layout in structure.recorded_blocks.items()
    }
    found = {}
    for name in {_of_first_expert(name) for name in names}:
        # Take the outermost match, since one layout calls its gate `router.gate` and another
        # `gate`.
        for prefix in reversed([*_enclosing(name)]):
            layout = _recorded_for(prefix, recorded) if recorded else structure.layout
            if layout and _marks_a_block(name.removeprefix(prefix), layout):
                found[prefix] = layout
                break
    return found


def _of_first_expert(name: str) -> str:
    """Map each expert's tensor name to expert 0's, since a large model has 100,000 of them."""
    return re.sub(r"\.experts\.\d+\.", ".experts.0.", name)


def _recorded_for(prefix: str, recorded: dict[str, Layout]) -> Layout | None:
    """The recorded layout of a block.

    The names may differ by a prefix, since a wrapper, a list or a dict may have held the model in
    the run or in the checkpoint.
    """
    endings = (prefix.removeprefix(outer) for outer in reversed([*_enclosing(f"{prefix}_")]))
    if layout := next((recorded[each] for each in endings if each in recorded), None):
        return layout
    wrapped = [each for path, each in recorded.items() if f".{path}".endswith(f".{prefix}")]
    return wrapped[0] if wrapped and all(each == wrapped[0] for each in wrapped) else None


def _marks_a_block(name: str, layout: Layout) -> bool:
    """Whether only an MoE block has this tensor.

    Dense layers have an `up_proj` too, for example.
    """
    part, role = part_of(name, layout.parts)
    return role in _MARKS_A_BLOCK or (role in (Role.LISTED, Role.STACKED) and "experts" in part)


def _count_experts(block: Block, of_config: set[int]) -> None:
    if block.layout.has_two_kinds and any(gate.name.endswith("_1") for gate in block.gates):
        block.kinds = 2
    stacks = [each for each in block.members[Role.STACKED] if len(each.shape) > 2]
    counts = [
        block.listed // block.kinds,
        *(stack.shape[0] for stack in stacks),
        *sorted(of_config),
        *(bias.shape[-1] for bias in block.members[Role.BIAS] if not bias.state),
    ]
    block.num_experts = next((count for count in counts if count and _fits(block, count)), None)


def _fits(block: Block, experts: int) -> bool:
    if block.layout.has_zero_experts:
        return all(gate.shape[0] >= experts for gate in block.gates)
    return all(len(gate.shape) == 2 and experts in gate.shape for gate in block.gates)
