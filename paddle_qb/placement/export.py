"""A placement as the file that a server reads. Each server counts layers in its own way."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import yaml

from paddle_qb.checkpoints.layer_names import in_model_order
from paddle_qb.placement.slots import Placement

# A pipeline stage or a multi-token prediction (MTP) module may count its own layers from 0.
_LAYER_NUMBER = re.compile(r"(?!stage \d)(?:(?!mtp).)*?\b(?:layers|blocks|h)\.(\d{1,4})\b")
_MOST_LAYERS = 10_000


class _Layers(NamedTuple):
    """Every layer of the model, by its number. Those without a placement get a plain one."""

    slots: np.ndarray  # [layers, slots]
    tokens: np.ndarray  # [layers, E]
    placed: list[int]


class Server(NamedTuple):
    text: Callable[[_Layers, Placement], str]
    usage: str  # with {ranks}, {copies} and {file}
    usage_of_copies: str = ""  # what makes the server share tokens evenly, as the fit assumes


def export(
    placement: Placement,
    server: str,
    tokens: np.ndarray,
    *,
    num_layers: int | None = None,
    first_layer: int | None = None,
) -> str:
    """The text of the file for one of `SERVERS`.

    Args:
        tokens: `[layers, E]`, the loads behind the placement.
        num_layers: the layers of the served model, dense ones too. By default, up to the last
            placed one. Placed layers beyond it, such as an MTP layer, are left out.
        first_layer: the number of the first placed layer, which the others follow without a gap.
            By default the layers' names give their numbers.
    """
    numbers = np.array(_layer_numbers(placement.layers, first_layer))
    count = int(numbers.max()) + 1 if num_layers is None else num_layers
    if not numbers.min() < count <= _MOST_LAYERS:
        raise ValueError(f"--layers {count} does not fit routed layers from {numbers.min()} on")
    is_served = numbers < count
    # Each rank holds its own run of experts, and copies of the next ones.
    starts = np.arange(0, placement.num_experts, placement.num_experts // placement.ranks)
    plain = starts[:, None] + np.arange(placement.slots.shape[1] // placement.ranks)
    layers = _Layers(
        slots=np.tile(plain.ravel() % placement.num_experts, (count, 1)),
        tokens=np.ones((count, placement.num_experts), np.int64),
        placed=sorted(numbers[is_served].tolist()),
    )
    layers.slots[numbers[is_served]] = placement.slots[is_served]
    layers.tokens[numbers[is_served]] = tokens[is_served]
    return SERVERS[server].text(layers, placement)


def _layer_numbers(names: list[str], first_layer: int | None) -> list[int]:
    """3 for `model.layers.3.mlp.gate`."""
    if first_layer is not None:
        if first_layer < 0:
            raise ValueError(f"--first-layer must not be negative, but is {first_layer}")
        in_order = in_model_order(names)
        return [first_layer + in_order.index(name) for name in names]
    numbers: dict[int, str] = {}
    for name in names:
        match = _LAYER_NUMBER.match(name)
        if match is None or int(match[1]) in numbers:
            raise ValueError(
                f"the name {name!r} gives that layer no number of its own in the model. If the "
                "routed layers follow each other, give the number of the first as --first-layer"
            )
        numbers[int(match[1])] = name
    return list(numbers)


def _sglang(layers: _Layers, placement: Placement) -> str:
    """SGLang passes every key on as an argument, so there must be no other."""
    return _json({"physical_to_logical_map": layers.slots.tolist()})


def _vllm_ascend(layers: _Layers, placement: Placement) -> str:
    """It counts the MoE layers as it builds them, so dense layers must have no entry."""
    layer_list = [
        {
            "layer_id": index,
            "device_count": placement.ranks,
            "device_list": [
                {"device_id": rank, "device_expert": experts}
                for rank, experts in enumerate(slots.reshape(placement.ranks, -1).tolist())
            ],
        }
        for index, slots in enumerate(layers.slots[layers.placed])
    ]
    return _json({"moe_layer_count": len(layer_list), "layer_list": layer_list})


def _tensorrt_llm(layers: _Layers, placement: Placement) -> str:
    """It looks each MoE layer up by its number, and fails on one that is missing, such as MTP's."""
    first = layers.placed[0]
    assignments = dict(enumerate(layers.slots[first:].tolist(), first))
    config = {
        "num_slots": layers.slots.shape[1],
        "initial_global_assignments": assignments,
        "layer_updates_per_iter": 0,
    }
    return yaml.safe_dump(config, default_flow_style=None, sort_keys=False)


def _fastdeploy(layers: _Layers, placement: Placement) -> str:
    """Despite their names, its tables go from slot to expert and from expert to slots."""
    copies = np.array([np.bincount(slots) for slots in layers.slots])
    slots_of = np.full((*copies.shape, copies.max()), -1)
    for table, slots, counts in zip(slots_of, layers.slots, copies, strict=True):
        table[np.arange(copies.max()) < counts[:, None]] = np.argsort(slots, kind="stable")
    # It keeps the loads as int32, and only their proportions matter.
    tokens = layers.tokens // (layers.tokens.max() // np.iinfo(np.int32).max + 1)
    return _json(
        {
            "tokens_per_expert_stats_list": tokens.tolist(),
            "ep_rank_to_expert_id_list": layers.slots.tolist(),
            "expert_id_to_ep_rank_array": slots_of.tolist(),
            "expert_in_rank_num_list": copies.tolist(),
        }
    )


def _json(content: dict[str, Any]) -> str:
    return json.dumps(content) + "\n"


SERVERS = {
    "sglang": Server(
        _sglang,
        "Start SGLang on {ranks} EP ranks with --ep-num-redundant-experts {copies} "
        "--init-expert-location {file}",
        # By default it sends all of a rank's tokens to one copy, which can be worse than no copies.
        " --ep-dispatch-algorithm dynamic",
    ),
    "vllm-ascend": Server(
        _vllm_ascend,
        "Give it to vllm-ascend as expert_map_path, with {ranks} EP ranks and "
        "num_redundant_experts {copies}.",
    ),
    "tensorrt-llm": Server(
        _tensorrt_llm,
        "Give it to TensorRT-LLM as moe_config.load_balancer, with {ranks} EP ranks. If an MTP "
        "layer is served, --layers must count it.",
    ),
    "fastdeploy": Server(
        _fastdeploy,
        "It is FastDeploy's rearrange-experts.json for {ranks} EP ranks and redundant_experts_num "
        "{copies}. FastDeploy was not seen to load that file; `paddle-qb renumber` "
        "needs no map.",
    ),
}
