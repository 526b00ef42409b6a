"""What a tensor of an MoE block is, from the parts that its model's layout names."""

import enum
import re
from collections.abc import Mapping


class Role(enum.Enum):
    """The values are stored in placements and numberings."""

    LISTED = "listed"  # a list of experts, with the expert's number next in each tensor's name
    STACKED = "stacked"  # all experts, along the first axis
    FOLDED = "folded"  # the rows of all experts, one expert after the other
    GATE = "gate"  # a linear layer, or its weight, with one output for each expert
    BIAS = "bias"  # the routing bias, which affects the choice of experts but not their weights
    BY_EXPERT = "by expert"  # one value for each expert, along the last axis
    HASH_TABLE = "hash table"  # its values are experts' numbers
    SHARED = "shared"  # the same however the experts are numbered
    UNKNOWN = "unknown"
    AS_TOLD = "as told"  # named by the user: LISTED if a number follows, else STACKED
    # A layout does not name these. They follow from its gate.
    GATE_ADAPTER = "gate adapter"
    GATE_SCALE = "gate scale"
    PACKED_GATE = "packed gate"


Parts = Mapping[str, Role]

# What each scheme of quantisation stores in place of a weight, or beside it.
_FP8 = ("weight_scale", "weight_scale_inv", "scale_inv", "input_scale", "activation_scale")
_MODELOPT = ("weight_scale_2",)
_COMPRESSED_TENSORS = ("weight_packed", "weight_global_scale", "input_global_scale")
_MXFP4 = ("blocks", "scales")
_GPTQ_AND_AWQ = ("qweight", "qzeros", "scales", "g_idx")

_OF_A_STACK = {
    *("", "weight", "bias", "lora_A", "lora_B", "weight_zero_point"),
    *(*_FP8, *_MODELOPT, *_COMPRESSED_TENSORS, *_MXFP4, *_GPTQ_AND_AWQ),
}
_OF_A_GATE = {
    **dict.fromkeys(("", ".weight", ".weight_packed"), Role.GATE),
    ".bias": Role.BY_EXPERT,
    **dict.fromkeys((".lora_B", ".lora_B.weight"), Role.GATE_ADAPTER),
    **dict.fromkeys((".lora_A", ".lora_A.weight"), Role.SHARED),
    **dict.fromkeys((".weight_scale", ".weight_scale_inv", ".weight_scale_2"), Role.GATE_SCALE),
    ".weight_global_scale": Role.GATE_SCALE,
    # These describe the gate's input, or its shape.
    **dict.fromkeys((".input_scale", ".input_global_scale", ".weight_g_idx"), Role.SHARED),
    ".weight_shape": Role.SHARED,
    # Several experts share each word of the weight, or of the zero points.
    **{f".{name}": Role.PACKED_GATE for name in (*_GPTQ_AND_AWQ, "weight_zero_point")},
}


def part_of(name: str, parts: Parts) -> tuple[str, Role]:
    """The longest part that matches a tensor's name within its block, and the tensor's role."""
    for end in (len(name), *(gap.start() for gap in reversed([*re.finditer("[._]", name)]))):
        if (kind := parts.get(name[:end])) and (role := _role_within(kind, name[end:])):
            return name[:end], role
    return "", Role.UNKNOWN


def _role_within(kind: Role, rest: str) -> Role | None:
    match kind:
        case Role.GATE:
            return _OF_A_GATE.get(rest)
        case Role.LISTED:
            is_inside = re.match(r"\.\d{1,9}(\.|$)", rest) is not None
        case Role.AS_TOLD:
            return _role_within(Role.LISTED, rest) or _role_within(Role.STACKED, rest)
        case Role.STACKED:
            is_inside = rest[1:] in _OF_A_STACK
        case Role.SHARED:
            is_inside = rest[:1] in ("", ".")
        case _:
            is_inside = not rest
    return kind if is_inside else None
