"""Writing and reading the maps that servers load. Each server counts layers in its own way."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from paddle_qb._reading import encoding_of, read_bytes
from paddle_qb._writing import write_whole
from paddle_qb.checkpoints.layer_names import in_model_order
from paddle_qb.placement.json_files import NotJson, read_json
from paddle_qb.placement.servers import (
    SGLANG,
    TENSORRT_LLM,
    VLLM_ASCEND,
    dispatch_for,
    require_model,
    require_server,
)
from paddle_qb.placement.slots import MOST_VALUES, Placement, are_positions

# A pipeline stage or a multi-token prediction (MTP) module may count its own layers from 0.
_LAYER_NUMBER = re.compile(r"(?!stage \d)(?:(?!mtp).)*?\b(?:layers|blocks|h)\.(\d{1,4})\b")
_MOST_LAYERS = 10_000
_ASSIGNMENTS = "initial_global_assignments"
# PyYAML takes two seconds for so many values. 92 layers of 1,040 slots have 95,680.
_MOST_VALUES_IN_YAML = 1 << 17
_LARGEST_YAML = 2 << 20  # bytes


def write_map(
    placement: Placement,
    server: str,
    path: str | Path,
    *,
    num_layers: int | None = None,
    first_layer: int | None = None,
    unlisted_model: bool = False,
) -> str:
    """Write the map that a server loads, and return how to start the server with it.

    Args:
        placement: from `fit(..., server=server)`, so that it suits the server's use of copies.
        server: `"sglang"`, `"vllm-ascend"` or `"tensorrt-llm"`.
        num_layers: the layers of the served model, dense ones too. By default, up to the last
            routed one. Placed layers beyond it, such as an MTP layer, are left out.
        first_layer: the number of the first placed layer, which the others follow without a gap.
            By default the layers' names give their numbers.
        unlisted_model: write it even if the server is not known to take a map for this model.
    """
    text = map_text(placement, server, Path(path), num_layers, first_layer, unlisted_model)
    if server == SGLANG:
        _require_even_shares(placement)
    with write_whole(path) as draft:
        draft.write_text(text, encoding="utf-8")
    return _usage(placement, server, Path(path))


def map_text(
    placement: Placement,
    server: str,
    path: Path,
    num_layers: int | None,
    first_layer: int | None,
    unlisted_model: bool,
) -> str:
    """The map's text. No error here depends on the slots, so callers can try it before a fit."""
    require_server(server)
    if placement.model and not unlisted_model:
        require_model(server, placement.model.model_type)
    if server != TENSORRT_LLM and path.suffix != ".json":
        raise ValueError(f"{server} reads the map only from a name that ends in .json, not {path}")
    placed, routed = _numbers(placement, server, first_layer)
    count = routed[-1] + 1 if num_layers is None else num_layers
    if not min(placed) < count <= _MOST_LAYERS:
        raise ValueError(f"--layers {count} does not fit routed layers from {min(placed)} on")
    rows = [placement.shape.plain().tolist()] * count
    for number, row in zip(placed, placement.slots.tolist(), strict=True):
        if number < count:
            rows[number] = row
    if server == SGLANG:  # SGLang passes every key on as an argument, so add no other.
        return json.dumps({"physical_to_logical_map": rows}) + "\n"
    if server == VLLM_ASCEND:  # vllm-ascend counts only MoE layers, as it builds them.
        return _vllm_ascend([rows[number] for number in routed if number < count], placement.ranks)
    # TensorRT-LLM fails if an MoE layer is missing, and never looks up a dense one.
    assignments = {number: list(row) for number, row in enumerate(rows)}
    config = {
        "num_slots": placement.shape.slots,
        _ASSIGNMENTS: assignments,
        "layer_updates_per_iter": 0,
    }
    return yaml.safe_dump(config, default_flow_style=None, sort_keys=False)


def read_map(path: Path) -> tuple[str, list[Any] | dict[Any, Any], int | None] | None:
    """A map's server, its rows, and its ranks if it gives them. None for any other file."""
    try:
        stored = read_json(path, most_values=MOST_VALUES)
    except NotJson:
        stored = _tensorrt_llm_settings(path)
    match stored:
        case {"physical_to_logical_map": list(rows)}:
            return SGLANG, rows, None
        case {"initial_global_assignments": dict(by_number)}:
            return TENSORRT_LLM, by_number, None
        case {"layer_list": [{"device_list": list(first)}, *_] as layers}:
            try:
                held = [[each["device_expert"] for each in one["device_list"]] for one in layers]
                return VLLM_ASCEND, [[n for each in one for n in each] for one in held], len(first)
            except (KeyError, TypeError):
                raise ValueError(f"{path} is a damaged map for vllm-ascend") from None
    return None


def rows_in_map(
    server: str, rows: list[Any] | dict[Any, Any], like: Placement, first_layer: int | None
) -> list[Any]:
    """What a map from `read_map` has for each layer of `like`."""
    placed, routed = _numbers(like, server, first_layer)
    if isinstance(rows, list):
        rows = dict(zip(routed if server == VLLM_ASCEND else range(len(rows)), rows, strict=False))
    if missing := [number for number in placed if number not in rows]:
        raise ValueError(f"it has no row for layer {missing[0]}")
    return [rows[number] for number in placed]


def _numbers(placement: Placement, server: str, first_layer: int | None) -> tuple[list[int], ...]:
    """The placed layers' numbers, and the sorted numbers of all known routed layers."""
    model = placement.model
    others = [] if model is None else [*model.hash_layers, *model.routers]
    others = [name for name in others if name not in placement.layers]
    if first_layer is None and are_positions(placement.layers):
        if server != VLLM_ASCEND or others:
            raise ValueError(
                "the layers have no names that give their numbers in the model. Give the number "
                "of the first as --first-layer: 0 if no dense layer comes before it"
            )
        first_layer = 0
    placed = _placed_numbers(placement.layers, first_layer)
    unplaced = {int(match[1]) for name in others if (match := _LAYER_NUMBER.match(name))}
    return placed, sorted({*placed, *unplaced})


def _placed_numbers(names: list[str], first_layer: int | None) -> list[int]:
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


def _vllm_ascend(rows: list[list[int]], ranks: int) -> str:
    layer_list = [
        {
            "layer_id": index,
            "device_count": ranks,
            "device_list": [
                {"device_id": rank, "device_expert": experts}
                for rank, experts in enumerate(np.reshape(row, (ranks, -1)).tolist())
            ],
        }
        for index, row in enumerate(rows)
    ]
    return json.dumps({"moe_layer_count": len(layer_list), "layer_list": layer_list}) + "\n"


def _require_even_shares(placement: Placement) -> None:
    shape = placement.shape
    dispatch = dispatch_for(
        shape.experts, shape.ranks, shape.spare, 1, shape.ranks_per_node, SGLANG
    )
    for name, row in zip(placement.layers, placement.slots, strict=True):
        if dispatch.wasted(row).any():
            raise ValueError(
                f"in {name!r}, a node has several but not all copies of an expert, and SGLang "
                "would send its tokens to the first alone: fit with server='sglang'"
            )


def _usage(placement: Placement, server: str, path: Path) -> str:
    ranks, copies = placement.ranks, placement.shape.slots - placement.num_experts
    if server == SGLANG:
        flags = f"--ep-size {ranks} --init-expert-location {shlex.quote(str(path))}"
        if copies:
            # The `static` rule sends all of a rank's tokens to one randomly chosen copy.
            flags += f" --ep-num-redundant-experts {copies} --ep-dispatch-algorithm dynamic"
        if placement.ranks_per_node and placement.shape.nodes > 1:
            flags += f" --nnodes {placement.shape.nodes}"
        return f"Start SGLang with {flags}"
    if server == VLLM_ASCEND:
        config = shlex.quote(json.dumps({"eplb_config": {"expert_map_path": str(path)}}))
        return (
            f"Start vllm-ascend on {ranks} EP ranks with --enable-expert-parallel "
            f"--additional-config {config}"
        )
    return (
        f"Give it to TensorRT-LLM as moe_config.load_balancer, with {ranks} EP ranks. If an MTP "
        "layer is served, --layers must count it."
    )


def _tensorrt_llm_settings(path: Path) -> Any:
    """The load balancer's settings, from their own file or the server's whole config, or None."""
    if path.stat().st_size > _LARGEST_YAML:
        return None
    data = read_bytes(path, limit=_LARGEST_YAML)
    text = data.decode(encoding_of(data), "replace")
    if _ASSIGNMENTS not in text:
        return None
    if sum(map(text.count, ",-:?[{")) > _MOST_VALUES_IN_YAML:
        raise ValueError(f"{path} has more values than any model's map needs")
    try:
        stored = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path} is a damaged map for {TENSORRT_LLM}: {cause:.200}") from None
    match stored:
        case {"moe_config": {"load_balancer": dict(inner)}}:
            return inner
    return stored
