"""Which kind of dump a file is, and its loads."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from paddle_qb.placement.dumps.arrays import UNNAMED, numbers_in, read_arrays
from paddle_qb.placement.dumps.routes import count_routes
from paddle_qb.placement.dumps.tensorrt_llm import read_statistics, statistics_folder
from paddle_qb.placement.load_checks import are_counts, are_routes, layer_axis
from paddle_qb.placement.loads import MICRO_BATCHES

KINDS = """\
  a run log: the folder that was given as log_dir, or to `paddle-qb observe -o`
  SGLang's dump: a .pt or .json file with logical_count [steps, layers, experts], or its totals
  TensorRT-LLM's statistics: the folder with rank0.safetensors
  FastDeploy's totals: rearrange-experts.json
  a .npy file, or `loads` in a .npz: [layers, micro-batches, experts], or [layers, experts]
  routes: a .npy, .npz, .pt or .json array [..., layers, k], as a rollout's routed_experts"""

_SGLANG, _FASTDEPLOY, _LOADS = "logical_count", "tokens_per_expert_stats_list", "loads"
_ROUTES = ("routed_experts", "routes")
_MOST_LAYERS = 1000


class Dump(NamedTuple):
    layers: dict[int, np.ndarray]  # [samples, E] by row; a layer that is not routed has no tokens
    has_every_layer: bool  # so that its rows are the layers' numbers in the model
    samples: str = MICRO_BATCHES
    note: str = ""
    ranks: int = 1
    may_be_by_slot: bool = False


def read_dump(path: Path, experts: int | None, tokens: int | None) -> Dump:
    """`experts` and a micro-batch's `tokens` are for routes, which do not give them."""
    if folder := statistics_folder(path):
        layers, ranks = read_statistics(folder)
        dump = Dump(layers, True, "steps", ranks=ranks, may_be_by_slot=True)
    else:
        arrays = {} if path.is_dir() else read_arrays(path)
        try:
            found = _recognised(arrays, experts, tokens)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        if found is None:
            raise ValueError(f"{path} is none of the kinds that can be placed:\n{KINDS}")
        dump = found
    for number, table in dump.layers.items():
        if not are_counts(table):
            raise ValueError(f"{path}: layer {number} has a load that is negative or not finite")
    if not any(table.any() for table in dump.layers.values()):
        raise ValueError(f"{path} counts no tokens: record it again, while requests are served")
    return dump


def _recognised(arrays: dict[str, Any], experts: int | None, tokens: int | None) -> Dump | None:
    if _SGLANG in arrays:
        steps = _table(arrays, _SGLANG, (2, 3), "[steps, layers, experts]")
        return Dump(_rows(steps.reshape(-1, *steps.shape[-2:]).swapaxes(0, 1)), True, "steps")
    if "records" in arrays and "last_physical_to_logical_map" in arrays:
        raise ValueError(
            "it is one rank's detailed record from SGLang. Record with "
            "--expert-distribution-recorder-mode stat"
        )
    if _FASTDEPLOY in arrays:
        totals = _table(arrays, _FASTDEPLOY, (2,), "[layers, experts]")
        if (totals == 1).all():
            raise ValueError("FastDeploy has counted nothing yet: let it rearrange once")
        # FastDeploy starts every count at one, and those of dense layers stay at one.
        return Dump(_rows((totals * (totals != 1).any(axis=1, keepdims=True))[:, None]), True)
    if key := next((key for key in _ROUTES if key in arrays), None):
        return _of_routes([_table(arrays, key, (3, 4), "[..., layers, k]")], experts, tokens)
    if _LOADS in arrays:
        return _of_loads(_table(arrays, _LOADS, (2, 3), "[layers, micro-batches, experts]"))
    values = arrays.get(UNNAMED) if _are_arrays(arrays.get(UNNAMED)) else arrays.values()
    tables = [table for table in map(numbers_in, values or []) if table is not None]
    if not tables or len(tables) < len(values or []):
        return None
    if all(table.ndim in (3, 4) for table in tables) and _are_all_routes(tables):
        return _of_routes(tables, experts, tokens)
    # A table under a key that we do not know could be anything, such as a map.
    if len(tables) == 1 and set(arrays) <= {UNNAMED, "arr_0"} and tables[0].ndim in (2, 3):
        return _of_loads(tables[0])
    if len(tables) == 1 and tables[0].ndim == 3 and are_counts(tables[0]):
        return _of_loads(tables[0]) if layer_axis(tables[0]) is not None else None
    return None


def _are_arrays(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, np.ndarray) for each in value)


def _are_all_routes(tables: list[np.ndarray]) -> bool:
    if len({table.shape[-2:] for table in tables}) > 1:
        return False
    flat = [table.reshape(-1, *table.shape[-2:]) for table in tables]
    return are_routes(flat[0] if len(flat) == 1 else np.concatenate(flat))


def _table(arrays: dict[str, Any], key: str, ranks: tuple[int, ...], form: str) -> np.ndarray:
    table = numbers_in(arrays[key])
    if table is None or table.ndim not in ranks:
        raise ValueError(f"its {key} must be numbers {form}")
    return table


def _of_loads(table: np.ndarray) -> Dump:
    note = ""
    if table.ndim == 2:
        table = table[:, None]
    elif are_routes(table):
        raise ValueError("its loads are experts' numbers. Save routes under the name `routes`")
    elif are_counts(table) and layer_axis(table) == 1:
        table, note = table.swapaxes(0, 1), "The array was read as [steps, layers, experts]."
    return _by_position(table, note)


def _of_routes(sequences: list[np.ndarray], experts: int | None, tokens: int | None) -> Dump:
    loads, size = count_routes(sequences, experts, tokens)
    note = (
        f"The routes name {loads.shape[2]} experts, and were cut into micro-batches of {size:,} "
        "tokens. --tokens gives another size."
    )
    return _by_position(loads, note)


def _by_position(loads: np.ndarray, note: str) -> Dump:
    """If an array has an empty row, that is a dense layer, so it has a row for every layer."""
    return Dump(_rows(loads), not all(table.any() for table in loads), note=note)


def _rows(loads: np.ndarray) -> dict[int, np.ndarray]:
    if len(loads) > _MOST_LAYERS:
        raise ValueError(f"it has {len(loads):,} rows for layers, which no model has")
    return dict(enumerate(loads))
