"""Describes a running model for its log, with the facts that its checkpoints do not hold."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import paddle

from paddle_qb._compat import checkpoint_names_of, sublayers_of
from paddle_qb.balance.discovery import ATTACHED, Model, named_layers, paths_above
from paddle_qb.balance.routed_layer import RoutedLayer
from paddle_qb.checkpoints.blocks import shifted
from paddle_qb.checkpoints.layouts import FLEET
from paddle_qb.checkpoints.model_config import known_type
from paddle_qb.integrations import fleet
from paddle_qb.integrations.inherited_numbering import configs_of, of_model, setting_of
from paddle_qb.integrations.own_blocks import OwnBlock, block_around
from paddle_qb.kernels.routing import Routing
from paddle_qb.telemetry.model_record import ModelRecord, RouterRecord

_Layers: TypeAlias = Mapping[str, paddle.nn.Layer]  # all of a model's, by their paths


def record_of(model: Model, routers: Mapping[str, RoutedLayer], source: str) -> ModelRecord:
    layers, configs = dict(named_layers(model)), configs_of(model)
    numbering = of_model(model)
    types = [name for each in configs if isinstance(name := setting_of(each, "model_type"), str)]
    model_type = next(filter(None, map(known_type, types)), types[0] if types else "")
    empty = max((setting_of(x, "num_empty_layers_add_in_head") or 0 for x in configs), default=0)
    # A router that is the whole model is named after its class, and has no block.
    paths = {name: path for name in routers if (path := name.partition(":")[0]) in layers}
    hashed = [path for path, layer in layers.items() if fleet.is_hash_layer(layer)]
    stored = {
        path: shifted(f"{name}.", -empty)[:-1]
        for path, name in _checkpoint_names([*paths.values(), *hashed], layers).items()
    }

    records, blocks = {}, {}
    for name, router in routers.items():
        routing, path = router.routing, paths.get(name, name)
        groups = _groups(routing, layers.get(path))
        record = RouterRecord(stored.get(path, path) + name.removeprefix(path), groups)
        blocks[name] = path.rpartition(".")[0]
        own = block_around(path, layers, routing.num_experts)
        if not known_type(model_type) and path.endswith(".gate") and fleet.is_router(layers[path]):
            own = OwnBlock(blocks[name], FLEET.parts, FLEET.memory_axis)
        if own:
            blocks[name] = own.path
            below = path.removeprefix(own.path).removeprefix(".")
            block = record.stored_as.removesuffix(below).removesuffix(".")
            parts = {part: role.value for part, role in own.parts.items()}
            record = replace(record, block=block, parts=parts, gate_axis=own.gate_axis)
        records[name] = record
    ties = _ties({name: blocks[name] for name in paths}, layers, records)
    return ModelRecord(
        {name: replace(record, tie=ties.get(name)) for name, record in records.items()},
        model_type,
        source,
        None if numbering is None else numbering.digest,
        [stored[path] for path in hashed],
        empty,
    )


def _groups(routing: Routing, gate: paddle.nn.Layer | None) -> int:
    adapter = vars(gate).get(ATTACHED) if gate else None
    if adapter and adapter.takes_one_from_each_group:  # ERNIE's saved config does not say so.
        return routing.top_k
    return routing.num_groups if routing.top_groups < routing.num_groups else 1


def _checkpoint_names(paths: list[str], layers: _Layers) -> dict[str, str]:
    """A pipeline numbers its layers by their place in it, and saves them under other names."""
    names = {path: path for path in paths}
    for outer in {each for path in paths for each in paths_above(path) if each in layers}:
        for key, saved in checkpoint_names_of(layers[outer]).items():
            module, _, tensor = f"{outer}.{key}".removeprefix(".").rpartition(".")
            if module in names:
                names[module] = saved.removesuffix(f".{tensor}")
    return names


def _ties(
    blocks: Mapping[str, str], layers: _Layers, records: Mapping[str, RouterRecord]
) -> dict[str, str]:
    """Blocks that share a weight are tied, as are those that pipeline stages keep equal."""
    labels = {
        id(weight): key
        for layer in layers.values()
        if (shared := sublayers_of(layer).get("shared_layers"))
        for key, member in sublayers_of(shared).items()
        if member is not None
        for weight in member.parameters()
    }
    across_stages, found = set(labels.values()), {}
    for name, path in blocks.items():
        weights = [id(weight) for weight in layers[path].parameters()]
        label = next((labels[each] for each in weights if each in labels), records[name].stored_as)
        labels |= dict.fromkeys(weights, label)
        found[name] = label
    return {
        name: label
        for name, label in found.items()
        if label in across_stages or len({blocks[x] for x in found if found[x] == label}) > 1
    }
