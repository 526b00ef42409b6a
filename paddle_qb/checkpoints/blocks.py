"""A checkpoint's MoE blocks, and what each tensor in them is.

A block is the module that holds a set of experts and their gate. It is found by its experts, a
numbered list or stacked tensors, and its gate is the matrix in it with one row or column for each
expert. Names only decide where shapes cannot, so a family that is new here is still read.
"""

import enum
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from paddle_qb.checkpoints.model_config import ModelConfig
from paddle_qb.checkpoints.tensors import StoredTensor

# The first group of these two is the block, with its closing dot.
_IN_EXPERTS = re.compile(r"((?:[^.]*\.)*?)(?![^.]*shared)[^.]*experts\.(.+)", re.DOTALL)
_IN_GATE = re.compile(r"((?:[^.]*\.)*?)(?:gate|\w*router|moe_statics|balancer)\.(.+)", re.DOTALL)
_NUMBERED = re.compile(r"((?:[^.]*\.)*?)(\d+)(\..*|)", re.DOTALL)
# A plain `bias` is a linear layer's, as in GPT-OSS, except in DeepSeek's own format.
_ROUTING_BIASES = (
    *("correction_bias", "expert_bias", "router_bias", "routing_bias"),
    *(".balancer.bias", ".ffn.gate.bias"),
)

# These are matched against a tensor's name within its block.
_GATE_WEIGHT = re.compile(r"(?:.*\.)?weight(?:_1)?")
_ONE_FOR_EACH_EXPERT = re.compile(
    r"(?:.*\.)?(?:bias|expert_usage|tokens_per_expert|qb_histogram|routed_scaling_factor_param"
    r"|per_expert_scale|weight_scale|lora_B(?:\.\w+)*|balancer\.\w+)"
)
_OF_NO_EXPERT = re.compile(
    r"[^.]*(?:shared|latent_proj|attn|attention)[^.]*\..*|\w*norm\.(?:weight|bias)"
    r"|(?:.*\.)?(?:qb_bin_min|qb_bin_max|input_scale|balancer\.(?:gain|steps))"
)
_ADAPTER_INPUT = re.compile(r".*\.lora_A(?:\.\w+)*")


class Role(enum.Enum):
    EXPERT = enum.auto()  # belongs to the expert whose number is in its name
    STACKED = enum.auto()  # holds all experts, along its first axis
    GATE = enum.auto()
    BIAS = enum.auto()  # the routing bias, which chooses experts but does not weigh them
    BY_EXPERT = enum.auto()  # any other that has an axis of experts
    HASH_TABLE = enum.auto()  # its values are experts' numbers
    SHARED = enum.auto()  # the same however the experts are numbered
    UNKNOWN = enum.auto()


@dataclass
class Block:
    prefix: str  # of its tensors' names
    is_mtp: bool  # a multi-token prediction layer, which many jobs leave out
    num_experts: int | None = None  # of each kind; None if neither shapes nor config tell
    kinds: int = 1  # ERNIE-VL has 2, text then vision, each with a gate and a row of the bias
    members: dict[Role, list[StoredTensor]] = field(default_factory=lambda: defaultdict(list))

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")

    @property
    def listed(self) -> int:
        """The experts that have tensors of their own, by the highest number."""
        return max(map(max, self.lists()), default=-1) + 1

    def lists(self, role: Role = Role.EXPERT) -> list[dict[int, list[StoredTensor]]]:
        """Tensors whose names differ only in a number, by that number.

        A number has several where each of several ranks saved a tensor of that name.
        """
        lists: dict[tuple[str, ...], dict[int, list[StoredTensor]]] = defaultdict(dict)
        for tensor in self.members[role]:
            if found := _NUMBERED.fullmatch(tensor.name.removeprefix(self.prefix)):
                by_number = lists[found[1], found[3], tensor.state]
                by_number.setdefault(int(found[2]), []).append(tensor)
        return list(lists.values())


def find_blocks(tensors: list[StoredTensor], config: ModelConfig) -> list[Block]:
    """In the order of the model's layers."""
    held: dict[str, list[StoredTensor]] = {prefix: [] for prefix in _prefixes(tensors, config)}
    for tensor in tensors:
        nearest = next((each for each in _enclosing(tensor.name) if each in held), None)
        if nearest is not None:
            held[nearest].append(tensor)
    return [_block(prefix, held[prefix], config) for prefix in sorted(held, key=_layer_order)]


def _layer_order(name: str) -> tuple[bool, str]:
    """Sorts `layers.2` before `layers.10`, and MTP layers last."""
    return "mtp" in name, re.sub(r"\d+", lambda number: number[0].zfill(6), name)


def _enclosing(name: str) -> Iterator[str]:
    """`a.b.c` -> `a.b.`, `a.` and the root."""
    while name:
        name = name.rpartition(".")[0]
        yield f"{name}." if name else ""


def _prefixes(tensors: list[StoredTensor], config: ModelConfig) -> set[str]:
    with_experts, with_bias, gates = set(), set(), []
    stacks = defaultdict(set)  # the lengths of the stacks in a module and in its children
    for tensor in tensors:
        in_gate = _IN_GATE.fullmatch(tensor.name)
        if found := _IN_EXPERTS.fullmatch(tensor.name):
            with_experts.add(found[1])
        elif _is_named_routing_bias(tensor.name):
            with_bias.add(in_gate[1] if in_gate else _parent(tensor.name))
        elif in_gate and len(tensor.shape) == 2:
            gates.append((in_gate[1], tensor))
        elif len(tensor.shape) == 3:
            for prefix in list(_enclosing(tensor.name))[:2]:
                stacks[prefix].add(tensor.shape[0])
    with_experts |= {prefix for prefix, gate in gates if stacks[prefix] & set(gate.shape)}
    certain = with_experts | with_bias
    # A matrix that is only called a gate may be a dense layer's, unless its peers route.
    peers = set(map(_without_numbers, certain))
    likely = {
        prefix
        for prefix, gate in gates
        if (_without_numbers(prefix) in peers or not peers)
        and config.num_experts in (None, *gate.shape)
    }
    # A router of any name belongs with the experts beside it.
    return with_experts | {each for each in with_bias | likely if _parent(each) not in with_experts}


def _parent(name: str) -> str:
    return next(_enclosing(name.removesuffix(".")), "")


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _is_named_routing_bias(name: str) -> bool:
    return f".{name}".endswith(_ROUTING_BIASES)


def _block(prefix: str, tensors: list[StoredTensor], config: ModelConfig) -> Block:
    number = re.search(r"layers\.(\d+)", prefix)
    is_past_the_end = number and config.num_layers and int(number[1]) >= config.num_layers
    block = Block(prefix, is_mtp="mtp" in prefix or bool(is_past_the_end))
    for tensor in tensors:
        block.members[_role_by_name(tensor, prefix)].append(tensor)
    _count_experts(block, config)
    _assign_by_shape(block, config)
    return block


def _role_by_name(tensor: StoredTensor, prefix: str) -> Role:
    own = tensor.name.removeprefix(prefix)
    in_gate = _IN_GATE.fullmatch(own)
    if _IN_EXPERTS.fullmatch(own):
        return Role.EXPERT if _NUMBERED.fullmatch(own) else Role.STACKED
    if _OF_NO_EXPERT.fullmatch(own) and ("expert" not in own or "shared" in own):
        return Role.SHARED
    if in_gate and _ADAPTER_INPUT.fullmatch(own):
        return Role.SHARED
    if _is_named_routing_bias(tensor.name):
        return Role.BIAS
    if own.endswith("tid2eid"):
        return Role.HASH_TABLE
    if (in_gate or "expert" in own) and _ONE_FOR_EACH_EXPERT.fullmatch(own):
        return Role.BY_EXPERT
    is_gate = in_gate and _GATE_WEIGHT.fullmatch(own) and len(tensor.shape) == 2
    return Role.GATE if is_gate else Role.UNKNOWN


def _count_experts(block: Block, config: ModelConfig) -> None:
    members, listed = block.members, block.listed
    stacks = [each for each in members[Role.STACKED] + members[Role.UNKNOWN] if len(each.shape) > 2]
    gates = [each for each in members[Role.GATE] if not each.state]
    has_second_gate = any(gate.name.endswith("_1") for gate in members[Role.GATE])
    counts = [
        config.num_experts,
        *(bias.shape[-1] for bias in members[Role.BIAS] if not bias.state),
        listed,
        listed // 2 if has_second_gate else None,
        *(stack.shape[0] for stack in stacks),
        *(min(gate.shape) for gate in gates),
    ]
    fitting = (count for count in counts if count and all(count in gate.shape for gate in gates))
    block.num_experts = next(fitting, None)
    if has_second_gate and block.num_experts and listed == 2 * block.num_experts:
        block.kinds = 2


def _assign_by_shape(block: Block, config: ModelConfig) -> None:
    """Gives a role to what has an unfamiliar name, but the form of experts or of a gate."""
    members, experts = block.members, block.num_experts

    def assign(role: Role, names: set[str]) -> None:
        members[role] += [each for each in members[Role.UNKNOWN] if each.name in names]
        members[Role.UNKNOWN] = [each for each in members[Role.UNKNOWN] if each.name not in names]

    if not members[Role.EXPERT] and not members[Role.STACKED]:
        by_expert = [each for each in members[Role.UNKNOWN] if each.shape[0] == experts]
        stacks = {each.name for each in by_expert if len(each.shape) > 2}
        # Their scales and biases are in the same module.
        modules = {_parent(name) for name in stacks} - {block.prefix}
        beside = {each.name for each in by_expert if _parent(each.name) in modules}
        assign(Role.STACKED, stacks | beside)
        lists = [each for each in block.lists(Role.UNKNOWN) if len(each) == experts]
        assign(Role.EXPERT, {copies[0].name for each in lists for copies in each.values()})
    if not members[Role.GATE]:
        matrices = {
            each.name
            for each in members[Role.UNKNOWN]
            if len(each.shape) == 2 and experts in each.shape
            if config.hidden_size in (None, *each.shape)
        }
        if len(matrices) == 1:
            (gate,) = matrices
            assign(Role.GATE, matrices)
            assign(Role.BY_EXPERT, {f"{_parent(gate)}bias"})
